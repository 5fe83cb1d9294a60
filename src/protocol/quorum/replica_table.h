#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <absl/container/btree_map.h>
#include <absl/container/btree_set.h>
#include <absl/status/status.h>
#include <absl/time/time.h>

#include "protocol/quorum/messages.h"
#include "protocol/quorum/options.h"

namespace muster {

enum class Presence : std::uint8_t {
  kRemembered,  // Read from disk, and not heard from since.
  kConnected,
  kDisconnected,
  kEnded,  // It was given the end of the job, and owes no more heartbeats.
  kGone,   // It has exited, or has given up its state.
};

// What the coordinator knows of a replica's newest incarnation.
struct ReplicaRecord {
  Incarnation incarnation = {};
  LaunchId launch = {};
  std::uint64_t admission = 0;
  Presence presence = Presence::kRemembered;
  ConnectionId connection = {};  // While connected.
  absl::Time last_heard;
  absl::Time lease_renewed_at;  // Its last heartbeat that renewed its lease: not one while stalled.

  std::optional<QuorumHeader> last_quorum;  // As of its last registration.
  std::string first_shard_address;          // A first shard's, while it is connected.
  std::string name;
  std::string host;
  std::optional<Version> version;
  std::uint64_t calls = 0;
  absl::Time last_call;  // When `calls` was first seen at its value, in the program's own code.

  absl::Duration own_time;
  std::int64_t cost = Shares::kUsualCost;
  std::int64_t followed_step = 0;
  absl::btree_map<int, std::string> stacks;  // By shard, since the last request.
  bool in_program = false;
  // At work of its own, which the step timeout bounds.
  absl::Time last_busy = absl::InfinitePast();
  bool has_followed = false;  // It has been a learner.
  bool terminating = false;
  bool silent = false;
  bool stuck = false;  // Others have waited unusually long for its program.
  bool stalled = false;
  bool evicted = false;  // Reported once for each silence or stall.
  bool ended_normally = false;
  bool has_served = false;      // It has been a member of some quorum.
  std::int64_t first_step = 0;  // Of that quorum, if this coordinator formed it.
  bool link_closed = false;     // A member's link to it has closed.
  bool draining = false;
  std::optional<Released> released;

  std::optional<Join> join;
  std::uint64_t last_join_number = 0;
  std::optional<Request::Kind> asked;  // Until its next join.

  bool monitored() const { return presence != Presence::kEnded && presence != Presence::kGone; }

  // Worth waiting for.
  bool responsive() const {
    return (presence == Presence::kConnected || presence == Presence::kRemembered) && !silent &&
           !stalled;
  }
};

// Who the job's replicas are, and whether each is alive.
class ReplicaTable {
 public:
  // A supervisor's word on a replica that has no process.
  enum class RestartIntent : std::uint8_t { kUnknown, kRestarting, kRetired };

  explicit ReplicaTable(const QuorumOptions& options);

  ReplicaRecord* Find(ReplicaId replica);
  const ReplicaRecord* Find(ReplicaId replica) const;
  const ReplicaRecord* Find(ReplicaId replica, Incarnation incarnation) const;
  absl::btree_map<ReplicaId, ReplicaRecord>& processes() { return processes_; }
  const absl::btree_map<ReplicaId, ReplicaRecord>& processes() const { return processes_; }

  int world_size() const { return world_size_; }
  int ranks_per_replica() const { return ranks_per_replica_; }
  // How many replicas the job should have, and the id of each.
  int expected() const { return world_size_ / ranks_per_replica_; }
  ReplicaId Expected(int index) const { return ReplicaId{index * ranks_per_replica_}; }
  RestartIntent restart_intent(ReplicaId replica) const;

  // A vacant rank's node was taken out on purpose, and another may come in its place.
  void Vacate(ReplicaId replica) { vacant_.insert(replica); }
  bool has_vacancy() const { return !vacant_.empty(); }

  // For the stage after that of `earlier`, which need not wait for those that did not `finish` it.
  void Inherit(const ReplicaTable& earlier, bool finished);

  // Aborted: `registration` comes from an incarnation that has been replaced or is known to have
  // exited.
  absl::Status CheckNotReplaced(const RegisterRequest& registration) const;

  // Makes `registration` the replica's incarnation, and fences any other.
  ReplicaRecord& Admit(absl::Time now, const RegisterRequest& registration);

  void Remember(absl::Time now, ReplicaId replica, Incarnation incarnation, LaunchId launch,
                std::uint64_t admission);
  void RememberShape(int world_size, int ranks_per_replica);
  void NoteExit(ReplicaId replica, LaunchId launch, bool restarting);
  void ForgetExits();

  void NoteHeartbeat(absl::Time now, ReplicaRecord& process, const Heartbeat& heartbeat) const;

  // Marks who has been silent for too long, and returns when the next could be.
  absl::Time MarkSilent(absl::Time now);

  // After a restart, stops waiting for those whose links have closed, once the others have stopped
  // coming back. Returns when to call again.
  absl::Time MarkMissing(absl::Time now);

  // After a time in which the coordinator itself did not run: that silence was nobody's fault.
  void ForgiveSilence(absl::Time now);

 private:
  void Fence(ReplicaId replica, std::uint64_t id);

  QuorumOptions options_;
  int world_size_ = 0;
  int ranks_per_replica_ = 1;
  absl::Time last_return_ = absl::InfinitePast();        // Of a process that was only remembered.
  absl::btree_map<ReplicaId, ReplicaRecord> processes_;  // Ordered, so that replays agree.
  absl::btree_map<ReplicaId, RestartIntent> restart_intents_;
  absl::btree_set<ReplicaId> vacant_;
  // Each replica's last few dead incarnations and launches, whose registrations may still be in
  // flight.
  absl::btree_map<ReplicaId, std::vector<std::uint64_t>> fenced_;
};

}  // namespace muster
