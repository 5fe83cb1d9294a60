#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include <absl/status/status.h>

#include "protocol/quorum/member_machine.h"

// What the ranks of one replica say to each other. Each brings its program's call to the first
// shard as a ShardReport. The first shard then gives ShardCommands, each of which every rank
// carries out and reports on, until one answers the call. A replica of one rank does the same, with
// nobody to talk to.
namespace muster {

struct ShardReport {
  // The numbers travel.
  enum class Kind : std::uint8_t { kDone = 0, kNext = 1, kLeave = 2, kEndStep = 3 };

  Kind kind = Kind::kDone;
  std::optional<Fault> fault;  // Why this rank has closed its links.

  // Of a call.
  bool skip = false;
  bool links_failed = false;  // The links had failed before the program ended the step.
  bool leave_after_step = false;
  bool writing = false;  // A checkpoint.
  bool stop = false;
  bool wants_checkpoint = false;
  bool reduced_gradient = false;  // Or what looks like one, and is not all zeros.
  Departure departure = Departure::kAsked;
  std::int64_t total_steps = 0;

  // Of a command.
  std::string address;  // In a shard's first report: where other replicas reach it.
  absl::Status damage;  // To a checkpoint.
  std::uint64_t hash = 0;
  std::uint64_t bytes = 0;  // In the state.
  std::uint64_t skipped_bytes = 0;
  bool overwritten = false;  // By a heal, whole or not.
  std::string buffers;       // Their names, for people.
};

struct ShardCommand {
  // The numbers travel.
  enum class Kind : std::uint8_t {
    kEnter,     // Link up with `quorum`.
    kTransfer,  // Heal or serve.
    kUnlink,    // It takes no report.
    kHash,
    kFindDifference,  // From the other members' states.
    kRead,            // The checkpoint of `step` and `tag`.
    kWrite,           // The same, in the background.
    kFlush,           // Wait for that, and give its result.
    kWriteNow,        // Both, so that no copy is made.
    kRescue,          // The same, in the rescue folder at `position` for the run `round`.

    // These answer a call.
    kStep,
    kOutcome,
    kEnd,
  };

  Kind kind = Kind::kEnd;
  std::int64_t step = 0;
  std::uint64_t tag = 0;

  std::shared_ptr<const Quorum> quorum;
  int position = 0;
  std::uint64_t round = 0;             // Counts the quorums that this replica has entered.
  std::vector<std::string> addresses;  // Of every member's other shards, member by member.

  MemberMachine::Outcome outcome = MemberMachine::Outcome::kRedo;

  absl::Status end;
  bool others_have_state = false;
  bool watches_gradients = false;  // In this step.

  bool uses_disk() const { return kind >= Kind::kRead && kind <= Kind::kRescue; }
  bool answers() const { return kind >= Kind::kStep; }
};

// A sign of life, in either direction.
struct ShardHeartbeat {
  bool in_program = false;
  std::uint64_t calls = 0;
  bool leave_after_step = false;
  bool own_work = false;  // It is in a callback, or waits for its disk.
  bool terminating = false;
  bool leave_now = false;
  bool stops = false;
  absl::Duration members_idle_for = absl::InfiniteDuration();  // In the first shard's.
};

// Ends the waits on the links of a round, on every rank.
struct LinksAborted {
  std::uint64_t round = 0;
  std::string reason;
};

struct ShardGoodbye {
  absl::Status reason;
};

using ShardMessage =
    std::variant<ShardReport, ShardCommand, ShardHeartbeat, LinksAborted, ShardGoodbye>;

// Adds a shard's report to that of the ranks before it.
// FailedPrecondition: their programs made different calls.
absl::Status Merge(ShardReport& all, const ShardReport& one, int rank);

// The error of a replica that has left because it was asked to.
absl::Status LeftError(std::int64_t step);
bool IsLeftError(const absl::Status& status);

}  // namespace muster
