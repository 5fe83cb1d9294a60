#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <absl/status/status.h>
#include <absl/time/time.h>

#include "protocol/quorum/messages.h"

namespace muster {

// The error of a replica whose state is not the one that the job finished on.
absl::Status JobFinishedError(std::int64_t final_step);
bool IsJobFinishedError(const absl::Status& status);

// A member's side of the step protocol. It has no socket, thread or clock. Not thread-safe.
//
// Two parties drive it. The *session* keeps a connection to the coordinator. The *loop* is the
// thread that trains: it owns the links, and keeps them open exactly while quorum() is not null.
class MemberMachine {
 public:
  struct Options {
    ReplicaId replica = {};
    Incarnation incarnation = {};
    LaunchId launch = {};
    int world_size = 1;
    int ranks_per_replica = 1;
    std::int64_t initial_step = 0;
    absl::Duration connect_timeout = absl::InfiniteDuration();
    absl::Duration quorum_timeout = absl::InfiniteDuration();
    std::string name;
    std::string host;
    int stage = 0;
    bool has_folder = false;  // For checkpoints.
    bool compares = false;    // It hashes its state.
    absl::Duration longest_heartbeat_interval = absl::InfiniteDuration();
  };

  // What has piled up for the session to do.
  struct Outbox {
    std::vector<MemberMessage> send;
    bool reconnect = false;  // The coordinator has gone quiet on this connection.
  };

  enum class Directive : std::uint8_t {
    kWait,   // Until the session has brought news.
    kEnter,  // Link up with quorum(), heal or serve, then call Entered() or Fail().
    kStep,   // Run step version()->step, then call Prepare() or Fail().
    kHash,   // Hash the state, then call Hashed().
    kSave,   // See to it that the state has a checkpoint, then call Saved().
    kLoad,   // Read what request() says, then call Loaded().
    kEnd,    // end_status() says how.
  };

  enum class Outcome : std::uint8_t { kPending, kApply, kSkip, kRedo };

  // A member's yes. The tally has the "or" of all flags. There is no no: a member that cannot vote
  // yes closes its links.
  struct Vote {
    bool change = false;
    bool skip = false;
    bool stop = false;
    std::int64_t feed_serial = 0;  // Of its last FeedRequest. The tally has the least.
  };

  MemberMachine(absl::Time now, const Options& options);

  // The session.
  void Connected(absl::Time now);
  // `why` is shown if no coordinator is ever reached.
  void Disconnected(const absl::Status& why);
  void Receive(absl::Time now, const CoordinatorMessage& message);
  void Tick(absl::Time now);
  absl::Time wake_at() const;
  Outbox TakeOutbox();
  const absl::Status& disconnection() const { return disconnection_; }
  bool registered() const { return admission_ != 0; }
  absl::Duration heartbeat_timeout() const { return heartbeat_timeout_; }
  // When a member was last known to be at work. Until then, no wait for it counts.
  absl::Time members_busy_at() const { return members_busy_at_; }

  // The loop, before its first Advance().
  void set_address(std::string address);
  // The state has come from a checkpoint. Empty: the member has no usable one, and must heal.
  void SetVersion(const std::optional<Version>& version);

  // The loop of a new process, before its first Advance(). With no `addresses`, it only asks
  // whether the job is running. A learner has no version, and calls Advance() once it has caught
  // up.
  void AskToFollow(absl::Time now, std::vector<std::string> addresses);
  const std::optional<FollowAnswer>& follow_answer() const { return follow_answer_; }
  // It has been given sources, and nothing has come up since for which it must stop.
  bool may_follow() const;
  std::uint64_t ticket() const { return TicketOf(options_.incarnation, follow_number_); }
  void NoteFollowed(std::int64_t step) { followed_step_ = step; }
  void StopFollowing(std::string why = "");

  // The loop, at kStep: the feeds that are to start from this state.
  std::vector<Feed> TakeFeeds() { return std::exchange(due_feeds_, {}); }

  // For the coordinator's reports.
  void NoteCost(std::int64_t cost) { cost_ = cost; }
  void NoteCheckpoint(std::int64_t step, absl::Time written);
  void ReportStack(StackReport report);

  // The loop, between steps: the state is version()'s, with every committed update applied.
  Directive Advance(absl::Time now, std::int64_t total_steps);
  const Request& request() const { return *request_; }
  void Hashed(std::uint64_t hash) { hash_ = hash; }
  void Saved(const absl::Status& result);
  void Loaded();  // After SetVersion(), if the state has changed.
  // Ends the job for all, on this state or the first later one that they hold.
  void Stop(absl::Time now);
  // The coordinator may have yet to get what was sent at `time`.
  bool awaits_ack(absl::Time time) const { return connected_ && last_acked_ < time; }
  // At once, so the others may have to redo a step. In an irreversible one, it gives the state up.
  void RequestLeave(Departure departure = Departure::kAsked);

  // At any time. A member of a quorum asks for a change in its next vote, and starts leaving when
  // that quorum ends, so that no step is redone. Any other starts now.
  void LeaveAfterStep();
  bool leaving() const { return leaving_; }
  Departure departure() const { return departure_; }
  // The same, when a signal is about to end the process. If that is so for all the holders of the
  // state, or there is nobody to ask, must_leave_now() says that the loop should not finish its
  // step.
  void Terminate(absl::Time now);
  bool must_leave_now() const {
    return terminating_ && !mid_step_ && (must_leave_now_ || !connected_);
  }

  // How it ended, if end_status() is OK. Unless it has finished, it has left.
  bool finished() const { return finished_; }  // The state is the job's final one.
  bool others_have_state() const { return released_ && released_->others_have_state; }
  // It left with the job's newest state, which no other replica is known to have.
  bool last_holder() const;

  // The loop, entering a quorum. From BeginHeal() until Healed() the member has no version.
  bool heals() const { return heals_; }
  bool must_heal() const { return phase_ == Phase::kAnnounced && heals_; }  // At its next kEnter.
  void BeginHeal();
  void CancelHeal();  // Before anything was overwritten.
  void Healed(absl::Time now, HealReport report);
  void Entered();

  // The loop, in a step. Until that commits, the state is of no version, so it is never hashed,
  // saved or sent. The member goes on in any quorum that can finish the step, or else it ends.
  void MarkIrreversible() { mid_step_ = true; }
  bool mid_step() const { return mid_step_; }

  // The loop, ending a step. Empty if the member may not vote, and has left the quorum.
  std::optional<Vote> Prepare(absl::Time now, bool skip, bool stop = false);
  void HeardAllVotes(absl::Time now, const Vote& tally);
  // Between steps or on entering, after Hashed(): another member has another hash.
  void FoundDifference(std::string where);
  bool suspect() const { return suspect_; }
  // Leaves the quorum. If the member is prepared, outcome() stays pending until the next one.
  void Fail(absl::Time now, Fault fault);
  Outcome outcome() const { return outcome_; }

  // Gives up the state, and ends with `error`.
  void Abandon(absl::Status error);

  // Whether the program's own code is running, for the coordinator's step timeout.
  void set_in_program(absl::Time now, bool in_program);

  const std::shared_ptr<const Quorum>& quorum() const { return quorum_; }
  int position() const { return position_; }  // Among the members.
  // If there is one, quorum() has no members, and the loop must get their list from the source.
  const std::optional<RelayParent>& relay_parent() const { return relay_parent_; }
  // Set when the loop must break off whatever it is doing on the links.
  const std::optional<std::string>& interruption() const { return interruption_; }
  const std::optional<Version>& version() const { return version_; }
  bool ended() const { return phase_ == Phase::kEnded; }
  const absl::Status& end_status() const { return end_status_; }

 private:
  enum class Phase : std::uint8_t { kIdle, kJoining, kAnnounced, kEntering, kInQuorum, kEnded };

  void Handle(absl::Time now, const RegisterResponse& register_response);
  void Handle(absl::Time now, const HeartbeatAck& ack);
  void Handle(absl::Time now, const Announcement& announcement);
  void Handle(absl::Time now, const ChangeWanted& change);
  void Handle(absl::Time now, const Abort& abort);
  void Handle(absl::Time now, const WaitNotice& notice);
  void Handle(absl::Time now, const Finish& finish);
  void Handle(absl::Time now, const Released& released);
  void Handle(absl::Time now, const Refusal& refusal);
  void Handle(absl::Time /*now*/, const LookupResponse& /*response*/) {
  }  // For a replica's other shards.
  void Handle(absl::Time now, const DrainNotice& drain_notice);
  void Handle(absl::Time now, const Request& request);
  void Handle(absl::Time now, const FollowAnswer& answer);
  void Handle(absl::Time now, const FeedRequest& request);
  void Handle(absl::Time /*now*/, const StackRequest& /*request*/) {}  // For the session.

  void HangUp(const absl::Status& why);
  void LeaveQuorum(std::optional<Fault> fault);
  std::optional<Directive> WorkBeforeJoining();
  void StartJoining(absl::Time now);
  void SendFirstShardAddress();
  void SendJoin();
  void SendHeartbeat(absl::Time now);
  void Resolve(const Version& base);
  void Commit(const Version& version);
  void End(absl::Status status);
  bool awaits_answer() const {
    return phase_ == Phase::kJoining || (follow_request_ && !follow_answer_ && !ended());
  }
  bool HasLease(absl::Time now) const;
  bool at_end() const {
    return version_->step >= std::min(total_steps_, stop_step_.value_or(total_steps_));
  }
  bool can_hash() const {
    return options_.compares && has_peers_ && version_ && !hash_ && !mid_step_;
  }
  absl::Duration heartbeat_interval() const;

  Options options_;
  std::string address_;
  Outbox outbox_;

  // The session. Until the RegisterResponse, the timeout allows for a coordinator that is being
  // mobbed.
  bool connected_ = false;
  bool hung_up_ = false;
  absl::Status disconnection_;
  std::uint64_t admission_ = 0;
  absl::Duration heartbeat_timeout_ = absl::Seconds(20);
  absl::Duration lease_ = absl::InfiniteDuration();
  absl::Time last_acked_ = absl::InfinitePast();
  absl::Time last_received_;
  absl::Time next_heartbeat_;
  absl::Time connect_deadline_;
  absl::Time members_busy_at_ = absl::InfinitePast();

  // The loop.
  Phase phase_ = Phase::kIdle;
  std::optional<Version> version_;
  std::optional<std::uint64_t> hash_;  // These three are of that version.
  bool suspect_ = false;
  std::optional<absl::Status> saved_;
  std::optional<Version> before_heal_;
  std::optional<Version> prepared_;
  Outcome outcome_ = Outcome::kRedo;
  std::int64_t total_steps_ = 0;
  std::optional<std::int64_t> stop_step_;
  bool prepared_to_stop_ = false;
  bool mid_step_ = false;
  bool leave_wanted_ = false;
  bool leaving_ = false;
  Departure departure_ = Departure::kAsked;
  bool terminating_ = false;
  bool must_leave_now_ = false;
  bool finished_ = false;
  std::optional<Released> released_;
  bool in_program_ = false;
  std::uint64_t calls_ = 0;
  absl::Status end_status_;

  // Time in the program's own code.
  absl::Time last_call_;
  absl::Duration own_time_in_step_;
  absl::Duration own_time_in_commits_;  // Those since the last heartbeat.
  std::int64_t unreported_commits_ = 0;
  absl::Duration own_time_per_step_;

  // Joining.
  std::uint64_t join_number_ = 0;
  absl::Time join_deadline_;
  std::optional<Fault> fault_;
  std::string wait_notice_;
  std::optional<Request> request_;
  QuorumId reloaded_ = {};
  bool sought_final_ = false;

  // Following, and feeding those that follow.
  std::uint64_t follow_number_ = 0;
  std::optional<FollowRequest> follow_request_;
  std::optional<FollowAnswer> follow_answer_;
  std::int64_t followed_step_ = 0;
  std::string unfollowed_;
  FeedRequest feed_request_;
  std::vector<std::uint64_t> fed_tickets_;
  std::vector<Feed> due_feeds_;

  std::int64_t cost_ = Shares::kUsualCost;
  std::optional<std::int64_t> checkpoint_step_;
  absl::Time checkpoint_written_;

  // The quorum.
  std::shared_ptr<const Quorum> quorum_;
  std::optional<QuorumHeader> last_quorum_;
  std::optional<RelayParent> relay_parent_;
  int position_ = 0;
  bool heals_ = false;
  bool has_peers_ = false;  // Or has had.
  bool change_wanted_ = false;
  bool change_agreed_ = false;
  std::optional<std::string> interruption_;
};

}  // namespace muster
