#pragma once

#include <poll.h>

#include <cstddef>
#include <cstdint>
#include <vector>

#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

#include "base/posix.h"
#include "net/address.h"
#include "net/handshake.h"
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

  // The socket once the peer has accepted it; until then an invalid one.
  absl::StatusOr<UniqueFd> Advance();

  bool connected() const { return stage_ != Stage::kConnecting; }

 private:
  enum class Stage : std::uint8_t { kConnecting, kAwaitingChallenge, kAwaitingAnswer, kAccepted };

  absl::Status Connect();
  absl::Status TryNextAddress(const absl::Status& error);
  absl::Status Redial();
  absl::Status SendHello();
  absl::Status ReadChallenge();
  absl::Status ReadAnswer();
  absl::Status Error(absl::StatusCode code, absl::string_view what) const;
  absl::Status Unreachable(absl::string_view why) const;

  const Rendezvous* rendezvous_;
  const Rendezvous::Peer* peer_;
  bool advise_;
  std::vector<SocketAddress> candidates_;  // The first is the one in use.
  int redials_ = 0;

  UniqueFd socket_;
  Stage stage_ = Stage::kConnecting;
  std::size_t filled_ = 0;
  Transcript transcript_;
  AnswerBytes answer_ = {};
};

}  // namespace muster
