#include "state/replica_state.h"

#include <algorithm>
#include <utility>

#include <absl/strings/str_cat.h>

#include "base/status.h"
#include "state/region.h"

namespace muster {

absl::StatusOr<ReplicaState> ReplicaState::Create(State in_place,
                                                  std::optional<StateCallbacks> callbacks) {
  if (callbacks && !(callbacks->save && callbacks->load)) {
    return absl::InvalidArgumentError("the state needs both a save and a load callback");
  }
  MUSTER_ASSIGN_OR_RETURN(StateImage fixed, StateImage::Create(std::move(in_place)));
  return ReplicaState(std::move(fixed), std::move(callbacks));
}

ReplicaState::ReplicaState(StateImage fixed, std::optional<StateCallbacks> callbacks)
    : fixed_(std::move(fixed)), callbacks_(std::move(callbacks)), image_(fixed_) {}

absl::Status ReplicaState::Capture() {
  incoming_.reset();
  if (!callbacks_) return absl::OkStatus();
  MUSTER_ASSIGN_OR_RETURN(State state, callbacks_->save());
  state.insert(state.end(), fixed_.buffers().begin(), fixed_.buffers().end());
  // The parts of a saved state may share memory, as tied weights do.
  MUSTER_ASSIGN_OR_RETURN(image_, StateImage::Create(std::move(state), StateImage::Use::kRead));
  return absl::OkStatus();
}

absl::Status ReplicaState::Move(const State& buffers) {
  State state = fixed_.buffers();
  for (const StateBuffer& moved : buffers) {
    std::ranges::lower_bound(state, moved.name, {}, &StateBuffer::name)->array = moved.array;
  }
  MUSTER_ASSIGN_OR_RETURN(fixed_, StateImage::Create(std::move(state)));
  image_ = fixed_;
  return absl::OkStatus();
}

absl::StatusOr<State> ReplicaState::MakeRoom(const State& layout, absl::string_view source) {
  MUSTER_RETURN_IF_ERROR(OpenIncoming());
  return Allocate(layout, source);
}

absl::StatusOr<std::uint64_t> ReplicaState::Fetch(std::span<const TransferPeer> sources,
                                                  TransferOptions options) {
  overwritten_ = false;
  options.before_block = [this] { overwritten_ = true; };
  if (!incoming_ || !fetching_) MUSTER_RETURN_IF_ERROR(OpenIncoming());
  fetching_ = true;
  if (!callbacks_) return FetchState({.image = &fixed_}, sources, options);
  const auto make_room = [this](const State& layout,
                                absl::string_view source) -> absl::StatusOr<const StateImage*> {
    MUSTER_RETURN_IF_ERROR(Allocate(layout, source).status());
    return &image_;
  };
  return FetchState({.make_room = make_room}, sources, options);
}

absl::Status ReplicaState::Load(absl::string_view source, std::string checkpoint) {
  if (!incoming_) return absl::InternalError(absl::StrCat("no state has come from ", source));
  ReceivedState received = {image_.buffers(), incoming_->memory(), std::move(checkpoint)};
  incoming_.reset();
  if (!callbacks_) return absl::OkStatus();
  std::erase_if(received.state, [this](const StateBuffer& buffer) { return IsFixed(buffer); });
  return callbacks_->load(std::move(received));
}

bool ReplicaState::IsFixed(const StateBuffer& buffer) const {
  return !callbacks_ ||
         std::ranges::binary_search(fixed_.buffers(), buffer.name, {}, &StateBuffer::name);
}

absl::Status ReplicaState::OpenIncoming() {
  fetching_ = false;
  State lent;
  if (callbacks_ && callbacks_->in_place) {
    // No other source would cure this, which is what the code tells the caller.
    if (const absl::Status error = Capture(); !error.ok()) {
      return absl::FailedPreconditionError(error.message());
    }
    lent = image_.buffers();
  }
  incoming_.emplace(fixed_.buffers(), std::move(lent), callbacks_ ? callbacks_->allocate : nullptr);
  return absl::OkStatus();
}

absl::StatusOr<State> ReplicaState::Allocate(const State& layout, absl::string_view source) {
  constexpr auto kDescribe = StateImage::Use::kDescribe;
  State wanted = layout;
  State ours;
  for (StateBuffer& buffer : wanted) {
    FillInShape(buffer);
    if (!IsFixed(buffer)) continue;
    const auto own =
        std::ranges::lower_bound(fixed_.buffers(), buffer.name, {}, &StateBuffer::name);
    const bool fits =
        own != fixed_.buffers().end() && own->name == buffer.name && CanReceive(*own, buffer);
    ours.push_back(fits ? *own : buffer);
  }
  if (const absl::Status error = StateImage::Create(wanted, kDescribe).status(); !error.ok()) {
    return absl::DataLossError(error.message());
  }
  MUSTER_ASSIGN_OR_RETURN(const StateImage theirs, StateImage::Create(std::move(ours), kDescribe));
  MUSTER_RETURN_IF_ERROR(fixed_.CheckLayout(theirs.layout(), source));
  MUSTER_ASSIGN_OR_RETURN(State state, incoming_->Allocate(std::move(wanted)));
  // The program may have given tied weights the same memory.
  MUSTER_ASSIGN_OR_RETURN(image_, StateImage::Create(state, StateImage::Use::kRead));
  return state;
}

}  // namespace muster
