#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

#include "muster/state.h"
#include "state/state_image.h"
#include "state/transfer/receive_buffers.h"
#include "state/transfer/transfer.h"

namespace muster {

// A replica's whole state: buffers that are healed in place, and perhaps a part behind callbacks.
class ReplicaState {
 public:
  // InvalidArgument: the message names the buffer.
  static absl::StatusOr<ReplicaState> Create(State in_place,
                                             std::optional<StateCallbacks> callbacks);

  // Brings image() and buffers() up to date. An error is the program's own.
  absl::Status Capture();

  // From now on these, which are among the buffers that are healed in place, lie elsewhere.
  absl::Status Move(const State& buffers);

  // The whole state as of the last Capture(), or else the one that is arriving. With callbacks, the
  // memory is valid only for as long as what save() returned.
  const StateImage& image() const { return image_; }
  const State& buffers() const { return image_.buffers(); }  // By name, with shapes filled in.

  bool lasting() const { return !callbacks_ || callbacks_->lasting; }

  // Returns the buffers of `layout`, in its order, with memory to fill before Load(). That may be
  // the program's own, whose state is then lost. It can be called again if the filling fails.
  // `source` is words such as "rank 2".
  //   FailedPrecondition: this replica cannot have that layout, or save() failed.
  //   DataLoss: no replica can, as when a name comes twice.
  absl::StatusOr<State> MakeRoom(const State& layout, absl::string_view source);

  // Makes room and fills it, as FetchState() does. After an error, the next call goes on in the
  // same memory, so the program must not run in between.
  absl::StatusOr<std::uint64_t> Fetch(std::span<const TransferPeer> sources,
                                      TransferOptions options);
  // Whether the last Fetch() may have changed the program's memory.
  bool overwritten() const { return overwritten_; }

  // Hands what was filled to the program. An error is the program's own.
  absl::Status Load(absl::string_view source, std::string checkpoint = "");

 private:
  ReplicaState(StateImage fixed, std::optional<StateCallbacks> callbacks);

  bool IsFixed(const StateBuffer& buffer) const;
  absl::Status OpenIncoming();
  absl::StatusOr<State> Allocate(const State& layout, absl::string_view source);

  StateImage fixed_;  // The part that is not behind callbacks.
  std::optional<StateCallbacks> callbacks_;
  StateImage image_;
  std::optional<ReceiveBuffers> incoming_;  // While a state arrives.
  bool overwritten_ = false;
  bool fetching_ = false;  // That room is Fetch()'s, and may hold part of the state.
};

}  // namespace muster
