#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <memory>
#include <thread>

#include <absl/time/time.h>

#include "base/posix.h"
#include "muster/cancellation.h"
#include "net/address.h"

namespace muster {

// Accepts connections on a listening socket and sorts them by their first bytes, on a thread of its
// own, until it is destroyed.
class ProtocolMux {
 public:
  struct Protocol {
    bool http = false;  // Otherwise gRPC.
    bool tls = false;
  };

  struct Options {
    bool http = false;  // Without these two, every connection is gRPC's.
    bool tls = false;
    // False closes the connection before a byte of it is read.
    std::function<bool(int socket, const SocketAddress& peer)> opens;
    std::function<void(UniqueFd, const SocketAddress& peer, Protocol)> serve;
  };

  // Connections may not take these last descriptors, which the process needs for its files.
  static constexpr int kSpareDescriptors = 16;

  ProtocolMux(UniqueFd listener, std::shared_ptr<Cancellation> stop, Options options);
  ProtocolMux(const ProtocolMux&) = delete;
  ProtocolMux& operator=(const ProtocolMux&) = delete;
  ~ProtocolMux();

 private:
  // A connection that has not said enough yet.
  struct PendingConnection {
    UniqueFd fd;
    SocketAddress peer;
    absl::Time deadline;
    std::size_t awaited = 0;  // How many bytes it takes to sort it.
  };

  void Run();
  bool AcceptSome();
  void WarnOfOverflow();
  static void Await(PendingConnection& connection, std::size_t bytes);
  void Sort(PendingConnection& connection, bool last_chance) const;

  const UniqueFd listener_;
  const std::shared_ptr<Cancellation> stop_;
  const Options options_;
  std::deque<PendingConnection> pending_;  // The oldest first.
  bool warned_ = false;
  std::thread thread_;
};

}  // namespace muster
