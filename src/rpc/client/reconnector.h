#pragma once

#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/strings/cord.h>
#include <absl/time/time.h>

#include "net/address.h"
#include "rpc/stream/client_stream.h"

namespace muster {

class LeaderWatch;

// Keeps one stream open to the coordinator, or to whichever of several leads: its thread makes one
// attempt after another, with pauses that grow. A subclass says what an attempt is.
class Reconnector {
 public:
  Reconnector(const Reconnector&) = delete;
  Reconnector& operator=(const Reconnector&) = delete;

  // These two are for one thread at a time, and may take turns.
  void Start();
  // Gives what was sent `grace` to arrive. No attempt is under way once this returns.
  void Stop(absl::Duration grace = absl::Seconds(1));

  // These are thread-safe, and do nothing while there is no stream.
  void Send(absl::Cord message);
  void Redial();

 protected:
  enum class Outcome : std::uint8_t { kFailed, kServed, kGiveUp };

  // `elected`: the addresses are several coordinators, and not several ways to one.
  Reconnector(std::vector<HostPort> addresses, bool elected, ClientStream::Options options);
  virtual ~Reconnector();  // The subclass has called Stop().

  // Dials, and follows the stream to its end. Called with no lock held.
  virtual Outcome Attempt() = 0;

  // These are for Attempt().
  absl::StatusOr<std::vector<SocketAddress>> Targets();
  bool IsWanted();                     // False after Stop() or an election.
  bool Publish(ClientStream* stream);  // Null once it has ended. Returns IsWanted().

  // While this is off, Targets() are all the addresses, and an election ends no stream.
  void FollowElections(bool on);

  const std::vector<HostPort> addresses_;
  const bool elected_;
  ClientStream::Options stream_options_;

 private:
  void Run();
  void OnElection();

  std::mutex mutex_;
  std::condition_variable changed_;
  ClientStream* stream_ = nullptr;
  bool follows_elections_ = true;
  bool leader_changed_ = false;  // Since this attempt began.
  bool stopping_ = false;
  std::unique_ptr<LeaderWatch> watch_;
  std::thread thread_;
};

}  // namespace muster
