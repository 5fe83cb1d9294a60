#include "simulator/links.h"

#include <algorithm>

namespace muster::sim {

Links::Links(World& world, const LinkCuts& cuts, std::shared_ptr<const Quorum> quorum)
    : world_(world), cuts_(cuts), quorum_(std::move(quorum)), ends_(quorum_->members.size()) {}

void Links::Open(int position, std::function<void()> wake) {
  ends_[position].wake = std::move(wake);
}

int Links::Contribute(int position, const Contribution& contribution) {
  std::vector<Contribution>& given = ends_[position].given;
  given.push_back(contribution);
  const bool last =
      std::ranges::all_of(ends_, [&](const End& end) { return end.given.size() >= given.size(); });
  if (last) WakeAll();
  return static_cast<int>(given.size()) - 1;
}

Links::Progress Links::Poll(int position, int round) {
  const ReplicaId self = quorum_->members[position].replica;
  Progress progress = {.state = Progress::State::kDone};
  for (int other = 0; other < std::ssize(ends_); ++other) {
    if (other == position) continue;
    const ReplicaId peer = quorum_->members[other].replica;
    const End& end = ends_[other];
    const bool arrived = std::ssize(end.given) > round;
    const auto cut = cuts_.find({peer, self});
    if (cut != cuts_.end() && world_.now() < cut->second) {
      world_.At(cut->second, ends_[position].wake);
      progress = {Progress::State::kPending, peer};
    } else if (end.closed && (!arrived || (end.abruptly && world_.Chance(50)))) {
      return {Progress::State::kClosed, peer};
    } else if (!arrived) {
      progress = {Progress::State::kPending, peer};
    }
  }
  return progress;
}

void Links::Close(int position, bool abruptly) {
  ends_[position].closed = true;
  ends_[position].abruptly = abruptly;
  WakeAll();
}

void Links::WakeAll() {
  for (const End& end : ends_) {
    if (end.wake && !end.closed) world_.After(world_.Latency(), end.wake);
  }
}

}  // namespace muster::sim
