#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include <absl/status/status.h>
#include <absl/time/time.h>

#include "muster/cancellation.h"
#include "net/connection.h"
#include "state/state_image.h"

// Copies a state between replicas, straight from and into their buffers.
//
// Integers are little-endian. The healer sends its stripe and the number of stripes, four bytes
// each; a stripe has the blocks whose index leaves it as remainder. The source sends the length of
// its layout in eight bytes, and the layout. The healer sends the PrefixHash() of each block of the
// stripe as it has it. For each block the source then sends a byte and the checksum: 0 if that hash
// is its own too, or else 1, and the block after it. The healer answers with a byte for each block,
// 1 if it still lacks it, and those come as in the first pass. So a healer with nothing in common
// hashes no block twice.
namespace muster {

struct TransferPeer {
  int rank = 0;
  mutable Connection connection;
};

using TransferProgress = std::function<void(std::uint64_t bytes_done, std::uint64_t bytes_in_all)>;

struct TransferOptions {
  absl::Duration timeout;  // Of inactivity, so that a long transfer goes on while bytes flow.
  const Cancellation* cancellation = nullptr;

  // For the healer alone.
  TransferProgress progress;
  absl::Duration progress_interval = absl::Seconds(5);
  std::function<void()> before_block;  // Each time that the destination is about to be written.
};

// Where a healer puts the state.
struct Destination {
  const StateImage* image = nullptr;
  // With no image, this gives one for the first layout that arrives, from the rank named.
  std::function<absl::StatusOr<const StateImage*>(const State&, absl::string_view)> make_room;
};

// Overwrites the destination, and returns the bytes that did not have to travel. After an error it
// holds a mixture.
//   FailedPrecondition: a source's names, types or shapes differ.
//   Unavailable, DeadlineExceeded, DataLoss: Blamed() gives the source.
absl::StatusOr<std::uint64_t> FetchState(Destination destination,
                                         std::span<const TransferPeer> sources,
                                         const TransferOptions& options);

// Where a source finds its blocks. The image's own memory is touched only through this.
class ServedState {
 public:
  using Scratch = StateImage::Scratch;

  virtual ~ServedState() = default;
  virtual const StateImage& image() const = 0;
  // The block where it lies, or else in `scratch`.
  virtual absl::StatusOr<std::span<const std::byte>> Read(std::size_t block, Scratch& scratch) = 0;
  virtual void NoteSent(std::size_t /*block*/) {}  // That healer will not ask for it again.
};

// Serves all the healers at once. Errors blame one of them.
absl::Status ServeState(ServedState& state, std::span<const TransferPeer> healers,
                        const TransferOptions& options);
absl::Status ServeState(const StateImage& state, std::span<const TransferPeer> healers,
                        const TransferOptions& options);

}  // namespace muster
