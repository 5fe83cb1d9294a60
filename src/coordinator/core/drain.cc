#include "coordinator/core/drain.h"

#include <algorithm>
#include <utility>

#include <absl/container/btree_map.h>
#include <absl/container/btree_set.h>
#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "base/status.h"
#include "base/text.h"
#include "net/this_host.h"

namespace muster {
namespace {

// A replica that is running, or that an agent would start again, on one of its nodes.
struct Candidate {
  int node = -1;
  std::string host;
  std::string name;
};

using Candidates = absl::btree_multimap<ReplicaId, Candidate>;

ReplicaId FirstRankOf(ReplicaId rank, const JobStatus& job) {
  return ReplicaId{Raw(rank) / job.ranks_per_replica * job.ranks_per_replica};
}

Candidates FindCandidates(const JobStatus& job, const std::vector<agents::NodeStatus>& hosts) {
  Candidates candidates;
  for (const agents::NodeStatus& host : hosts) {
    for (int i = 0; host.state != agents::NodeState::kLeft && i < host.workers;
         i += job.ranks_per_replica) {
      candidates.emplace(FirstRankOf(ReplicaId{Raw(host.first_rank) + i}, job),
                         Candidate{host.node, host.name});
    }
  }
  for (const ReplicaStatus& replica : job.replicas) {
    const bool running =
        replica.activity != Activity::kGone && replica.activity != Activity::kFinished;
    if (running && !candidates.contains(replica.replica))
      candidates.emplace(replica.replica, Candidate());
    for (auto [at, end] = candidates.equal_range(replica.replica); at != end; ++at) {
      at->second.name = replica.name;
      if (at->second.host.empty()) at->second.host = replica.host;
    }
  }
  return candidates;
}

// The name by which the job knows `typed`, which may lack its domain or have one too many.
absl::StatusOr<std::string> FullName(const std::string& typed, const Candidates& candidates) {
  absl::btree_set<std::string> names;
  for (const auto& [replica, candidate] : candidates) {
    if (absl::EqualsIgnoreCase(candidate.host, typed)) return typed;
    if (IsSameHostName(candidate.host, typed)) names.insert(candidate.host);
  }
  if (names.size() <= 1) return names.empty() ? typed : *names.begin();
  return absl::InvalidArgumentError(absl::StrFormat("%s could be %s or %s; give the whole name",
                                                    Quoted(typed), Quoted(*names.begin()),
                                                    Quoted(*names.rbegin())));
}

std::vector<ReplicaId> ChooseForStacks(const JobStatus& job) {
  constexpr std::size_t kMostStacks = 64;
  std::vector<std::pair<bool, ReplicaId>> order;
  for (const ReplicaStatus& replica : job.replicas) {
    const bool is_usual =
        replica.activity == Activity::kTraining || replica.activity == Activity::kWaiting;
    if (replica.connected) order.emplace_back(is_usual, replica.replica);
  }
  std::ranges::sort(order);
  order.resize(std::min(order.size(), kMostStacks));
  std::vector<ReplicaId> chosen;
  chosen.reserve(order.size());
  for (const auto& [is_usual, replica] : order) chosen.push_back(replica);
  std::ranges::sort(chosen);
  return chosen;
}

absl::Status CheckSupervised(const absl::btree_set<ReplicaId>& chosen, const JobStatus& job) {
  for (const ReplicaId rank : chosen) {
    const auto replica = std::ranges::find(job.replicas, rank, &ReplicaStatus::replica);
    if (replica == job.replicas.end() || replica->activity == Activity::kGone ||
        replica->activity == Activity::kFinished) {
      return absl::FailedPreconditionError(
          absl::StrFormat("rank %d is not in a step loop", Raw(rank)));
    }
    if (replica->launch != LaunchId{}) continue;
    return absl::FailedPreconditionError(absl::StrFormat(
        "rank %d was not started by `muster run`, so only its own launcher can restart it",
        Raw(rank)));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ChosenReplicas> ChooseReplicas(const agents::OperatorRequest& request,
                                              const JobStatus& job,
                                              const std::vector<agents::NodeStatus>& hosts,
                                              int min_replicas) {
  using enum agents::OperatorRequest::Action;
  if (request.action == kStacks) return ChosenReplicas{ChooseForStacks(job)};
  const Candidates candidates = FindCandidates(job, hosts);
  absl::btree_set<ReplicaId> chosen;
  absl::btree_set<int> nodes;
  const auto choose = [&](const std::string& what, const auto& matches) {
    bool any = false;
    for (const auto& [replica, candidate] : candidates) {
      if (!matches(candidate)) continue;
      chosen.insert(replica);
      nodes.insert(candidate.node);
      any = true;
    }
    return any ? absl::OkStatus() : absl::NotFoundError("the job has no " + what);
  };
  for (const ReplicaId rank : request.ranks) {
    auto [at, end] = candidates.equal_range(FirstRankOf(rank, job));
    if (at == end) return absl::NotFoundError(absl::StrCat("the job has no rank ", Raw(rank)));
    chosen.insert(at->first);
    for (; at != end; ++at) nodes.insert(at->second.node);
  }
  for (const int node : request.nodes) {
    MUSTER_RETURN_IF_ERROR(choose(absl::StrCat("host number ", node),
                                  [&](const Candidate& c) { return node >= 0 && c.node == node; }));
  }
  for (const std::string& typed : request.hosts) {
    MUSTER_ASSIGN_OR_RETURN(const std::string host, FullName(typed, candidates));
    MUSTER_RETURN_IF_ERROR(choose("host named " + Quoted(host), [&](const Candidate& c) {
      return !host.empty() && absl::EqualsIgnoreCase(c.host, host);
    }));
  }
  for (const std::string& name : request.names) {
    MUSTER_RETURN_IF_ERROR(choose("replica named " + Quoted(name), [&](const Candidate& c) {
      return !name.empty() && c.name == name;
    }));
  }
  if (chosen.empty()) return absl::InvalidArgumentError("name a rank, a replica or a host");

  ChosenReplicas result = {{chosen.begin(), chosen.end()}, std::move(nodes)};
  if (request.action == kRestart) {
    MUSTER_RETURN_IF_ERROR(CheckSupervised(chosen, job));
    return result;
  }
  const auto staying = std::ranges::count_if(job.replicas, [&](const ReplicaStatus& replica) {
    return replica.connected && !replica.evicted && !replica.draining &&
           !chosen.contains(replica.replica);
  });
  if (staying >= min_replicas || request.force) return result;
  return absl::FailedPreconditionError(
      absl::StrFormat("without %s, the job would have %d of the %d replicas that it needs; --force "
                      "drains all the same",
                      HumanRanks(result.replicas), staying, min_replicas));
}

}  // namespace muster
