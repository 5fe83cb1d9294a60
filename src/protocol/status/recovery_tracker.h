#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include <absl/container/btree_map.h>
#include <absl/container/btree_set.h>
#include <absl/time/time.h>

#include "protocol/quorum/events.h"
#include "protocol/status/delay_watch.h"

namespace muster::status {

// How a job has fared under this run of its coordinator.
struct Progress {
  struct Entry {
    absl::Time time;
    std::string kind;  // As NameOf() gives it.
    std::string text;
    bool trouble = false;
  };

  struct Sample {
    absl::Time time;
    std::int64_t step = 0;
  };

  struct Totals {
    std::uint64_t quorums = 0;
    std::uint64_t failures = 0;
    std::uint64_t recoveries = 0;
    std::uint64_t rollbacks = 0;
    std::uint64_t healed_bytes = 0;
    std::array<absl::Duration, Recovery::kPhaseNames.size()> phases;  // Of those recoveries.
  };

  absl::Time now;
  double steps_per_second = 0;
  absl::Duration elapsed;  // Since the first commit.
  absl::Duration lost;     // Of that: between quorums, healing, waiting, and on lost steps.
  Totals totals;
  // The latest of each, oldest first.
  std::vector<Entry> timeline;
  std::vector<Recovery> recoveries;
  std::vector<Sample> samples;

  std::optional<double> goodput() const;
};

// A recovery, with what else the events have told of it.
struct Timeline : Recovery {
  absl::Time phase_began;
  QuorumId last_quorum = {};         // Zero if the replica was in none when it failed.
  bool left = false;                 // At its own wish, which is no failure by itself.
  std::optional<std::int64_t> step;  // Of the quorum after `last_quorum`.
  event::Healed heal;
};

// Turns the coordinator's events into each failure's timeline, and into a Progress. It has no
// clock. Not thread-safe.
class RecoveryTracker {
 public:
  static constexpr std::size_t kMostEntries = 200;
  static constexpr std::size_t kMostRecoveries = 100;
  static constexpr std::size_t kMostSamples = 600;

  // Returns the recovery that the event completes, if any.
  std::optional<Timeline> Note(absl::Time now, const Event& event);
  void NoteStep(absl::Time now, std::int64_t step);
  void NoteDelay(absl::Time now, const Delay& delay);

  // For a supervisor, which sees more of a failure than the events tell. `detected` is for a stop
  // or a hang. The timeline stays open until the replica commits, or until Forget().
  void NoteFailure(ReplicaId replica, absl::Time began, std::optional<absl::Time> detected);
  const Timeline& TimelineOf(ReplicaId replica) const { return absent_.at(replica); }
  void Forget(ReplicaId replica) { absent_.erase(replica); }

  Progress Read(absl::Time now) const;

 private:
  void On(absl::Time now, const event::Connected& event);
  void On(absl::Time now, const event::Evicted& event);
  void On(absl::Time now, const event::QuorumBroken& event);
  void On(absl::Time now, const event::QuorumFormed& event);
  void On(absl::Time now, const event::Healed& event);
  void On(absl::Time now, const event::Committed& event);
  void On(absl::Time now, const event::RolledBack& event);
  void On(absl::Time now, const event::Left& event);
  void On(absl::Time now, const event::Finished& event);
  void On(absl::Time now, const event::Failed& event);
  void On(absl::Time /*now*/, const auto& /*event*/) {}
  void RemoveMember(absl::Time now, ReplicaId replica, const std::string& cause,
                    absl::Duration unnoticed);
  void Halt(absl::Time since);
  absl::Duration HaltedFor(absl::Time now) const;
  double RateAt(absl::Time now) const;

  Progress::Totals totals_;
  std::deque<Progress::Entry> timeline_;
  std::deque<Recovery> recoveries_;
  std::deque<Progress::Sample> samples_;

  absl::btree_set<ReplicaId> members_;
  absl::btree_map<ReplicaId, Timeline> absent_;
  std::optional<Progress::Entry> break_;  // Of the present quorum.
  QuorumId quorum_ = {};
  QuorumId committed_ = {};

  std::optional<absl::Time> began_;
  absl::Time ended_ = absl::InfiniteFuture();
  std::optional<absl::Time> halted_;
  absl::Duration step_time_;  // Before that halt.
  bool halted_by_stuck_ = false;
  std::optional<absl::Time> delay_noted_;
  absl::Duration lost_;
};

}  // namespace muster::status
