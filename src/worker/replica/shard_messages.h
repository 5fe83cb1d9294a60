#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

#include "protocol/quorum/member_machine.h"
#include "state/checkpoint/names.h"
#include "state/transfer/step_log.h"

// What the ranks of one replica say to each other. Each brings its program's Call to the first
// shard. That one gives Commands, which every rank carries out and reports on, and then an Answer.
// A replica of one rank does the same, with nobody to talk to.
namespace muster::shard {

// A shard's first message.
struct Hello {
  std::string address;  // Where other replicas reach it.
};

struct Next {
  std::int64_t total_steps = 0;
  bool resumes = false;  // The program is still in the attempt that has failed.
};

struct Leave {
  Departure departure = Departure::kAsked;
};

struct EndStep {
  bool skip = false;
  bool links_failed = false;       // The links had failed before the program ended the step.
  bool reduced_gradient = false;   // Or what looks like one, and is not all zeros.
  std::int64_t micro_batches = 0;  // In its share, and what that took.
  absl::Duration work;
};

struct Call {
  std::variant<Next, Leave, EndStep> kind;
  std::optional<Fault> fault;  // Why this rank has closed its links.
  bool leave_after_step = false;
  bool writing = false;  // A checkpoint.
  bool stop = false;
  bool wants_checkpoint = false;
  bool irreversible = false;  // The rank is in such a step.

  // FailedPrecondition: the program of `rank` has made another call than those before it.
  absl::Status Add(const Call& one, int rank);
};

// The reports on commands. Add() takes in that of another shard.

struct Linked {
  std::optional<Fault> fault;
  void Add(const Linked& one);
};

struct Transferred {
  std::optional<Fault> fault;
  std::uint64_t bytes = 0;  // In the state.
  std::uint64_t skipped_bytes = 0;
  bool overwritten = false;  // By a heal, whole or not.
  void Add(const Transferred& one);
};

struct Hashed {
  std::uint64_t hash = 0;
  void Add(const Hashed& one) { hash += one.hash; }
};

struct Difference {
  std::string buffers;  // Their names, for people.
  void Add(const Difference& one) { buffers = buffers.empty() ? one.buffers : buffers; }
};

// What the disk did, which ends nothing by itself.
struct DiskResult {
  absl::Status error;
  void Add(const DiskResult& one) { error.Update(one.error); }
};

struct Followed {
  absl::Status error;                        // Why the feeds have ended.
  std::optional<step_log::Attempt> attempt;  // The first, or that of the next step.
  bool skipped = false;
  std::int64_t committed = 0;
  std::uint64_t usual_bytes = 0;  // Of a step's results. It does not travel.

  // Of the state that was fetched.
  std::uint64_t bytes = 0;
  std::uint64_t skipped_bytes = 0;
  absl::Duration duration;
  bool overwritten = false;

  void Add(const Followed& one);
};

// Link up with a quorum.
struct Enter {
  std::shared_ptr<const Quorum> quorum;
  int position = 0;
  std::uint64_t round = 0;             // Counts the quorums that this replica has entered.
  std::vector<std::string> addresses;  // Of every member's other shards, member by member.
};

struct Unlink {};  // It takes no report.

// Heal or serve.
struct Transfer {
  std::vector<int> excused;  // The positions of those that lack the base, but have followed to it.
};

struct Follow {
  // The numbers travel.
  enum class Kind : std::uint8_t { kFetch, kAwaitStep, kRewind, kDropStep, kStop };

  Kind kind = Kind::kFetch;
  absl::Duration wait;
  std::uint64_t round = 0;
  std::uint64_t ticket = 0;
  std::vector<ReplicaId> sources;
};

// A step was skipped without the program. It takes no report.
struct Skipped {
  std::int64_t step = 0;
};

struct Hash {};
struct FindDifference {};  // From the other members' states.

struct UseDisk {
  // The numbers travel.
  enum class Kind : std::uint8_t {
    kRead,
    kWrite,     // In the background.
    kFlush,     // Wait for that, and give its result.
    kWriteNow,  // Both, so that no copy is made.
    kRescue,    // The same, in the rescue folder `place` of `run`.
    kWatch,     // Others write it. The program's save() is called all the same.
    kCheck,     // Discard it if it holds another state, which is then an error.
  };

  Kind kind = Kind::kRead;
  CheckpointId id;
  std::uint64_t attempt = 0;  // These two are as in a Part.
  Shard writer;
  std::uint32_t place = 0;
  std::uint64_t run = 0;
};

// What a replica is to an attempt. The numbers travel.
enum class Role : std::uint8_t {
  kMember,
  kWarmUp,    // It has one micro-batch, gets the members' results, and does not commit.
  kLearner,   // It has none, and its calls get the members' results.
  kDeclined,  // The attempt that has failed cannot be resumed.
};

struct BeginStep {
  std::int64_t step = 0;
  bool watches_gradients = false;
  Role role = Role::kMember;
  int members = 1;
  int position = 0;
  Shares shares;
  std::uint64_t quorum = 0;
  bool starts_quorum = false;  // It is the first that all of the quorum's members begin together.
  bool resumed = false;        // By some member.
  std::vector<Feed> feeds;     // To start from this state.
};

struct End {
  absl::Status status;
  std::int64_t step = 0;
  bool others_have_state = false;
};

using Answer = std::variant<BeginStep, MemberMachine::Outcome, End>;
using Command =
    std::variant<Enter, Unlink, Transfer, Hash, FindDifference, UseDisk, Follow, Skipped, Answer>;

// A sign of life, in either direction.
struct Heartbeat {
  bool in_program = false;
  std::uint64_t calls = 0;
  bool leave_after_step = false;
  bool own_work = false;  // It is in a callback, or waits for its disk.
  bool terminating = false;
  bool leave_now = false;
  bool stops = false;
  absl::Duration members_idle_for = absl::InfiniteDuration();  // In the first shard's.
  bool wants_stack = false;                                    // So is this.
  std::string stack;
};

// Ends the waits on the links of a round, on every rank.
struct LinksAborted {
  std::uint64_t round = 0;
  std::string reason;
};

struct Goodbye {
  absl::Status reason;
};

using Message = std::variant<Hello, Call, Command, Linked, Transferred, Hashed, Difference,
                             DiskResult, Followed, Heartbeat, LinksAborted, Goodbye>;

std::string Serialize(const Message& message);
absl::StatusOr<Message> Parse(absl::string_view bytes);  // Checks every field.

// The error of a replica that has left because it was asked to, for which IsLeft() is true.
absl::Status LeftError(std::int64_t step);

}  // namespace muster::shard
