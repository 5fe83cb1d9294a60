#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <absl/container/btree_map.h>
#include <absl/container/btree_set.h>

#include "protocol/store/calls.h"
#include "protocol/store/missing_tracker.h"
#include "protocol/store/options.h"
#include "protocol/store/outbox.h"
#include "protocol/store/rank_set.h"

namespace muster::store {

// Each rank's life: registration, heartbeats, failure, replacement and shutdown.
class Membership {
 public:
  // A process that has stopped being a connected rank.
  struct Departure {
    int rank = 0;
    std::string reason;  // "rank 3 shut down"
  };

  explicit Membership(const Options& options);

  // Aborted: the caller's incarnation has been replaced.
  absl::Status CheckNotReplaced(const Caller& caller) const;
  // Aborted: it has been given up on.
  absl::Status CheckNotFailed(const Caller& caller) const;
  // Fails unless the caller is a connected rank.
  absl::Status CheckConnected(const Caller& caller) const;

  void Apply(absl::Time now, CallId call, const Caller& caller, const Register& request,
             Outbox& outbox);
  void Apply(absl::Time now, CallId call, const Caller& caller, const Heartbeat& request,
             Outbox& outbox);
  void Apply(absl::Time now, CallId call, const Caller& caller, const PollForError& request,
             Outbox& outbox);
  void Apply(absl::Time now, CallId call, const Caller& caller, const Shutdown& request,
             Outbox& outbox);
  void Apply(absl::Time now, CallId call, const Caller& caller, const Watch& request,
             Outbox& outbox);
  bool Abandon(CallId call);
  std::optional<MissingRanks> MissingFrom(CallId call);  // Empty if the call is not waiting here.
  void Lost(absl::Time now, const Caller& caller, absl::Duration grace);
  // The processes of these ranks have come to the step loop, or to its end.
  void NotePhase(int first, int size, Phase phase);

  void Expire(absl::Time now, Outbox& outbox);
  absl::Time next_deadline() const;
  // For a time in which the service itself did not run.
  void PostponeHeartbeats(absl::Duration by);

  // Answers the watchers if anything has changed, and returns who has departed since the last call.
  std::vector<Departure> Publish(Outbox& outbox);

  // What outlives a restart. Restored ranks have a heartbeat timeout from
  // `now` to come back.
  void Restore(absl::Time now, const Record& record);
  void Snapshot(Record& record) const;
  // Fences every process, so that a new set of them can start.
  void Reset(const absl::Status& why, Outbox& outbox);

  bool started() const { return started_; }
  int connected() const { return connected_; }
  int failed() const { return static_cast<int>(failed_.size()); }
  int count() const { return static_cast<int>(ranks_.size()); }
  const RankInfo& rank(int id) const { return ranks_[id].info; }
  // Counts the restarts. A rank's is the count with which its present process came.
  std::uint64_t generation() const { return generation_; }
  std::uint64_t generation(int id) const { return ranks_[id].generation; }
  Phase phase() const { return phase_; }
  int stages_begun(int id) const { return ranks_[id].stages_begun; }  // By its present process.
  // Why one of `ranks` can come to no barrier, unless a new process takes its place.
  std::optional<std::string> WhyNotAll(const RankSet& ranks) const;
  std::int64_t version() const { return version_; }
  void Summarize(Summary& summary) const;

 private:
  // The calls that a rank may have waiting, one of each.
  using Slot = std::optional<CallId>;
  struct Rank {
    RankInfo info;
    absl::Duration heartbeat_timeout;
    absl::Time deadline = absl::InfiniteFuture();
    bool lost = false;
    std::uint64_t generation = 0;
    int stages_begun = 0;
    Slot registration;
    Slot poll;
    Slot shutdown;
  };
  struct Parked {
    int rank;
    Slot Rank::* slot;
  };

  void Resize(int count);
  absl::Status CheckId(int rank) const;
  absl::Status CheckCount(const Caller& caller, const Register& request);
  void AwaitStart(absl::Time now, CallId call, Rank& rank, Outbox& outbox);
  void Replace(Rank& rank, Incarnation incarnation, Outbox& outbox);
  void Connect(absl::Time now, Rank& rank);
  void Disconnect(Rank& rank, Outbox& outbox);
  void Fail(Rank& rank, const absl::Status& error, Outbox& outbox);
  void Broadcast(const absl::Status& error, Outbox& outbox);
  void SetState(Rank& rank, RankState state);
  void SetDeadline(Rank& rank, absl::Time deadline);

  void Park(CallId call, Rank& rank, Slot Rank::* slot);
  void Answer(Rank& rank, Slot Rank::* slot, const absl::Status& status, Outbox& outbox);
  void AnswerAll(Slot Rank::* slot, const absl::Status& status, Outbox& outbox);
  std::optional<MissingTracker>* TrackerOf(Slot Rank::* slot);  // Null for a poll.
  std::string Missing(Slot Rank::* slot) const;
  void Fence(Incarnation incarnation);
  static Record::Rank RecordOf(const Rank& rank);
  void RecordChanges(Record& record);
  Reply RankList();

  Options options_;
  std::vector<Rank> ranks_;
  absl::btree_map<CallId, Parked> parked_;
  absl::btree_set<std::pair<absl::Time, int>> deadlines_;
  absl::btree_set<int> failed_;
  absl::btree_set<int> leaving_;  // Those whose last call is waiting.
  int connected_ = 0;
  absl::Status failure_;
  std::uint64_t generation_ = 0;
  Phase phase_;

  bool started_ = false;
  int registering_ = 0;
  std::optional<MissingTracker> not_registering_;
  absl::Time registration_deadline_ = absl::InfiniteFuture();
  absl::Time next_reminder_ = absl::InfiniteFuture();
  std::string last_reminder_;

  int shutting_down_ = 0;
  std::optional<MissingTracker> not_shutting_down_;
  absl::Time shutdown_deadline_ = absl::InfiniteFuture();

  absl::btree_set<Incarnation> replaced_;
  std::deque<Incarnation> replaced_order_;

  std::int64_t version_ = 0;
  absl::btree_map<CallId, std::int64_t> watchers_;         // With the version that each has seen.
  std::shared_ptr<const std::vector<RankInfo>> snapshot_;  // Null after a change.
  std::vector<Departure> departures_;
  absl::btree_set<int> changed_;  // Since the last Publish().
  absl::Status recorded_failure_;
};

}  // namespace muster::store
