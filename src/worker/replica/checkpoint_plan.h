#pragma once

#include <cstdint>

#include <absl/time/time.h>

namespace muster {

// Decides with the other members when a checkpoint is due, and who writes it. It does no I/O.
class CheckpointPlan {
 public:
  static constexpr int kMaxFailures = 3;  // In a row, by any members.

  struct Options {
    std::int64_t every = 1;
    absl::Duration interval = absl::InfiniteDuration();
    bool every_is_default = false;  // Nobody has asked for it, so it too must be cheap.
  };

  // The members' proposals are combined by taking the most of each field.
  struct Proposal {
    bool needed = false;                // Whatever it costs.
    std::int64_t priority = INT64_MIN;  // To write it. No two members' are equal.
    std::int64_t failures = 0;          // In a row, if the last write was this member's.
    absl::Duration cost;                // Of that write.
    absl::Duration since_last;
    std::int64_t most_writers = 1;  // Of this field, the least is taken.
  };

  CheckpointPlan(const Options& options, absl::Time now) : options_(options), last_(now) {}

  void NoteStored(std::int64_t step) { stored_step_ = step; }
  void Request() { requested_ = true; }

  // The members have shared a write that has not become a checkpoint. One then writes the next.
  // Returns true when that has happened too often with nobody lost, so that they share no more.
  bool NoteIncomplete(bool lost_a_member);
  void NoteComplete() { incomplete_ = 0; }
  int MostWriters(std::uint64_t shard_bytes, int shards, int members) const;

  // Whether to ask for a checkpoint of `step`.
  bool Wants(std::int64_t step, absl::Time now) const;
  Proposal ProposalFor(std::int64_t step, int position, absl::Time now) const;

  static bool IsWorthIt(const Proposal& all);
  // Several writers are the first members.
  enum class Turn : std::uint8_t { kNobody, kOther, kOwn };
  Turn Decide(std::int64_t step, int position, const Proposal& own, const Proposal& all,
              absl::Time now);
  // After a write of its own. False if the job must fail.
  [[nodiscard]] bool NoteResult(bool written, absl::Duration cost);

 private:
  bool IsNeeded(std::int64_t step) const;
  bool IsNewInterval(std::int64_t step) const;

  Options options_;
  std::int64_t stored_step_ = 0;
  absl::Time last_;
  absl::Duration cost_;
  bool requested_ = false;

  bool shared_last_ = false;
  bool next_alone_ = false;
  int incomplete_ = 0;  // Shared writes in a row.

  bool wrote_last_ = false;
  std::int64_t failures_ = 0;
  std::int64_t own_failures_ = 0;
};

}  // namespace muster
