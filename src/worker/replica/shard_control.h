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

#include "base/posix.h"
#include "muster/cancellation.h"
#include "net/rendezvous.h"
#include "worker/replica/shard_messages.h"

namespace muster {

// One rank's connections within its replica: the leader's to each follower, or a follower's to the
// leader. A thread watches them, so that a loss or an abort is felt whatever the program is doing.
// The first failure sticks, and is passed on to the other ranks. Thread-safe.
class Crew {
 public:
  struct Mate {
    int rank = 0;
    UniqueFd socket;  // Connected and non-blocking.
  };

  // The functions are called on the crew's thread, with no lock held.
  struct Options {
    int rank = 0;
    absl::Duration silence_limit = absl::InfiniteDuration();
    std::function<Pulse()> pulse = [] { return Pulse{}; };
    std::function<void(std::size_t mate, const Pulse&)> on_pulse = [](auto&&...) {};
    std::function<void(const absl::Status&)> on_failure = [](auto&&...) {};
  };

  // With no mates, it has no thread.
  static absl::StatusOr<std::unique_ptr<Crew>> Start(std::vector<Mate> mates, Options options);
  Crew(const Crew&) = delete;
  Crew& operator=(const Crew&) = delete;
  ~Crew();

  std::size_t size() const { return lines_.size(); }
  int rank_of(std::size_t mate) const { return lines_[mate].rank; }

  // To every mate. It never waits.
  void Send(const CrewMessage& message);

  // A mate's next message, which must be a T: a Report or an Order.
  template <typename T>
  absl::StatusOr<T> Receive(std::size_t mate) {
    absl::StatusOr<CrewMessage> message = Next(mate);
    if (!message.ok()) return message.status();
    if (T* wanted = std::get_if<T>(&*message)) return std::move(*wanted);
    return Lost(lines_[mate], "sent a message out of turn");
  }

  // When one rank's `links` of a round are cancelled, every rank's are. So are they by a failure.
  void Watch(std::uint64_t round, std::shared_ptr<Cancellation> links);

  // Fails the crew, and tells the mates why.
  void Quit(const absl::Status& reason);

 private:
  struct Line {
    int rank = 0;
    UniqueFd socket;
    std::string unsent;
    std::deque<CrewMessage> inbox;
    // These are the thread's alone.
    std::string unparsed;
    absl::Time last_heard;
  };

  Crew(std::vector<Mate> mates, Options options, UniqueFd wake);

  absl::StatusOr<CrewMessage> Next(std::size_t mate);
  void Run();
  absl::Status Turn();
  absl::Status Read(std::size_t mate);
  absl::Status Accept(std::size_t mate, CrewMessage message);
  absl::Status CheckSilence(absl::Time now);
  absl::Status Lost(const Line& line, absl::string_view how) const;

  // These need the lock.
  void Post(const CrewMessage& message);
  void PassOnBreak();
  void Fail(const absl::Status& error, const absl::Status& for_mates);

  const Options options_;
  const UniqueFd wake_;
  absl::Time next_pulse_;  // The thread's alone.

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Line> lines_;
  std::uint64_t round_ = 0;
  std::shared_ptr<Cancellation> links_;  // Until the mates have been told of its cancellation.
  Break last_break_;
  absl::Status failure_;
  std::thread thread_;
};

// What the two ends of a follower's call to its leader have in common.
inline Rendezvous CrewRendezvous(std::string token, int rank, Incarnation leader) {
  return {.token = std::move(token),
          .purpose = Purpose::kCrew,
          .generation = Raw(leader),
          .rank = rank};
}

}  // namespace muster
