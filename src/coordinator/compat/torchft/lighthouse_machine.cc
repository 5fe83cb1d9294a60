#include "coordinator/compat/torchft/lighthouse_machine.h"

#include <algorithm>
#include <utility>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include "base/text.h"
#include "base/time.h"

namespace muster::torchft {
namespace {

std::int64_t BytesOf(const QuorumMember& member) {
  std::size_t bytes = member.replica_id.size() + member.address.size() +
                      member.store_address.size() + member.data.size() +
                      member.unknown_fields.size();
  // An empty one takes memory too.
  for (const std::string& handle : member.reconfigure_handles)
    bytes += sizeof(std::string) + handle.size();
  return static_cast<std::int64_t>(bytes);
}

}  // namespace

LighthouseMachine::LighthouseMachine(const LighthouseRules& rules, Quorum previous)
    : rules_(rules) {
  std::ranges::sort(previous.participants, {}, &QuorumMember::replica_id);
  previous_ = std::make_shared<const Quorum>(std::move(previous));
}

absl::Status LighthouseMachine::Hear(absl::Time now, const std::string& replica_id,
                                     Connection connection) {
  auto entry = replicas_.find(replica_id);
  if (entry == replicas_.end()) {
    if (replica_id.size() > kMaxIdBytes) {
      return absl::InvalidArgumentError(absl::StrCat("the replica id ", Quoted(replica_id),
                                                     " is over the limit of ",
                                                     HumanBytes(kMaxIdBytes)));
    }
    if (replicas_.size() >= kMaxReplicas) {
      return absl::ResourceExhaustedError(
          absl::StrCat("the Lighthouse is at its limit of ", kMaxReplicas, " replicas"));
    }
    entry = replicas_.try_emplace(replica_id).first;
    entry->second.in_previous = std::ranges::binary_search(previous_->participants, replica_id, {},
                                                           &QuorumMember::replica_id);
  }

  Replica& replica = entry->second;
  replica.heard = now;
  if (replica.alive) {
    by_silence_.splice(by_silence_.end(), by_silence_, *replica.alive);
  } else {
    Count(replica, -1);
    replica.alive = by_silence_.insert(by_silence_.end(), &entry->first);
    Count(replica, 1);
  }
  if (std::ranges::count(replica.connections, connection) == 0) {
    replica.connections.push_back(connection);
    heard_on_[connection].insert(replica_id);
  }
  return absl::OkStatus();
}

absl::Status LighthouseMachine::Request(absl::Time now, QuorumMember member) {
  if (std::cmp_greater(waiting_bytes_ + BytesOf(member), kMaxWaitingBytes)) {
    return absl::ResourceExhaustedError("the requests that are waiting are at their limit of " +
                                        HumanBytes(kMaxWaitingBytes));
  }
  Replica& replica = replicas_.at(member.replica_id);
  Count(replica, -1);
  replica.request = std::move(member);
  replica.requested = now;
  Count(replica, 1);
  return absl::OkStatus();
}

void LighthouseMachine::Withdraw(const std::string& replica_id) {
  const auto entry = replicas_.find(replica_id);
  if (entry == replicas_.end()) return;
  Count(entry->second, -1);
  entry->second.request.reset();
  Prune(entry);
}

std::vector<std::string> LighthouseMachine::Close(Connection connection) {
  std::vector<std::string> dead;
  const auto heard = heard_on_.extract(connection);
  if (!heard) return dead;
  for (const std::string& replica_id : heard.mapped()) {
    const auto entry = replicas_.find(replica_id);
    std::erase(entry->second.connections, connection);
    if (!entry->second.connections.empty()) continue;
    dead.push_back(replica_id);
    MarkDead(entry);
  }
  return dead;
}

std::shared_ptr<const Quorum> LighthouseMachine::Decide(absl::Time now) {
  now_ = now;
  while (!by_silence_.empty()) {
    const auto entry = replicas_.find(*by_silence_.front());
    if (now < detector_.Deadline(entry->second.heard)) break;
    MarkDead(entry);
  }
  if (Judge() != Verdict::kIssue) return nullptr;

  previous_ = std::make_shared<const Quorum>(Form());
  auto member = previous_->participants.begin();
  for (auto& [replica_id, replica] : replicas_) {
    Count(replica, -1);
    replica.in_previous =
        member != previous_->participants.end() && member->replica_id == replica_id;
    if (replica.in_previous) {
      replica.request.reset();
      ++member;
    }
    replica.requested = now;
    Count(replica, 1);
  }
  return previous_;
}

LighthouseMachine::Verdict LighthouseMachine::Judge() const {
  const std::int64_t present = std::ssize(requested_);
  const std::int64_t alive = std::ssize(by_silence_);
  const std::int64_t before = std::ssize(previous_->participants);
  if (before > 0 && previous_present_ == before) return Verdict::kIssue;
  if (present < std::max(rules_.min_replicas, 1)) return Verdict::kTooFew;
  if (2 * present <= alive) return Verdict::kNoMajority;
  if (present < alive && now_ - *requested_.begin() < rules_.join_timeout)
    return Verdict::kStragglers;
  // torchft issues an empty quorum here, after which any one replica gets a quorum by itself.
  if (before > 0 && shrinking_ > 0 && previous_present_ == 0) return Verdict::kOnlyNewcomers;
  return Verdict::kIssue;
}

Quorum LighthouseMachine::Form() const {
  const bool no_newcomers = shrinking_ > 0 && !previous_->participants.empty();
  Quorum quorum = {.quorum_id = previous_->quorum_id, .created = now_};
  quorum.participants.reserve(requested_.size());
  for (const auto& [replica_id, replica] : replicas_) {
    if (replica.present() && (replica.in_previous || !no_newcomers))
      quorum.participants.push_back(*replica.request);
  }
  const bool same_members = previous_present_ == std::ssize(previous_->participants) &&
                            previous_present_ == std::ssize(quorum.participants);
  const auto has_failed = [](const QuorumMember& member) { return member.commit_failures > 0; };
  if (!same_members || std::ranges::any_of(quorum.participants, has_failed)) ++quorum.quorum_id;
  return quorum;
}

// Every change to a replica is between a Count(-1) and a Count(1).
void LighthouseMachine::Count(const Replica& replica, int sign) {
  if (!replica.request) return;
  waiting_ += sign;
  waiting_bytes_ += sign * BytesOf(*replica.request);
  if (!replica.present()) return;
  if (replica.in_previous) previous_present_ += sign;
  if (replica.request->shrink_only) shrinking_ += sign;
  if (sign > 0) {
    requested_.insert(replica.requested);
  } else {
    requested_.erase(requested_.find(replica.requested));
  }
}

void LighthouseMachine::MarkDead(Ref replica) {
  Replica& dead = replica->second;
  Count(dead, -1);
  by_silence_.erase(*std::exchange(dead.alive, std::nullopt));
  Count(dead, 1);
  for (const Connection connection : std::exchange(dead.connections, {})) {
    const auto heard = heard_on_.find(connection);
    heard->second.erase(replica->first);
    if (heard->second.empty()) heard_on_.erase(heard);
  }
  Prune(replica);
}

void LighthouseMachine::Prune(Ref replica) {
  if (!replica->second.alive && !replica->second.request) replicas_.erase(replica);
}

absl::Time LighthouseMachine::wake_at() const {
  if (by_silence_.empty()) return absl::InfiniteFuture();
  const Verdict verdict = Judge();
  if (verdict == Verdict::kIssue) return now_;
  const absl::Time death = detector_.Deadline(replicas_.at(*by_silence_.front()).heard);
  return verdict == Verdict::kStragglers
             ? std::min(death, *requested_.begin() + rules_.join_timeout)
             : death;
}

std::string LighthouseMachine::Reason() const {
  std::string counts = absl::StrFormat("%d of the %d live replicas have asked for a quorum",
                                       requested_.size(), by_silence_.size());
  if (const std::int64_t lapsed = waiting_ - std::ssize(requested_); lapsed > 0) {
    absl::StrAppend(&counts, " (", lapsed, " more have, but sent no heartbeat for ",
                    HumanDuration(rules_.heartbeat_timeout), ")");
  }
  switch (Judge()) {
    case Verdict::kIssue:
      return "a quorum is ready";
    case Verdict::kTooFew:
      return absl::StrCat(counts, ", and min_replicas is ", rules_.min_replicas, Absent());
    case Verdict::kNoMajority:
      return absl::StrCat(counts, ", which is no majority", Absent());
    case Verdict::kStragglers:
      return absl::StrCat(counts, ", and the rest have ", HumanDuration(rules_.join_timeout),
                          " to do so", Absent());
    case Verdict::kOnlyNewcomers:
      break;
  }
  return "a request is shrink_only, and no member of the last quorum has asked";
}

std::string LighthouseMachine::Absent() const {
  constexpr std::size_t kMostShown = 4;
  const std::size_t absent = by_silence_.size() - requested_.size();
  std::vector<std::string> shown;
  for (auto at = replicas_.begin(); shown.size() < std::min(absent, kMostShown); ++at) {
    if (!at->second.request) shown.push_back(Quoted(at->first));
  }
  if (shown.empty()) return "";
  return absl::StrCat(
      "; waiting for ", absl::StrJoin(shown, ", "),
      absent > kMostShown ? absl::StrCat(" and ", absent - kMostShown, " more") : "");
}

std::vector<LighthouseMachine::LastSeen> LighthouseMachine::Alive() const {
  std::vector<LastSeen> last_seen;
  for (const auto& [replica_id, replica] : replicas_) {
    if (replica.alive) last_seen.push_back({replica_id, now_ - replica.heard, replica.present()});
  }
  return last_seen;
}

}  // namespace muster::torchft
