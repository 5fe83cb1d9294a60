#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "base/posix.h"
#include "collective/diagnosis/close_reason.h"

namespace muster {

// A pair's control socket while they connect. Each message has a first byte that tells its kind, so
// that a rank can also say that it is waiting for others, or why it gives up.
class SetupChannel {
 public:
  enum class Progress : std::uint8_t { kNone, kHeartbeat, kWhole, kEnded };

  SetupChannel() = default;
  explicit SetupChannel(UniqueFd socket) : socket_(std::move(socket)) {}

  int fd() const { return socket_.get(); }
  UniqueFd Take() { return std::move(socket_); }

  // A connection that has ended shows when it is next read.
  void Send(std::span<const std::byte> message) const;
  void SendHeartbeat() const;
  void Close(const CloseReason& close_reason) const { SendCloseReason(fd(), close_reason); }

  // Never blocks or reads past the message. It is repeated until kWhole or kEnded.
  Progress Receive(std::span<std::byte> message);

  // The peer's close reason, if that has come. Nothing can be received after this.
  std::optional<CloseReason> FindCloseReason();

 private:
  UniqueFd socket_;
  bool in_message_ = false;
  std::size_t filled_ = 0;
};

}  // namespace muster
