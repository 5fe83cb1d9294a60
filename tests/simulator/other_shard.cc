#include "simulator/other_shard.h"

#include <utility>
#include <variant>

namespace muster::sim {

OtherShard::OtherShard(World& world, CoordinatorProcess& coordinator, LookupRequest lookup,
                       std::string first_shard_address,
                       std::function<void(const Action&)> in_process)
    : world_(world),
      coordinator_(coordinator),
      lookup_(lookup),
      first_shard_address_(std::move(first_shard_address)),
      in_process_(std::move(in_process)) {
  world_.After(world_.UpTo(absl::Milliseconds(400)), [this] { in_process_([this] { Dial(); }); });
}

// Again and again, whether the last stream has ended or is only silent.
void OtherShard::Dial() {
  HangUp();
  if (found_) return;
  const auto stream = std::make_shared<Stream>(Stream{.replica = lookup_.first_rank});
  stream->deliver = [this](const CoordinatorMessage& message) {
    in_process_([this, message] { Receive(message); });
  };
  stream->hang_up = [] {};
  if (coordinator_.Dial(stream)) {
    stream_ = stream;
    coordinator_.Send(stream_, lookup_);
  }
  world_.After(absl::Seconds(1), [this] { in_process_([this] { Dial(); }); });
}

void OtherShard::Receive(const CoordinatorMessage& message) {
  // An earlier process of the first shard's rank does not answer at its address.
  if (const auto* response = std::get_if<LookupResponse>(&message)) {
    found_ |= response->address == first_shard_address_;
  } else if (const auto* refusal = std::get_if<Refusal>(&message)) {
    if (!absl::IsUnavailable(refusal->error)) refusal_ = refusal->error;
  } else {
    world_.Violate("a shard was sent what is meant for a member");
  }
}

void OtherShard::HangUp() {
  if (stream_) coordinator_.Close(std::exchange(stream_, nullptr));
}

}  // namespace muster::sim
