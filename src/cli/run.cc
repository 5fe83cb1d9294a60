#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <string>

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>

#include "base/random.h"
#include "base/text.h"
#include "base/time.h"
#include "cli/commands.h"
#include "cli/quorum_flags.h"
#include "launch/run_job.h"

namespace muster::cli {
namespace {

constexpr const char* kFooter = R"(Examples:
  muster run -n 4 -- ./train --steps 3000
  muster run -n 4 --drill kill --drill-interval 2s -- ./train --steps 3000
  muster run -n 4 --ranks-per-replica 2 -- python train_sharded.py
  muster run -n 2 --max-restarts 0 -- sh -c 'echo rank $MUSTER_RANK of $MUSTER_WORLD_SIZE'

A worker that exits with status 0 is done. Any other is restarted, until it has failed 5 times in
a row without committing a step.
)";

struct Arguments {
  launch::RunOptions options;
  std::optional<absl::Duration> drill_interval;
  std::optional<std::uint64_t> drill_seed;
};

absl::StatusOr<launch::DrillKind> ParseDrillKind(absl::string_view text) {
  const std::string name = absl::AsciiStrToLower(Trim(text));
  if (name == "kill") return launch::DrillKind::kKill;
  if (name == "stop") return launch::DrillKind::kStop;
  return absl::InvalidArgumentError(absl::StrCat(Quoted(text), " is neither kill nor stop"));
}

absl::StatusOr<std::uint64_t> ParseSeed(absl::string_view text) {
  std::uint64_t seed = 0;
  if (absl::SimpleAtoi(Trim(text), &seed)) return seed;
  return absl::InvalidArgumentError(
      absl::StrCat(Quoted(text), " is not a whole number from 0 to 2^64-1"));
}

absl::StatusOr<int> ParseRestarts(absl::string_view text) {
  const absl::StatusOr<std::int64_t> count = ParseInteger(text, 0, std::numeric_limits<int>::max());
  if (!count.ok()) return count.status();
  return static_cast<int>(*count);
}

int Run(const Arguments& arguments) {
  launch::RunOptions options = arguments.options;
  launch::DrillOptions& drill = options.drill;
  if (drill.kind == launch::DrillKind::kNone &&
      (arguments.drill_interval || arguments.drill_seed)) {
    return ExitStatus(absl::InvalidArgumentError(
        "--drill-interval and --drill-seed need --drill kill or --drill stop"));
  }
  drill.interval = arguments.drill_interval.value_or(drill.interval);
  drill.seed = arguments.drill_seed.value_or(RandomId() % 1'000'000);  // Short enough to retype.
  const absl::StatusOr<int> status = launch::RunJob(options);
  return status.ok() ? *status : ExitStatus(status.status());
}

}  // namespace

Command RunCommand() {
  const auto arguments = std::make_shared<Arguments>();
  launch::RunOptions& options = arguments->options;
  std::vector<Flag> flags = {
      Required(IntFlag("-n,--workers", "N", "How many workers to start",
                       options.quorum.expected_replicas, 1, launch::kMaxWorkers)),
      IntFlag("--ranks-per-replica", "R",
              "How many workers share one copy of the state (default 1)", options.ranks_per_replica,
              1, launch::kMaxWorkers),
      ParsedFlag("--max-restarts", "K", "The most restarts of any one worker, in total",
                 options.max_restarts, ParseRestarts)};
  AddQuorumFlags(flags, options.quorum);
  flags.push_back(DurationFlag("--grace-period", "How long workers have to exit when told to",
                               options.grace_period));
  flags.push_back(ParsedFlag("--drill", "kill|stop", "Rehearse failures, with SIGKILL or SIGSTOP",
                             options.drill.kind, ParseDrillKind));
  flags.push_back(
      ParsedFlag("--drill-interval", "D",
                 "Time between victims (default " + HumanDuration(options.drill.interval) + ")",
                 arguments->drill_interval, ParseDuration));
  flags.push_back(ParsedFlag("--drill-seed", "S", "Fixes the order of victims (default random)",
                             arguments->drill_seed, ParseSeed));
  return {.name = "run",
          .summary = "Start workers on this host, and restart those that die or hang",
          .footer = kFooter,
          .flags = std::move(flags),
          .program = &options.command,
          .run = [arguments] { return Run(*arguments); }};
}

}  // namespace muster::cli
