#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "net/address.h"
#include "rpc/grpc/client_stream.h"

namespace muster {

// Knows which of a job's coordinators leads. It holds a quiet stream to each, so it hears of a new
// leader at once, even while the old one is frozen and closes nothing. Thread-safe.
class LeaderWatch {
 public:
  // `on_elected` is called on another thread, with no lock held, when a later leader is known.
  LeaderWatch(std::vector<HostPort> coordinators, const std::string& token,
              std::function<void()> on_elected);
  LeaderWatch(const LeaderWatch&) = delete;
  LeaderWatch& operator=(const LeaderWatch&) = delete;
  ~LeaderWatch();

  // Unavailable: none is known to lead. A refusal, if no other has taken this client's stream.
  absl::StatusOr<SocketAddress> leader() const;

  // The leader could not be used. After a partition, any of the streams may be dead unnoticed.
  void Doubt();

 private:
  struct Claim {
    SocketAddress address;
    std::uint64_t term = 0;
  };

  struct Post {
    HostPort coordinator;
    ClientStream* stream = nullptr;
    absl::Time dialled;
    std::optional<Claim> claim;
    absl::Status trouble;  // Why the last stream ended, until another has opened.
  };

  void Keep(Post& post);
  absl::Status Listen(Post& post, const SocketAddress& address);
  void Sound(const Post& post, bool heard);
  void Note(Post& post, Claim claim);

  const ClientStream::Options options_;
  const std::function<void()> on_elected_;
  mutable std::mutex mutex_;
  std::condition_variable stopped_;
  std::vector<Post> posts_;
  const Post* chosen_ = nullptr;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace muster
