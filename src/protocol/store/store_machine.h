#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include <absl/container/btree_map.h>
#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "base/failure_detector.h"
#include "protocol/store/barriers.h"
#include "protocol/store/calls.h"
#include "protocol/store/dedup_table.h"
#include "protocol/store/key_value_store.h"
#include "protocol/store/live_queries.h"
#include "protocol/store/membership.h"
#include "protocol/store/options.h"
#include "protocol/store/outbox.h"

namespace muster::store {

// Ranks, store and barriers. It has no socket, thread or clock, so equal inputs give equal replies.
// Each call gets one reply, at once or later, unless it is abandoned. Not thread-safe. `now` must
// never decrease.
class StoreMachine {
 public:
  static constexpr std::size_t kMaxPendingCalls = std::size_t{1} << 22U;

  static absl::StatusOr<StoreMachine> Create(const Options& options);

  // `call` must not have been used before.
  [[nodiscard]] Outbox Call(absl::Time now, CallId call, const Caller& caller, Request request,
                            const RequestId& request_id = {});
  [[nodiscard]] Outbox Lost(absl::Time now, const Caller& caller, absl::Duration grace);
  // As in Membership. It tells a barrier of the set-up from one that may come again.
  [[nodiscard]] Outbox NotePhase(absl::Time now, int first, int size, Phase phase);
  [[nodiscard]] Outbox Tick(absl::Time now);
  bool Abandon(CallId call);
  // The same, and says whom the call was waiting for. Empty if it was not waiting.
  std::optional<MissingRanks> Withdraw(CallId call);

  // Forgets the job and its keys, and fences its processes, for a new set of them.
  [[nodiscard]] Outbox Reset(absl::Time now);

  // Before any other call: each record that was stored, in order.
  void Restore(absl::Time now, const Record& record);
  std::vector<Record> Snapshot() const;  // Fewer records that restore the same.

  absl::Time wake_at() const { return wake_at_; }  // When Tick() is next due.
  Summary summary() const;

 private:
  explicit StoreMachine(const Options& options);

  void Dispatch(absl::Time now, CallId call, const Caller& caller, Request request,
                const RequestId& request_id, Outbox& outbox);
  void NoteCaller(const Caller& caller, const Request& request, Outbox& outbox);
  void ForgetJob(bool keys_too, Outbox& outbox);
  template <typename Kind>
  Reply Write(const Caller& caller, const RequestId& request_id, const Kind& write, Outbox& outbox);
  Outbox Settle(absl::Time now, Outbox outbox);
  void RecordAnswers(Outbox& outbox);

  Membership membership_;
  KeyValueStore store_;
  Barriers barriers_;
  LiveQueries live_queries_;
  DedupTable dedup_;
  absl::btree_map<CallId, Record::Receipt>
      with_request_id_;  // The waiting LiveRanks that have a request id.
  bool recoverable_;
  bool awaits_return_ = false;  // The job was restored, and none of its processes has come back.
  std::int64_t reviewed_version_ = 0;
  std::size_t pending_ = 0;
  // Each rank has a timeout of its own, so this has a short one that only finds the pauses.
  FailureDetector detector_{absl::Seconds(1)};
  absl::Time wake_at_ = absl::InfiniteFuture();
};

}  // namespace muster::store
