#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include <absl/status/statusor.h>

namespace muster {

class Acceptor;

// The TCP port on which a rank's peers reach it. One listener can serve any number of
// communicators, which connect one after another. It has no thread, and is not thread-safe.
//
// A communicator of more than 8 ranks keeps the port open, as it opens links when it needs them.
// Meanwhile this process can bind it again.
class Listener {
 public:
  struct Options {
    std::string host = "127.0.0.1";  // "0.0.0.0" and "::" need an advertised host.
    std::uint16_t port = 0;          // Zero takes a free one.
    std::string advertised_host;     // What peers dial, if not `host`.
    std::uint16_t advertised_port = 0;
  };

  // InvalidArgument: the host is unspecified and none is advertised, or it does not resolve.
  // Any other error names the address that could not be bound.
  static absl::StatusOr<Listener> Bind(const Options& options);

  Listener(Listener&&) noexcept;
  Listener& operator=(Listener&&) noexcept;
  ~Listener();

  // "host:port", to be handed to the peers.
  const std::string& address() const;

  // For Muster's own use.
  Acceptor& acceptor() { return *shared_acceptor(); }
  const std::shared_ptr<Acceptor>& shared_acceptor();

 private:
  struct Port;
  explicit Listener(std::unique_ptr<Port> port);
  std::unique_ptr<Port> port_;
};

}  // namespace muster
