#pragma once

#include <poll.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

#include "net/address.h"
#include "net/connection.h"
#include "net/handshake.h"
#include "net/link_tls.h"
#include "net/rendezvous.h"

namespace muster {

// The error of rank `rank`, which blames `peer`.
absl::Status CannotConnect(int rank, const Rendezvous::Peer& peer, absl::StatusCode code,
                           absl::string_view why);

// The calling side of one handshake. Only Start() can block, to resolve a name.
class Dialer {
 public:
  // Both must outlive it. With `advise`, an error for a peer out of reach says what to try.
  Dialer(const Rendezvous& rendezvous, const Rendezvous::Peer& peer, bool advise = true);

  absl::Status Start();

  // What to wait for before the next Advance().
  pollfd Watch() const;

  // The connection once the peer has accepted it; until then an invalid one.
  absl::StatusOr<Connection> Advance();

  bool connected() const { return stage_ != Stage::kConnecting; }

 private:
  enum class Stage : std::uint8_t { kConnecting, kHandshaking, kAwaitingAnswer, kAccepted };

  absl::Status Connect();
  absl::Status TryNextAddress(const absl::Status& error);
  absl::Status Redial();
  absl::Status StartTls();
  absl::Status Handshake();
  absl::Status ReadAnswer();
  absl::Status Error(absl::StatusCode code, absl::string_view what) const;
  absl::Status Unreachable(absl::string_view why) const;

  const Rendezvous* rendezvous_;
  const Rendezvous::Peer* peer_;
  bool advise_;
  std::vector<SocketAddress> candidates_;  // The first is the one in use.
  int redials_ = 0;

  std::unique_ptr<LinkTls> tls_;
  Connection connection_;
  Stage stage_ = Stage::kConnecting;
  std::size_t filled_ = 0;
  AnswerBytes answer_ = {};
};

}  // namespace muster
