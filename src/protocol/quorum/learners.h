#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include <absl/container/btree_map.h>
#include <absl/container/btree_set.h>
#include <absl/time/time.h>

#include "protocol/quorum/last_quorum.h"
#include "protocol/quorum/messages.h"
#include "protocol/quorum/replica_table.h"

namespace muster {

// Rule 10 on the coordinator's side: who follows the job, and which members feed each. None of it
// is stored, as a learner repeats its request on each connection.
class Learners {
 public:
  // `quorum` is the one that is training, if any. Fewer holders than `min_replicas` wait for the
  // newcomer, which then has nothing to follow.
  FollowAnswer Admit(absl::Time now, ReplicaId replica, const FollowRequest& request,
                     const ReplicaTable& table, const LastQuorum* quorum, int min_replicas);

  bool contains(ReplicaId replica) const { return learners_.contains(replica); }
  bool empty() const { return learners_.empty(); }
  // Its process has ended. If its program could not stand an empty share, the next must not try.
  void NoteDeath(ReplicaId replica);
  void Forget(ReplicaId replica) { learners_.erase(replica); }

  // These forget the learners that they return, each with its answer.
  using Answers = std::vector<std::pair<ReplicaId, FollowAnswer>>;
  Answers DismissAll();
  // In a new quorum: those that have lost a source are to ask again.
  Answers Review(const ReplicaTable& table, const LastQuorum& quorum);

  // Whether the members have yet to be told of a request. It clears that.
  bool TakeNews() { return std::exchange(has_news_, false) && !empty(); }
  FeedRequest FeedsOf(ReplicaId member, QuorumId quorum) const;

 private:
  struct Learner {
    FollowRequest request;  // With its sources.
    std::vector<Incarnation> source_incarnations;
    std::uint64_t ticket = 0;
    std::int64_t serial = 0;
  };

  std::vector<ReplicaId> FindHolders(const ReplicaTable& table, const LastQuorum& quorum, int most);

  absl::btree_map<ReplicaId, Learner> learners_;
  absl::btree_set<ReplicaId> died_;
  ReplicaId next_source_ = {};
  std::int64_t serial_ = 0;
  bool has_news_ = false;
};

}  // namespace muster
