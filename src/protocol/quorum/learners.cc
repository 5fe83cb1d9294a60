#include "protocol/quorum/learners.h"

#include <algorithm>
#include <utility>

namespace muster {

FollowAnswer Learners::Admit(absl::Time now, ReplicaId replica, const FollowRequest& request,
                             const ReplicaTable& table, const LastQuorum* quorum,
                             int min_replicas) {
  using enum FollowAnswer::Kind;
  const std::uint64_t ticket = TicketOf(table.Find(replica)->incarnation, request.number);
  // A repeated request changes nothing, as some of its sources may be about to start.
  if (const auto known = learners_.find(replica);
      known != learners_.end() && known->second.ticket == ticket) {
    return {.number = request.number, .kind = kFollow, .sources = known->second.request.sources};
  }
  learners_.erase(replica);
  FollowAnswer answer = {.number = request.number, .kind = kStart};
  if (quorum == nullptr) return answer;
  std::vector<ReplicaId> sources = FindHolders(table, *quorum, std::max(kMaxFeeds, min_replicas));
  if (sources.empty()) return answer;
  answer.kind = kHeal;
  if (request.addresses.empty() || std::ssize(sources) < min_replicas) return answer;
  if (died_.erase(replica) > 0) {
    answer.reason = "its last process died while it followed the job";
    return answer;
  }

  sources.resize(std::min<std::size_t>(sources.size(), kMaxFeeds));
  next_source_ = ReplicaId{Raw(sources.back()) + 1};
  std::ranges::sort(sources);
  // The time keeps it rising over a restart of the coordinator.
  serial_ = std::max(serial_ + 1, absl::ToUnixMicros(now));
  Learner learner = {.request = request, .ticket = ticket, .serial = serial_};
  if (request.sources.empty()) learner.request.sources = std::move(sources);
  for (const ReplicaId source : learner.request.sources) {
    const ReplicaRecord* process = table.Find(source);
    if (process == nullptr || quorum->MemberOf(source, *process) == nullptr)
      return {.number = request.number, .kind = kAskAgain};
    learner.source_incarnations.push_back(process->incarnation);
  }
  answer.kind = kFollow;
  answer.sources = learner.request.sources;
  learners_[replica] = std::move(learner);
  has_news_ = true;
  return answer;
}

// It goes round the members, so that several learners have different sources.
std::vector<ReplicaId> Learners::FindHolders(const ReplicaTable& table, const LastQuorum& quorum,
                                             int most) {
  std::vector<ReplicaId> holders;
  auto member = quorum.members.lower_bound(next_source_);
  for (std::size_t seen = 0; seen < quorum.members.size() && std::ssize(holders) < most; ++seen) {
    if (member == quorum.members.end()) member = quorum.members.begin();
    const ReplicaId replica = (member++)->first;
    if (quorum.IsHolder(replica, *table.Find(replica))) holders.push_back(replica);
  }
  return holders;
}

void Learners::NoteDeath(ReplicaId replica) {
  if (learners_.erase(replica) > 0) died_.insert(replica);
}

Learners::Answers Learners::DismissAll() {
  Answers answers;
  for (const auto& [replica, learner] : std::exchange(learners_, {}))
    answers.push_back({replica, {learner.request.number, FollowAnswer::Kind::kHeal}});
  return answers;
}

Learners::Answers Learners::Review(const ReplicaTable& table, const LastQuorum& quorum) {
  Answers answers;
  absl::erase_if(learners_, [&](const auto& entry) {
    const auto& [replica, learner] = entry;
    if (quorum.MemberOf(replica, *table.Find(replica)) != nullptr) return true;
    for (std::size_t i = 0; i < learner.source_incarnations.size(); ++i) {
      const auto member = quorum.members.find(learner.request.sources[i]);
      if (member != quorum.members.end() &&
          member->second.incarnation == learner.source_incarnations[i]) {
        continue;
      }
      answers.push_back({replica, {learner.request.number, FollowAnswer::Kind::kAskAgain}});
      return true;
    }
    return false;
  });
  has_news_ = true;
  return answers;
}

FeedRequest Learners::FeedsOf(ReplicaId member, QuorumId quorum) const {
  FeedRequest wanted = {.quorum = quorum, .serial = serial_};
  for (const auto& [replica, learner] : learners_) {
    const std::vector<ReplicaId>& sources = learner.request.sources;
    const auto own = std::ranges::find(sources, member);
    if (own == sources.end()) continue;
    wanted.feeds.push_back({.learner = replica,
                            .addresses = learner.request.addresses,
                            .ticket = learner.ticket,
                            .stripe = static_cast<int>(own - sources.begin()),
                            .stripes = static_cast<int>(sources.size()),
                            .serial = learner.serial});
  }
  return wanted;
}

}  // namespace muster
