#pragma once

#include <cstdint>
#include <memory>

#include <absl/status/statusor.h>

#include "muster/listener.h"
#include "net/acceptor.h"
#include "net/address.h"

namespace muster {

// A listener's port, for a communicator that may need it again but does not keep it open.
class BorrowedPort {
 public:
  struct Opening {
    std::shared_ptr<Acceptor> acceptor;
    std::uint16_t other_port = 0;  // Zero if it is the listener's.
  };

  static absl::StatusOr<BorrowedPort> Of(Listener& listener);

  std::shared_ptr<Acceptor> IfOpen() const { return acceptor_.lock(); }

  // Listens again if the listener has gone: on a free port, if its own has been taken since.
  absl::StatusOr<Opening> Open() const;

 private:
  std::weak_ptr<Acceptor> acceptor_;
  HostPort bound_;
};

}  // namespace muster
