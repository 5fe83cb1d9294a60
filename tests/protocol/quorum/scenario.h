#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "protocol/quorum/quorum_machine.h"

namespace muster::test {

// Plays scripted members against a QuorumMachine, and writes down its decisions.
//
//   start [replicas=N] [min=N] [join_timeout=D] [step_timeout=D] [rollback_after=D]
//         [unsupervised]
//   restart [forget]          the coordinator, with or without its disk
//   connect RANKS [new] [old] a restarted process, or the one before it again
//        [world=N]
//   drop RANKS                the connection alone
//   exit RANKS [for_good]     as a supervisor confirms it
//   freeze RANKS, wake RANKS  heartbeats stop and start; "hang RANKS" stops progress alone
//   stick RANKS               no progress, inside a call of Muster
//   at RANKS VERSION          reported in a heartbeat
//   join RANKS [VERSION] [prepared=VERSION] [closed=RANK] [timeout=RANK] [veto] [leaving]
//        [hash=N] [unhashed] [suspect] [missed] [mid_step] [steps=N] [stop=N]
//                             "missed" says that it never got the last announcement
//   wait DURATION
//
// RANKS is "0,1,2". A VERSION is "QUORUM.STEP", or "none". A join without one brings what the
// member last had or was told to heal to. The heartbeat timeout is 5 s, and the job has 100 steps.
class Scenario {
 public:
  // Returns the decisions that follow from `command`, one to a line.
  std::string Run(const std::string& command);

 private:
  using Words = std::map<std::string, std::string>;
  struct Member {
    RegisterRequest registration;
    std::optional<RegisterRequest> earlier;
    std::optional<ConnectionId> connection;
    std::optional<Version> version;
    std::uint64_t joins = 0;
    std::uint64_t calls = 0;
    bool frozen = false;
    bool hung = false;
    bool stuck = false;
  };

  void Start(const Words& words);
  void Boot();
  void RunFor(int rank, const std::string& verb, const Words& words);
  void Connect(int rank, const Words& words);
  void SendJoin(Member& member, const Words& words);
  void Beat(Member& member);
  void Wait(absl::Duration duration);
  std::optional<Version> ParseVersion(const std::string& text) const;
  void Apply(const Effects& effects);
  void Record(const Event& event);

  bool supervised_ = true;
  QuorumOptions options_;
  absl::Time now_ = absl::UnixEpoch() + absl::Hours(1);
  absl::Time wake_at_;
  std::optional<QuorumMachine> machine_;
  std::optional<DurableState> disk_;
  std::map<int, Member> members_;
  std::uint64_t last_id_ = 0;
  std::string transcript_;
};

}  // namespace muster::test
