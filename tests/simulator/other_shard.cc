#include "simulator/other_shard.h"

#include <utility>
#include <variant>

namespace muster::sim {

Follower::Follower(World& world, CoordinatorHost& coordinator, Inquiry inquiry,
                   std::string leader_address, std::function<void(const Action&)> in_process)
    : world_(world),
      coordinator_(coordinator),
      inquiry_(inquiry),
      leader_address_(std::move(leader_address)),
      in_process_(std::move(in_process)) {
  world_.After(world_.UpTo(absl::Milliseconds(400)), [this] { in_process_([this] { Dial(); }); });
}

// Again and again, whether the last stream has ended or is only silent.
void Follower::Dial() {
  HangUp();
  if (found_) return;
  const auto stream = std::make_shared<Stream>(Stream{.replica = inquiry_.leader});
  stream->deliver = [this](const CoordinatorMessage& message) {
    in_process_([this, message] { Receive(message); });
  };
  stream->hang_up = [] {};
  if (coordinator_.Dial(stream)) {
    stream_ = stream;
    coordinator_.Send(stream_, inquiry_);
  }
  world_.After(absl::Seconds(1), [this] { in_process_([this] { Dial(); }); });
}

void Follower::Receive(const CoordinatorMessage& message) {
  // An earlier process of the leader's rank does not answer at its address.
  if (const auto* leader = std::get_if<Leader>(&message)) {
    found_ |= leader->address == leader_address_;
  } else if (const auto* refusal = std::get_if<Refusal>(&message)) {
    if (!absl::IsUnavailable(refusal->error)) refusal_ = refusal->error;
  } else {
    world_.Violate("a follower was sent what is meant for a member");
  }
}

void Follower::HangUp() {
  if (stream_) coordinator_.Close(std::exchange(stream_, nullptr));
}

}  // namespace muster::sim
