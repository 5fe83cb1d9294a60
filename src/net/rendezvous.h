#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "muster/cancellation.h"
#include "muster/listener.h"
#include "net/connection.h"
#include "net/encryption.h"

namespace muster {

// What a connection is for. The numbers travel in the handshake.
enum class Purpose : std::uint8_t {
  kCollective = 1,
  kHealing = 2,
  kCollectiveData = 3,
  kShardControl = 4,         // From a rank to the first shard of its replica.
  kMemberList = 5,           // To the member that passes on the list of a quorum.
  kStepLog = 6,              // From a member to a learner.
  kMoreCollectiveData = 16,  // Plus the connection's index in its link, from one.
};

// Authenticated TCP connections to make with a set of peers.
struct Rendezvous {
  struct Peer {
    int rank = 0;
    std::string address;
    bool dial = false;        // Exactly one end of each pair dials.
    int watched_socket = -1;  // Optional: one to this peer, whose closing cuts the wait short.
  };
  std::string token;
  Purpose purpose = Purpose::kCollective;
  std::uint64_t generation = 0;
  int rank = 0;
  std::vector<Peer> peers;
  absl::Duration timeout;                      // Of inactivity.
  const Cancellation* cancellation = nullptr;  // Optional.

  // What both ends must have in common, in at most 64 bytes of words that follow "expects", such as
  // "4 ranks over tcp". If they differ, both fail and show the two.
  std::string terms;

  // Set if no peer can be done with its socket before this call returns. A socket that closes then
  // means that its peer has given up, and the wait for the others is cut short.
  bool all_or_nothing = false;

  // Set if `peers` are only some of the ranks. Other callers are then kept for a later rendezvous.
  // And after a failed dial the other peers are still met, so that they can be told of it.
  bool partial = false;

  // Optional: is called at least this often while the wait goes on.
  std::function<void()> heartbeat;
  absl::Duration heartbeat_interval = absl::InfiniteDuration();

  Encryption encryption = EncryptionOfProcess();
};

// Dials and accepts all at once, and returns one connection for each peer, in order.
// A connection that arrives for another purpose or generation is kept for a later call, and its
// dialler waits until then. An error that concerns a peer carries Blame().
//   Unavailable:        a peer's address refused the connection, or its end closed.
//   PermissionDenied:   a peer has another token.
//   FailedPrecondition: a peer has other terms, another rank, or another release.
//   InvalidArgument:    the token is too short for the listener's address.
//   DeadlineExceeded:   the message lists the ranks that are missing.
absl::StatusOr<std::vector<Connection>> ConnectPeers(Listener& listener,
                                                     const Rendezvous& rendezvous);

// The same, but gives each connection to `met` as soon as it is up, with its peer's index. They
// must stay open until this returns.
using Met = absl::FunctionRef<void(std::size_t, Connection)>;
absl::Status MeetPeers(Listener& listener, const Rendezvous& rendezvous, Met met);

// Records in an error which rank it blames, and reads that back.
absl::Status Blame(absl::Status error, int rank);
std::optional<int> Blamed(const absl::Status& error);

}  // namespace muster
