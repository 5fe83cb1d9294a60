#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <absl/container/btree_map.h>
#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "base/failure_detector.h"
#include "protocol/quorum/events.h"
#include "protocol/quorum/formation.h"
#include "protocol/quorum/last_quorum.h"
#include "protocol/quorum/learners.h"
#include "protocol/quorum/livelock_guard.h"
#include "protocol/quorum/messages.h"
#include "protocol/quorum/options.h"
#include "protocol/quorum/replica_table.h"
#include "protocol/quorum/shard_lookups.h"
#include "protocol/quorum/state_holders.h"

namespace muster {

// What the caller must do next, in the order of the fields. The machine does none of it.
struct Effects {
  std::optional<DurableState> persist;  // If this cannot be stored, nothing may be sent.
  std::vector<Event> events;
  std::vector<std::pair<ConnectionId, CoordinatorMessage>> send;
  std::vector<ConnectionId> close;
  absl::Time wake_at;  // When Tick() is next due.
};

// The coordinator's side of the step protocol, for one stage. It has no socket, thread or clock, so
// equal inputs give equal effects. Not thread-safe. `now` must never decrease.
class QuorumMachine {
 public:
  // `origin` must differ for each run of a coordinator. `stored` is the last Effects::persist.
  static absl::StatusOr<QuorumMachine> Create(absl::Time now, const QuorumOptions& options,
                                              std::uint64_t origin,
                                              const std::optional<DurableState>& stored);

  // The machine of a later stage, which starts from what this one knows of the replicas.
  QuorumMachine ForStage(absl::Time now, int stage) const;
  // Quorum ids go on rising from stage to stage.
  void NoteQuorum(QuorumId id) { highest_id_ = std::max(highest_id_, id); }
  // For the failure of another stage.
  [[nodiscard]] Effects Fail(absl::Time now, const absl::Status& error);

  [[nodiscard]] Effects Receive(absl::Time now, ConnectionId from, const MemberMessage& message);
  [[nodiscard]] Effects Disconnected(absl::Time now, ConnectionId connection);
  [[nodiscard]] Effects ConfirmExit(absl::Time now, ReplicaId replica, LaunchId launch,
                                    bool restarting);
  // Before that, if its exit is to make the job wait for a successor rather than fail.
  void Vacate(ReplicaId replica) { replica_table_.Vacate(replica); }
  // Before the first quorum: another run begins, whose replicas are all to be waited for.
  void ForgetExits() { replica_table_.ForgetExits(); }
  // Tells those of the replicas that are running to leave after their next step.
  [[nodiscard]] Effects Drain(absl::Time now, const std::vector<ReplicaId>& replicas);
  // Asks their supervisors to start them anew.
  [[nodiscard]] Effects Restart(absl::Time now, const std::vector<ReplicaId>& replicas);
  // Asks them where their programs are. status() has the answers for a while.
  [[nodiscard]] Effects AskForStacks(absl::Time now, const std::vector<ReplicaId>& replicas);
  [[nodiscard]] Effects Tick(absl::Time now);
  // When the last Effects::persist had been written. A slow disk then spaces out the decisions.
  void NoteStored(absl::Time now);

  JobStatus status() const;
  // Of `count` ranks alone, and without `waiting` or spares. Its cost does not grow with the job.
  JobStatus status(ReplicaId first, int count) const;

  std::int64_t step() const { return newest_step_; }
  bool started() const { return last_quorum_.has_value(); }
  bool in_progress() const { return total_steps_ && !final_version_; }
  bool finished() const { return final_version_.has_value(); }
  bool idle() const { return ended() && connections_.empty() && lookups_.all().empty(); }
  const absl::Status& failure() const { return failure_; }
  QuorumId highest_id() const { return std::max(highest_id_, last_id()); }
  std::uint64_t run() const {
    return last_quorum_ && last_quorum_->header.run != 0 ? last_quorum_->header.run : run_;
  }
  const ReplicaTable& replica_table() const { return replica_table_; }

 private:
  static constexpr absl::Duration kStacksKept = absl::Seconds(10);

  // What has happened to the last quorum since it formed.
  struct Round {
    std::optional<std::string> broken;
    bool change_wanted = false;
    bool all_have_state = false;
    std::optional<absl::Time> first_join;  // Of one of its own members.
  };

  QuorumMachine(absl::Time now, const QuorumOptions& options, std::uint64_t origin);

  void Begin(absl::Time now);
  Effects End();

  // Who is let in.
  void Register(ConnectionId from, const RegisterRequest& registration);
  absl::Status CheckAdmissible(const RegisterRequest& registration) const;
  absl::Status CheckSettings(const RegisterRequest& registration) const;
  absl::Status CheckNoOutsider(const RegisterRequest& registration) const;
  static absl::Status OutsiderError(ReplicaId replica);
  void RefuseOutsiders();
  void CatchUp(ReplicaId replica, const ReplicaRecord& process);
  void LearnLastQuorum(const RegisterRequest& registration, const ReplicaRecord& process);
  bool AcceptTotalSteps(ReplicaId replica, ReplicaRecord& process, const Join& join);

  // Replicas of several ranks.
  absl::Status CheckFirstRank(ReplicaId first_rank, int ranks) const;
  absl::Status CheckLookup(const LookupRequest& lookup) const;
  void HandleLookup(ConnectionId from, const LookupRequest& lookup);
  void Handle(ReplicaId replica, ReplicaRecord& process, const LookupRequest& lookup);
  void Handle(ReplicaId replica, ReplicaRecord& process,
              const FirstShardAddress& first_shard_address);
  void AnswerLookup(ConnectionId asker, const ReplicaRecord& first_shard);
  void RecheckLookups();

  void Handle(ReplicaId replica, ReplicaRecord& process, const RegisterRequest& registration);
  void Handle(ReplicaId replica, ReplicaRecord& process, const Heartbeat& heartbeat);
  void Handle(ReplicaId replica, ReplicaRecord& process, const Join& join);
  void Handle(ReplicaId replica, ReplicaRecord& process, const HealReport& report);
  void Handle(ReplicaId replica, ReplicaRecord& process, const Goodbye& goodbye);
  void Handle(ReplicaId replica, ReplicaRecord& process, const FollowRequest& request);
  void Handle(ReplicaId replica, ReplicaRecord& process, const StackReport& report);
  void NoteVersion(ReplicaId replica, const ReplicaRecord& process);
  void NoteMemberJoined(ReplicaId replica, QuorumMember& member, const Join& join);

  // Learners.
  void RequestFeeds();
  void SendAnswers(const Learners::Answers& answers);

  // Who is unresponsive, and what is reported of it.
  void Sweep();
  void EvictUnresponsive();
  void DrainIfAllTerminate();
  void ReportWaiting();
  std::string DescribeDelay();  // It marks those that are stuck.
  ReplicaStatus StatusOf(ReplicaId replica, const ReplicaRecord& process) const;
  bool Holds(ReplicaId replica, const ReplicaRecord& process) const;
  std::optional<std::pair<ReplicaId, ReplicaId>> FindHolders() const;  // The first and the last.

  // What is done about the joins.
  void EvaluateAfter(ReplicaId changed);
  void EvaluateSoon();
  void Evaluate();
  DecisionInput decision_input() const;
  // Each returns whether there may be more to decide.
  bool Apply(decision::Wait wait);
  bool Apply(const decision::Form& form);
  bool Apply(const decision::Finalize& finalize);
  bool Apply(const decision::Release& release);
  bool Apply(const decision::Fail& fail);
  bool Apply(const decision::Stop& stop);
  bool Apply(const decision::Ask& ask);
  bool Apply(const decision::DiscardStates& discard);
  void Announce(const decision::Form& form);
  void AnswerJoins(const std::shared_ptr<const Quorum>& quorum);

  void WantChange();
  void Break(const std::string& reason);
  void MarkGone(ReplicaId replica, ReplicaRecord& process, const std::string& reason);
  void AnswerAfterFinish(ReplicaRecord& process);
  void Ask(ReplicaRecord& process, Request request);
  void Send(const ReplicaRecord& process, CoordinatorMessage message);
  void SendToMembers(const CoordinatorMessage& message);
  void Refuse(ReplicaRecord& process, const absl::Status& error);
  void RefuseConnection(ConnectionId connection, const absl::Status& error);  // One with no member.
  void Detach(ReplicaRecord& process);
  void Persist();
  bool large() const { return std::ssize(replica_table_.processes()) > options_.largest_small_job; }
  QuorumId last_id() const { return last_quorum_ ? last_quorum_->header.id : QuorumId{}; }
  bool ended() const { return final_version_ || !failure_.ok(); }

  QuorumOptions options_;
  std::uint64_t origin_;
  std::uint64_t run_;
  int stage_ = 0;
  QuorumId highest_id_ = {};
  ReplicaTable replica_table_;
  LivelockGuard guard_;
  absl::btree_map<ConnectionId, ReplicaId> connections_;
  ShardLookups lookups_;
  Learners learners_;

  std::optional<LastQuorum> last_quorum_;
  bool last_quorum_known_ = false;
  int reported_ = 0;  // Expected replicas heard from, until the last quorum is known.
  Round round_;
  mutable StateHolders holders_;
  std::optional<Version> final_version_;
  std::optional<std::uint64_t> final_hash_;
  absl::Status failure_;

  std::optional<std::int64_t> total_steps_;
  std::optional<std::int64_t> stop_step_;
  std::int64_t newest_step_ = 0;
  int transfer_quorums_ = 0;
  std::optional<std::int64_t> checkpoint_step_;
  absl::Time checkpoint_written_;
  absl::Time stacks_asked_at_ = absl::InfinitePast();
  bool world_size_questioned_ = false;

  decision::Wait wait_;
  bool decision_wanted_ = false;
  bool death_unchecked_ = false;
  absl::Time next_decision_ = absl::InfinitePast();
  std::optional<absl::Time> waiting_since_;
  std::string notice_;  // The reason for waiting that was last reported.

  FailureDetector detector_;
  absl::Time started_;
  absl::Time now_;
  absl::Time next_sweep_;
  absl::Time last_busy_ = absl::InfinitePast();  // Of any member of the last quorum.
  Effects effects_;
};

}  // namespace muster
