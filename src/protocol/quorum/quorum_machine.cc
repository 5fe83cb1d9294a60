#include "protocol/quorum/quorum_machine.h"

#include <algorithm>
#include <variant>

#include <absl/strings/str_format.h>

#include "base/status.h"

namespace muster {

QuorumMachine::QuorumMachine(absl::Time now, const QuorumOptions& options, std::uint64_t origin)
    : options_(options),
      origin_(origin),
      run_(origin),
      roster_(options),
      started_(now),
      now_(now),
      next_sweep_(now) {}

absl::StatusOr<QuorumMachine> QuorumMachine::Create(absl::Time now, const QuorumOptions& options,
                                                    std::uint64_t origin,
                                                    const std::optional<DurableState>& stored) {
  MUSTER_RETURN_IF_ERROR(options.Validate());
  QuorumMachine machine(now, options, origin);
  if (!stored) return machine;

  machine.roster_.RememberShape(stored->expected_replicas, stored->ranks_per_replica);
  machine.final_version_ = stored->final_version;
  machine.final_hash_ = stored->final_hash;
  machine.failure_ = stored->failure;
  machine.stage_ = stored->stage;
  if (stored->quorum) {
    History& history = machine.history_.emplace(History{.header = *stored->quorum});
    for (const DurableState::Member& m : stored->members) {
      machine.roster_.Remember(now, m.replica, m.incarnation, m.launch, m.admission);
      history.seats[m.replica] = {m.incarnation, m.launch, m.admission, m.dead};
      if (m.dead) machine.roster_.Find(m.replica)->presence = Presence::kGone;
    }
    machine.history_complete_ = true;
    machine.total_steps_ = history.header.total_steps;
    machine.stop_step_ = history.header.stop_step;
    machine.newest_step_ = stored->final_version.value_or(history.header.base).step;
  }
  return machine;
}

QuorumMachine QuorumMachine::ForStage(absl::Time now, int stage) const {
  QuorumMachine next(now, options_, origin_);
  next.stage_ = stage;
  next.run_ = run();
  next.failure_ = failure_;
  next.roster_.Inherit(roster_, finished());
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
  if (now - next_sweep_ > options_.heartbeat_timeout / 4) {
    roster_.ForgiveSilence(now);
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
    ReplicaRecord& process = *roster_.Find(replica);
    process.last_heard = now;
    process.silent = false;
    std::visit([&](const auto& content) { Handle(replica, process, content); }, message);
    if (Holds(replica, process)) holders_.Include(replica);
  } else if (inquiries_.all().contains(from)) {
    TurnAway(from, absl::InvalidArgumentError("nothing may follow an inquiry"));
  } else if (const Greeting* greeting = std::get_if<Greeting>(&message)) {
    Greet(from, *greeting);
  } else if (const Inquiry* inquiry = std::get_if<Inquiry>(&message)) {
    Inquire(from, *inquiry);
  } else {
    effects_.close.push_back(from);
  }
  return End();
}

Effects QuorumMachine::Disconnected(absl::Time now, ConnectionId connection) {
  Begin(now);
  inquiries_.Remove(connection);
  if (const auto known = connections_.find(connection); known != connections_.end()) {
    // The quorum goes on: if the member is dead its links will say so, and if not it will be back.
    const ReplicaId replica = known->second;
    Detach(*roster_.Find(replica));
    EvaluateAfter(replica);
  }
  return End();
}

Effects QuorumMachine::ConfirmExit(absl::Time now, ReplicaId replica, LaunchId launch,
                                   bool restarting) {
  Begin(now);
  if (launch == LaunchId{}) return End();
  roster_.NoteExit(replica, launch, restarting);
  if (ReplicaRecord* process = roster_.Find(replica);
      process != nullptr && process->launch == launch) {
    MarkGone(replica, *process, "exited");
  }
  if (history_) {
    const auto seat = history_->seats.find(replica);
    if (seat != history_->seats.end() && seat->second.launch == launch) seat->second.dead = true;
  }
  EvaluateAfter(replica);
  return End();
}

Effects QuorumMachine::Drain(absl::Time now, const std::vector<ReplicaId>& replicas) {
  Begin(now);
  effects_.events.emplace_back(event::Draining{replicas});
  for (const ReplicaId replica : replicas) {
    ReplicaRecord* process = roster_.Find(replica);
    if (process == nullptr || !process->monitored()) continue;
    process->draining = true;
    Send(*process, Dismissal{});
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
                           const Greeting& /*greeting*/) {
  Refuse(process, absl::InvalidArgumentError("a connection may be opened only once"));
}

void QuorumMachine::Handle(ReplicaId replica, ReplicaRecord& process, const Heartbeat& heartbeat) {
  // One sweep serves all the members that a signal to the whole job has reached.
  constexpr absl::Duration kTimeToHearOfOthers = absl::Milliseconds(50);
  if (heartbeat.terminating && !process.terminating) {
    next_sweep_ = std::min(next_sweep_, now_ + kTimeToHearOfOthers);
  }
  roster_.NoteHeartbeat(now_, process, heartbeat);
  KeepEarliest(stop_step_, heartbeat.stop_step);
  NoteVersion(replica, process);
  if (history_ && history_->SeatOf(replica, process) != nullptr) {
    last_busy_ = std::max(last_busy_, process.last_busy);
  }
  // Until the history is known, its quorum may be one that an earlier coordinator rolled back.
  const bool renews_lease = !process.stalled && (history_complete_ || !process.last_quorum);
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
  if (Seat* seat = history_ ? history_->SeatOf(replica, process) : nullptr) {
    NoteSeatJoined(replica, *seat, join);
    if (ended()) return;
  } else if (!join.leaving && !guard_.IsBenched(now_, replica)) {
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

void QuorumMachine::NoteVersion(ReplicaId replica, const ReplicaRecord& process) {
  Seat* seat = history_ ? history_->SeatOf(replica, process) : nullptr;
  if (seat == nullptr || !history_->IsCurrent(process.version) ||
      process.asked == Request::Kind::kDiscard || process.asked == Request::Kind::kReload) {
    return;
  }
  seat->has_state = true;
  newest_step_ = std::max(newest_step_, process.version->step);
  if (!history_->header.Committed(*process.version) || std::exchange(seat->committed, true)) return;

  effects_.events.emplace_back(
      event::Committed{replica, process.launch, history_->header.id, process.version->step});
  if (std::exchange(round_.all_have_state, true)) return;
  // A commit took every member's vote, so all have healed. One that has joined has said for itself.
  for (auto& [other, other_seat] : history_->seats) {
    const ReplicaRecord& record = *roster_.Find(other);
    other_seat.has_state |= !record.join && !record.asked;
  }
  holders_.IncludeAll();
}

void QuorumMachine::NoteSeatJoined(ReplicaId replica, Seat& seat, const Join& join) {
  seat.has_state = history_->BroughtBy(join).has_value();
  if (seat.has_state && history_->IsCurrent(join.version)) {
    seat.report = {*join.version, join.hash, join.suspect};
  }
  if (!round_.first_join) {
    round_.first_join = now_;
    next_sweep_ = std::min(next_sweep_, now_ + std::min(options_.join_timeout, kTimeToCompare));
  }
  if (join.last_quorum != history_->header.id) {
    guard_.NoteOtherCause();
    Break(absl::StrFormat("rank %d missed its announcement", Raw(replica)));
  } else if (join.fault && join.fault->kind == Fault::Kind::kFatal) {
    Apply(decision::Fail{absl::AbortedError("the job failed: " + join.fault->reason)});
  } else if (join.fault && join.fault->kind == Fault::Kind::kUnsound) {
    Apply(decision::Fail{absl::FailedPreconditionError("the job failed: " + join.fault->reason)});
  } else if (join.fault) {
    if (join.fault->kind == Fault::Kind::kDiverged) {
      history_->difference = std::max(history_->difference, join.fault->reason);
    }
    if (join.fault->kind == Fault::Kind::kInterrupted && !round_.broken) guard_.NoteOtherCause();
    guard_.NoteFault(replica, *join.fault);
    ReplicaRecord* const peer = join.fault->peer ? roster_.Find(*join.fault->peer) : nullptr;
    if (peer != nullptr && peer->presence == Presence::kRemembered) {
      peer->accused = true;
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
  if (!history_complete_ || round_.broken || std::exchange(round_.change_wanted, true)) return;
  SendToSeats(ChangeWanted{history_->header.id});
}

void QuorumMachine::Break(const std::string& reason) {
  if (round_.broken) return;
  round_.broken = reason;
  if (!ended()) effects_.events.emplace_back(event::QuorumBroken{history_->header.id, reason});
  SendToSeats(Abort{history_->header.id, reason});
}

void QuorumMachine::MarkGone(ReplicaId replica, ReplicaRecord& process, const std::string& reason) {
  const bool was_running = process.monitored();
  Detach(process);
  process.presence = Presence::kGone;
  if (Seat* seat = history_ ? history_->SeatOf(replica, process) : nullptr) {
    seat->dead = true;
    if (!was_running) return;
    // An abort could overtake the last vote, which the others may still be hearing.
    if (!seat->left_in_order) Break(absl::StrFormat("rank %d %s", Raw(replica), reason));
    death_unchecked_ = true;
  }
}

void QuorumMachine::AnswerAfterFinish(ReplicaRecord& process) {
  using enum Request::Kind;
  const Join& join = *process.join;
  const bool holds = join.version == final_version_;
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

void QuorumMachine::SendToSeats(const CoordinatorMessage& message) {
  for (const auto& [replica, seat] : history_->seats) {
    const ReplicaRecord* process = roster_.Find(replica, seat.incarnation);
    if (process != nullptr && !process->join) Send(*process, message);
  }
}

void QuorumMachine::Refuse(ReplicaRecord& process, const absl::Status& error) {
  Send(process, Refusal{error});
  Detach(process);
}

void QuorumMachine::TurnAway(ConnectionId connection, const absl::Status& error) {
  inquiries_.Remove(connection);
  effects_.send.emplace_back(connection, Refusal{error});
  effects_.close.push_back(connection);
}

void QuorumMachine::Detach(ReplicaRecord& process) {
  if (process.presence != Presence::kConnected) return;
  connections_.erase(process.connection);
  effects_.close.push_back(process.connection);
  process.presence = Presence::kDisconnected;
  process.join.reset();
  process.whereabouts.clear();
}

void QuorumMachine::Persist() {
  DurableState& state =
      effects_.persist.emplace(DurableState{.expected_replicas = roster_.world_size(),
                                            .final_version = final_version_,
                                            .failure = failure_,
                                            .ranks_per_replica = roster_.ranks_per_replica(),
                                            .final_hash = final_hash_,
                                            .stage = stage_});
  if (!history_) return;
  state.quorum = history_->header;
  for (const auto& [replica, seat] : history_->seats) {
    state.members.push_back({replica, seat.incarnation, seat.launch, seat.admission, seat.dead});
  }
}

}  // namespace muster
