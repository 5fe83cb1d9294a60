#include <cstdint>
#include <filesystem>
#include <limits>
#include <memory>
#include <optional>
#include <string>

#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>

#include "base/limits.h"
#include "base/path.h"
#include "base/posix.h"
#include "base/random.h"
#include "base/text.h"
#include "base/time.h"
#include "cli/command.h"
#include "cli/coordinator_flags.h"
#include "launch/run_job.h"
#include "launch/worker_count.h"

namespace muster::cli {
namespace {

constexpr const char* kFooter = R"(Examples:
  muster run -n 4 -- ./train --steps 3000
  muster run -n 4 --drill kill --drill-interval 2s -- ./train --steps 3000
  muster run -n 4 --ranks-per-replica 2 -- python train_sharded.py
  muster run -n 8 --restart all -- python train_ddp.py
  muster run -n 2 --max-restarts 0 -- sh -c 'echo rank $MUSTER_RANK of $MUSTER_WORLD_SIZE'

On several hosts, which share your home folder or have the same MUSTER_TOKEN:
  srun --nodes 3 --ntasks-per-node 1 muster run -n 8 -- ./train
  muster run -n 8 --nnodes 3 --node-rank 0 --coordinator host0:29510 -- ./train
  muster run -n 8 --coordinator host0:29510 -- ./train      Add this host to the running job
  srun --nodes 4 --ntasks-per-node 1 muster run -n 8 --ranks-per-replica 16 -- ./train
  muster run -- ./train      In a Kubeflow pod, whose PET_ variables give the rest

A worker that exits with status 0 is done. Any other is restarted. One that has failed 5 times in
a row without committing a step sits out, and the job fails if it cannot go on without it.
)";

struct Arguments {
  launch::RunOptions options;
  launch::NodeOptions placement;
  CoordinatorDaemon::Options coordinator;
  std::optional<absl::Duration> drill_interval;
  std::optional<std::uint64_t> drill_seed;
};

absl::StatusOr<std::uint64_t> ParseSeed(absl::string_view text) {
  std::uint64_t seed = 0;
  if (absl::SimpleAtoi(Trim(text), &seed)) return seed;
  return absl::InvalidArgumentError(
      absl::StrCat(Quoted(text), " is not a whole number from 0 to 2^64-1"));
}

absl::StatusOr<std::string> ParseCheckpointDir(absl::string_view text) {
  if (absl::EqualsIgnoreCase(Trim(text), "none")) return "none";
  return ParsePathOrUrl(text);
}

// Its failure is its answer, which another start would only repeat.
bool IsDoctor(const std::vector<std::string>& command) {
  return command.size() > 1 && command[1] == "doctor" &&
         std::filesystem::path(command[0]).filename() == "muster";
}

void AddNodeFlags(std::vector<Flag>& flags, Arguments& arguments) {
  launch::NodeOptions& placement = arguments.placement;
  flags.insert(
      flags.end(),
      {IntFlag("--nnodes", "H", "How many hosts the job starts with (default: the launcher's)",
               placement.nodes, 1, kMaxRanks),
       IntFlag("--node-rank", "I", "This host's number (default: the launcher's, or a free one)",
               placement.node, 0, kMaxRanks - 1),
       TextFlag("--coordinator", "HOST:PORT", "On host 0 or of `muster serve`; a list with etcd",
                placement.coordinator),
       ParsedFlag("--bind", "HOST:PORT", "Where this host's coordinator and dashboard listen",
                  placement.bind, HostPort::Parse),
       DurationFlag("--start-timeout", "The wait for the coordinator and the other hosts",
                    arguments.options.start_timeout)});
  AddDaemonFlags(flags, arguments.coordinator);
}

int Run(const Arguments& arguments) {
  launch::RunOptions options = arguments.options;
  if (options.workers == 0) {
    const absl::StatusOr<int> workers =
        launch::DefaultWorkerCount(Environment::OfProcess(), launch::Devices::OfThisNode());
    if (!workers.ok()) return ExitStatus(workers.status());
    options.workers = *workers;
  }
  launch::DrillOptions& drill = options.drill;
  if (drill.kind == launch::DrillKind::kNone &&
      (arguments.drill_interval || arguments.drill_seed)) {
    return ExitStatus(absl::InvalidArgumentError(
        "--drill-interval and --drill-seed need --drill kill or --drill stop"));
  }
  drill.interval = arguments.drill_interval.value_or(drill.interval);
  drill.seed = arguments.drill_seed.value_or(RandomId() % 1'000'000);  // Short enough to retype.
  if (IsDoctor(options.command)) options.max_restarts = options.max_restarts.value_or(0);
  const absl::StatusOr<int> status =
      launch::RunJob(options, arguments.placement, arguments.coordinator);
  return status.ok() ? *status : ExitStatus(status.status());
}

}  // namespace

Command RunCommand() {
  const auto arguments = std::make_shared<Arguments>();
  launch::RunOptions& options = arguments->options;
  Flag workers = IntFlag("-n,--workers", "N", "How many workers to start on this host",
                         options.workers, 1, agents::kMaxWorkers);
  workers.required = !GetEnv("PET_NPROC_PER_NODE");
  std::vector<Flag> flags = {
      std::move(workers),
      IntFlag("--ranks-per-replica", "R",
              "How many workers share one copy of the state (default 1)", options.ranks_per_replica,
              1, agents::kMaxRanksPerReplica),
      EitherFlag("--restart", "failed|all",
                 "Which workers restart after a failure (default failed)", options.restart_all,
                 false, true),
      IntFlag("--max-restarts", "K", "The most restarts of any one worker, in total",
              options.max_restarts, 0, std::numeric_limits<int>::max()),
      PathFlag("--log-dir", "DIR", "Also append each rank's output to DIR/rank-N.log",
               options.log_dir),
      SwitchFlag("--tag-output", "Begin each line of a worker's output with its rank",
                 options.tag_output),
      EitherFlag("--standby", "on|off",
                 "Do a Python program's imports before a restart (default on)", options.standby,
                 true, false),
      ParsedFlag("--checkpoint-dir", "DIR|none",
                 "For a program that names none (default: a folder for this run alone)",
                 options.checkpoint_dir, ParseCheckpointDir)};
  AddQuorumFlags(flags, options.quorum);
  flags.push_back(DurationFlag("--grace-period", "How long workers have to exit when told to",
                               options.grace_period));
  flags.push_back(EitherFlag("--drill", "kill|stop", "Rehearse failures, with SIGKILL or SIGSTOP",
                             options.drill.kind, launch::DrillKind::kKill,
                             launch::DrillKind::kStop));
  flags.push_back(
      ParsedFlag("--drill-interval", "D",
                 "Time between victims (default " + HumanDuration(options.drill.interval) + ")",
                 arguments->drill_interval, ParseDuration));
  flags.push_back(ParsedFlag("--drill-seed", "S", "Fixes the order of victims (default random)",
                             arguments->drill_seed, ParseSeed));
  AddNodeFlags(flags, *arguments);
  return {.name = "run",
          .summary = "Start workers on this host, and restart those that die or hang",
          .footer = kFooter,
          .flags = std::move(flags),
          .program = &options.command,
          .run = [arguments] { return Run(*arguments); }};
}

}  // namespace muster::cli
