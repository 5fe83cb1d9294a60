#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <absl/status/status.h>
#include <absl/time/time.h>

#include "base/limits.h"
#include "base/posix.h"
#include "collective/transport/frame.h"
#include "net/connection.h"

namespace muster {

// A rank's last message to each peer, while connecting or later.
struct CloseReason {
  std::uint64_t next_call = 0;                    // It completed every collective before this one.
  absl::StatusCode code = absl::StatusCode::kOk;  // kOk: it left without a failure.
  int blamed = 0;
  std::string cause;  // In the words of the rank that failed first.
};

// Where a waiting rank stands toward one peer: the call that it waits in, and how many calls of
// each kind it has begun.
struct PeerProgress {
  Call call;
  std::uint64_t collectives = 0;
  std::uint64_t sends = 0;     // To that peer.
  std::uint64_t receives = 0;  // From that peer.
};

// A socket to a peer that carries the few messages of connecting, and then only wake-ups, pings and
// the close reason. Unlike the link it is never full or in the middle of a frame, so the cause of a
// failure always gets through. A connection that has ended shows when it is next read.
class ControlChannel {
 public:
  explicit ControlChannel(Connection connection) : connection_(std::move(connection)) {}
  explicit ControlChannel(UniqueFd unix_socket)
      : connection_(std::move(unix_socket)), passes_files_(true) {}

  int fd() const { return connection_.fd(); }
  pollfd Watch() const { return connection_.Watch(POLLIN); }  // Before the next Read().

  // For connecting. A heartbeat says that this rank only waits for others.
  void SendSetup(std::span<const std::byte> message) const;
  void SendHeartbeat() const;
  bool TakeSetup(std::span<std::byte> message);  // False until Read() has had all of it.
  bool TakeHeartbeat() { return std::exchange(heartbeat_, false); }

  // On a unix socket. False if it could not be sent.
  bool SendHeap(const UniqueFd& file) const;
  // Once Read() has had it. It is not valid if this process had no room for the descriptor.
  std::optional<UniqueFd> TakeHeap() { return std::exchange(heap_, std::nullopt); }

  // These two may be called from any thread.
  void Wake() const;
  void Close(const CloseReason& close_reason) const;  // Nothing can be sent after it.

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
  bool damaged() const { return !close_reason_ && connection_.damaged(); }
  const std::optional<CloseReason>& close_reason() const { return close_reason_; }

 private:
  static constexpr std::size_t kLongestMessage = 16 + kMaxReasonBytes;  // A close reason.

  void Write(std::span<const std::byte> message) const;
  void Answer(const PeerProgress& own) const;
  Connection::Moved Receive(std::span<std::byte> bytes);

  // Each returns the length of the first message, or zero if it is not whole or is the last.
  std::size_t Parse(std::span<const std::byte> bytes, const PeerProgress& own);
  std::size_t ParseSetup(std::span<const std::byte> bytes);
  std::size_t ParseCloseReason(std::span<const std::byte> bytes);
  std::size_t ParsePeerProgress(std::span<const std::byte> bytes);

  mutable Connection connection_;  // Sending changes nothing that this class shows.
  bool passes_files_ = false;
  bool heard_ = false;
  bool ended_ = false;
  bool heartbeat_ = false;
  std::vector<std::byte> setup_;

  // One ping is out at a time, or those to a peer that never waits would fill the socket.
  bool ping_out_ = false;
  bool ping_queued_ = false;
  bool answered_ = false;
  bool asked_ = false;

  std::optional<UniqueFd> heap_;
  std::optional<PeerProgress> peer_progress_;
  std::optional<absl::Duration> blame_request_;
  std::optional<CloseReason> close_reason_;
  std::size_t filled_ = 0;
  std::array<std::byte, kLongestMessage> unread_ = {};
};

}  // namespace muster
