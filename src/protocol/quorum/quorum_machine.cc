#include "protocol/quorum/quorum_machine.h"

#include <algorithm>
#include <utility>
#include <variant>
#include <vector>

#include <absl/strings/str_format.h>

#include "base/status.h"
#include "base/text.h"
#include "base/time.h"

namespace muster {

QuorumMachine::QuorumMachine(absl::Time now, const QuorumOptions& options, std::uint64_t origin)
    : options_(options),
      origin_(origin),
      run_(origin),
      replica_table_(options),
      detector_(options.heartbeat_timeout),
      started_(now),
      now_(now),
      next_sweep_(now) {
  detector_.NoteRunning(now);
}

absl::StatusOr<QuorumMachine> QuorumMachine::Create(absl::Time now, const QuorumOptions& options,
                                                    std::uint64_t origin,
                                                    const std::optional<DurableState>& stored) {
  MUSTER_RETURN_IF_ERROR(options.Validate());
  QuorumMachine machine(now, options, origin);
  if (!stored) return machine;

  machine.replica_table_.RememberShape(stored->expected_replicas, stored->ranks_per_replica);
  machine.final_version_ = stored->final_version;
  machine.final_hash_ = stored->final_hash;
  machine.failure_ = stored->failure;
  machine.stage_ = stored->stage;
  if (stored->quorum) {
    LastQuorum& last_quorum = machine.last_quorum_.emplace(LastQuorum{.header = *stored->quorum});
    for (const DurableState::Member& m : stored->members) {
      machine.replica_table_.Remember(now, m.replica, m.incarnation, m.launch, m.admission);
      last_quorum.members[m.replica] = {m.incarnation, m.launch, m.admission, m.dead};
      if (m.dead) machine.replica_table_.Find(m.replica)->presence = Presence::kGone;
    }
    machine.last_quorum_known_ = true;
    machine.total_steps_ = last_quorum.header.total_steps;
    machine.stop_step_ = last_quorum.header.stop_step;
    machine.newest_step_ = stored->final_version.value_or(last_quorum.header.base).step;
  }
  return machine;
}

QuorumMachine QuorumMachine::ForStage(absl::Time now, int stage) const {
  QuorumMachine next(now, options_, origin_);
  next.stage_ = stage;
  next.run_ = run();
  next.failure_ = failure_;
  next.replica_table_.Inherit(replica_table_, finished());
  return next;
}

Effects QuorumMachine::Fail(absl::Time now, const absl::Status& error) {
  Begin(now);
  if (!ended()) Apply(decision::Fail{error});
  effects_.events.clear();
  return End();
}

void QuorumMachine::Begin(absl::Time now) {
  now_ = now;
  if (detector_.NoteRunning(now) > absl::ZeroDuration()) {
    replica_table_.ForgiveSilence(now);
    next_sweep_ = now;
  }
}

Effects QuorumMachine::End() {
  effects_.wake_at = decision_wanted_ ? std::min(next_sweep_, next_decision_) : next_sweep_;
  return std::exchange(effects_, {});
}

Effects QuorumMachine::Receive(absl::Time now, ConnectionId from, const MemberMessage& message) {
  Begin(now);
  if (const auto known = connections_.find(from); known != connections_.end()) {
    const ReplicaId replica = known->second;
    ReplicaRecord& process = *replica_table_.Find(replica);
    process.last_heard = now;
    process.silent = false;
    std::visit([&](const auto& content) { Handle(replica, process, content); }, message);
    if (Holds(replica, process)) holders_.Include(replica);
  } else if (lookups_.all().contains(from)) {
    RefuseConnection(from, absl::InvalidArgumentError("nothing may follow a lookup"));
  } else if (const RegisterRequest* registration = std::get_if<RegisterRequest>(&message)) {
    Register(from, *registration);
  } else if (const LookupRequest* lookup = std::get_if<LookupRequest>(&message)) {
    HandleLookup(from, *lookup);
  } else {
    effects_.close.push_back(from);
  }
  return End();
}

Effects QuorumMachine::Disconnected(absl::Time now, ConnectionId connection) {
  Begin(now);
  lookups_.Remove(connection);
  if (const auto known = connections_.find(connection); known != connections_.end()) {
    // The quorum goes on: if the member is dead its links will say so, and if not it will be back.
    const ReplicaId replica = known->second;
    Detach(*replica_table_.Find(replica));
    EvaluateAfter(replica);
  }
  return End();
}

Effects QuorumMachine::ConfirmExit(absl::Time now, ReplicaId replica, LaunchId launch,
                                   bool restarting) {
  Begin(now);
  if (launch == LaunchId{}) return End();
  replica_table_.NoteExit(replica, launch, restarting);
  if (ReplicaRecord* process = replica_table_.Find(replica);
      process != nullptr && process->launch == launch) {
    MarkGone(replica, *process, "exited");
  }
  if (last_quorum_) {
    const auto member = last_quorum_->members.find(replica);
    if (member != last_quorum_->members.end() && member->second.launch == launch)
      member->second.dead = true;
  }
  EvaluateAfter(replica);
  return End();
}

Effects QuorumMachine::Drain(absl::Time now, const std::vector<ReplicaId>& replicas) {
  Begin(now);
  effects_.events.emplace_back(event::Draining{replicas});
  for (const ReplicaId replica : replicas) {
    ReplicaRecord* process = replica_table_.Find(replica);
    if (process == nullptr || !process->monitored()) continue;
    process->draining = true;
    Send(*process, DrainNotice{});
  }
  return End();
}

Effects QuorumMachine::Restart(absl::Time now, const std::vector<ReplicaId>& replicas) {
  Begin(now);
  for (const ReplicaId replica : replicas) {
    if (const ReplicaRecord* process = replica_table_.Find(replica))
      effects_.events.emplace_back(event::RestartAsked{replica, process->launch});
  }
  return End();
}

Effects QuorumMachine::AskForStacks(absl::Time now, const std::vector<ReplicaId>& replicas) {
  Begin(now);
  stacks_asked_at_ = now;
  for (auto& [replica, process] : replica_table_.processes()) {
    process.stacks.clear();
    if (std::ranges::binary_search(replicas, replica)) Send(process, StackRequest{});
  }
  return End();
}

Effects QuorumMachine::Tick(absl::Time now) {
  Begin(now);
  if (now >= next_sweep_) Sweep();
  if (decision_wanted_) EvaluateSoon();
  return End();
}

void QuorumMachine::Handle(ReplicaId /*replica*/, ReplicaRecord& process,
                           const RegisterRequest& /*registration*/) {
  Refuse(process, absl::InvalidArgumentError("a connection may be opened only once"));
}

void QuorumMachine::Handle(ReplicaId replica, ReplicaRecord& process, const Heartbeat& heartbeat) {
  // One sweep serves all the members that a signal to the whole job has reached.
  constexpr absl::Duration kTimeToHearOfOthers = absl::Milliseconds(50);
  if (heartbeat.terminating && !process.terminating) {
    next_sweep_ = std::min(next_sweep_, now_ + kTimeToHearOfOthers);
  }
  if ((heartbeat.cost > Shares::kUsualCost) != (process.cost > Shares::kUsualCost))
    effects_.events.emplace_back(event::Straggling{replica, heartbeat.cost, /*gets_fewer=*/true});
  if (const absl::Time written = now_ - heartbeat.checkpoint_age;
      heartbeat.checkpoint_step && heartbeat.checkpoint_step != checkpoint_step_ &&
      (!checkpoint_step_ || written > checkpoint_written_)) {
    checkpoint_step_ = heartbeat.checkpoint_step;
    checkpoint_written_ = written;
  }
  replica_table_.NoteHeartbeat(now_, process, heartbeat);
  KeepEarliest(stop_step_, heartbeat.stop_step);
  NoteVersion(replica, process);
  if (last_quorum_ && last_quorum_->MemberOf(replica, process) != nullptr) {
    last_busy_ = std::max(last_busy_, process.last_busy);
  }
  // Until the last quorum is known, its own may be one that an earlier coordinator rolled back.
  const bool renews_lease = !process.stalled && (last_quorum_known_ || !process.last_quorum);
  Send(process,
       HeartbeatAck{renews_lease ? heartbeat.sent_at : absl::UnixEpoch(), now_ - last_busy_});
}

void QuorumMachine::Handle(ReplicaId replica, ReplicaRecord& process, const Join& join) {
  if (join.number <= process.last_join_number) return;
  if (!AcceptTotalSteps(replica, process, join)) return;
  process.last_join_number = join.number;
  process.join = join;
  process.version = join.version;
  process.stalled = false;
  const bool was_asked = std::exchange(process.asked, std::nullopt).has_value();
  NoteVersion(replica, process);
  if (final_version_) return AnswerAfterFinish(process);
  KeepEarliest(stop_step_, join.stop_step);

  if (!waiting_since_) waiting_since_ = now_;
  if (!notice_.empty()) Send(process, WaitNotice{notice_});
  if (QuorumMember* member = last_quorum_ ? last_quorum_->MemberOf(replica, process) : nullptr) {
    NoteMemberJoined(replica, *member, join);
    if (ended()) return;
  } else if (!join.leaving && !guard_.IsQuarantined(now_, replica)) {
    WantChange();
  }
  const bool done = join.version && join.version->step >= stop_step_.value_or(join.total_steps);
  if (join.leaving || done || was_asked || join.suspect) {
    EvaluateSoon();
  } else {
    EvaluateAfter(replica);
  }
}

void QuorumMachine::Handle(ReplicaId replica, ReplicaRecord& /*process*/,
                           const HealReport& report) {
  effects_.events.emplace_back(
      event::Healed{replica, report.bytes, report.sources, report.duration, report.skipped_bytes});
}

void QuorumMachine::Handle(ReplicaId replica, ReplicaRecord& process, const Goodbye& goodbye) {
  MarkGone(replica, process, "dropped out: " + goodbye.reason);
  EvaluateAfter(replica);
}

void QuorumMachine::Handle(ReplicaId replica, ReplicaRecord& process,
                           const FollowRequest& request) {
  // A member that asks has yet to hear that it is one.
  if (last_quorum_ && last_quorum_->MemberOf(replica, process) != nullptr)
    return Send(process, FollowAnswer{request.number, FollowAnswer::Kind::kHeal});
  if (!request.addresses.empty() &&
      std::ssize(request.addresses) != replica_table_.ranks_per_replica()) {
    return Refuse(process, absl::InvalidArgumentError("a learner needs an address for each rank"));
  }
  const bool trains = last_quorum_ && last_quorum_known_ && !ended();
  Send(process, learners_.Admit(now_, replica, request, replica_table_,
                                trains ? &*last_quorum_ : nullptr, options_.min_replicas));
  process.has_followed |= learners_.contains(replica);
  // In a large job, one message to each member serves all who have asked by the next sweep.
  if (large() || !learners_.contains(replica)) return;
  RequestFeeds();
  EvaluateSoon();
}

void QuorumMachine::Handle(ReplicaId /*replica*/, ReplicaRecord& process,
                           const StackReport& report) {
  if (now_ < stacks_asked_at_ + kStacksKept && report.shard < replica_table_.ranks_per_replica())
    process.stacks[report.shard] = report.text;
}

void QuorumMachine::RequestFeeds() {
  if (!learners_.TakeNews()) return;
  for (const auto& [replica, member] : last_quorum_->members) {
    const ReplicaRecord* process = replica_table_.Find(replica, member.incarnation);
    if (process != nullptr && !process->join) Send(*process, learners_.FeedsOf(replica, last_id()));
  }
}

void QuorumMachine::SendAnswers(const Learners::Answers& answers) {
  for (const auto& [replica, answer] : answers) Send(*replica_table_.Find(replica), answer);
}

void QuorumMachine::NoteVersion(ReplicaId replica, const ReplicaRecord& process) {
  QuorumMember* member = last_quorum_ ? last_quorum_->MemberOf(replica, process) : nullptr;
  if (member == nullptr || !last_quorum_->IsCurrent(process.version) ||
      process.asked == Request::Kind::kDiscard || process.asked == Request::Kind::kReload) {
    return;
  }
  member->has_state = true;
  newest_step_ = std::max(newest_step_, process.version->step);
  if (!last_quorum_->header.Committed(*process.version) || std::exchange(member->committed, true))
    return;

  effects_.events.emplace_back(
      event::Committed{replica, process.launch, last_quorum_->header.id, process.version->step});
  if (std::exchange(round_.all_have_state, true)) return;
  // A commit took every member's vote, so all have healed. One that has joined has said for itself.
  for (auto& [other, other_member] : last_quorum_->members) {
    const ReplicaRecord& record = *replica_table_.Find(other);
    other_member.has_state |= !record.join && !record.asked;
  }
  holders_.IncludeAll();
}

void QuorumMachine::NoteMemberJoined(ReplicaId replica, QuorumMember& member, const Join& join) {
  member.has_state = last_quorum_->BroughtBy(join).has_value();
  if (member.has_state && last_quorum_->IsCurrent(join.version)) {
    member.report = {*join.version, join.hash, join.suspect};
  }
  if (!round_.first_join) {
    round_.first_join = now_;
    next_sweep_ = std::min(next_sweep_, now_ + std::min(options_.join_timeout, kTimeToCompare));
  }
  if (join.last_quorum != last_quorum_->header.id) {
    guard_.NoteOtherCause();
    Break(absl::StrFormat("rank %d missed its announcement", Raw(replica)));
  } else if (join.fault && join.fault->kind == Fault::Kind::kFatal) {
    Apply(decision::Fail{absl::AbortedError("the job failed: " + join.fault->reason)});
  } else if (join.fault && join.fault->kind == Fault::Kind::kUnsound) {
    Apply(decision::Fail{absl::FailedPreconditionError("the job failed: " + join.fault->reason)});
  } else if (join.fault) {
    if (join.fault->kind == Fault::Kind::kDiverged) {
      last_quorum_->difference = std::max(last_quorum_->difference, join.fault->reason);
    }
    if (join.fault->kind == Fault::Kind::kInterrupted && !round_.broken) guard_.NoteOtherCause();
    guard_.NoteFault(replica, *join.fault);
    ReplicaRecord* const peer = join.fault->peer ? replica_table_.Find(*join.fault->peer) : nullptr;
    if (peer != nullptr && peer->presence == Presence::kRemembered) {
      peer->link_closed = true;
      next_sweep_ = std::min(next_sweep_, std::max(now_, next_decision_));
    }
    const bool diverged = join.fault->kind == Fault::Kind::kDiverged;
    Break(diverged ? "the members' states differ"
                   : absl::StrFormat("rank %d: %s", Raw(replica), join.fault->reason));
  } else {
    WantChange();
  }
}

void QuorumMachine::WantChange() {
  if (!last_quorum_known_ || round_.broken || std::exchange(round_.change_wanted, true)) return;
  SendToMembers(ChangeWanted{last_quorum_->header.id});
}

void QuorumMachine::Break(const std::string& reason) {
  if (round_.broken) return;
  round_.broken = reason;
  if (!ended()) effects_.events.emplace_back(event::QuorumBroken{last_quorum_->header.id, reason});
  SendToMembers(Abort{last_quorum_->header.id, reason});
}

void QuorumMachine::MarkGone(ReplicaId replica, ReplicaRecord& process, const std::string& reason) {
  const bool was_running = process.monitored();
  Detach(process);
  learners_.NoteDeath(replica);
  process.presence = Presence::kGone;
  if (QuorumMember* member = last_quorum_ ? last_quorum_->MemberOf(replica, process) : nullptr) {
    member->dead = true;
    if (!was_running) return;
    // An abort could overtake the last vote, which the others may still be hearing.
    if (!member->left_in_order) Break(absl::StrFormat("rank %d %s", Raw(replica), reason));
    death_unchecked_ = true;
  }
}

void QuorumMachine::AnswerAfterFinish(ReplicaRecord& process) {
  using enum Request::Kind;
  const Join& join = *process.join;
  const bool holds = join.version == final_version_ && !join.mid_step;
  std::optional<Request::Kind> missing;
  if (holds ? final_hash_ && join.can_hash : join.Brings(*final_version_)) {
    missing = kReport;
  } else if (holds && (final_hash_ && join.hash ? join.hash != final_hash_ : join.suspect)) {
    missing = kDiscard;
  } else if (!holds && join.stored != Stored::kNoFolder && !join.sought_final && !join.quits()) {
    missing = kLoadFinal;
  }
  if (missing) return Ask(process, {.kind = *missing, .version = *final_version_});
  process.ended_normally = holds;
  Send(process, Finish{*final_version_});
  Detach(process);
  process.presence = Presence::kEnded;
}

void QuorumMachine::Ask(ReplicaRecord& process, Request request) {
  request.join_number = std::exchange(process.join, std::nullopt)->number;
  request.quorum = last_id();
  process.asked = request.kind;
  process.last_busy = now_;
  Send(process, request);
}

void QuorumMachine::Send(const ReplicaRecord& process, CoordinatorMessage message) {
  if (process.presence != Presence::kConnected) return;
  effects_.send.emplace_back(process.connection, std::move(message));
}

void QuorumMachine::SendToMembers(const CoordinatorMessage& message) {
  for (const auto& [replica, member] : last_quorum_->members) {
    const ReplicaRecord* process = replica_table_.Find(replica, member.incarnation);
    if (process != nullptr && !process->join) Send(*process, message);
  }
}

void QuorumMachine::Refuse(ReplicaRecord& process, const absl::Status& error) {
  Send(process, Refusal{error});
  Detach(process);
}

void QuorumMachine::RefuseConnection(ConnectionId connection, const absl::Status& error) {
  lookups_.Remove(connection);
  effects_.send.emplace_back(connection, Refusal{error});
  effects_.close.push_back(connection);
}

void QuorumMachine::Detach(ReplicaRecord& process) {
  if (process.presence != Presence::kConnected) return;
  connections_.erase(process.connection);
  effects_.close.push_back(process.connection);
  process.presence = Presence::kDisconnected;
  process.join.reset();
  process.first_shard_address.clear();
}

void QuorumMachine::Persist() {
  DurableState& state =
      effects_.persist.emplace(DurableState{.expected_replicas = replica_table_.world_size(),
                                            .final_version = final_version_,
                                            .failure = failure_,
                                            .ranks_per_replica = replica_table_.ranks_per_replica(),
                                            .final_hash = final_hash_,
                                            .stage = stage_});
  if (!last_quorum_) return;
  state.quorum = last_quorum_->header;
  for (const auto& [replica, member] : last_quorum_->members) {
    state.members.push_back(
        {replica, member.incarnation, member.launch, member.admission, member.dead});
  }
}

void QuorumMachine::Sweep() {
  // The floor bounds the work when many fall silent one after another.
  const absl::Duration floor = options_.heartbeat_timeout / 100;
  next_sweep_ =
      std::clamp(replica_table_.MarkSilent(now_), now_ + std::min(floor, absl::Milliseconds(50)),
                 now_ + std::min(detector_.check_interval(), absl::Seconds(1)));
  for (const absl::Duration wait : {options_.join_timeout, kTimeToCompare}) {
    if (round_.first_join && now_ < *round_.first_join + wait) {
      next_sweep_ = std::min(next_sweep_, *round_.first_join + wait);
    }
  }
  next_sweep_ = std::min(next_sweep_, replica_table_.MarkMissing(now_));
  holders_.IncludeAll();
  EvictUnresponsive();
  if (ended()) return;

  // A quarantine runs out, and a frozen replica wakes, without a new join.
  for (const auto& [replica, process] : replica_table_.processes()) {
    if (process.join && process.responsive() && !guard_.IsQuarantined(now_, replica)) WantChange();
  }
  DrainIfAllTerminate();
  Evaluate();
  RequestFeeds();
  ReportWaiting();
}

// With nobody left to train on, a step that is under way only stands between the state and its
// checkpoint.
void QuorumMachine::DrainIfAllTerminate() {
  if (!last_quorum_ || std::ranges::any_of(replica_table_.processes(), [&](const auto& entry) {
        const ReplicaRecord& process = entry.second;
        return last_quorum_->IsHolder(entry.first, process) && !process.terminating &&
               !(process.join && process.join->leaving);
      })) {
    return;
  }
  for (const auto& [replica, process] : replica_table_.processes()) {
    if (process.terminating && !process.join) Send(process, DrainNotice{.at_once = true});
  }
}

void QuorumMachine::EvictUnresponsive() {
  // Only a recent word counts: when all fall silent together, the fault is the network's.
  const bool state_is_safe =
      last_quorum_ && std::ranges::any_of(replica_table_.processes(), [&](const auto& entry) {
        return last_quorum_->IsHolder(entry.first, entry.second) &&
               now_ - entry.second.last_heard < options_.heartbeat_timeout / 2;
      });
  const bool alone = replica_table_.expected() == 1 && replica_table_.processes().size() == 1;

  for (auto& [replica, process] : replica_table_.processes()) {
    if (!process.monitored() || process.evicted || !(process.silent || process.stalled)) continue;
    const bool in_last_quorum = last_quorum_ && last_quorum_->MemberOf(replica, process) != nullptr;
    const bool given_up = now_ - process.lease_renewed_at >= options_.rollback_after;
    // A supervisor kills it and confirms that, so the job can safely go back to its checkpoint.
    const bool hung = process.launch != LaunchId{} &&
                      (!process.silent || now_ - process.last_heard >= options_.step_timeout);
    const bool needed =
        (alone && process.silent) || (in_last_quorum && !state_is_safe && !given_up && !ended());
    if (needed && !hung) continue;

    process.evicted = true;
    const std::string reason =
        process.silent ? "sent no heartbeat for " + HumanDuration(options_.heartbeat_timeout)
                       : "made no progress for " + HumanDuration(options_.step_timeout);
    effects_.events.emplace_back(
        event::Evicted{replica, process.launch, reason,
                       now_ - (process.silent ? process.last_heard : process.last_call)});
    if (in_last_quorum) {
      guard_.NoteOtherCause();
      Break(absl::StrFormat("rank %d %s", Raw(replica), reason));
    }
  }
}

}  // namespace muster
