// How a replica gets into a quorum: it follows the job, links with the members, and heals.

#include <algorithm>
#include <utility>

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "base/time.h"
#include "muster/interrupt.h"
#include "protocol/quorum/events.h"
#include "protocol/quorum/recovery_plan.h"
#include "worker/replica/first_shard.h"
#include "worker/replica/member_list.h"

namespace muster {
namespace {

// So many members lock the folder, so that a large job does not fill it with their files.
constexpr int kLockHolders = 8;
constexpr const char* kOtherStateReason =
    "its replay of the members' steps led to another state than theirs";

}  // namespace

// A running job's state is newer than its checkpoint, so that is read only if there is none.
absl::Status FirstShardRole::Begin() {
  const bool follows = context_.options.heal_in_background;
  follower_.emplace(Follower::Context{shards_, session_,
                                      follows ? addresses_ : std::vector<std::string>(),
                                      *total_steps_, round_, context_.wants_to_leave});
  MUSTER_ASSIGN_OR_RETURN(const bool is_running, follower_->Ask());
  if (!follower_->progress().goes_on) follower_.reset();
  if (!is_running) return Resume();
  if (checkpoints_) checkpoints_->NoteNewest();
  return absl::OkStatus();
}

absl::StatusOr<std::optional<shard::BeginStep>> FirstShardRole::Follow() {
  while (follower_) {
    const std::shared_ptr<const Quorum> quorum = session_.machine()->quorum();
    const bool is_late = late_hash_ && quorum;
    const auto until = is_late ? std::optional(quorum->header.base.step) : std::nullopt;
    MUSTER_ASSIGN_OR_RETURN(std::optional<shard::BeginStep> begin, follower_->Next(until));
    if (begin || !is_late) return begin;

    const std::uint64_t wanted = *std::exchange(late_hash_, std::nullopt);
    if (follower_->progress().step != until) {
      LeaveQuorum({.reason = "it could not replay the last step"});
      continue;
    }
    MUSTER_ASSIGN_OR_RETURN(const shard::Hashed own, shards_.Run(shard::Hash{}));
    if (!HasReached(*quorum, follower_->progress(), own.hash, wanted) || !executor_.linked()) {
      MUSTER_RETURN_IF_ERROR(follower_->Stop(executor_.linked() ? kOtherStateReason : ""));
      LeaveQuorum({.reason = kOtherStateReason});
      break;
    }
    MUSTER_RETURN_IF_ERROR(NoteHealed(quorum->header.base, follower_->report()));
    session_.machine()->Entered();
  }
  return std::nullopt;
}

absl::Status FirstShardRole::Enter() {
  absl::StatusOr<std::shared_ptr<Cancellation>> cancellation = Cancellation::Create();
  shard::Enter enter = {.round = ++round_};
  {
    MemberSession::Access machine = session_.machine();
    enter.quorum = machine->quorum();
    enter.position = machine->position();
    if (cancellation.ok()) machine.Guard(*cancellation);
  }
  if (enter.quorum == nullptr) return absl::OkStatus();  // The job has just ended.
  position_ = enter.position;
  members_ = 1;
  late_.clear();
  late_hash_.reset();
  run_ = enter.quorum->header.run;
  if (absl::Status error = LockFolder(*enter.quorum); !error.ok()) {
    if (IsInterrupted(error)) return error;
    // If the job has trained in this folder, it is the other one that has to give way.
    const bool fatal = absl::IsAlreadyExists(error) && IsFresh(enter.quorum->header.base);
    LeaveQuorum({.kind = fatal ? Fault::Kind::kFatal : Fault::Kind::kLocal,
                 .reason = std::string(error.message())});
    return absl::OkStatus();
  }
  MUSTER_RETURN_IF_ERROR(cancellation.ok() ? Link(enter, *std::move(cancellation))
                                           : LeaveOnError(cancellation.status()));
  const Version& base = enter.quorum->header.base;
  step_ = base.step;
  std::uint64_t state_bytes = 0;
  if (executor_.linked() && executor_.links().anyone_heals())
    MUSTER_RETURN_IF_ERROR(Heal(*enter.quorum, state_bytes));
  if (executor_.linked()) MUSTER_RETURN_IF_ERROR(AwaitMembers(*enter.quorum, state_bytes));
  if (executor_.linked()) {
    members_ = executor_.links().size();
    generation_ = executor_.links().generation();
  }
  if (!executor_.linked()) late_hash_.reset();
  if (!executor_.linked() || late_hash_) return absl::OkStatus();
  if (IsFresh(base)) {
    compared_since_ = base.step;
    LogResumption(*enter.quorum);
  }
  if (base.step == 0 && context_.options.hash_interval > 0 && !session_.machine()->mid_step()) {
    MUSTER_ASSIGN_OR_RETURN(initial_hash_, HashState());
    gradient_commits_ = 0;
  }
  if (checkpoints_ && position_ == 0) checkpoints_->CheckExpected(/*in_new_quorum=*/true);
  session_.machine()->Entered();
  return absl::OkStatus();
}

absl::Status FirstShardRole::LockFolder(const Quorum& quorum) {
  if (!checkpoints_ || position_ >= kLockHolders) return absl::OkStatus();
  absl::Status error = checkpoints_->Lock(quorum.header.run);
  if (error.ok() || absl::IsAlreadyExists(error) || IsInterrupted(error)) return error;
  // A folder that is out of reach for a while costs a checkpoint at most.
  LogDebug(error.message());
  return absl::OkStatus();
}

absl::Status FirstShardRole::Link(shard::Enter& enter, std::shared_ptr<Cancellation> cancellation) {
  if (enter.quorum->relayed) {
    const RelayOptions relay = {enter.quorum, session_.machine()->relay_parent(),
                                ReplicaId{executor_.rank()}, cancellation.get()};
    const auto listed = RelayMemberList(executor_.listener(), executor_.link_options(), relay);
    if (!listed.ok()) return LeaveOnError(listed.status());
    enter.quorum = *listed;
  }
  control_->Watch(enter.round, cancellation);
  MUSTER_ASSIGN_OR_RETURN(shard::Linked linked, executor_.Link(enter, std::move(cancellation)));
  if (!linked.fault && control_->size() > 0) {
    const std::string lines = absl::StrJoin(addresses_.begin() + 1, addresses_.end(), "\n") + "\n";
    auto addresses = executor_.links().ExchangeLines(lines, control_->size());
    if (!addresses.ok()) return LeaveOnError(addresses.status());
    enter.addresses = *std::move(addresses);
    control_->Send(enter);
    MUSTER_ASSIGN_OR_RETURN(linked, shards_.Collect<shard::Linked>(linked));
  }
  if (linked.fault) LeaveQuorum(*std::move(linked.fault));
  return absl::OkStatus();
}

// A learner has the base if its hash is the members'. Otherwise it fetches it like any other.
absl::Status FirstShardRole::Heal(const Quorum& quorum, std::uint64_t& state_bytes) {
  const Version& base = quorum.header.base;
  const bool heals = executor_.links().heals();
  const Following following = follower_ ? follower_->progress() : Following{};
  Standing standing = StandingOf(quorum, position_, following);
  auto standings = executor_.links().GatherNumbers(standing);
  if (!standings.ok()) return LeaveOnError(standings.status());
  const auto any = [&](Standing which) { return std::ranges::count(*standings, which) > 0; };

  std::uint64_t own_hash = 0;
  if (standing == kHasFollowed) {
    MUSTER_ASSIGN_OR_RETURN(const shard::Hashed own, shards_.Run(shard::Hash{}));
    own_hash = own.hash;
  }
  // Stripes from sources that differ would make a state that none of them has.
  const bool compares = executor_.links().holders() > 1 && context_.options.hash_interval > 0;
  MUSTER_ASSIGN_OR_RETURN(const auto agreed,
                          Compare(!heals && (compares || any(kHasFollowed) || any(kIsLate)), {}));
  if (!agreed) return absl::OkStatus();
  if (standing == kHasFollowed &&
      !HasReached(quorum, following, own_hash, agreed->hash.value_or(0))) {
    LogWarning(Describe(event::Pausing{ReplicaId{executor_.rank()}, kOtherStateReason}));
    standing = kFetches;
  }
  if (any(kHasFollowed)) standings = executor_.links().GatherNumbers(standing);
  if (!standings.ok()) return LeaveOnError(standings.status());

  shard::Transfer transfer;
  for (int position = 0; position < std::ssize(*standings); ++position) {
    if ((*standings)[position] == kIsLate) late_.push_back(position);
    if ((*standings)[position] > kFetches) transfer.excused.push_back(position);
  }
  if (heals) {
    applied_version_.reset();
    session_.machine()->BeginHeal();
  }
  if (standing == kIsLate) late_hash_ = agreed->hash;
  const HealReport followed = follower_ ? follower_->report() : HealReport();
  if (standing == kFetches && follower_) {
    MUSTER_RETURN_IF_ERROR(follower_->Stop());
    follower_.reset();
  }
  const absl::Time start = MonotonicNow();
  shard::Transferred report;
  if (any(kFetches)) {
    MUSTER_ASSIGN_OR_RETURN(report, shards_.Run(transfer));
  }
  state_bytes = standing > kFetches ? follower_->report().bytes : report.bytes;
  if (report.fault) {
    if (heals && !report.overwritten) session_.machine()->CancelHeal();
    LeaveQuorum(*std::move(report.fault));
  } else if (standing == kHasFollowed) {
    return NoteHealed(base, follower_->report());
  } else if (standing == kFetches) {
    // What it fetched as a learner was no match of its own.
    if (followed.bytes > 0)
      report.skipped_bytes = std::min(report.skipped_bytes, followed.skipped_bytes);
    return NoteHealed(base, {report.bytes, executor_.links().Partners(),
                             followed.duration + (MonotonicNow() - start), report.skipped_bytes});
  }
  return absl::OkStatus();
}

absl::Status FirstShardRole::NoteHealed(const Version& base, HealReport report) {
  LogDebug(absl::StrFormat("rank %d: healed %s in %s", executor_.rank(), HumanBytes(report.bytes),
                           HumanDuration(report.duration)));
  if (follower_) MUSTER_RETURN_IF_ERROR(follower_->Stop());
  follower_.reset();
  applied_version_ = base;
  session_.machine()->Healed(MonotonicNow(), std::move(report));
  return absl::OkStatus();
}

absl::Status FirstShardRole::AwaitMembers(const Quorum& quorum, std::uint64_t state_bytes) {
  QuorumLinks& links = executor_.links();
  const bool skips = skip_wanted_ == quorum.header.base.step;
  const std::int64_t cost = balancer_.own_cost();
  const auto all = links.AwaitAll(state_bytes, {skips, resumes_, cost != Shares::kUsualCost});
  skip_agreed_ = all.ok() && all->skip;
  stop_with_skip_ &= skips;
  if (!all.ok()) return LeaveOnError(all.status());
  auto costs = all->has_cost ? links.GatherNumbers(cost) : std::vector<std::int64_t>();
  if (!costs.ok()) return LeaveOnError(costs.status());
  balancer_.Enter(MonotonicNow(), links.active(), links.position(), *std::move(costs));
  resumed_ = all->resumes;
  starts_quorum_ = true;
  return absl::OkStatus();
}

}  // namespace muster
