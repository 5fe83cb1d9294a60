#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>

#include <absl/time/time.h>

#include "base/posix.h"
#include "collective/diagnosis/close_reason.h"
#include "collective/transport/frame.h"

namespace muster {

// Where a waiting rank stands toward one peer: the call that it waits in, and how many calls of
// each kind it has begun.
struct PeerProgress {
  Call call;
  std::uint64_t collectives = 0;
  std::uint64_t sends = 0;     // To that peer.
  std::uint64_t receives = 0;  // From that peer.
};

// A socket to a peer that carries only wake-ups, pings and the close reason. Unlike the link it is
// never full or in the middle of a frame, so the cause of a failure always gets through.
class ControlChannel {
 public:
  explicit ControlChannel(UniqueFd socket) : socket_(std::move(socket)) {}

  int fd() const { return socket_.get(); }

  // These two may be called from any thread.
  void Wake() const;
  void Close(const CloseReason& close_reason) const { SendCloseReason(fd(), close_reason); }

  // Takes in what has arrived, without blocking, and answers a ping with `own`.
  void Read(const PeerProgress& own);
  bool heard() const { return heard_; }  // Anything at all.

  // A peer answers only while it waits in a call itself.
  void Ping();
  bool asked() const { return asked_; }        // It has pinged since this rank last did.
  bool answered() const { return answered_; }  // The last ping.
  // From its last answer.
  const std::optional<PeerProgress>& peer_progress() const { return peer_progress_; }

  // Tells a waiting peer that this rank has timed out behind it, so that it looks for the cause.
  void RequestBlame(absl::Duration timeout) const;
  std::optional<absl::Duration> TakeBlameRequest() {
    return std::exchange(blame_request_, std::nullopt);
  }

  // The peer has left. With no close reason, it died or sent something else.
  bool ended() const { return ended_; }
  const std::optional<CloseReason>& close_reason() const { return close_reason_; }

 private:
  void Write(std::span<const std::byte> message) const;
  void Answer(const PeerProgress& own) const;

  // Each returns the length of the first message, or zero if it is not whole or is the last.
  std::size_t Parse(std::span<const std::byte> bytes, const PeerProgress& own);
  std::size_t ParsePeerProgress(std::span<const std::byte> bytes);

  UniqueFd socket_;
  bool heard_ = false;
  bool ended_ = false;

  // One ping is out at a time, or those to a peer that never waits would fill the socket.
  bool ping_out_ = false;
  bool ping_queued_ = false;
  bool answered_ = false;
  bool asked_ = false;

  std::optional<PeerProgress> peer_progress_;
  std::optional<absl::Duration> blame_request_;
  std::optional<CloseReason> close_reason_;
  std::size_t filled_ = 0;
  std::array<std::byte, CloseReason::kLongest> unread_ = {};
};

}  // namespace muster
