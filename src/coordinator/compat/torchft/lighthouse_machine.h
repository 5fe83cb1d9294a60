#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include <absl/status/status.h>
#include <absl/time/time.h>

#include "base/failure_detector.h"
#include "muster/torchft.h"

namespace muster::torchft {

struct LighthouseRules {
  int min_replicas = 1;
  absl::Duration join_timeout = absl::Seconds(60);
  absl::Duration heartbeat_timeout = absl::Seconds(5);
};

// torchft's rules for a quorum. It keeps running counts, so that only a quorum that is issued costs
// time in the number of replicas. It has no socket, thread or clock, and `now` must never decrease.
class LighthouseMachine {
 public:
  using Connection = std::uint64_t;  // Zero for one whose end will not be told.

  static constexpr std::size_t kMaxIdBytes = 1024;
  static constexpr std::size_t kMaxReplicas = std::size_t{1} << 17U;
  static constexpr std::size_t kMaxWaitingBytes = std::size_t{256} << 20U;

  struct LastSeen {
    std::string replica_id;
    absl::Duration silence;
    bool waiting = false;
  };

  // Quorum ids go on from that of `previous`, which may have no participants.
  LighthouseMachine(const LighthouseRules& rules, Quorum previous);

  // An error is a limit, and leaves the machine as it was.
  absl::Status Hear(absl::Time now, const std::string& replica_id, Connection connection);
  // After Hear(). It replaces the replica's earlier request.
  absl::Status Request(absl::Time now, QuorumMember member);
  void Withdraw(const std::string& replica_id);
  // Returns the replicas that have no other connection, and so count as dead.
  std::vector<std::string> Close(Connection connection);

  // A caller that may be paused tells it when it runs, so that a pause is nobody's silence.
  FailureDetector& detector() { return detector_; }

  // Issues a quorum if one is ready. The requests of those that it leaves out stay.
  std::shared_ptr<const Quorum> Decide(absl::Time now);

  // These are as of the last Decide().
  absl::Time wake_at() const;
  std::string Reason() const;  // Why there is no quorum.
  std::vector<LastSeen> Alive() const;
  const std::shared_ptr<const Quorum>& previous() const { return previous_; }
  std::size_t known_replicas() const { return replicas_.size(); }

 private:
  struct Replica;
  using Table = std::map<std::string, Replica>;  // In byte order, as a quorum's members are.
  using Ref = Table::iterator;

  struct Replica {
    std::optional<std::list<const std::string*>::iterator> alive;  // Its place in `by_silence_`.
    absl::Time heard;
    std::vector<Connection> connections;
    std::optional<QuorumMember> request;
    absl::Time requested;
    bool in_previous = false;

    bool present() const { return alive && request; }
  };

  enum class Verdict : std::uint8_t { kIssue, kTooFew, kNoMajority, kStragglers, kOnlyNewcomers };

  Verdict Judge() const;
  Quorum Form() const;
  void Count(const Replica& replica, int sign);
  void MarkDead(Ref replica);
  void Prune(Ref replica);
  std::string Absent() const;

  const LighthouseRules rules_;
  FailureDetector detector_{rules_.heartbeat_timeout};
  absl::Time now_ = absl::InfinitePast();
  std::shared_ptr<const Quorum> previous_;
  Table replicas_;                            // Those that are alive or waiting.
  std::list<const std::string*> by_silence_;  // Those that are alive, the longest silent first.
  std::unordered_map<Connection, std::set<std::string>> heard_on_;

  // Of those that are present: alive and waiting.
  std::multiset<absl::Time> requested_;
  std::int64_t previous_present_ = 0;
  std::int64_t shrinking_ = 0;

  // Of all requests.
  std::int64_t waiting_ = 0;
  std::int64_t waiting_bytes_ = 0;
};

}  // namespace muster::torchft
