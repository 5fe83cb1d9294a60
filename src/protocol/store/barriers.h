#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <absl/container/btree_map.h>
#include <absl/container/btree_set.h>

#include "protocol/store/calls.h"
#include "protocol/store/held_calls.h"
#include "protocol/store/membership.h"
#include "protocol/store/missing_tracker.h"
#include "protocol/store/options.h"
#include "protocol/store/outbox.h"
#include "protocol/store/rank_set.h"

namespace muster::store {

// Each id names a series of rounds among the same ranks.
//
// A restarted process counts its rounds from zero, whether it starts from the top or resumes in the
// middle. So it is refused a name that has passed a round and has had another. If the round that
// passed is the last so far, its call may be for that or for the next. It is then held until the
// others open the next, and is refused, or until they show that they have gone on, and passes.
class Barriers {
 public:
  // A finished barrier is remembered, for latecomers and restarted ranks, until it is the oldest of
  // this many or of this much. The same limits hold for the open ones, whose call is then refused.
  static constexpr std::size_t kMaxCount = 16'384;
  static constexpr std::size_t kMaxBytes = std::size_t{64} << 20U;

  explicit Barriers(bool recoverable) : recoverable_(recoverable) {}

  // The caller is a connected rank.
  void Arrive(absl::Time now, CallId call, int rank, const Barrier& request,
              const Membership& membership, Outbox& outbox);
  absl::Status Cancel(int rank, const CancelBarrier& request, Outbox& outbox);
  bool Abandon(CallId call);
  std::optional<MissingRanks> MissingFrom(CallId call);  // Empty if the call is not waiting here.
  void OnDeparture(const Membership::Departure& departure, Outbox& outbox);

  // The rank waits for others in a call of some other kind.
  void NoteBlocked(CallId call, int rank);
  void NoteUnblocked(CallId call);
  // Call at the end of each event.
  void ReviewHeld(absl::Time now, const Membership& membership, Outbox& outbox);

  void Expire(absl::Time now, Outbox& outbox);
  absl::Time next_deadline() const;
  void Summarize(Summary& summary) const;

  void Restore(const Record& record, int rank_count);
  void Snapshot(Record& record) const;
  void Reset(const absl::Status& why, Outbox& outbox);  // Ends and forgets them all.

 private:
  struct Series {
    std::optional<RankSet> ranks;  // Fixed by the first round that names a valid set.
    std::int64_t counter = 0;
    bool open = false;
    absl::Status result;  // Of this round once it is over, and else of the one before.
    absl::btree_map<std::int64_t, absl::Status> failures;  // The last few rounds that failed.
    std::int64_t known_from = 0;  // Earlier rounds' outcomes are forgotten.
    // When its first round passed: the membership's generation, and the stages that were over.
    std::uint64_t generation = 0;
    int stages_finished = 0;
    absl::Duration timeout;
    absl::Time deadline;
    absl::btree_map<int, CallId> arrived;
    std::optional<MissingTracker> missing;
    std::uint64_t finished_as = 0;  // Its key in `finished_`.
    std::size_t bytes = 0;          // As counted in `open_bytes_` or `finished_bytes_`.
  };
  using Table = std::map<std::string, Series>;  // Its iterators last.
  using Ref = Table::iterator;

  struct Blocked {
    int rank = 0;
    std::uint64_t since = 0;  // As `rounds_finished_` was then.
  };

  static std::int64_t FirstPass(const Series& series);
  static bool IsInDoubt(const Series& series, int rank, const Barrier& request,
                        const Membership& membership);
  std::vector<CallId> Replaying(const Series& series, const HeldCalls::Keys& held,
                                const Membership& membership) const;
  bool NoneCanOpenAnother(const Series& series, const Membership& membership) const;

  static std::optional<Reply> Replay(const Series& series, const Barrier& request);
  bool Opens(const Series* series, const Barrier& request) const;
  void Open(absl::Time now, Ref barrier, const Barrier& request,
            const absl::StatusOr<RankSet>& ranks);
  static absl::Status Check(const Table::value_type& barrier, int rank, std::int64_t counter,
                            const absl::StatusOr<RankSet>& ranks);
  void Withdraw(Ref barrier, int rank, const absl::Status& status, Outbox& outbox);
  void End(Ref barrier, const absl::Status& result, Outbox& outbox);
  void Retire(Ref barrier);
  static Record::Series RecordOf(const Table::value_type& barrier);
  static std::string Missing(const Series& series);

  bool recoverable_;
  Table table_;
  absl::btree_map<CallId, std::pair<Ref, int>> calls_;
  absl::btree_set<std::pair<absl::Time, std::string>> open_;  // By deadline.
  absl::btree_map<std::uint64_t, Ref> finished_;              // Oldest first.
  std::uint64_t rounds_finished_ = 0;
  std::size_t open_bytes_ = 0;
  std::size_t finished_bytes_ = 0;
  bool forgot_any_ = false;

  HeldCalls held_;
  absl::btree_map<CallId, Blocked> blocked_;
  std::optional<std::string> last_failed_;  // The barrier whose round failed last.
  bool review_due_ = false;
  Phase reviewed_phase_;
};

}  // namespace muster::store
