#pragma once

#include <poll.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "collective/transport/frame.h"
#include "collective/transport/shared_heap.h"
#include "muster/communicator.h"

namespace muster {

enum class Io : std::uint8_t {
  kBlocked,
  kPartial,  // Some bytes moved, but not all.
  kDone,
  kClosed,
  kDamaged,   // What arrived is not what the peer sent.
  kMismatch,  // The header that arrived is not the one that was due.
};

struct IncomingFrame {
  FrameHeader due;
  std::size_t bytes = 0;
  std::byte* destination = nullptr;
  bool lend = false;  // The link lends its own memory until Release(), and has no destination.

  FrameHeader arrived;                 // Set with kDone and kMismatch.
  const std::byte* payload = nullptr;  // Set with kDone.
};

// The longest payload that a link can lend.
inline constexpr std::size_t kLinkCapacity = std::size_t{512} << 10;

// Carries frames, in order, between this rank and one peer. No call blocks or allocates: Send() and
// Receive() are repeated with the same frame until they are done.
class Link {
 public:
  Link() = default;
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  virtual ~Link() = default;

  virtual Transport transport() const = 0;

  // The length of the frames into which both ends cut a long message.
  virtual std::size_t stride() const = 0;

  // The frame's header is `label` with the payload's length.
  virtual Io Send(const FrameHeader& label, std::span<const std::byte> payload) = 0;
  virtual Io Receive(IncomingFrame& frame) = 0;
  virtual void Release() {}

  // Until StopWatching(), whatever unblocks the link makes an appended entry, or the peer's
  // control channel, ready. What came before may not: try the link once more before sleeping.
  virtual void Watch(bool sending, bool receiving, std::vector<pollfd>& fds) = 0;
  virtual void StopWatching() {}

  // Says which processor this rank waits on. True if the peer last waited on another of this
  // host's.
  virtual bool RunsApartFrom(int /*processor*/) { return false; }

  // In shared memory, an end can offer the peer its array for one call, or decline to. That stands
  // beside the frames, so a peer that declines need never look at it. It unblocks a receiving end.
  virtual void Offer(const FrameHeader& /*label*/, HeapPlace /*place*/) {}
  virtual void Decline(const FrameHeader& /*label*/) {}
  virtual void WithdrawOffer() {}
  virtual std::optional<HeapPlace> PeersOffer(const FrameHeader& /*label*/) const { return {}; }
  virtual bool PeerDeclines(const FrameHeader& /*label*/) const { return false; }
};

}  // namespace muster
