#include "launch/worker_variables.h"

#include <absl/strings/str_cat.h>

#include "base/posix.h"
#include "net/local_channel.h"
#include "placement/detectors.h"

namespace muster::launch {
namespace {

using Variables = std::map<std::string, std::string>;

std::string Text(int number) { return absl::StrCat(number); }

// A rank and a size that the user gave are the program's own, as under torchft, unless the
// job is of a kind that needs torchrun's. Those that Kubeflow gave are the pod's.
bool LeavesTorchAlone(const RunOptions& options) {
  return !options.has_other_nodes() && !options.restart_all && options.ranks_per_replica == 1 &&
         (GetEnv("RANK") || GetEnv("WORLD_SIZE")) && !GetEnv("PET_NNODES");
}

Variables TorchrunVariables(const RunOptions& options, const NodePlacement& placement,
                            const WorkerStart& start) {
  const int rank = Raw(start.rank);
  const int size = options.ranks_per_replica;
  // With several ranks, each replica looks to torch.distributed like a job of its own.
  const bool sharded = size > 1;
  const std::string torch_rank = Text(sharded ? rank % size : rank);
  const std::string torch_size = Text(sharded ? size : options.world_size());
  const int local_size = sharded ? options.local_shards() : options.workers;
  const int most_restarts =
      options.max_restarts.value_or(options.restart_all ? RunOptions::kDefaultRestartsOfAll : 0);
  Variables variables = {
      {"RANK", torch_rank},
      {"WORLD_SIZE", torch_size},
      {"ROLE_RANK", torch_rank},
      {"ROLE_WORLD_SIZE", torch_size},
      {"ROLE_NAME", "default"},
      {"LOCAL_RANK", Text(options.LocalRank(start.rank))},  // It picks a device.
      {"LOCAL_WORLD_SIZE", Text(local_size)},
      {"GROUP_RANK", Text(sharded ? options.first_shard() / local_size : options.node)},
      {"GROUP_WORLD_SIZE", Text((sharded ? size : options.world_size()) / local_size)},
      {"MASTER_ADDR", start.master ? start.master->host : ""},
      {"MASTER_PORT", start.master ? Text(start.master->port) : ""},
      {"TORCHELASTIC_RUN_ID",
       absl::StrCat(placement::kOwnRunIdPrefix, placement.coordinators.front().port)},
      {"TORCHELASTIC_RESTART_COUNT", Text(start.restarts)},
      {"TORCHELASTIC_MAX_RESTARTS", Text(most_restarts)},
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

}  // namespace

bool LimitsThreads(const RunOptions& options) {
  return options.workers > 1 && !GetEnv("OMP_NUM_THREADS");
}

Variables WorkerVariables(const RunOptions& options, const NodePlacement& placement,
                          const WorkerStart& start) {
  const int size = options.ranks_per_replica;
  Variables variables = {{"MUSTER_COORDINATOR", JoinAddresses(placement.coordinators)},
                         {"MUSTER_RANK", Text(Raw(start.rank))},
                         {"MUSTER_LOCAL_RANK", Text(options.LocalRank(start.rank))},
                         {"MUSTER_WORLD_SIZE", Text(options.world_size())},
                         {"MUSTER_RANKS_PER_REPLICA", size > 1 ? Text(size) : ""},
                         {"MUSTER_RESTARTS", options.restart_all         ? "all"
                                             : options.max_restarts == 0 ? "none"
                                                                         : "one"},
                         // A dump of the environment must not expose all the user's jobs.
                         {"MUSTER_TOKEN", placement.token_file.empty() ? placement.token : ""},
                         {"MUSTER_TOKEN_FILE", placement.token_file},
                         {"MUSTER_JOB", placement.job},
                         {"MUSTER_TERMINAL", start.terminal ? "1" : ""},
                         {"MUSTER_JOB_DIR", start.job_folder},
                         {local::kAddressVariable, start.supervisor}};
  // Without the flag, the variable is inherited, unless it is meant for an outer job.
  if (!options.checkpoint_dir.empty() || GetEnv(local::kAddressVariable)) {
    variables["MUSTER_CHECKPOINT_DIR"] = options.checkpoint_dir;
  }
  // So that a worker which hangs can be made to print its stacks, even before it imports Muster.
  if (!GetEnv("PYTHONFAULTHANDLER")) variables["PYTHONFAULTHANDLER"] = "1";
  if (LimitsThreads(options)) variables["OMP_NUM_THREADS"] = "1";
  if (!placement.is_alone) variables["MUSTER_HOSTING"] = "";  // It was meant for `muster run`.
  if (!LeavesTorchAlone(options)) variables.merge(TorchrunVariables(options, placement, start));
  return variables;
}

}  // namespace muster::launch
