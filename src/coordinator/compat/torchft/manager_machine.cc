#include "coordinator/compat/torchft/manager_machine.h"

#include <algorithm>
#include <tuple>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "base/status.h"
#include "base/text.h"
#include "coordinator/compat/torchft/assignment.h"

namespace muster::torchft {
namespace {

void Forget(std::map<std::int64_t, int>& counts, std::int64_t rank) {
  if (--counts.at(rank) == 0) counts.erase(rank);
}

std::string Disagreement(const std::map<std::int64_t, std::int64_t>& steps) {
  if (steps.empty()) return "";
  const auto [low, high] =
      std::ranges::minmax_element(steps, {}, [](auto& at) { return at.second; });
  if (low->second == high->second) return "";
  return absl::StrFormat("rank %d is at step %d and rank %d at step %d", low->first, low->second,
                         high->first, high->second);
}

}  // namespace

// torchft lets a rank be any number, so only their count is bounded.
absl::Status ManagerMachine::CheckRoom(std::int64_t rank, std::size_t entries) const {
  if (rank < 0) return absl::InvalidArgumentError(absl::StrCat("group_rank is ", rank));
  if (entries < 64 + (2 * self_.world_size)) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrFormat("far more ranks are calling than the %d of this replica", self_.world_size));
}

absl::Status ManagerMachine::Arrive(CallId call, RankRequest request, absl::Time deadline) {
  const std::int64_t rank = request.group_rank;
  MUSTER_RETURN_IF_ERROR(
      CheckRoom(rank, std::max(arrivals_.size(), metadata_.contains(rank) ? 0 : metadata_.size())));
  metadata_[rank] = std::exchange(request.checkpoint_metadata, {});
  arrivals_[call] = {std::move(request), deadline};
  ++arrived_ranks_[rank];
  last_timeout_.clear();
  Reconsider();
  return absl::OkStatus();
}

absl::Status ManagerMachine::Cast(CallId call, const Vote& vote) {
  MUSTER_RETURN_IF_ERROR(CheckRoom(vote.group_rank, votes_.size()));
  votes_[call] = vote;
  ++voted_ranks_[vote.group_rank];
  return absl::OkStatus();
}

void ManagerMachine::Abandon(CallId call) {
  if (const auto vote = votes_.extract(call)) Forget(voted_ranks_, vote.mapped().group_rank);
  if (const auto arrival = arrivals_.extract(call)) {
    Forget(arrived_ranks_, arrival.mapped().request.group_rank);
    Reconsider();
  }
}

void ManagerMachine::Reconsider() {
  if (arrived_ranks_.size() < self_.world_size) {
    question_.reset();
    return;
  }
  Question next = {.member = self_, .deadline = absl::InfiniteFuture()};
  QuorumMember& member = next.member;
  // The lowest step, so that a replica of which any rank is behind gets healed.
  const Steps steps = ArrivedSteps();
  member.step = std::ranges::min_element(steps, {}, &Steps::value_type::second)->second;
  member.commit_failures = arrivals_.begin()->second.request.commit_failures;
  member.reconfigure_handles.resize(self_.world_size);
  for (const auto& [call, arrival] : arrivals_) {
    if (const std::int64_t rank = arrival.request.group_rank;
        std::cmp_less(rank, self_.world_size)) {
      member.reconfigure_handles[rank] = arrival.request.reconfigure_handle;
    }
    member.shrink_only |= arrival.request.shrink_only;
    member.commit_failures = std::max(member.commit_failures, arrival.request.commit_failures);
    next.deadline = std::min(next.deadline, arrival.deadline);
  }
  const auto content = [](const Question& each) {
    return std::tie(each.member.step, each.member.shrink_only, each.member.commit_failures,
                    each.member.reconfigure_handles, each.deadline);
  };
  if (question_ && content(*question_) == content(next)) return;
  next.number = ++questions_;
  question_ = std::move(next);
}

ManagerMachine::Answers ManagerMachine::Answer(std::uint64_t question,
                                               const absl::StatusOr<Quorum>& quorum) {
  Answers answers;
  if (!question_ || question_->number != question) return answers;
  if (absl::IsDeadlineExceeded(quorum.status())) return TimeOut(quorum.status());
  const std::string disagreement = StepsThatDiffer();
  for (const auto& [call, arrival] : std::exchange(arrivals_, {})) {
    const RankRequest& request = arrival.request;
    absl::StatusOr<QuorumResult> result =
        quorum.ok() ? Assign(*quorum, self_.replica_id, request.group_rank, request.init_sync)
                    : quorum.status();
    if (result.ok() && !disagreement.empty() && result->max_step == question_->member.step) {
      result = absl::FailedPreconditionError(
          absl::StrFormat("in replica %s, %s, and no other replica is ahead to heal it; restart it",
                          Quoted(self_.replica_id), disagreement));
    }
    answers.emplace_back(call, std::move(result));
  }
  arrived_ranks_.clear();
  question_.reset();
  return answers;
}

ManagerMachine::Answers ManagerMachine::TimeOut(const absl::Status& error) {
  last_timeout_ = std::string(WhyTimeoutExpired(error));
  Answers answers;
  for (const auto& [call, arrival] : arrivals_) {
    if (arrival.deadline == question_->deadline)
      answers.emplace_back(call, TimeoutExpired(last_timeout_));
  }
  for (const auto& [call, answer] : answers) Abandon(call);
  return answers;
}

std::optional<ManagerMachine::Tally> ManagerMachine::TakeTally() {
  if (voted_ranks_.size() < self_.world_size) return std::nullopt;
  Tally tally = {.disagreement = Disagreement(VotedSteps())};
  tally.commit = tally.disagreement.empty();
  const std::int64_t step = votes_.rbegin()->second.step;
  for (const auto& [call, vote] : std::exchange(votes_, {})) {
    tally.calls.push_back(call);
    tally.commit &= vote.should_commit && vote.step == step;
  }
  voted_ranks_.clear();
  return tally;
}

absl::StatusOr<std::string> ManagerMachine::CheckpointMetadata(std::int64_t rank) const {
  const auto found = metadata_.find(rank);
  if (found == metadata_.end()) return absl::InvalidArgumentError("rank not found");
  return found->second;
}

ManagerMachine::Steps ManagerMachine::ArrivedSteps() const {
  Steps steps;
  for (const auto& [call, arrival] : arrivals_)
    steps[arrival.request.group_rank] = arrival.request.step;
  return steps;
}

ManagerMachine::Steps ManagerMachine::VotedSteps() const {
  Steps steps;
  for (const auto& [call, vote] : votes_) steps[vote.group_rank] = vote.step;
  return steps;
}

std::string ManagerMachine::StepsThatDiffer() const { return Disagreement(ArrivedSteps()); }
std::string ManagerMachine::MissingFromQuorum() const {
  return last_timeout_.empty() ? Missing(ArrivedSteps()) : last_timeout_;
}
std::string ManagerMachine::MissingFromVote() const { return Missing(VotedSteps()); }

std::string ManagerMachine::Missing(const Steps& steps) const {
  if (steps.size() >= self_.world_size) return "";
  std::vector<ReplicaId> ranks;
  for (int rank = 0; std::cmp_less(rank, self_.world_size); ++rank) {
    if (!steps.contains(rank)) ranks.push_back(ReplicaId{rank});
  }
  return absl::StrFormat("waiting for %s of replica %s", HumanRanks(ranks),
                         Quoted(self_.replica_id));
}

}  // namespace muster::torchft
