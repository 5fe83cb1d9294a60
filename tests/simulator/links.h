#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "protocol/quorum/kept_work.h"
#include "protocol/quorum/member_machine.h"
#include "protocol/quorum/recovery_plan.h"
#include "simulator/checker.h"
#include "simulator/world.h"

namespace muster::sim {

// Until when nothing gets from the first of a pair to the second.
using LinkCuts = std::map<std::pair<ReplicaId, ReplicaId>, absl::Time>;

// The links of one quorum. Members go through numbered rounds, each a collective call.
class Links {
 public:
  struct Contribution {
    std::uint64_t value = 0;
    MemberMachine::Vote vote;
    bool damaged = false;
    Standing standing = kHolds;
    bool resumes = false;
    std::int64_t cost = 0;
    WorkReport work;
    std::vector<MicroBatch> micro_batches;
    bool wants_survey = false;
    std::vector<std::int64_t> survey;
  };

  struct Progress {
    enum class State : std::uint8_t { kPending, kDone, kClosed };
    State state = State::kPending;
    ReplicaId peer = {};  // Who is waited for, or has closed.
  };

  Links(World& world, const LinkCuts& cuts, std::shared_ptr<const Quorum> quorum);

  // `wake` is called whenever Poll() may have a new answer.
  void Open(int position, std::function<void()> wake);
  int Contribute(int position, const Contribution& contribution);  // Returns the round.
  Progress Poll(int position, int round);
  const Contribution& From(int position, int round) const { return ends_[position].given[round]; }

  // After an abrupt close, a peer may or may not get what was sent before.
  void Close(int position, bool abruptly);

 private:
  struct End {
    std::vector<Contribution> given;
    std::function<void()> wake;
    bool closed = false;
    bool abruptly = false;
  };
  void WakeAll();

  World& world_;
  const LinkCuts& cuts_;
  std::shared_ptr<const Quorum> quorum_;
  std::vector<End> ends_;
};

}  // namespace muster::sim
