#pragma once

#include <poll.h>
#include <sys/uio.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include <openssl/types.h>

#include "base/posix.h"
#include "net/owned.h"

namespace muster {

// A connected, non-blocking socket, which carries bytes as they are or inside TLS. One thread may
// send while another receives.
class Connection {
 public:
  // How many bytes a call has moved, which is zero if it has to wait for Watch(). Empty once the
  // connection has ended.
  using Moved = std::optional<std::size_t>;

  Connection();
  explicit Connection(UniqueFd socket);
  Connection(Connection&&) noexcept;
  Connection& operator=(Connection&&) noexcept;
  ~Connection();

  bool valid() const { return socket_.valid(); }
  int fd() const { return socket_.get(); }  // Not for its data, nor to wait for that.

  // `ssl` has its keys, and knows which end it is. Call Handshake() until that gives true.
  void StartTls(Owned<SSL> ssl);
  std::optional<bool> Handshake();  // Empty if it has failed.
  // Both ends must do so at the same place in the stream, before TuneForBulk().
  void StopTls();
  SSL* ssl() const;  // Null without TLS.

  // For much data.
  void TuneForBulk();

  // What to poll before the next Receive() (POLLIN), or before the next Send() (POLLOUT) too. Any
  // event that poll(2) reports is a reason to call.
  pollfd Watch(std::int16_t events) const;

  // The next Send() must begin with the bytes that this one did not take.
  Moved Send(std::span<const iovec> parts);
  Moved Send(std::span<const std::byte> bytes);
  Moved Receive(std::span<const iovec> parts);
  Moved Receive(std::span<std::byte> bytes);

  // The bytes that Send() has taken, and that Receive() has given, since TuneForBulk().
  std::uint64_t sent() const { return sent_; }
  std::uint64_t received() const { return received_; }
  // Those that a Send() has begun on, and that the next ones will take whatever they are given.
  std::size_t half_sent() const;

  // For a few bytes, on a connection that is never full. False if it has ended.
  bool SendWhole(std::span<const std::byte> message);
  // Reads towards the end of `message` and never past it. False once the connection has ended.
  bool ReceiveSome(std::span<std::byte> message, std::size_t& filled);

  void StopSending() const;

  // It has ended since TLS refused what arrived, and not since the peer closed it.
  bool damaged() const;

 private:
  class Tls;

  UniqueFd socket_;
  std::unique_ptr<Tls> tls_;
  std::uint64_t sent_ = 0;
  std::uint64_t received_ = 0;
};

}  // namespace muster
