#include "launch/worker_variables.h"

#include <absl/strings/str_cat.h>

#include "base/posix.h"
#include "cluster/detectors.h"

namespace muster::launch {

std::map<std::string, std::string> WorkerVariables(const RunOptions& options, const Site& site,
                                                   const WorkerStart& start) {
  const auto text = [](int number) { return absl::StrCat(number); };
  const int rank = Raw(start.rank);
  const int size = options.ranks_per_replica;
  // With several ranks, each replica looks to torch.distributed like a job of its own.
  const bool sharded = size > 1;
  const std::string torch_rank = text(sharded ? rank % size : rank);
  const std::string torch_size = text(sharded ? size : options.world_size());
  const int most_restarts =
      options.max_restarts.value_or(options.restart_all ? RunOptions::kDefaultRestartsOfAll : 0);
  std::map<std::string, std::string> variables = {
      {"MUSTER_COORDINATOR", JoinAddresses(site.coordinators)},
      {"MUSTER_RANK", text(rank)},
      {"MUSTER_LOCAL_RANK", text(options.LocalRank(start.rank))},
      {"MUSTER_WORLD_SIZE", text(options.world_size())},
      {"MUSTER_RANKS_PER_REPLICA", sharded ? text(size) : ""},
      {"MUSTER_TOKEN", site.token},
      {"MUSTER_TERMINAL", start.terminal ? "1" : ""},
      {"MUSTER_HOSTING", ""},
      {"RANK", torch_rank},
      {"WORLD_SIZE", torch_size},
      {"ROLE_RANK", torch_rank},
      {"ROLE_WORLD_SIZE", torch_size},
      {"ROLE_NAME", "default"},
      {"LOCAL_RANK", text(options.LocalRank(start.rank))},  // It picks a device.
      {"LOCAL_WORLD_SIZE", text(sharded ? size : options.workers)},
      {"GROUP_RANK", text(sharded ? 0 : options.node)},
      {"GROUP_WORLD_SIZE", text(sharded ? 1 : options.world_size() / options.workers)},
      {"MASTER_ADDR", start.master ? start.master->host : ""},
      {"MASTER_PORT", start.master ? text(start.master->port) : ""},
      {"TORCHELASTIC_RUN_ID",
       absl::StrCat(cluster::kOwnRunIdPrefix, site.coordinators.front().port)},
      {"TORCHELASTIC_RESTART_COUNT", text(start.restarts)},
      {"TORCHELASTIC_MAX_RESTARTS", text(most_restarts)},
      // With this one, rank 0 would leave it to torchrun to listen.
      {"TORCHELASTIC_USE_AGENT_STORE", ""}};
  // The user's own choice stands, as for a firewall. An outer torchrun listens on its own.
  if (!sharded && !GetEnv("TORCHELASTIC_RUN_ID")) {
    for (const char* name : {"MASTER_ADDR", "MASTER_PORT"}) {
      if (GetEnv(name)) variables.erase(name);
    }
  }
  return variables;
}

}  // namespace muster::launch
