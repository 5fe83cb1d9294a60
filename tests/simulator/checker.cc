#include "simulator/checker.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include <absl/strings/str_format.h>

namespace muster::sim {

void Checker::Started(Incarnation worker) { workers_[worker] = {}; }

void Checker::Holds(Incarnation worker, const Version& version, Weights weights) {
  workers_[worker].version = version;
  if (!weights.damaged && !weights.half_done &&
      weights_.try_emplace(KeyOf(version), weights.bits).first->second != weights.bits) {
    world_.Violate(
        absl::StrFormat("two states of step %d have one version but different bits", version.step));
  }
}

void Checker::LostState(Incarnation worker) { workers_[worker].version.reset(); }

void Checker::Reloaded(Incarnation worker) {
  workers_[worker].entered.reset();
  workers_[worker].reloaded = true;
}

void Checker::Hashed(Weights weights) {
  if (weights.half_done) world_.Violate("a state was hashed in the middle of a step");
}

void Checker::Serves(Weights weights) {
  if (weights.half_done) world_.Violate("a state was healed from in the middle of a step");
}

void Checker::Overwrites(Weights weights) {
  if (weights.half_done) world_.Violate("a state was replaced in the middle of a step");
}

void Checker::Left(Weights weights) {
  if (weights.half_done) world_.Violate("a worker left in order in the middle of a step");
}

void Checker::LeftBehind() {
  if (world_.plan().only_damage && exposed_.empty()) {
    world_.Violate("a member was left behind although nothing had failed");
  }
  ++coverage_.members_left_behind;
}

void Checker::SawDifference(Weights weights) {
  if (weights.damaged) exposed_.insert(weights.bits);
}

void Checker::PassedOn(Weights weights) {
  if (weights.half_done) world_.Violate("a state was passed on in the middle of a step");
  if (!weights.damaged || damage_spread_) return;
  if (world_.plan().only_damage || exposed_.contains(weights.bits)) {
    world_.Violate("a damaged state was passed on, although it could be told from a sound one");
  }
  damage_spread_ = true;
  ++coverage_.unseen_damage;
}

void Checker::Saved(const Version& version, Weights weights) {
  const Version id = CheckpointOf(version);
  if (weights.half_done) world_.Violate("a state was saved in the middle of a step");
  if (std::ranges::count(checkpoints_, id, &Checkpoint::version) > 0) return;
  PassedOn(weights);
  const auto step_of = [](const Checkpoint& each) { return each.version.step; };
  checkpoints_.insert(std::ranges::upper_bound(checkpoints_, id.step, {}, step_of), {id, weights});
}

void Checker::Heard(Incarnation worker, const QuorumHeader& quorum) {
  workers_[worker].heard = quorum;
}

void Checker::Entered(Incarnation worker, const QuorumHeader& quorum) {
  workers_[worker].entered = quorum;
  workers_[worker].reloaded = false;
}

// A coordinator that has restarted tells the members of a learner anew.
void Checker::StartedFeed(std::uint64_t ticket, const Version& version) {
  const auto first =
      feed_starts_.try_emplace({ticket, version.quorum, version.origin}, version.step);
  if (first.first->second != version.step && !repeated_tickets_.contains(ticket))
    world_.Violate("a learner's sources started from different steps");
}

void Checker::Shared(const Shares& shares) {
  if (shares.costs.empty()) return;
  if (!slowed_down_ && world_.plan().noise_percent == Plan::kUsualNoise)
    world_.Violate("members of equal speed got unequal shares");
  ++coverage_.uneven_shares;
  coverage_.probes += std::ranges::count(shares.costs, Shares::kProbed) > 0 ? 1 : 0;
}

void Checker::Reduced(const Version& from, std::vector<MicroBatch> all) {
  std::ranges::sort(all, {}, &MicroBatch::index);
  if (!std::ranges::equal(all, std::views::iota(0, world_.plan().micro_batches), {},
                          &MicroBatch::index)) {
    world_.Violate("a step did not have each of its micro-batches exactly once");
  }
  if (std::ranges::count(all, from, &MicroBatch::from) != std::ssize(all))
    world_.Violate("a step had a micro-batch that was computed on another state");
}

void Checker::Voted(const Quorum& quorum, const Version& from, bool skip) {
  const Key key = {quorum.header.id, quorum.header.origin, from.step + 1};
  Ballot& ballot = ballots_.try_emplace(key, Ballot{from, static_cast<int>(quorum.members.size())})
                       .first->second;
  --ballot.missing;
  ballot.skip |= skip;
  if (ballot.from != from) world_.Violate("members of one quorum voted from different versions");
  if (std::ssize(quorum.members) < world_.plan().quorum.min_replicas &&
      from != quorum.header.base) {
    world_.Violate("a quorum with fewer members than the minimum took a second step");
  }
}

void Checker::Committed(const Version& version, bool skipped, bool by_vote) {
  const auto ballot = ballots_.find(KeyOf(version));
  if (ballot == ballots_.end() || ballot->second.missing != 0) {
    world_.Violate(absl::StrFormat("step %d committed without every member's yes", version.step));
    return;
  }
  if (skipped != ballot->second.skip) {
    world_.Violate(absl::StrFormat("members disagree on whether step %d is skipped", version.step));
  }
  QuorumRecord& era = *EraOf(version.quorum, version.origin);
  if (by_vote && era.rolled_back) world_.Violate("a quorum committed after it was rolled back");
  era.furthest_commit = std::max(era.furthest_commit, version.step);
  CheckOrphans(era);
}

void Checker::Finished(const Version& version, Weights weights) {
  const Plan& plan = world_.plan();
  if (version.step < wanted_end_.value_or(plan.steps))
    world_.Violate("a loop ended normally, but early");
  // Only a fault can keep the wish from being heard.
  if (plan.only_damage && exposed_.empty() && plan.early_end != EarlyEnd::kNone &&
      version.step != plan.early_step) {
    world_.Violate("the job trained on after the program had ended it");
  }
  coverage_.early_ends += version.step < plan.steps ? 1 : 0;
  PassedOn(weights);
  const auto stored = std::ranges::find(checkpoints_, CheckpointOf(version), &Checkpoint::version);
  // As ReplicaCheckpoints::ReplaceIfOther() does.
  if (stored != checkpoints_.end() && stored->weights.damaged) stored->weights = weights;
  if (plan.checkpoint_every > 0 && (stored == checkpoints_.end() || stored->weights != weights)) {
    world_.Violate("a loop ended normally on a state that no checkpoint has");
  }
  if (result_.value_or(weights) != weights) {
    world_.Violate("two loops ended normally with different weights");
  }
  result_ = weights;
}

void Checker::Interrupted(Incarnation worker) {
  if (workers_[worker].went_on_from) world_.Violate("a signal broke off an irreversible step");
}

void Checker::Stopped(Incarnation worker) { workers_[worker].alive = false; }

void Checker::Formed(const DurableState& stored, const std::vector<ReplicaId>& healing,
                     bool rollback) {
  if (std::exchange(forgot_, false)) CheckNobodyKnowsBetter(QuorumId{});
  if (last_ != nullptr) {
    if (stored.quorum->id <= last_->header.id) world_.Violate("a quorum id did not increase");
    if (rollback) {
      CheckRollback(*last_);
      CheckCheckpoints(stored);
    } else {
      CheckSuccession(*last_, stored, healing);
    }
  }
  const bool has_mid_step_member = CheckMidStep(stored, healing, rollback);
  QuorumRecord& era = eras_.emplace_back(QuorumRecord{*stored.quorum});
  era.has_mid_step_member = has_mid_step_member;
  last_ = &era;
  for (const DurableState::Member& member : stored.members) era.members.insert(member.incarnation);
  if (!checkpoints_.empty()) era.saved_before = checkpoints_.back().version.step;
}

void Checker::Announced(const Announcement& announcement,
                        const std::optional<DurableState>& on_disk) {
  const Quorum& quorum = *announcement.quorum;
  const int members = announcement.relay_parent ? announcement.relay_parent->members
                                                : static_cast<int>(quorum.members.size());
  if (!on_disk || on_disk->quorum != quorum.header) {
    world_.Violate("a quorum was announced before it was on disk");
  }
  if (!quorum.transfer_only && members < world_.plan().quorum.min_replicas) {
    const QuorumRecord* era = EraOf(quorum.header.id, quorum.header.origin);
    if (!era->has_mid_step_member) world_.Violate("a quorum has fewer members than the minimum");
    ++coverage_.quorums_below_minimum;
  }
  const int most = world_.plan().quorum.max_replicas;
  const int working = quorum.active > 0 ? quorum.active : members;
  if (working != (most > 0 ? std::min(members, most) : members)) {
    world_.Violate("the work is not shared among as many members as it should be");
  }
  coverage_.quorums_with_spares += working < members ? 1 : 0;
}

Checker::QuorumRecord* Checker::EraOf(QuorumId id, std::uint64_t origin) {
  const auto found = std::ranges::find_if(eras_, [&](const QuorumRecord& era) {
    return era.header.id == id && era.header.origin == origin;
  });
  return found == eras_.end() ? nullptr : &*found;
}

void Checker::Forgot() {
  forgot_ = true;
  last_ = nullptr;
}

void Checker::Stored(const DurableState& stored) {
  if (!stored.quorum || !std::exchange(forgot_, false)) return;
  ++coverage_.relearned_histories;
  CheckNobodyKnowsBetter(stored.quorum->id);
  last_ = EraOf(stored.quorum->id, stored.quorum->origin);
  // A member that missed the announcement is now nowhere on record as one.
  std::erase_if(last_->members,
                [&](Incarnation member) { return workers_[member].heard != last_->header; });
}

void Checker::CheckNobodyKnowsBetter(QuorumId relearned) {
  for (const auto& [incarnation, worker] : workers_) {
    if (worker.alive && worker.heard && worker.heard->id > relearned) {
      world_.Violate("a coordinator without its disk missed a quorum that a living worker knows");
    }
  }
}

void Checker::CheckSuccession(QuorumRecord& last, const DurableState& next,
                              const std::vector<ReplicaId>& healing) {
  const Version& base = next.quorum->base;
  if (!Descends(base, last.header.base)) {
    world_.Violate("a base does not descend from the last one, and no rollback was reported");
  }
  bool shares_a_member = false;
  for (const DurableState::Member& member : next.members) {
    if (!last.members.contains(member.incarnation)) continue;
    shares_a_member = true;
    const Worker& survivor = workers_[member.incarnation];
    if (survivor.entered != last.header || !survivor.version) continue;
    if (!Descends(base, *survivor.version)) world_.Violate("a survivor lost a step it committed");
    if (std::ranges::binary_search(healing, member.replica)) {
      world_.Violate("a survivor needs a state transfer");
    }
  }
  if (!shares_a_member) world_.Violate("a quorum holds no member of the one before");
  last.next_base_step = base.step;
  coverage_.orphaned_commits += last.furthest_commit > base.step ? 1 : 0;
  CheckOrphans(last);
}

// Returns whether a member has gone on from the base. One that is a step behind is about to commit.
bool Checker::CheckMidStep(const DurableState& next, const std::vector<ReplicaId>& healing,
                           bool rollback) {
  if (std::ranges::none_of(next.members, [&](const DurableState::Member& member) {
        const Worker& worker = workers_[member.incarnation];
        return worker.went_on_from == next.quorum->base;
      })) {
    return false;
  }
  ++coverage_.closed_quorums;
  const auto is_new = [&](const DurableState::Member& member) {
    return last_ == nullptr || !last_->members.contains(member.incarnation);
  };
  if (rollback || !healing.empty() || std::ranges::any_of(next.members, is_new)) {
    world_.Violate("a quorum took in a newcomer or a healer in the middle of a step");
  }
  return true;
}

void Checker::CheckRollback(QuorumRecord& last) {
  last.rolled_back = true;
  if (world_.plan().quorum.rollback_after != absl::InfiniteDuration()) return;
  for (const Incarnation member : last.members) {
    const Worker& worker = workers_[member];
    if (!worker.alive || worker.leaving || worker.reloaded || !worker.version) continue;
    const Version& version = *worker.version;
    if (version == last.header.base || EraOf(version.quorum, version.origin) == &last) {
      world_.Violate("the job rolled back while a member with the newest state was alive");
    }
  }
}

void Checker::CheckCheckpoints(const DurableState& next) {
  const Version& base = next.quorum->base;
  if (world_.plan().only_damage && !checkpoints_.empty() &&
      base.step < checkpoints_.back().version.step) {
    world_.Violate("the job rolled back further than a checkpoint that was on disk");
  }
  coverage_.resumed_checkpoints += base.quorum == QuorumId{} && base.step > 0 ? 1 : 0;
  if (base.step < last_->saved_before) world_.Violate("the job rolled back past a checkpoint");
  for (const DurableState::Member& member : next.members) {
    const std::optional<Version>& version = workers_[member.incarnation].version;
    if (version && version->quorum == QuorumId{} && version->step > base.step) {
      world_.Violate("the job rolled back further than a checkpoint that a member had loaded");
    }
  }
}

// One vote may be under way when a quorum is succeeded, but it can never get past that.
void Checker::CheckOrphans(const QuorumRecord& era) {
  if (era.next_base_step && era.furthest_commit > *era.next_base_step + 1) {
    world_.Violate("a quorum went on committing beside its successor");
  }
}

bool Checker::Descends(Version version, const Version& ancestor) const {
  while (KeyOf(version) != KeyOf(ancestor)) {
    const auto ballot = ballots_.find(KeyOf(version));
    if (ballot == ballots_.end()) return false;
    version = ballot->second.from;
  }
  return true;
}

}  // namespace muster::sim
