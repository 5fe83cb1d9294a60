#pragma once

#include <poll.h>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "base/posix.h"
#include "collective/settings.h"
#include "collective/transport/peer.h"
#include "collective/transport/shm_handover.h"
#include "net/acceptor.h"
#include "net/dialer.h"

namespace muster {

// Opens links after connecting, while calls wait, and never blocks but to resolve a name. Either
// end may begin, and the other follows. Each dials a part of the link, so each sees the other die.
class LinkOpener {
 public:
  struct Options {
    std::shared_ptr<const Settings> settings;
    std::shared_ptr<Acceptor> acceptor;
    std::uint64_t id = 0;  // The communicator's own, in place of a generation that may be reused.

    // This rank's, and by position those of the ranks that it shares memory with.
    std::optional<FdListener> fd_listener;
    std::map<int, FdAddress> fd_addresses;

    std::set<int> linked;  // Positions that need no link.
  };

  static absl::StatusOr<std::unique_ptr<LinkOpener>> Create(Options options);

  void Want(int position);
  bool busy() const { return !attempts_.empty(); }

  // Appends what to wait for before the next Serve().
  void Watch(std::vector<pollfd>& fds) const;
  void Serve();

  std::vector<Channels> TakeOpened() { return std::exchange(opened_, {}); }

  // The first failure, after which nothing more is opened. It blames a peer, or none for a lack of
  // descriptors or memory here.
  const absl::Status& error() const { return error_; }

 private:
  struct Attempt {
    Rendezvous::Peer peer;

    // Over TCP, both by connection. The later rank dials for control, and the earlier one for data.
    std::map<int, Dialer> dialers;
    std::vector<Connection> connections;

    // Each rank delivers a segment. The later one's is used, and the other is only a sign of life.
    SentSegment sent;
    std::optional<ReceivedFd> received;
  };

  LinkOpener(Options options, std::unique_ptr<AcceptorHandle> handle);

  bool Dials(int position, int connection) const;
  absl::Status Start(int position, Attempt& attempt);
  absl::Status ServeCallers();
  absl::Status ServeFdListener();
  absl::Status ServeDialers(Attempt& attempt);
  absl::Status Complete(int position, Attempt& attempt);

  // A socket whose end means that the peer is gone, once nothing else would show that; or -1.
  static int WatchedSocket(const Attempt& attempt);
  static bool IsWhole(const Attempt& attempt);

  Options options_;
  const Settings& settings_;
  std::unique_ptr<AcceptorHandle> acceptor_handle_;
  std::vector<Rendezvous> plans_;  // By connection.
  std::map<int, Attempt> attempts_;
  std::vector<Channels> opened_;
  absl::Status error_;
};

}  // namespace muster
