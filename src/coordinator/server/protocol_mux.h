#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <thread>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "base/posix.h"
#include "muster/cancellation.h"
#include "net/address.h"
#include "net/tls.h"

namespace muster {

// Accepts connections on a listening socket and sorts them by their first bytes, on a thread of its
// own, until it is destroyed.
class ProtocolMux {
 public:
  enum class Kind : std::uint8_t { kGrpc, kHttp, kStream };

  struct Protocol {
    Kind kind = Kind::kGrpc;
    bool tls = false;
  };

  // What it needs from the kernel.
  struct Waits {
    static absl::StatusOr<Waits> Create();

    UniqueFd epoll;
    std::shared_ptr<Cancellation> stop;
  };

  struct Options {
    bool http = false;  // Without these three, every connection is gRPC's.
    bool streams = false;
    bool tls = false;
    // False closes the connection before a byte of it is read.
    std::function<bool(int socket, const SocketAddress& peer)> opens;
    std::function<void(UniqueFd, const SocketAddress& peer, Protocol)> serve;
  };

  // Connections may not take these last descriptors, which the process needs for its files.
  static constexpr int kSpareDescriptors = 16;

  ProtocolMux(UniqueFd listener, Waits waits, Options options);
  ProtocolMux(const ProtocolMux&) = delete;
  ProtocolMux& operator=(const ProtocolMux&) = delete;
  ~ProtocolMux();

 private:
  // A connection that has not said enough yet.
  struct PendingConnection {
    UniqueFd fd;
    SocketAddress peer;
    absl::Time deadline;
    std::size_t awaited = kTlsHeaderBytes;  // How many bytes it takes to sort it.
  };

  void Run();
  void SortThoseThatSpoke();
  bool AcceptSome();
  void WarnOfOverflow();
  void Sort(std::uint64_t number, PendingConnection connection, bool last_chance);

  const UniqueFd listener_;
  const Waits waits_;
  const Options options_;
  std::map<std::uint64_t, PendingConnection> pending_;  // By their order of arrival.
  std::uint64_t arrivals_ = 0;
  bool warned_ = false;
  std::thread thread_;
};

}  // namespace muster
