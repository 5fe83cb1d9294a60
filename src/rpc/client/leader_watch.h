#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "net/address.h"
#include "net/token.h"

namespace muster {

// Knows which of a job's coordinators leads. It holds a quiet stream to each, so it hears of a new
// leader at once, even while the old one is frozen and closes nothing. Thread-safe.
class LeaderWatch {
 public:
  // `on_elected` is called on another thread, with no lock held, when a later leader is known.
  LeaderWatch(const std::vector<HostPort>& coordinators, const Credential& credential,
              std::function<void()> on_elected);
  LeaderWatch(const LeaderWatch&) = delete;
  LeaderWatch& operator=(const LeaderWatch&) = delete;
  ~LeaderWatch();

  // Unavailable: none is known to lead. A refusal, if no other has taken this client's stream.
  absl::StatusOr<SocketAddress> leader() const;

  // The leader could not be used. After a partition, any of the streams may be dead unnoticed.
  void Doubt();

 private:
  struct Candidate;

  const std::function<void()> on_elected_;
  mutable std::mutex mutex_;  // Guards the candidates too.
  std::vector<std::unique_ptr<Candidate>> candidates_;
  const Candidate* leader_ = nullptr;
};

}  // namespace muster
