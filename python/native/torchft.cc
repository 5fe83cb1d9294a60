#include "muster/torchft.h"

#include <cstdint>
#include <string>

#include "bindings.h"
#include "handle.h"
#include "options.h"

namespace muster::python {
namespace {

namespace ft = torchft;

Handle<ft::LighthouseServer> StartLighthouse(const nb::dict& given) {
  ft::LighthouseServer::Options options;
  const OptionReader read(given);
  read("bind", options.bind)("min_replicas", options.min_replicas);
  read("join_timeout", options.join_timeout)("heartbeat_timeout", options.heartbeat_timeout);
  return {"Lighthouse", Blocking([&] { return ft::LighthouseServer::Start(options); })};
}

Handle<ft::ManagerServer> StartManager(const nb::dict& given) {
  ft::ManagerServer::Options options;
  const OptionReader read(given);
  read("replica_id", options.replica_id)("lighthouse_addr", options.lighthouse_address);
  read("hostname", options.hostname)("bind", options.bind)("store_addr", options.store_address);
  read("world_size", options.world_size)("heartbeat_interval", options.heartbeat_interval);
  read("connect_timeout", options.connect_timeout)("quorum_retries", options.quorum_retries);
  return {"Manager", Blocking([&] { return ft::ManagerServer::Start(options); })};
}

template <typename Client>
Handle<Client> Connect(const std::string& address, double seconds) {
  return {"client", Blocking([&] { return Client::Connect(address, absl::Seconds(seconds)); })};
}

nb::tuple AskLighthouse(const Handle<ft::LighthouseClient>& self, const nb::dict& given,
                        double seconds) {
  ft::QuorumMember own;
  const OptionReader read(given);
  read("replica_id", own.replica_id)("address", own.address)("store_address", own.store_address);
  read("step", own.step)("world_size", own.world_size)("shrink_only", own.shrink_only)("data",
                                                                                       own.data);
  const ft::Quorum quorum = self.Call(
      [&](const auto& client) { return client.RequestQuorum(own, absl::Seconds(seconds)); });
  nb::list members;
  for (const ft::QuorumMember& each : quorum.participants) {
    members.append(nb::make_tuple(each.replica_id, each.address, each.store_address, each.step,
                                  each.world_size, each.shrink_only, each.data));
  }
  return nb::make_tuple(quorum.quorum_id, members, absl::ToUnixNanos(quorum.created));
}

// Gives the fields of muster.torchft.QuorumResult.
nb::dict AskManager(const Handle<ft::ManagerClient>& self, const nb::dict& given, double seconds) {
  ft::RankRequest own;
  const OptionReader read(given);
  read("group_rank", own.group_rank)("step", own.step)("checkpoint_metadata",
                                                       own.checkpoint_metadata);
  read("shrink_only", own.shrink_only)("init_sync", own.init_sync)("commit_failures",
                                                                   own.commit_failures);
  read("reconfigure_handle", own.reconfigure_handle);
  const ft::QuorumResult result = self.Call(
      [&](const auto& client) { return client.RequestQuorum(own, absl::Seconds(seconds)); });
  nb::dict fields;
  fields["quorum_id"] = result.quorum_id;
  fields["replica_rank"] = result.replica_rank;
  fields["replica_world_size"] = result.replica_world_size;
  fields["replica_ids"] = result.replica_ids;
  fields["reconfigure_handles"] = result.reconfigure_handles;
  fields["store_address"] = result.store_address;
  fields["commit_failures"] = result.commit_failures;
  fields["max_step"] = result.max_step;
  fields["max_replica_rank"] = result.max_replica_rank;
  fields["max_world_size"] = result.max_world_size;
  fields["heal"] = result.heal;
  fields["recover_src_replica_rank"] = result.recover_src_replica_rank;
  fields["recover_src_manager_address"] = result.recover_src_manager_address;
  fields["recover_dst_replica_ranks"] = result.recover_dst_replica_ranks;
  return fields;
}

template <typename Server>
void BindServer(nb::module_& module, const char* name) {
  BindHandle<Server>(module, name).def_prop_ro("address", [](const Handle<Server>& self) {
    return self.Get().address();
  });
}

}  // namespace

void BindTorchft(nb::module_& module) {
  BindServer<ft::LighthouseServer>(module, "LighthouseServer");
  BindServer<ft::ManagerServer>(module, "ManagerServer");
  module.def("start_lighthouse", StartLighthouse);
  module.def("start_manager", StartManager);
  module.def("connect_to_lighthouse", Connect<ft::LighthouseClient>);
  module.def("connect_to_manager", Connect<ft::ManagerClient>);

  BindHandle<ft::LighthouseClient>(module, "LighthouseClient")
      .def("quorum", AskLighthouse)
      .def("heartbeat", [](const Handle<ft::LighthouseClient>& self, const std::string& id,
                           double seconds) {
        self.Call([&](const auto& client) { return client.Heartbeat(id, absl::Seconds(seconds)); });
      });

  using Manager = Handle<ft::ManagerClient>;
  BindHandle<ft::ManagerClient>(module, "ManagerClient")
      .def("quorum", AskManager)
      .def("checkpoint_metadata",
           [](const Manager& self, std::int64_t rank, double seconds) {
             return self.Call([&](const auto& client) {
               return client.CheckpointMetadata(rank, absl::Seconds(seconds));
             });
           })
      .def("should_commit", [](const Manager& self, std::int64_t rank, std::int64_t step, bool vote,
                               double seconds) {
        return self.Call([&](const auto& client) {
          return client.ShouldCommit(rank, step, vote, absl::Seconds(seconds));
        });
      });
}

}  // namespace muster::python
