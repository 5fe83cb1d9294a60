#include "protocol/quorum/quorum_machine.h"

#include <algorithm>
#include <limits>
#include <memory>
#include <utility>
#include <variant>
#include <vector>

#include <absl/strings/str_format.h>

#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"
#include "base/time.h"

namespace muster {
namespace {

Activity ActivityOf(const ReplicaRecord& process, bool in_quorum) {
  using enum Activity;
  if (process.presence == Presence::kGone) return kGone;
  if (process.presence == Presence::kEnded) return kFinished;
  if (process.silent) return kSilent;
  if (process.stalled) return kStalled;
  if (process.presence != Presence::kConnected) return kDisconnected;
  if (process.join) return kWaiting;
  if (process.asked == Request::Kind::kSave) return kSaving;
  if (!in_quorum) return kNotJoined;
  return process.version ? kTraining : kHealing;
}

}  // namespace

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

void QuorumMachine::Register(ConnectionId from, const RegisterRequest& registration) {
  if (const absl::Status error = CheckAdmissible(registration); !error.ok()) {
    // One that was released while it was leaving may have missed that.
    const ReplicaRecord* known =
        replica_table_.Find(registration.replica, registration.incarnation);
    if (known != nullptr && known->presence == Presence::kGone) {
      effects_.send.emplace_back(from, known->released.value_or(Released{}));
    }
    if (absl::IsInvalidArgument(error) || absl::IsFailedPrecondition(error)) {
      effects_.events.emplace_back(event::Misconfigured{std::string(error.message())});
    }
    RefuseConnection(from, error);
    return;
  }

  const int expected = options_.expected_replicas;
  if (Raw(registration.replica) < expected && registration.world_size != expected &&
      !std::exchange(world_size_questioned_, true)) {
    effects_.events.emplace_back(event::Misconfigured{absl::StrFormat(
        "rank %d has a world size of %d, but the coordinator expects %d replicas (--nodes), and "
        "starts when it has those",
        Raw(registration.replica), registration.world_size, expected)});
  }

  ReplicaRecord* before = replica_table_.Find(registration.replica);
  const bool first_of_rank = before == nullptr;
  const bool restarted = first_of_rank || before->incarnation != registration.incarnation;
  if (before != nullptr) {
    Detach(*before);
    QuorumMember* member =
        restarted && last_quorum_ ? last_quorum_->MemberOf(registration.replica, *before) : nullptr;
    if (member != nullptr && !member->left_in_order) {
      // Not marked dead: cut off on another node, the old process may still be running.
      member->lease_renewed_at = before->lease_renewed_at;
      guard_.NoteOtherCause();
      Break(absl::StrFormat("rank %d was restarted", Raw(registration.replica)));
    }
  }

  ReplicaRecord& process = replica_table_.Admit(now_, registration);
  process.connection = from;
  process.last_quorum = registration.last_quorum;
  process.last_heard = now_;
  process.silent = false;
  connections_[from] = registration.replica;
  if (Holds(registration.replica, process)) holders_.Include(registration.replica);
  if (!last_quorum_ && connections_.size() == 1) RecheckLookups();
  if (restarted)
    effects_.events.emplace_back(event::Connected{registration.replica, registration.launch,
                                                  registration.name, registration.host});
  Send(process, RegisterResponse{process.admission, options_.heartbeat_timeout,
                                 options_.rollback_after / 2});
  if (process.draining) Send(process, DrainNotice{});

  if (!last_quorum_known_) {
    if (first_of_rank) ++reported_;
    LearnLastQuorum(registration, process);
  } else {
    CatchUp(process);
  }
}

// Repeats what a member may have missed while it, or the coordinator, was away.
void QuorumMachine::CatchUp(const ReplicaRecord& process) {
  if (!process.last_quorum || process.join) return;
  const QuorumId id = process.last_quorum->id;
  if (process.last_quorum != last_quorum_->header) {
    Send(process, Abort{id, "a later quorum has formed"});
  } else if (round_.broken) {
    Send(process, Abort{id, *round_.broken});
  } else if (round_.change_wanted) {
    Send(process, ChangeWanted{id});
  }
}

absl::Status QuorumMachine::CheckAdmissible(const RegisterRequest& registration) const {
  MUSTER_RETURN_IF_ERROR(failure_);
  MUSTER_RETURN_IF_ERROR(CheckSettings(registration));
  MUSTER_RETURN_IF_ERROR(CheckNoOutsider(registration));
  MUSTER_RETURN_IF_ERROR(replica_table_.CheckNotReplaced(registration));
  const ReplicaRecord* current = replica_table_.Find(registration.replica);
  if (current == nullptr || current->incarnation == registration.incarnation || !last_quorum_ ||
      ended()) {
    return absl::OkStatus();
  }
  // Letting the newcomer in would end the process that it replaces, which may only be frozen.
  const QuorumMember* member = last_quorum_->MemberOf(registration.replica, *current);
  if (member == nullptr || member->dead ||
      now_ - current->lease_renewed_at >= options_.rollback_after) {
    return absl::OkStatus();
  }
  const auto holders = FindHolders();
  if (holders && *holders != std::pair(registration.replica, registration.replica))
    return absl::OkStatus();
  return absl::UnavailableError(absl::StrFormat(
      "an earlier process of rank %d may hold the only copy of the state, and is not known to have "
      "exited. Give each worker its own MUSTER_RANK; or, if it is dead, start a new job or use "
      "--rollback-after",
      Raw(registration.replica)));
}

absl::Status QuorumMachine::CheckSettings(const RegisterRequest& registration) const {
  MUSTER_RETURN_IF_ERROR(CheckFirstRank(registration.replica, registration.ranks_per_replica));
  if (registration.world_size % registration.ranks_per_replica != 0) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "rank %d has a world size of %d, which does not make whole replicas of %d ranks",
        Raw(registration.replica), registration.world_size, registration.ranks_per_replica));
  }
  return absl::OkStatus();
}

absl::Status QuorumMachine::CheckNoOutsider(const RegisterRequest& registration) const {
  if (!options_.shrink_only || registration.last_quorum || finished()) return absl::OkStatus();
  const ReplicaRecord* current = replica_table_.Find(registration.replica);
  const bool taken = current != nullptr && current->has_served;
  // While the last quorum is being learned, even an outsider's report is needed for a vacant rank.
  const bool admitted =
      taken ? current->incarnation == registration.incarnation : !last_quorum_known_;
  return admitted ? absl::OkStatus() : OutsiderError(registration.replica);
}

absl::Status QuorumMachine::OutsiderError(ReplicaId replica) {
  return absl::FailedPreconditionError(absl::StrFormat(
      "a new process cannot join as rank %d: the job has started, and runs with --shrink-only",
      Raw(replica)));
}

// Those that were let in before it was known who the job's members are.
void QuorumMachine::RefuseOutsiders() {
  if (!options_.shrink_only) return;
  for (auto& [replica, process] : replica_table_.processes()) {
    if (process.has_served || !process.monitored()) continue;
    Refuse(process, OutsiderError(replica));
    process.presence = Presence::kGone;
  }
}

// With no record of its own, the coordinator pieces the last quorum together from what the replicas
// remember, and trusts the result only when every expected one has been heard.
void QuorumMachine::LearnLastQuorum(const RegisterRequest& registration,
                                    const ReplicaRecord& process) {
  if (registration.last_quorum &&
      (!last_quorum_ || registration.last_quorum->id > last_quorum_->header.id)) {
    last_quorum_ = LastQuorum{.header = *registration.last_quorum};
    round_ = {};
    newest_step_ = last_quorum_->header.base.step;
    total_steps_ = last_quorum_->header.total_steps;
    KeepEarliest(stop_step_, last_quorum_->header.stop_step);
    for (auto& [replica, other] : replica_table_.processes()) {
      if (other.join) AcceptTotalSteps(replica, other, *other.join);
    }
  }
  if (!last_quorum_) return;
  if (registration.last_quorum == last_quorum_->header &&
      last_quorum_->MemberOf(registration.replica, process) == nullptr) {
    last_quorum_->members[registration.replica] = {process.incarnation, process.launch,
                                                   process.admission};
  }

  if (reported_ < replica_table_.expected()) return;
  for (int i = 0; i < replica_table_.expected(); ++i) {
    if (replica_table_.Find(replica_table_.Expected(i)) == nullptr) return;
  }
  last_quorum_known_ = true;
  RefuseOutsiders();
  Persist();
  for (const auto& [replica, other] : replica_table_.processes()) CatchUp(other);
  // The last to report has not been a straggler until now.
  if (round_.first_join) round_.first_join = now_;
  next_sweep_ = now_;
}

// The first quorum fixes the job's length. Until then, those who are waiting do.
bool QuorumMachine::AcceptTotalSteps(ReplicaId replica, ReplicaRecord& process, const Join& join) {
  if (join.leaving || total_steps_ == join.total_steps) return true;
  if (!last_quorum_ && std::ranges::none_of(replica_table_.processes(), [](const auto& entry) {
        return entry.second.join && !entry.second.join->leaving;
      })) {
    total_steps_ = join.total_steps;
    return true;
  }
  const absl::Status error = absl::InvalidArgumentError(absl::StrFormat(
      "rank %d asks for %d steps, but the coordinator's job %s %d; %s", Raw(replica),
      join.total_steps, final_version_ ? "has finished after" : "runs for", *total_steps_,
      final_version_ ? "another job needs another coordinator and state directory"
                     : "give every replica the same number"));
  effects_.events.emplace_back(event::Misconfigured{std::string(error.message())});
  Refuse(process, error);
  return false;
}

// The first quorum fixes the number of ranks per replica. Until then, those who are connected do.
absl::Status QuorumMachine::CheckFirstRank(ReplicaId first_rank, int ranks) const {
  if ((last_quorum_ || !connections_.empty()) && ranks != replica_table_.ranks_per_replica()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the replica of rank %d has a ranks_per_replica of %d, but the job's is %d; give every "
        "worker the same MUSTER_RANKS_PER_REPLICA",
        Raw(first_rank), ranks, replica_table_.ranks_per_replica()));
  }
  if (Raw(first_rank) % ranks != 0) {
    return absl::InvalidArgumentError(
        absl::StrFormat("rank %d cannot lead a replica of %d ranks, as it is no multiple of that",
                        Raw(first_rank), ranks));
  }
  const int expected = options_.expected_replicas;
  if (expected % ranks != 0) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the coordinator expects %d workers (--nodes), which do not make whole "
                        "replicas of %d ranks",
                        expected, ranks));
  }
  if (expected > 0 && expected / ranks < options_.min_replicas) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "--min-replicas is %d, but %d workers with %d ranks per replica make only %d",
        options_.min_replicas, expected, ranks, expected / ranks));
  }
  return absl::OkStatus();
}

absl::Status QuorumMachine::CheckLookup(const LookupRequest& lookup) const {
  MUSTER_RETURN_IF_ERROR(failure_);
  if (lookup.ranks_per_replica == 1) {
    return absl::InvalidArgumentError("a replica of one rank has no other shards");
  }
  return CheckFirstRank(lookup.first_rank, lookup.ranks_per_replica);
}

void QuorumMachine::HandleLookup(ConnectionId from, const LookupRequest& lookup) {
  absl::Status error = CheckLookup(lookup);
  // A first shard that has been in a quorum admits no more shards, and no new replica gets in.
  if (error.ok() && options_.shrink_only && last_quorum_known_ && !finished()) {
    error = OutsiderError(lookup.first_rank);
  }
  if (!error.ok()) {
    RefuseConnection(from, error);
    return;
  }
  if (const std::optional<ConnectionId> surplus = lookups_.Add(from, lookup)) {
    RefuseConnection(
        *surplus,
        absl::UnavailableError(absl::StrFormat(
            "too many shards are looking for rank %d; give each worker its own MUSTER_RANK",
            Raw(lookup.first_rank))));
    if (surplus == from) return;
  }
  if (const ReplicaRecord* first_shard = replica_table_.Find(lookup.first_rank))
    AnswerLookup(from, *first_shard);
}

void QuorumMachine::Handle(ReplicaId /*replica*/, ReplicaRecord& process,
                           const LookupRequest& /*lookup*/) {
  Refuse(process, absl::InvalidArgumentError("a lookup needs a connection of its own"));
}

void QuorumMachine::Handle(ReplicaId replica, ReplicaRecord& process,
                           const FirstShardAddress& first_shard_address) {
  process.first_shard_address = first_shard_address.address;
  for (const ConnectionId asker : lookups_.For(replica)) AnswerLookup(asker, process);
}

void QuorumMachine::AnswerLookup(ConnectionId asker, const ReplicaRecord& first_shard) {
  if (first_shard.first_shard_address.empty() || first_shard.last_join_number != 0) return;
  effects_.send.emplace_back(
      asker, LookupResponse{first_shard.first_shard_address, first_shard.incarnation,
                            options_.heartbeat_timeout});
}

void QuorumMachine::RecheckLookups() {
  std::vector<std::pair<ConnectionId, absl::Status>> refused;
  for (const auto& [connection, lookup] : lookups_.all()) {
    if (absl::Status error = CheckLookup(lookup); !error.ok()) {
      refused.emplace_back(connection, std::move(error));
    }
  }
  for (const auto& [connection, error] : refused) RefuseConnection(connection, error);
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

void QuorumMachine::ReportWaiting() {
  std::string reason;
  const absl::Duration quiet = std::min(options_.heartbeat_timeout, absl::Seconds(5));
  if (waiting_since_ && now_ - *waiting_since_ >= quiet) {
    reason = Describe(wait_, decision_input());
  }
  if (reason.empty() && last_quorum_) reason = DescribeDelay();
  if (std::exchange(notice_, reason) == reason || reason.empty()) return;
  effects_.events.emplace_back(event::Waiting{reason});
  for (const auto& [replica, process] : replica_table_.processes()) {
    if (process.join) Send(process, WaitNotice{reason});
  }
}

// Why a quorum that has not ended gets no further, if that is so.
std::string QuorumMachine::DescribeDelay() const {
  const absl::Duration unusual = std::min(absl::Seconds(30), options_.step_timeout / 4);
  std::vector<ReplicaId> spared;
  std::vector<ReplicaId> slow;
  bool anyone_waits = false;
  for (const auto& [replica, process] : replica_table_.processes()) {
    if (!process.monitored() || process.evicted ||
        last_quorum_->MemberOf(replica, process) == nullptr) {
      continue;
    }
    if (process.silent || process.stalled) {
      spared.push_back(replica);
    } else if (!process.in_program) {
      anyone_waits = true;
    } else if (process.last_heard - process.last_call >= std::max(unusual, 4 * process.own_time)) {
      slow.push_back(replica);
    }
  }
  if (!spared.empty()) {
    return absl::StrFormat(
        "waiting for %s to respond, since no other replica has the state; "
        "--rollback-after gives up on such members",
        HumanRanks(spared));
  }
  if (slow.empty() || !anyone_waits) return "";
  return absl::StrFormat(
      "waiting for %s, busy in the program's own code for over %s (--step-timeout is %s)",
      HumanRanks(slow), HumanDuration(unusual), HumanDuration(options_.step_timeout));
}

ReplicaStatus QuorumMachine::StatusOf(ReplicaId replica, const ReplicaRecord& process) const {
  const QuorumMember* const member =
      last_quorum_ ? last_quorum_->MemberOf(replica, process) : nullptr;
  const bool in_quorum = member != nullptr && process.monitored();
  return {.replica = replica,
          .launch = process.launch,
          .activity = ActivityOf(process, in_quorum),
          .step = process.version ? process.version->step : 0,
          .connected = process.presence == Presence::kConnected,
          .in_quorum = in_quorum,
          .holds_state = last_quorum_ && last_quorum_->IsHolder(replica, process),
          .ended_normally = process.ended_normally,
          .name = process.name,
          .host = process.host,
          .committed = member != nullptr && member->committed,
          .evicted = process.evicted && process.monitored(),
          .draining = process.draining && process.monitored(),
          .own_time = process.own_time,
          .in_program_for = std::max(process.last_heard - process.last_call, absl::ZeroDuration()),
          .heard_ago = now_ - process.last_heard};
}

bool QuorumMachine::Holds(ReplicaId replica, const ReplicaRecord& process) const {
  return process.ended_normally || (last_quorum_ && last_quorum_->IsHolder(replica, process));
}

std::optional<std::pair<ReplicaId, ReplicaId>> QuorumMachine::FindHolders() const {
  return holders_.Find(replica_table_, [this](ReplicaId replica, const ReplicaRecord& process) {
    return Holds(replica, process);
  });
}

JobStatus QuorumMachine::status(ReplicaId first, int count) const {
  JobStatus status = {.quorum = last_id(),
                      .step = newest_step_,
                      .total_steps = total_steps_.value_or(0),
                      .finished = final_version_.has_value(),
                      .failure = failure_,
                      .ranks_per_replica = replica_table_.ranks_per_replica(),
                      .stage = stage_};
  const auto& processes = replica_table_.processes();
  const auto begin = processes.lower_bound(first);
  const auto end = processes.lower_bound(ReplicaId{Raw(first) + count});
  for (auto at = begin; at != end; ++at) status.replicas.push_back(StatusOf(at->first, at->second));
  if (const auto holders = FindHolders()) {
    status.held_below = holders->first < first;
    status.held_above = Raw(holders->second) >= Raw(first) + count;
  }
  return status;
}

JobStatus QuorumMachine::status() const {
  JobStatus all = status(ReplicaId{0}, kMaxRanks);
  if (!ended()) {
    const Decision decision = Decide(decision_input());
    if (const auto* wait = std::get_if<decision::Wait>(&decision)) {
      all.waiting = Describe(*wait, decision_input());
    }
  }
  int position = -1;
  for (ReplicaStatus& replica : all.replicas) {
    if (last_quorum_ && last_quorum_->members.contains(replica.replica)) ++position;
    replica.spare = replica.in_quorum && options_.IsSpare(position);
    if (replica.spare && replica.activity == Activity::kTraining)
      replica.activity = Activity::kSpare;
  }
  return all;
}

// Deciding looks at every replica. While the wait needs all of a set, only the one in its middle is
// watched, so that a quorum of N takes about log N decisions and not N.
void QuorumMachine::EvaluateAfter(ReplicaId changed) {
  if (!wait_.needs_all || changed == wait_.ranks[wait_.ranks.size() / 2] || death_unchecked_) {
    EvaluateSoon();
  }
}

// When all of a large job join, leave or die at once, one decision serves many.
void QuorumMachine::EvaluateSoon() {
  decision_wanted_ = true;
  if (now_ >= next_decision_) Evaluate();
}

void QuorumMachine::NoteStored(absl::Time now) {
  if (large()) next_decision_ = std::max(next_decision_, now + (now - now_));
}

void QuorumMachine::Evaluate() {
  if (large())
    next_decision_ = now_ + options_.pause_per_replica * replica_table_.processes().size();
  decision_wanted_ = false;
  bool more = true;
  while (more && !ended()) {
    wait_ = {};
    more = std::visit(
        [&](auto&& decision) { return Apply(std::forward<decltype(decision)>(decision)); },
        Decide(decision_input()));
  }
  holders_.IncludeAll();
  // With no holder left, a rollback rests on these deaths, and nobody would report them again.
  if (std::exchange(death_unchecked_, false) && last_quorum_known_ && !FindHolders()) Persist();
}

DecisionInput QuorumMachine::decision_input() const {
  constexpr std::int64_t kNever = std::numeric_limits<std::int64_t>::max();
  const std::optional<absl::Time> since = round_.first_join ? round_.first_join : waiting_since_;
  return {.now = now_,
          .started = started_,
          .options = options_,
          .replica_table = replica_table_,
          .last_quorum = last_quorum_,
          .guard = guard_,
          .last_quorum_known = last_quorum_known_,
          .grace_over = since && now_ - *since >= options_.join_timeout,
          .transfer_quorums = transfer_quorums_,
          .total_steps = std::min(total_steps_.value_or(kNever), stop_step_.value_or(kNever)),
          .waited = now_ - since.value_or(now_)};
}

bool QuorumMachine::Apply(decision::Wait wait) {
  // Replicas that were asked to read their folders have not ceased to wait.
  const auto was_asked = [](const auto& entry) {
    return entry.second.asked && entry.second.responsive();
  };
  if (wait.cause == decision::Wait::Cause::kNoJoin && waiting_since_ &&
      std::ranges::none_of(replica_table_.processes(), was_asked)) {
    waiting_since_.reset();
  }
  wait_ = std::move(wait);
  return false;
}

bool QuorumMachine::Apply(const decision::Form& form) {
  if (Raw(highest_id()) == kMaxCounter) {
    return Apply(
        decision::Fail{absl::DataLossError("the job failed: its last quorum has the highest id, so "
                                           "a member or the state is damaged")});
  }
  if (last_quorum_) {
    bool whole = true;
    bool abandoned = false;
    std::vector<ReplicaId> lacking_base;
    std::vector<ReplicaId> dropped;
    for (const auto& [replica, member] : last_quorum_->members) {
      const ReplicaRecord* process = replica_table_.Find(replica, member.incarnation);
      const bool joined = process != nullptr && process->join;
      whole &= joined;
      abandoned |= !joined && !member.left_in_order;
      if (!joined && process != nullptr && process->responsive()) dropped.push_back(replica);
      if (joined && !process->join->Brings(form.base)) lacking_base.push_back(replica);
    }
    const auto verdict = guard_.Judge(now_, form.base, whole, lacking_base);
    if (!verdict.ok()) return Apply(decision::Fail{verdict.status()});
    if (*verdict) {
      effects_.events.emplace_back(**verdict);
      return true;
    }
    if (!dropped.empty()) {
      effects_.events.emplace_back(event::Waiting{absl::StrFormat(
          "going on without %s, which did not join within --join-timeout", HumanRanks(dropped))});
    }
    if (abandoned) Break("the next quorum has formed without some of its members");
  }
  if (form.rollback) {
    if (absl::Status error = guard_.NoteRollback(newest_step_, form.base.step); !error.ok()) {
      return Apply(decision::Fail{std::move(error)});
    }
    effects_.events.emplace_back(
        event::RolledBack{std::max(newest_step_, form.base.step), form.base.step});
  }
  Announce(form);
  return false;
}

void QuorumMachine::Announce(const decision::Form& form) {
  const QuorumId id{Raw(highest_id()) + 1};
  const bool has_spares = std::ssize(form.members) > options_.max_replicas;
  const auto quorum = std::make_shared<Quorum>(
      Quorum{.header = {id, origin_, form.base, total_steps_.value_or(0), stop_step_, run()},
             .transfer_only = form.transfer_only,
             .active = has_spares ? options_.max_replicas : 0,
             .one_step = std::ssize(form.members) < options_.min_replicas});
  event::QuorumFormed formed = {.quorum = id,
                                .step = form.base.step,
                                .members = form.members,
                                .stage = stage_,
                                .fresh = form.base.quorum == QuorumId{}};
  last_quorum_ = LastQuorum{.header = quorum->header};
  for (const ReplicaId replica : form.members) {
    ReplicaRecord& process = *replica_table_.Find(replica);
    const bool heals = !process.join->Brings(form.base);
    if (heals) formed.healing.push_back(replica);
    if (options_.IsSpare(static_cast<int>(quorum->members.size())))
      formed.spares.push_back(replica);
    if (!std::exchange(process.has_served, true)) process.first_step = form.base.step;
    quorum->members.push_back({replica, process.join->address, heals});
    last_quorum_->members[replica] = {.incarnation = process.incarnation,
                                      .launch = process.launch,
                                      .admission = process.admission,
                                      .has_state = !heals};
  }
  quorum->relayed = std::ssize(form.members) > options_.largest_small_job;
  AnswerJoins(quorum);
  effects_.events.emplace_back(std::move(formed));

  last_quorum_known_ = true;
  round_ = {};
  newest_step_ = form.base.step;
  transfer_quorums_ = form.transfer_only ? transfer_quorums_ + 1 : 0;
  waiting_since_.reset();
  notice_.clear();
  RefuseOutsiders();
  Persist();
}

void QuorumMachine::AnswerJoins(const std::shared_ptr<const Quorum>& quorum) {
  const auto unlisted = std::make_shared<Quorum>(*quorum);
  unlisted->members = {};
  const int members = static_cast<int>(quorum->members.size());
  for (int position = 0; position < members; ++position) {
    const Quorum::Member& member = quorum->members[position];
    ReplicaRecord& process = *replica_table_.Find(member.replica);
    Announcement announcement = {std::exchange(process.join, std::nullopt)->number, quorum};
    if (quorum->relayed && position > 0) {
      const Quorum::Member& source = quorum->members[RelaySourceOf(position)];
      announcement.quorum = unlisted;
      announcement.relay_parent = {members, position, member.heals, source.replica, source.address};
    }
    Send(process, std::move(announcement));
  }
}

bool QuorumMachine::Apply(const decision::Finalize& finalize) {
  final_version_ = finalize.version;
  final_hash_ = finalize.hash;
  newest_step_ = finalize.version.step;
  Persist();
  effects_.events.emplace_back(event::Finished{finalize.version.step, stage_});
  for (auto& [replica, process] : replica_table_.processes()) {
    if (process.join) AnswerAfterFinish(process);
  }
  return false;
}

bool QuorumMachine::Apply(const decision::Release& release) {
  for (const auto& [replica, answer] : release.answers) {
    ReplicaRecord& process = *replica_table_.Find(replica);
    process.released = answer;
    Send(process, answer);
    const bool failed = process.join->departure == Departure::kError;
    if (!failed) {
      effects_.events.emplace_back(
          event::Left{replica, process.launch, !answer.others_have_state && !answer.outdated});
    }
    if (QuorumMember* member = last_quorum_ ? last_quorum_->MemberOf(replica, process) : nullptr) {
      member->left_in_order =
          process.join->change_agreed && process.join->last_quorum == last_quorum_->header.id;
      if (!failed) last_quorum_->left_at = now_;
      KeepNewest(last_quorum_->left_with, answer.newest);
    }
    MarkGone(replica, process, failed ? "dropped out" : "left");
  }
  return true;
}

bool QuorumMachine::Apply(const decision::Stop& stop) {
  stop_step_ = stop.step;
  return true;
}

bool QuorumMachine::Apply(const decision::Ask& ask) {
  for (int turn = 0; const ReplicaId replica : ask.replicas) {
    ReplicaRecord& process = *replica_table_.Find(replica);
    QuorumMember* const member = last_quorum_ ? last_quorum_->MemberOf(replica, process) : nullptr;
    if (member != nullptr && ask.kind == Request::Kind::kDiscard) member->has_state = false;
    Ask(process, {.kind = ask.kind, .version = ask.version, .turn = turn++});
  }
  return true;
}

bool QuorumMachine::Apply(const decision::DiscardStates& discard) {
  std::string& difference = last_quorum_->difference;
  if (difference.empty()) difference = "their hashes";
  effects_.events.emplace_back(
      event::Diverged{discard.replicas, discard.version.step, difference, discard.tie});
  if (!std::exchange(last_quorum_->difference_counted, true)) {
    absl::Status error = guard_.NoteDifference(discard.version.step, difference);
    if (!error.ok()) return Apply(decision::Fail{std::move(error)});
  }
  return Apply(decision::Ask{discard.replicas, Request::Kind::kDiscard});
}

bool QuorumMachine::Apply(const decision::Fail& fail) {
  failure_ = fail.error;
  Persist();
  effects_.events.emplace_back(event::Failed{failure_});
  for (auto& [replica, process] : replica_table_.processes()) {
    Refuse(process, failure_);
    if (process.monitored()) process.presence = Presence::kEnded;
  }
  RecheckLookups();
  return false;
}

}  // namespace muster
