// When the QuorumMachine decides what to do about the joins, and how it carries that out.

#include <algorithm>
#include <memory>
#include <utility>
#include <variant>
#include <vector>

#include <absl/strings/str_format.h>

#include "base/text.h"
#include "base/time.h"
#include "protocol/quorum/quorum_machine.h"

namespace muster {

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
  // There is nothing to follow if the members have stopped, and they may be waiting for a learner.
  using Cause = decision::Wait::Cause;
  const bool trains = wait_.cause == Cause::kNoJoin || wait_.cause == Cause::kStragglers;
  if (!learners_.empty() && (ended() || !trains || !FindHolders()))
    SendAnswers(learners_.DismissAll());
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
    if (heals && !form.transfer_only && !process.join->unfollowed.empty())
      effects_.events.emplace_back(event::Pausing{replica, process.join->unfollowed});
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
  SendAnswers(learners_.Review(replica_table_, *last_quorum_));
  RequestFeeds();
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
    if (!failed) learners_.Forget(replica);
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
