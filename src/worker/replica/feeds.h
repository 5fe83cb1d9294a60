#pragma once

#include <cstddef>
#include <list>
#include <memory>
#include <span>
#include <vector>

#include <absl/status/status.h>

#include "muster/listener.h"
#include "protocol/quorum/messages.h"
#include "state/transfer/snapshot.h"
#include "state/transfer/step_log.h"
#include "worker/replica/quorum_links.h"

namespace muster {

// What one rank sends to learners, on threads of its own: a stripe of its state as of one step, and
// then a stripe of every result. Nothing that befalls a feed fails or holds up the rank.
class Feeds {
 public:
  Feeds();
  Feeds(const Feeds&) = delete;
  Feeds& operator=(const Feeds&) = delete;
  ~Feeds();

  // Between steps. The memory of `state` is in use until Detach(), which is expected `within` that
  // time. `listener` must outlive this.
  void Start(const std::vector<Feed>& feeds, const StateImage& state, absl::Duration within,
             int rank, int shard, Listener& listener, const QuorumLinks::Options& options);

  bool reads_state() const { return !snapshot_.expired(); }
  void Detach();

  bool empty() const { return running_.empty(); }
  // On the thread that has the links. The list of feeds changes only while no call is under way.
  void Add(const step_log::Entry& entry, std::span<const std::byte> result = {});
  void AddResult(std::uint64_t call, std::span<const std::byte> result) {
    Add({.kind = step_log::Entry::Kind::kResult, .call = call, .bytes = result.size()}, result);
  }
  void ForgetEnded();
  void EndAll(const absl::Status& why);

 private:
  struct Running;

  std::list<Running> running_;
  std::shared_ptr<MemoryBudget> budget_;
  std::weak_ptr<Snapshot> snapshot_;
};

}  // namespace muster
