#include "protocol/quorum/member_machine.h"

#include <algorithm>
#include <utility>
#include <variant>

#include <absl/strings/cord.h>
#include <absl/strings/str_format.h>

#include "base/time.h"

namespace muster {
namespace {

constexpr const char* kJobFinishedPayload = "muster/job-finished";
constexpr int kHeartbeatsPerTimeout = 5;

Fault LeaseFault() {
  return {.reason = "it has not heard from the coordinator for half of --rollback-after"};
}

absl::Status LeftBehindError() {
  return absl::AbortedError(
      "the job has gone on without this worker in the middle of a step, so it must start again");
}

}  // namespace

absl::Status JobFinishedError(std::int64_t final_step) {
  absl::Status error = absl::OutOfRangeError(absl::StrFormat(
      "the job finished at step %d without this replica, so its state is not the result",
      final_step));
  error.SetPayload(kJobFinishedPayload, absl::Cord());
  return error;
}

bool IsJobFinishedError(const absl::Status& status) {
  return status.GetPayload(kJobFinishedPayload).has_value();
}

MemberMachine::MemberMachine(absl::Time now, const Options& options)
    : options_(options),
      connect_deadline_(now + options.connect_timeout),
      version_(Version{.step = options.initial_step, .origin = Raw(options.incarnation)}) {}

void MemberMachine::Connected(absl::Time now) {
  if (ended()) return;
  connected_ = true;
  last_received_ = now;
  outbox_ = {};
  outbox_.send.emplace_back(RegisterRequest{
      options_.replica, options_.incarnation, options_.launch, options_.world_size, admission_,
      last_quorum_, options_.ranks_per_replica, options_.name, options_.host, options_.stage});
  SendHeartbeat(now);
  SendFirstShardAddress();
  if (follow_request_ && phase_ <= Phase::kJoining) outbox_.send.emplace_back(*follow_request_);
  // The last join may have been used for a quorum whose announcement was lost. This renounces it.
  if (phase_ == Phase::kJoining) SendJoin();
}

void MemberMachine::Disconnected(const absl::Status& why) {
  connected_ = false;
  // The end of a connection that this member gave up on says less than the reason why it did.
  if (!std::exchange(hung_up_, false)) disconnection_ = why;
  outbox_ = {};
  // Later on, a stranger on the coordinator's port is no reason to stop training.
  const bool refused = absl::IsUnauthenticated(why) || absl::IsPermissionDenied(why) ||
                       absl::IsFailedPrecondition(why) || absl::IsUnimplemented(why);
  if (refused && !registered()) End(why);
}

void MemberMachine::Receive(absl::Time now, const CoordinatorMessage& message) {
  if (ended() || !connected_) return;
  last_received_ = now;
  std::visit([&](const auto& content) { Handle(now, content); }, message);
}

void MemberMachine::Tick(absl::Time now) {
  if (ended()) return;
  if (connected_ && now >= last_received_ + heartbeat_timeout_) {
    HangUp(absl::UnavailableError("it did not answer for " + HumanDuration(heartbeat_timeout_)));
  }
  if (connected_ && now >= next_heartbeat_) SendHeartbeat(now);

  if (!registered() && now >= connect_deadline_) {
    Abandon(absl::DeadlineExceededError(
        absl::StrFormat("not admitted within %s: %s", HumanDuration(options_.connect_timeout),
                        disconnection_.ok() ? "it does not answer" : disconnection_.message())));
  } else if (awaits_answer() && now >= join_deadline_) {
    const std::string why = connected_ ? wait_notice_
                                       : absl::StrFormat("the coordinator is out of reach: %s",
                                                         disconnection_.message());
    Abandon(absl::DeadlineExceededError(absl::StrFormat("no quorum within %s%s%s",
                                                        HumanDuration(options_.quorum_timeout),
                                                        why.empty() ? "" : ": ", why)));
  }
}

absl::Time MemberMachine::wake_at() const {
  absl::Time wake = absl::InfiniteFuture();
  if (ended()) return wake;
  if (connected_) wake = std::min(next_heartbeat_, last_received_ + heartbeat_timeout_);
  if (!registered()) wake = std::min(wake, connect_deadline_);
  if (awaits_answer()) wake = std::min(wake, join_deadline_);
  return wake;
}

MemberMachine::Outbox MemberMachine::TakeOutbox() { return std::exchange(outbox_, {}); }

void MemberMachine::Handle(absl::Time now, const RegisterResponse& register_response) {
  admission_ = register_response.admission;
  heartbeat_timeout_ = register_response.heartbeat_timeout;
  lease_ = register_response.lease;
  next_heartbeat_ = std::min(next_heartbeat_, now + heartbeat_interval());
}

void MemberMachine::Handle(absl::Time now, const HeartbeatAck& ack) {
  last_acked_ = std::max(last_acked_, ack.sent_at);
  members_busy_at_ = std::max(members_busy_at_, now - ack.idle_for);
  join_deadline_ = std::max(join_deadline_, members_busy_at_ + options_.quorum_timeout);
}

void MemberMachine::Handle(absl::Time /*now*/, const Announcement& announcement) {
  if (phase_ != Phase::kJoining || announcement.join_number != join_number_) return;
  const Quorum& quorum = *announcement.quorum;
  const auto self = std::ranges::find(quorum.members, options_.replica, &Quorum::Member::replica);
  const bool listed = self != quorum.members.end();
  relay_parent_ = announcement.relay_parent;
  heals_ = relay_parent_ ? relay_parent_->heals : listed && self->heals;
  Resolve(quorum.header.base);
  if (mid_step_ && heals_) return Abandon(LeftBehindError());
  if ((!listed && !relay_parent_) || (!heals_ && version_ != quorum.header.base)) {
    Abandon(
        absl::InternalError("the coordinator announced a quorum that does not fit this member"));
    return;
  }
  phase_ = Phase::kAnnounced;
  quorum_ = announcement.quorum;
  last_quorum_ = quorum.header;
  position_ =
      relay_parent_ ? relay_parent_->position : static_cast<int>(self - quorum.members.begin());
  change_wanted_ = quorum.one_step;
  change_agreed_ = quorum.transfer_only;
  has_peers_ |= relay_parent_ || quorum.members.size() > 1;
  KeepEarliest(stop_step_, quorum.header.stop_step);
  suspect_ = false;
  feed_request_ = {};
  reloaded_ = {};  // A coordinator that has lost its record may use that id again.
}

void MemberMachine::Handle(absl::Time /*now*/, const ChangeWanted& change) {
  if (quorum_ && quorum_->header.id == change.quorum) change_wanted_ = true;
}

void MemberMachine::Handle(absl::Time /*now*/, const Abort& abort) {
  if (quorum_ && quorum_->header.id == abort.quorum) interruption_ = abort.reason;
}

void MemberMachine::Handle(absl::Time /*now*/, const WaitNotice& notice) {
  wait_notice_ = notice.reason;
}

void MemberMachine::Handle(absl::Time /*now*/, const Finish& finish) {
  if (phase_ != Phase::kJoining) return;
  Resolve(finish.final_version);
  if (mid_step_) return Abandon(LeftBehindError());
  finished_ = version_ == finish.final_version;
  End(finished_ || leaving_ ? absl::OkStatus() : JobFinishedError(finish.final_version.step));
}

void MemberMachine::Handle(absl::Time /*now*/, const Released& released) {
  if (!leaving_) return;
  if (released.newest) Resolve(*released.newest);
  released_ = released;
  End(absl::OkStatus());
}

void MemberMachine::Handle(absl::Time /*now*/, const DrainNotice& drain_notice) {
  LeaveAfterStep();
  if (!drain_notice.at_once || !terminating_) return;
  must_leave_now_ = true;
  if (must_leave_now() && quorum_) interruption_ = "the job is being stopped";
}

void MemberMachine::Handle(absl::Time /*now*/, const Request& request) {
  if (phase_ != Phase::kJoining || request.join_number != join_number_) return;
  Resolve(request.version);
  if (mid_step_) return Abandon(LeftBehindError());
  phase_ = Phase::kIdle;
  if (request.kind == Request::Kind::kDiscard) {
    SetVersion(std::nullopt);
  } else {
    request_ = request;
  }
}

void MemberMachine::Handle(absl::Time /*now*/, const FollowAnswer& answer) {
  if (!follow_request_ || answer.number != follow_number_) return;
  follow_answer_ = answer;
  follow_request_->sources = answer.sources;
  if (answer.kind != FollowAnswer::Kind::kFollow) StopFollowing(answer.reason);
}

void MemberMachine::Handle(absl::Time /*now*/, const FeedRequest& request) {
  if (!quorum_ || quorum_->header.id != request.quorum) return;
  feed_request_ = request;
  // A restarted coordinator lists the learners again only one by one.
  constexpr std::ptrdiff_t kTicketsKept = 1024;
  fed_tickets_.erase(fed_tickets_.begin(),
                     fed_tickets_.end() - std::min(kTicketsKept, std::ssize(fed_tickets_)));
}

void MemberMachine::AskToFollow(absl::Time now, std::vector<std::string> addresses) {
  follow_request_ = {.number = ++follow_number_, .addresses = std::move(addresses)};
  follow_answer_.reset();
  join_deadline_ = now + options_.quorum_timeout;
  if (connected_) outbox_.send.emplace_back(*follow_request_);
}

bool MemberMachine::may_follow() const {
  return follow_request_ && follow_answer_ && !leaving_ && !request_ && !ended();
}

void MemberMachine::StopFollowing(std::string why) {
  follow_request_.reset();
  if (!why.empty()) unfollowed_ = std::move(why);
}

void MemberMachine::NoteCheckpoint(std::int64_t step, absl::Time written) {
  checkpoint_step_ = step;
  checkpoint_written_ = written;
}

void MemberMachine::ReportStack(StackReport report) {
  if (connected_) outbox_.send.emplace_back(std::move(report));
}

void MemberMachine::Handle(absl::Time /*now*/, const Refusal& refusal) {
  if (absl::IsUnavailable(refusal.error)) {
    HangUp(refusal.error);
  } else {
    End(refusal.error);
  }
}

void MemberMachine::set_address(std::string address) {
  address_ = std::move(address);
  if (connected_) SendFirstShardAddress();
}

void MemberMachine::SetVersion(const std::optional<Version>& version) {
  version_ = version;
  hash_.reset();
  suspect_ = false;
  saved_.reset();
}

void MemberMachine::Saved(const absl::Status& result) {
  saved_ = result;
  request_.reset();
}

void MemberMachine::Loaded() {
  if (request_->kind == Request::Kind::kReload) reloaded_ = request_->quorum;
  sought_final_ |= request_->kind == Request::Kind::kLoadFinal;
  request_.reset();
}

void MemberMachine::Stop(absl::Time now) {
  if (version_) KeepEarliest(stop_step_, version_->step);
  if (connected_) SendHeartbeat(now);
}

void MemberMachine::RequestLeave(Departure departure) {
  if (mid_step_) return Abandon(absl::AbortedError("it left an irreversible step"));
  leaving_ = true;
  departure_ = departure;
}

void MemberMachine::Terminate(absl::Time now) {
  LeaveAfterStep();
  if (!std::exchange(terminating_, true) && connected_) SendHeartbeat(now);
  if (must_leave_now() && quorum_) interruption_ = "the job is being stopped";
}

void MemberMachine::LeaveAfterStep() {
  leave_wanted_ = true;
  if (quorum_ || ended() || mid_step_ || std::exchange(leaving_, true)) return;
  // The new number voids an announcement that is on its way. That quorum cannot start a step
  // without this member, and the join tells the coordinator to end it.
  if (phase_ == Phase::kJoining && connected_) SendJoin();
}

bool MemberMachine::last_holder() const {
  return released_ && !released_->others_have_state && !released_->outdated && version_;
}

MemberMachine::Directive MemberMachine::Advance(absl::Time now, std::int64_t total_steps) {
  total_steps_ = total_steps;
  if (phase_ == Phase::kAnnounced || phase_ == Phase::kInQuorum) {
    if (interruption_) {
      LeaveQuorum(Fault{.reason = *interruption_});
    } else if (phase_ == Phase::kAnnounced) {
      phase_ = Phase::kEntering;
      return Directive::kEnter;
    } else if (change_agreed_ || leaving_ || at_end()) {
      LeaveQuorum(std::nullopt);
    } else {
      return Directive::kStep;
    }
  }
  if (phase_ == Phase::kIdle) {
    if (const std::optional<Directive> work = WorkBeforeJoining()) return *work;
    StartJoining(now);
  }
  return ended() ? Directive::kEnd : Directive::kWait;
}

std::optional<MemberMachine::Directive> MemberMachine::WorkBeforeJoining() {
  using enum Request::Kind;
  if (request_ && (request_->kind == kReload || request_->kind == kLoadFinal)) {
    return Directive::kLoad;
  }
  // A state that may be the job's last is compared, even with those of members that have gone.
  if (can_hash() && (request_ || leaving_ || at_end())) return Directive::kHash;
  if (request_ && request_->kind == kSave && version_ == request_->version) return Directive::kSave;
  request_.reset();
  return std::nullopt;
}

void MemberMachine::BeginHeal() {
  before_heal_ = version_;
  SetVersion(std::nullopt);
}

void MemberMachine::CancelHeal() {
  if (phase_ == Phase::kEntering) SetVersion(before_heal_);
}

void MemberMachine::Healed(absl::Time now, HealReport report) {
  if (phase_ != Phase::kEntering) return;
  SetVersion(quorum_->header.base);
  follow_request_.reset();
  unfollowed_.clear();
  if (!connected_) return;
  SendHeartbeat(now);
  outbox_.send.emplace_back(std::move(report));
}

void MemberMachine::Entered() {
  if (phase_ == Phase::kEntering) phase_ = Phase::kInQuorum;
}

std::optional<MemberMachine::Vote> MemberMachine::Prepare(absl::Time now, bool skip, bool stop) {
  outcome_ = Outcome::kRedo;
  if (phase_ != Phase::kInQuorum) return std::nullopt;
  if (interruption_ || !HasLease(now)) {
    LeaveQuorum(interruption_ ? Fault{.reason = *interruption_} : LeaseFault());
    return std::nullopt;
  }
  prepared_ = {
      .quorum = quorum_->header.id, .step = version_->step + 1, .origin = quorum_->header.origin};
  outcome_ = Outcome::kPending;
  prepared_to_stop_ = stop;
  return Vote{.change = change_wanted_ || leave_wanted_,
              .skip = skip,
              .stop = stop,
              .feed_serial = feed_request_.serial};
}

void MemberMachine::HeardAllVotes(absl::Time now, const Vote& tally) {
  if (!prepared_) return;
  prepared_to_stop_ = tally.stop;
  if (!HasLease(now)) {
    Fail(now, LeaseFault());
    return;
  }
  const bool first_in_quorum = !quorum_->header.Committed(*version_);
  prepared_->skipped = tally.skip;
  Commit(*prepared_);
  change_agreed_ = tally.change;
  for (const Feed& feed : feed_request_.feeds) {
    if (feed.serial > tally.feed_serial || std::ranges::count(fed_tickets_, feed.ticket) > 0)
      continue;
    fed_tickets_.push_back(feed.ticket);
    due_feeds_.push_back(feed);
  }
  if (first_in_quorum && connected_) SendHeartbeat(now);
}

void MemberMachine::FoundDifference(std::string where) {
  if (phase_ != Phase::kEntering && phase_ != Phase::kInQuorum) return;
  suspect_ = hash_.has_value();
  LeaveQuorum(Fault{.kind = Fault::Kind::kDiverged, .reason = std::move(where)});
}

void MemberMachine::Fail(absl::Time now, Fault fault) {
  if (phase_ != Phase::kEntering && phase_ != Phase::kInQuorum) return;
  LeaveQuorum(std::move(fault));
  if (prepared_) StartJoining(now);
}

void MemberMachine::Abandon(absl::Status error) {
  if (ended()) return;
  if (connected_) {
    SendHeartbeat(last_received_);  // So that the job's last step is known.
    outbox_.send.emplace_back(Goodbye{std::string(error.message())});
  }
  version_.reset();
  End(std::move(error));
}

void MemberMachine::set_in_program(absl::Time now, bool in_program) {
  if (std::exchange(in_program_, in_program)) own_time_in_step_ += now - last_call_;
  last_call_ = now;
  ++calls_;
}

void MemberMachine::HangUp(const absl::Status& why) {
  Disconnected(why);
  hung_up_ = true;
  outbox_.reconnect = true;
}

void MemberMachine::LeaveQuorum(std::optional<Fault> fault) {
  phase_ = Phase::kIdle;
  quorum_.reset();
  interruption_.reset();
  if (!prepared_) own_time_in_step_ = {};
  fault_ = std::move(fault);
  leaving_ |= leave_wanted_ && !mid_step_;
}

void MemberMachine::StartJoining(absl::Time now) {
  phase_ = Phase::kJoining;
  join_deadline_ = now + options_.quorum_timeout;
  wait_notice_.clear();
  if (connected_) SendJoin();
}

void MemberMachine::SendFirstShardAddress() {
  // Once it has joined it admits no more shards, which a restarted coordinator would not know.
  const bool gathering = phase_ == Phase::kIdle && !last_quorum_;
  if (options_.ranks_per_replica > 1 && gathering && !address_.empty()) {
    outbox_.send.emplace_back(FirstShardAddress{address_});
  }
}

void MemberMachine::SendJoin() {
  Stored stored = Stored::kNo;
  if (saved_) stored = saved_->ok() ? Stored::kYes : Stored::kFailed;
  outbox_.send.emplace_back(
      Join{.number = ++join_number_,
           .version = version_,
           .prepared = prepared_,
           .address = address_,
           .total_steps = total_steps_,
           .leaving = leaving_,
           .last_quorum = last_quorum_ ? last_quorum_->id : QuorumId{},
           .fault = fault_,
           .change_agreed = change_agreed_ && !fault_,
           .departure = departure_,
           .stop_step = stop_step_,
           .hash = hash_,
           .can_hash = can_hash(),
           .suspect = suspect_,
           .stored = options_.has_folder ? stored : Stored::kNoFolder,
           .save_error = std::string(saved_.value_or(absl::OkStatus()).message()),
           .reloaded = reloaded_,
           .sought_final = sought_final_,
           .mid_step = mid_step_,
           .unfollowed = unfollowed_});
}

void MemberMachine::SendHeartbeat(absl::Time now) {
  if (unreported_commits_ > 0) {
    own_time_per_step_ =
        std::exchange(own_time_in_commits_, {}) / std::exchange(unreported_commits_, 0);
  }
  outbox_.send.emplace_back(
      Heartbeat{now, version_, in_program_, calls_, own_time_per_step_, terminating_, stop_step_,
                cost_, followed_step_, checkpoint_step_,
                checkpoint_step_ ? now - checkpoint_written_ : absl::ZeroDuration()});
  next_heartbeat_ = now + heartbeat_interval();
}

// Rule 4: a step whose outcome was missed counts only if the job goes on from exactly that version.
void MemberMachine::Resolve(const Version& base) {
  if (!prepared_) return;
  if (SameStep(*prepared_, base)) {
    Commit(base);
  } else {
    prepared_.reset();
    outcome_ = Outcome::kRedo;
  }
}

void MemberMachine::Commit(const Version& version) {
  own_time_in_commits_ += std::exchange(own_time_in_step_, {});
  ++unreported_commits_;
  mid_step_ = false;
  SetVersion(Version(version));
  if (prepared_to_stop_) KeepEarliest(stop_step_, version_->step);
  outcome_ = version_->skipped ? Outcome::kSkip : Outcome::kApply;
  prepared_.reset();
}

void MemberMachine::End(absl::Status status) {
  if (ended()) return;
  if (prepared_) outcome_ = Outcome::kRedo;
  if (quorum_) interruption_ = std::string(status.message());
  prepared_.reset();
  quorum_.reset();
  phase_ = Phase::kEnded;
  end_status_ = std::move(status);
}

absl::Duration MemberMachine::heartbeat_interval() const {
  return std::min(heartbeat_timeout_ / kHeartbeatsPerTimeout, options_.longest_heartbeat_interval);
}

bool MemberMachine::HasLease(absl::Time now) const {
  return lease_ == absl::InfiniteDuration() || now - last_acked_ < lease_;
}

}  // namespace muster
