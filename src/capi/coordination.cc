// The coordination service, its client, and the job that is made of both.

#include <string>
#include <utility>

#include "base/option_tables.h"
#include "capi/arguments.h"
#include "capi/call.h"
#include "muster/coordination_client.h"
#include "muster/coordination_service.h"
#include "muster/job.h"
#include "worker/bootstrap/config.h"

namespace capi = muster::capi;
using capi::DurationOf;
using muster::CoordinationClient;
using muster::CoordinationService;
using muster::Job;

namespace {

struct Service {
  std::string address;
  CoordinationService running;
};

constexpr auto kServiceFields = MUSTER_FIELDS(MUSTER_SERVICE_OPTIONS);
constexpr auto kClientFields = MUSTER_FIELDS(MUSTER_CLIENT_OPTIONS);
constexpr auto kJobFields = MUSTER_FIELDS(MUSTER_JOB_OPTIONS);

absl::StatusOr<Service> StartService(const muster_service_options* options) {
  MUSTER_ASSIGN_OR_RETURN(const auto own,
                          capi::ReadOptions<CoordinationService::Options>(options, kServiceFields));
  MUSTER_ASSIGN_OR_RETURN(CoordinationService running, CoordinationService::Start(own));
  return Service{running.address(), std::move(running)};
}

absl::StatusOr<CoordinationClient> CreateClient(const muster_client_options* options) {
  MUSTER_ASSIGN_OR_RETURN(auto own,
                          capi::ReadOptions<CoordinationClient::Options>(options, kClientFields));
  MUSTER_RETURN_IF_ERROR(
      capi::CheckNotNull(options != nullptr && options->address != nullptr, "address"));
  if (options->on_failure != nullptr) {
    own.on_failure = [call = options->on_failure,
                      context = options->on_failure_context](const absl::Status& error) {
      call(context, capi::CodeOf(error), std::string(error.message()).c_str());
    };
  }
  return CoordinationClient::Create(std::move(own));
}

absl::Status Write(const muster::Placement& own, muster_placement* placement) {
  MUSTER_REQUIRE(placement);
  MUSTER_RETURN_IF_ERROR(capi::CheckStructSize(placement->struct_size, sizeof *placement));
  *placement = {.struct_size = sizeof *placement,
                .rank = own.rank,
                .world_size = own.world_size,
                .local_rank = own.local_rank,
                .hosts_coordinator = own.hosts_coordinator ? 1 : 0};
  own.launcher.copy(placement->launcher, sizeof placement->launcher - 1);
  own.coordinator.value_or("").copy(placement->coordinator, sizeof placement->coordinator - 1);
  return absl::OkStatus();
}

// The calls that a job and a client have in common.

template <typename Member>
muster_code Barrier(const Member* member, const char* name, double timeout,
                    const std::int32_t* nodes, std::size_t count) {
  return capi::On(member, [&](const auto& own) -> absl::Status {
    MUSTER_REQUIRE(name);
    MUSTER_ASSIGN_OR_RETURN(const absl::Duration limit, DurationOf("timeout", timeout));
    MUSTER_ASSIGN_OR_RETURN(const auto among, capi::SpanOf("the list of nodes", nodes, count));
    return own.Barrier(name, limit, {among.begin(), among.end()});
  });
}

template <typename Member>
muster_code LiveNodes(const Member* member, double timeout, const std::int32_t* nodes,
                      std::size_t count, muster_list** out) {
  return capi::MakeFrom(member, out, [&](const auto& own) -> absl::StatusOr<capi::Items> {
    MUSTER_ASSIGN_OR_RETURN(const absl::Duration limit, DurationOf("timeout", timeout));
    MUSTER_ASSIGN_OR_RETURN(const auto among, capi::SpanOf("the list of nodes", nodes, count));
    MUSTER_ASSIGN_OR_RETURN(const auto live, own.LiveNodes(limit, {among.begin(), among.end()}));
    capi::Items items;
    for (const auto& [id, incarnation] : live) {
      const muster_node node = {id, incarnation};
      items.emplace_back(reinterpret_cast<const char*>(&node), sizeof node);
    }
    return items;
  });
}

}  // namespace

struct muster_service : capi::Handle<Service> {};
struct muster_client : capi::Handle<CoordinationClient> {};
struct muster_job : capi::Handle<Job> {};

void muster_service_options_init(muster_service_options* options, size_t size) {
  capi::InitOptions<CoordinationService::Options>(options, size, kServiceFields);
}

muster_code muster_service_start(const muster_service_options* options, muster_service** out) {
  return capi::Make(out, [&] { return StartService(options); });
}

const char* muster_service_address(const muster_service* service) {
  return service != nullptr ? service->object.address.c_str() : nullptr;
}

void muster_service_free(muster_service* service) { capi::Free(service); }

void muster_client_options_init(muster_client_options* options, size_t size) {
  capi::InitOptions<CoordinationClient::Options>(options, size, kClientFields);
}

muster_code muster_client_create(const muster_client_options* options, muster_client** out) {
  return capi::Make(out, [&] { return CreateClient(options); });
}

muster_code muster_client_connect(muster_client* client) {
  return capi::On(client, [](CoordinationClient& own) { return own.Connect(); });
}

muster_code muster_client_shutdown(muster_client* client) {
  return capi::On(client, [](CoordinationClient& own) { return own.Shutdown(); });
}

muster_code muster_client_health(const muster_client* client) {
  return capi::On(client, [](const auto& own) { return own.health(); });
}

muster_code muster_client_store(const muster_client* client, muster_store** out) {
  return capi::MakeFrom(client, out, [](const auto& own) { return own.store(); });
}

muster_code muster_client_barrier(const muster_client* client, const char* name, double timeout,
                                  const int32_t* nodes, size_t count) {
  return Barrier(client, name, timeout, nodes, count);
}

muster_code muster_client_live_nodes(const muster_client* client, double timeout,
                                     const int32_t* nodes, size_t count, muster_list** out) {
  return LiveNodes(client, timeout, nodes, count, out);
}

void muster_client_free(muster_client* client) { capi::Free(client); }

void muster_job_options_init(muster_job_options* options, size_t size) {
  capi::InitOptions<Job::Options>(options, size, kJobFields);
}

muster_code muster_matching_launchers(muster_list** out) {
  return capi::Make(out, []() -> absl::StatusOr<capi::Items> {
    const muster::Environment environment = muster::Environment::OfProcess();
    capi::Items names;
    for (const muster::Detector& detector : muster::DefaultDetectors()) {
      if (detector.matches(environment)) names.push_back(detector.name);
    }
    return names;
  });
}

muster_code muster_detect(const muster_job_options* options, muster_placement* placement) {
  return capi::Run([&]() -> absl::Status {
    MUSTER_ASSIGN_OR_RETURN(const auto own, capi::ReadOptions<Job::Options>(options, kJobFields));
    MUSTER_ASSIGN_OR_RETURN(const auto detectors,
                            muster::ChooseDetectors(own.detectors, own.launcher));
    MUSTER_ASSIGN_OR_RETURN(
        const muster::Placement found,
        muster::Detect(muster::Environment::OfProcess(),
                       {own.coordinator, own.rank, own.world_size, own.local_rank}, detectors));
    return Write(found, placement);
  });
}

muster_code muster_job_initialize(const muster_job_options* options, muster_job** out) {
  return capi::Make(out, [&]() -> absl::StatusOr<Job> {
    MUSTER_ASSIGN_OR_RETURN(const auto own, capi::ReadOptions<Job::Options>(options, kJobFields));
    return Job::Initialize(own);
  });
}

int muster_job_is_initialized() { return Job::IsInitialized() ? 1 : 0; }

int32_t muster_job_rank(const muster_job* job) { return job != nullptr ? job->object.rank() : -1; }

int32_t muster_job_world_size(const muster_job* job) {
  return job != nullptr ? job->object.world_size() : -1;
}

muster_code muster_job_placement(const muster_job* job, muster_placement* placement) {
  return capi::On(job, [&](const Job& own) { return Write(own.placement(), placement); });
}

muster_code muster_job_health(const muster_job* job) {
  return capi::On(job, [](const auto& own) { return own.health(); });
}

muster_code muster_job_store(const muster_job* job, muster_store** out) {
  return capi::MakeFrom(job, out, [](const auto& own) { return own.store(); });
}

muster_code muster_job_barrier(const muster_job* job, const char* name, double timeout,
                               const int32_t* ranks, size_t count) {
  return Barrier(job, name, timeout, ranks, count);
}

muster_code muster_job_live_nodes(const muster_job* job, double timeout, const int32_t* ranks,
                                  size_t count, muster_list** out) {
  return LiveNodes(job, timeout, ranks, count, out);
}

muster_code muster_job_communicator(const muster_job* job,
                                    const muster_communicator_options* options,
                                    muster_communicator** out) {
  return capi::MakeFrom(job, out, [&](const Job& own) -> absl::StatusOr<muster::Communicator> {
    MUSTER_ASSIGN_OR_RETURN(const auto wanted, capi::ReadCommunicatorOptions(options));
    return own.NewCommunicator({wanted.timeout, wanted.transport});
  });
}

muster_code muster_job_shutdown(muster_job* job) {
  return capi::On(job, [](Job& own) { return own.Shutdown(); });
}

muster_code muster_job_abandon(muster_job* job) {
  return capi::On(job, [](Job& own) {
    own.Abandon();
    return absl::OkStatus();
  });
}

void muster_job_free(muster_job* job) { capi::Free(job); }
