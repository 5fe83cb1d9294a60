#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "base/failure_detector.h"
#include "base/posix.h"
#include "muster/cancellation.h"
#include "net/rendezvous.h"
#include "worker/replica/shard_messages.h"

namespace muster {

// One rank's connections within its replica: the first shard's to each of the others, or another's
// to the first. A thread watches them, so that a loss or an abort is felt whatever the program is
// doing. The first failure sticks, and is passed on to the other ranks. Thread-safe.
class ShardControl {
 public:
  struct Peer {
    int rank = 0;
    Connection connection;
  };

  // The functions are called on this object's thread, with no lock held.
  struct Options {
    int rank = 0;
    absl::Duration silence_limit = absl::InfiniteDuration();
    std::function<shard::Heartbeat()> heartbeat = [] { return shard::Heartbeat{}; };
    std::function<void(std::size_t peer, const shard::Heartbeat&)> on_heartbeat = [](auto&&...) {};
    std::function<void(const absl::Status&)> on_failure = [](auto&&...) {};
  };

  // With no peers, it has no thread.
  static absl::StatusOr<std::unique_ptr<ShardControl>> Start(std::vector<Peer> peers,
                                                             Options options);
  ShardControl(const ShardControl&) = delete;
  ShardControl& operator=(const ShardControl&) = delete;
  ~ShardControl();

  std::size_t size() const { return others_.size(); }
  int rank_of(std::size_t peer) const { return others_[peer].rank; }

  // To every peer. It never waits.
  void Send(const shard::Message& message);

  // A peer's next message, which must be a T.
  template <typename T>
  absl::StatusOr<T> Receive(std::size_t peer) {
    absl::StatusOr<shard::Message> message = Next(peer);
    if (!message.ok()) return message.status();
    if (T* wanted = std::get_if<T>(&*message)) return std::move(*wanted);
    return Lost(others_[peer], "sent a message out of turn");
  }

  // When one rank's `links` of a round are cancelled, every rank's are. So are they by a failure.
  void Watch(std::uint64_t round, std::shared_ptr<Cancellation> links);

  // Fails every call, and tells the peers why.
  void Quit(const absl::Status& reason);

 private:
  struct Other {
    int rank = 0;
    Connection connection;
    std::string unsent;
    std::deque<shard::Message> inbox;
    // These are the thread's alone.
    std::string unparsed;
    absl::Time last_heard;
  };

  ShardControl(std::vector<Peer> peers, Options options, UniqueFd wake);

  absl::StatusOr<shard::Message> Next(std::size_t peer);
  void Run();
  absl::Status Turn();
  absl::Status Read(std::size_t peer);
  absl::Status Accept(std::size_t peer, shard::Message message);
  absl::Status Lost(const Other& other, absl::string_view how) const;

  // These need the lock.
  void Post(const shard::Message& message);
  void PassOnAbort();
  void Fail(const absl::Status& error, const absl::Status& for_peers);

  const Options options_;
  const UniqueFd wake_;
  // These are the thread's alone.
  absl::Time next_heartbeat_;
  FailureDetector detector_{options_.silence_limit};

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Other> others_;
  std::uint64_t round_ = 0;
  std::shared_ptr<Cancellation> links_;  // Until the peers have been told of its cancellation.
  shard::LinksAborted last_abort_;
  absl::Status failure_;
  std::thread thread_;
};

// What the two ends of a shard's call to the first have in common.
inline Rendezvous ShardRendezvous(std::string token, int rank, Incarnation first_shard) {
  return {.token = std::move(token),
          .purpose = Purpose::kShardControl,
          .generation = Raw(first_shard),
          .rank = rank};
}

}  // namespace muster
