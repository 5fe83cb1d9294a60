#pragma once

#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <unordered_map>

#include "base/posix.h"
#include "net/address.h"

namespace muster {

// Tells when a connection closes whose socket has been handed to a library that does not tell. It
// costs one more descriptor for each connection that is watched. Thread-safe.
class CloseWatch {
 public:
  using Id = std::uint64_t;
  static constexpr Id kUnwatched = 0;

  CloseWatch() = default;
  CloseWatch(const CloseWatch&) = delete;
  CloseWatch& operator=(const CloseWatch&) = delete;
  ~CloseWatch() { Stop(); }

  // `on_close` is called on a thread of this object's, once for each connection, until Stop().
  absl::Status Start(std::function<void(Id)> on_close);
  void Stop();

  // For each new connection, before its socket is handed over.
  void Note(int socket, const SocketAddress& peer);

  // The same id for as long as the connection from `peer` is open, and none once it has closed.
  // kUnwatched if the process is out of descriptors.
  std::optional<Id> Watch(const SocketAddress& peer);

 private:
  struct Known {
    int socket = -1;
    Id id = kUnwatched;
  };
  struct Watched {
    UniqueFd copy;
    std::string peer;
  };

  void Run();

  std::function<void(Id)> on_close_;
  UniqueFd epoll_;
  UniqueFd stop_;
  std::thread thread_;

  std::mutex mutex_;
  std::unordered_map<std::string, Known> by_peer_;
  std::unordered_map<int, std::string> peer_of_;  // Lets a number's next use forget its last.
  std::unordered_map<Id, Watched> watched_;
  Id last_id_ = kUnwatched;
};

}  // namespace muster
