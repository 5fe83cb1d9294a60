#pragma once

#include <poll.h>
#include <sys/uio.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

#include "net/byte_order.h"
#include "state/transfer/transfer.h"

// Moves bytes over several connections at once: a state, or a quorum's list of members.
namespace muster::transfer {

// One byte, and a number.
class Header {
 public:
  Header() = default;
  Header(std::uint8_t tag, std::uint64_t value) : bytes_{std::byte{tag}} {
    StoreLittleEndian(&bytes_[1], value);
  }

  std::span<std::byte> bytes() { return bytes_; }
  std::uint8_t tag() const { return std::to_integer<std::uint8_t>(bytes_[0]); }
  std::uint64_t value() const { return LoadLittleEndian<std::uint64_t>(&bytes_[1]); }

 private:
  std::array<std::byte, 1 + sizeof(std::uint64_t)> bytes_ = {};
};

// One end of a connection: a series of windows of memory to fill or to empty.
class TransferStream {
 public:
  explicit TransferStream(const TransferPeer& peer) : peer_(peer) {}
  TransferStream(const TransferStream&) = delete;
  TransferStream& operator=(const TransferStream&) = delete;
  virtual ~TransferStream() = default;

  bool done() const { return done_; }
  int peer_rank() const { return peer_.rank; }
  std::uint64_t moved() const { return moved_; }
  pollfd Interest() const;

  // A few system calls, so that no peer holds up the others.
  absl::Status Move();

 protected:
  // Called when the windows are through. It must call Receive() once, Send() for each window that
  // is to go, or Finish().
  virtual absl::Status Advance() = 0;

  void Receive(std::span<std::byte> window);
  void Send(std::span<const std::byte> window);
  void Finish() { done_ = true; }

 private:
  void Consume(std::size_t bytes);

  const TransferPeer& peer_;
  std::vector<iovec> windows_;  // None is empty.
  bool sending_ = false;
  bool done_ = false;
  std::uint64_t moved_ = 0;
};

// Moves them all until they are done. `role` starts an error, which blames the peer. `on_turn` is
// called whenever something has moved.
absl::Status RunAll(std::vector<TransferStream*> open, absl::string_view role,
                    const TransferOptions& options, const std::function<void()>& on_turn);

}  // namespace muster::transfer
