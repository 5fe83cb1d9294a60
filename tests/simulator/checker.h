#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <set>
#include <tuple>
#include <vector>

#include "protocol/quorum/last_quorum.h"
#include "protocol/quorum/messages.h"
#include "simulator/world.h"

namespace muster::sim {

// How often a run met each of the protocol's rarer paths.
struct Coverage {
  int heals = 0;
  int late_commits = 0;  // By a prepared member that had missed the outcome.
  int late_redos = 0;
  int orphaned_commits = 0;  // By a member that the next quorum went on without.
  int rollbacks = 0;
  int relearned_histories = 0;
  int quarantines = 0;
  int transfer_quorums = 0;
  int latecomers = 0;
  int failed_jobs = 0;
  int forgotten_finishes = 0;
  int finished_jobs = 0;
  int gathered_replicas = 0;  // Of several ranks.
  int quorums_with_spares = 0;
  int resumed_checkpoints = 0;
  int drains = 0;
  int failovers = 0;
  int relayed_lists = 0;
  int later_stages = 0;
  int early_ends = 0;
  int late_finishers = 0;  // That read the final state from its checkpoint.
  int outvoted_states = 0;
  int ties = 0;
  int unseen_damage = 0;
  int parting_checkpoints = 0;
  int closed_quorums = 0;  // That went on with an irreversible step.
  int quorums_below_minimum = 0;
  int members_left_behind = 0;
  int followers = 0;  // That entered with the state that they had replayed.
  int late_followers = 0;
  int refused_followers = 0;
  int kept_micro_batches = 0;
  int discarded_work = 0;
  int uneven_shares = 0;
  int probes = 0;

  bool operator==(const Coverage&) const = default;
};

// What a process has in its memory, or a checkpoint on disk.
struct Weights {
  std::uint64_t bits = 0;  // A hash of every update.
  bool damaged = false;
  bool half_done = false;  // An irreversible step has changed them, and has not committed.

  bool operator==(const Weights&) const = default;
};

struct MicroBatch {
  std::int64_t index = 0;
  Version from;  // The state that it was computed on.
};

struct Checkpoint {
  Version version;  // That of a state which is read from it.
  Weights weights;
};

inline Version CheckpointOf(const Version& version) {
  return {.step = version.step, .origin = version.origin + Raw(version.quorum)};
}

// Holds one stage to the protocol's promises, from what really happened. It shares no logic with
// the state machines.
class Checker {
 public:
  Checker(World& world, Coverage& coverage) : world_(world), coverage_(coverage) {}

  // What workers do.
  void Started(Incarnation worker);
  void Holds(Incarnation worker, const Version& version, Weights weights);
  void LostState(Incarnation worker);
  void Reloaded(Incarnation worker);
  void WentOn(Incarnation worker, const Version& from) { workers_[worker].went_on_from = from; }
  void EndedStep(Incarnation worker) { workers_[worker].went_on_from.reset(); }
  void Hashed(Weights weights);
  void Serves(Weights weights);      // As a source for a healer.
  void Overwrites(Weights weights);  // By a heal or from a checkpoint.
  void Left(Weights weights);        // In order, so that the program may use them.
  void LeftBehind();
  void SawDifference(Weights weights);
  void PassedOn(Weights weights);  // To a healer, a checkpoint or the program's end.
  void Saved(const Version& version, Weights weights);
  void WantedEnd(std::int64_t step) { KeepEarliest(wanted_end_, step); }
  void Heard(Incarnation worker, const QuorumHeader& quorum);
  void Entered(Incarnation worker, const QuorumHeader& quorum);
  void StartedFeed(std::uint64_t ticket, const Version& version);
  void AskedAgain(std::uint64_t ticket) { repeated_tickets_.insert(ticket); }
  void SlowedDown() { slowed_down_ = true; }
  void Shared(const Shares& shares);
  void Reduced(const Version& from, std::vector<MicroBatch> all);
  void Voted(const Quorum& quorum, const Version& from, bool skip);
  void Committed(const Version& version, bool skipped, bool by_vote);
  void Finished(const Version& version, Weights weights);
  void AskedToLeave(Incarnation worker) { workers_[worker].leaving = true; }
  void Interrupted(Incarnation worker);  // By a signal.
  void Stopped(Incarnation worker);

  // What the coordinator does.
  void Formed(const DurableState& stored, const std::vector<ReplicaId>& healing, bool rollback);
  void Announced(const Announcement& announcement, const std::optional<DurableState>& on_disk);
  void Stored(const DurableState& stored);
  void Forgot();

  bool anyone_finished() const { return result_.has_value(); }
  const std::vector<Checkpoint>& checkpoints() const { return checkpoints_; }  // By step.

 private:
  using Key = std::tuple<QuorumId, std::uint64_t, std::int64_t>;
  static Key KeyOf(const Version& v) { return {v.quorum, v.origin, v.step}; }

  struct Worker {
    bool alive = true;
    bool leaving = false;
    bool reloaded = false;
    std::optional<Version> went_on_from;  // In an irreversible step that has not committed.
    std::optional<Version> version;
    std::optional<QuorumHeader> heard;
    std::optional<QuorumHeader> entered;
  };
  struct Ballot {
    Version from;
    int missing = 0;
    bool skip = false;
  };
  struct QuorumRecord {
    QuorumHeader header;
    std::set<Incarnation> members;
    bool has_mid_step_member = false;  // When it formed.
    std::int64_t furthest_commit = 0;
    std::optional<std::int64_t> next_base_step;
    bool rolled_back = false;
    std::int64_t saved_before = 0;  // The step of the newest checkpoint when it formed.
  };

  QuorumRecord* EraOf(QuorumId id, std::uint64_t origin);
  void CheckNobodyKnowsBetter(QuorumId relearned);
  void CheckSuccession(QuorumRecord& last, const DurableState& next,
                       const std::vector<ReplicaId>& healing);
  bool CheckMidStep(const DurableState& next, const std::vector<ReplicaId>& healing, bool rollback);
  void CheckRollback(QuorumRecord& last);
  void CheckCheckpoints(const DurableState& next);
  void CheckOrphans(const QuorumRecord& era);
  bool Descends(Version version, const Version& ancestor) const;

  World& world_;
  Coverage& coverage_;
  std::map<Incarnation, Worker> workers_;
  std::map<Key, std::uint64_t> weights_;
  std::map<Key, Ballot> ballots_;
  std::deque<QuorumRecord> eras_;
  QuorumRecord* last_ = nullptr;  // The quorum that the coordinator must go on from.
  bool forgot_ = false;           // And has not stored a quorum since.
  std::optional<Weights> result_;
  std::optional<std::int64_t> wanted_end_;
  std::vector<Checkpoint> checkpoints_;
  std::map<std::tuple<std::uint64_t, QuorumId, std::uint64_t>, std::int64_t> feed_starts_;
  std::set<std::uint64_t> repeated_tickets_;
  bool slowed_down_ = false;
  std::set<std::uint64_t> exposed_;  // Damaged states that were seen to differ.
  bool damage_spread_ = false;       // Unseen, so no state is known to be the right one.
};

}  // namespace muster::sim
