#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "protocol/quorum/recovery_plan.h"
#include "rpc/client/member_session.h"
#include "worker/replica/all_shards.h"
#include "worker/replica/shard_messages.h"

namespace muster {

// Takes a new replica along rule 10, on its first rank: it fetches the state while the members
// train, has the program warm up and replay their steps, and joins once it has caught up.
// An error that is returned ends the replica.
class Follower {
 public:
  struct Context {
    AllShards shards;
    MemberSession& session;
    std::vector<std::string> addresses;  // Of the replica's ranks. None if it is only to ask.
    std::int64_t total_steps = 0;
    std::uint64_t& round;  // As in shard::Enter.
    std::function<bool()> wants_to_leave;
  };

  explicit Follower(Context context) : context_(std::move(context)) {}

  // Returns whether members have the job's state, so that no checkpoint need be read.
  absl::StatusOr<bool> Ask();

  // The program's next attempt. Empty when it is the machine's turn: this replica has been
  // announced as a member, has got to `until`, or has stopped following.
  absl::StatusOr<std::optional<shard::BeginStep>> Next(std::optional<std::int64_t> until);
  // In a warm-up: joins before the members have ended that step, to have a share in their next.
  absl::Status JoinWhileWaiting();
  bool in_attempt() const { return attempt_.has_value(); }
  absl::StatusOr<MemberMachine::Outcome> EndAttempt(const shard::Call& call);

  Following progress() const { return {step_, following_}; }
  const HealReport& report() const { return report_; }
  absl::Status Stop(std::string why = "");

 private:
  absl::Status Fetch();
  absl::Status Retry(const absl::Status& cause);
  std::optional<std::int64_t> Join();
  absl::StatusOr<bool> HasTurnCome();
  absl::Status CheckProgress(std::int64_t committed);

  Context context_;
  bool following_ = false;
  bool is_fed_ = false;
  bool is_warm_ = false;
  bool replays_ = false;
  bool has_joined_ = false;
  int tries_ = 0;
  std::optional<std::int64_t> step_;
  std::optional<shard::Followed> attempt_;  // Open in the program.
  shard::Followed first_;
  HealReport report_;
  std::int64_t committed_ = 0;  // By the members, as far as is known.
  std::optional<absl::Time> announced_at_;

  // It replays in passes, each to where the members were when it began.
  std::int64_t pass_end_ = 0;
  std::int64_t pass_steps_ = 0;
  int slow_passes_ = 0;
};

}  // namespace muster
