#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "base/limits.h"
#include "cli/command.h"
#include "protocol/quorum/options.h"

namespace muster::cli {

// Has `flag` refuse to follow one that has set `rival_seen`.
inline Flag SizeFlag(Flag flag, const std::shared_ptr<bool>& seen,
                     const std::shared_ptr<bool>& rival_seen) {
  flag.read = [seen, rival_seen, read = std::move(flag.read)](absl::string_view text) {
    *seen = true;
    return *rival_seen ? absl::InvalidArgumentError(
                             "--fixed-size stands for both --min-replicas and --max-replicas, so "
                             "give either it or those")
                       : read(text);
  };
  return flag;
}

inline void AddSizeFlags(std::vector<Flag>& flags, QuorumOptions& options) {
  Flag min = IntFlag("--min-replicas", "M", "Train only with at least this many (default 1)",
                     options.min_replicas, 1, kMaxRanks);
  Flag max = IntFlag("--max-replicas", "M", "Keep any more than this many as hot spares",
                     options.max_replicas, 1, kMaxRanks);
  Flag both = {.names = "--fixed-size",
               .value_name = "M",
               .help = "Short for --min-replicas M --max-replicas M",
               .read = [first = min.read, second = max.read](absl::string_view text) {
                 const absl::Status status = first(text);
                 return status.ok() ? second(text) : status;
               }};
  const auto ranged = std::make_shared<bool>();
  const auto fixed = std::make_shared<bool>();
  flags.push_back(SizeFlag(std::move(min), ranged, fixed));
  flags.push_back(SizeFlag(std::move(max), ranged, fixed));
  flags.push_back(SizeFlag(std::move(both), fixed, ranged));
  flags.push_back(SwitchFlag("--shrink-only", "Let no new process in after the first quorum",
                             options.shrink_only));
}

// The flags that `run` and `serve` share.
inline void AddQuorumFlags(std::vector<Flag>& flags, QuorumOptions& options) {
  AddSizeFlags(flags, options);
  flags.push_back(DurationFlag("--heartbeat-timeout", "Give up on a frozen worker after this",
                               options.heartbeat_timeout));
  flags.push_back(DurationFlag("--join-timeout", "Form a quorum without a late member after this",
                               options.join_timeout));
  flags.push_back(DurationFlag("--step-timeout", "Give up on a worker stuck in one step after this",
                               options.step_timeout));
  flags.push_back(DurationFlag("--rollback-after",
                               "Give up on the last holders of the state after this",
                               options.rollback_after));
}

}  // namespace muster::cli
