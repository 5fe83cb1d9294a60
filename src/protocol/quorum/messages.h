#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include <absl/status/status.h>
#include <absl/time/time.h>

#include "base/ids.h"
#include "protocol/quorum/shares.h"
#include "protocol/quorum/version.h"

// What members and the coordinator say to each other. A member has one connection at a time, on
// which messages keep their order; when it drops, any tail of them may be lost.
namespace muster {

struct Quorum {
  struct Member {
    ReplicaId replica = {};
    std::string address;
    bool heals = false;  // It lacks the base.
  };
  QuorumHeader header;
  std::vector<Member> members;  // Ascending.
  bool transfer_only = false;   // Heal, then join again without a step.
  int active = 0;               // How many of the first members share the work. Zero means all.
  bool relayed = false;         // The coordinator gives `members` to the first of them alone.
  bool one_step = false;        // It has too few members for more than the step under way.
};

// What a member of a relayed quorum is told in place of the list.
struct RelayParent {
  int members = 0;
  int position = 0;
  bool heals = false;
  ReplicaId source = {};  // Who will pass it the list.
  std::string source_address;
};

// The list goes down a tree, in which each member passes it to this many.
inline constexpr int kRelayFanOut = 8;
inline int RelaySourceOf(int position) { return (position - 1) / kRelayFanOut; }

// Why a member left a quorum early.
struct Fault {
  enum class Kind : std::uint8_t {
    kInterrupted,  // By the coordinator's abort, or for want of a lease.
    kLinkClosed,
    kLinkTimeout,
    kVeto,      // The program's doing, so that another quorum may well meet it again.
    kDiverged,  // The members' states differ.
    kFatal,     // No other quorum would cure it, so the job fails.
    kLocal,     // The member's own trouble, such as a want of descriptors, so it leaves the job.
    kUnsound,   // As kFatal, and the state is not worth a checkpoint.
  };
  Kind kind = Kind::kInterrupted;
  std::optional<ReplicaId> peer;
  std::string reason;
};

// The first message of each connection.
struct RegisterRequest {
  ReplicaId replica = {};
  Incarnation incarnation = {};
  LaunchId launch = {};
  int world_size = 1;
  std::uint64_t admission = 0;  // From the first RegisterResponse; zero before it.
  std::optional<QuorumHeader> last_quorum;
  int ranks_per_replica = 1;  // `replica` is the first of them, and `world_size` counts ranks.
  std::string name;           // For people, as is the next.
  std::string host;
  int stage = 0;  // How many replicas the program has run before this one.
};

struct Heartbeat {
  absl::Time sent_at;  // On the member's clock.
  std::optional<Version> version;
  bool in_program = false;   // The program's own code is running, or the member waits for its disk.
  std::uint64_t calls = 0;   // Rises with each call of Muster, and while a checkpoint moves.
  absl::Duration own_time;   // What a step has lately spent in the program's own code, or zero.
  bool terminating = false;  // A signal is about to end the process, and it could save its state.
  std::optional<std::int64_t> stop_step;
  std::int64_t cost = Shares::kUsualCost;
  std::int64_t followed_step = 0;               // A learner's.
  std::optional<std::int64_t> checkpoint_step;  // The newest that it has written or read.
  absl::Duration checkpoint_age;
};

// Why a member leaves.
enum class Departure : std::uint8_t {
  kBreak,  // The program has left its loop. If every member's does, the job ends there.
  kAsked,
  kError,
};

// Whether a member's state is in a checkpoint.
enum class Stored : std::uint8_t { kNoFolder, kNo, kYes, kFailed };

// Asks for a place in the next quorum, and renounces all earlier ones. It holds for one
// announcement, and only as long as its connection.
struct Join {
  std::uint64_t number = 0;
  std::optional<Version> version;
  std::optional<Version> prepared;
  std::string address;
  std::int64_t total_steps = 0;
  bool leaving = false;
  QuorumId last_quorum = {};
  std::optional<Fault> fault;  // In `last_quorum`.
  bool change_agreed = false;  // All of `last_quorum` are leaving it after the same step.
  Departure departure = Departure::kAsked;  // If it is leaving.
  std::optional<std::int64_t> stop_step;    // The program wants the job to end there.

  // Of `version`.
  std::optional<std::uint64_t> hash;
  bool can_hash = false;  // It has no hash yet, and would give one if asked.
  bool suspect = false;   // It was seen to differ from another member's.
  Stored stored = Stored::kNoFolder;
  std::string save_error;

  QuorumId reloaded = {};     // It has read its folder again, for a rollback from this quorum.
  bool sought_final = false;  // It has looked there for the job's final state.
  bool mid_step = false;      // It has gone on from `version` in an irreversible step.
  std::string unfollowed;     // Why it has given up following the job, for people.

  bool breaks() const { return leaving && departure == Departure::kBreak; }
  bool quits() const { return leaving && !breaks(); }  // It has no use for the final state.

  bool WentOnFrom(const Version& base) const { return mid_step && version == base; }

  // Whether the member has `base`, or will once it hears that its prepared step committed.
  bool Brings(const Version& base) const {
    return version == base || (prepared && SameStep(*prepared, base));
  }
};

struct HealReport {
  std::uint64_t bytes = 0;
  std::vector<ReplicaId> sources;
  absl::Duration duration;
  std::uint64_t skipped_bytes = 0;  // Those of `bytes` that did not travel, as their hash matched.
};

// The member has dropped its state, and will say nothing more.
struct Goodbye {
  std::string reason;
};

// Where the first shard of a replica of several ranks waits for the others, until its first join.
struct FirstShardAddress {
  std::string address;
};

// The first and only message of a connection from any shard but the first.
struct LookupRequest {
  ReplicaId first_rank = {};
  int ranks_per_replica = 1;
  int stage = 0;
};

// A learner takes a stripe of the state, and of each later result, from at most so many members.
inline constexpr int kMaxFeeds = 8;

// A new process asks whether the job is running, and whom it may follow. It repeats that on each
// connection until it has stopped following.
struct FollowRequest {
  std::uint64_t number = 0;
  std::vector<std::string> addresses;  // Of its shards. None if it is not going to follow.
  std::vector<ReplicaId> sources;      // Those that it has been given, if any.
};

// What tells the connections of one request from those of another.
inline std::uint64_t TicketOf(Incarnation learner, std::uint64_t number) {
  return Raw(learner) + number;
}

struct StackReport {
  int shard = 0;
  std::string text;
};

using MemberMessage = std::variant<RegisterRequest, Heartbeat, Join, HealReport, Goodbye,
                                   FirstShardAddress, LookupRequest, FollowRequest, StackReport>;

struct RegisterResponse {
  std::uint64_t admission = 0;  // Orders the incarnations of a replica.
  absl::Duration heartbeat_timeout;
  absl::Duration lease;  // How long after an answered heartbeat a member may commit.
};

struct HeartbeatAck {
  absl::Time sent_at;  // Of the heartbeat from which the lease runs.
  // How long ago a member of the last quorum was at work, so that the others had cause to wait.
  absl::Duration idle_for = absl::InfiniteDuration();
};

struct Announcement {
  std::uint64_t join_number = 0;
  std::shared_ptr<const Quorum> quorum;  // Without members, if there is a relay parent.
  std::optional<RelayParent> relay_parent;
};

struct ChangeWanted {
  QuorumId quorum = {};
};

struct Abort {
  QuorumId quorum = {};
  std::string reason;
};

// Why a join has no answer yet.
struct WaitNotice {
  std::string reason;
};

// Answers a join with something to do before the next one.
struct Request {
  enum class Kind : std::uint8_t {
    kReport,     // Commit `version` if prepared for it, and hash the state.
    kDiscard,    // The state is not known to be sound.
    kSave,       // See to it that `version` has a checkpoint.
    kReload,     // Read the newest checkpoint, as the job is about to roll back from `quorum`.
    kLoadFinal,  // Read that of `version`, on which the job has finished.
  };

  std::uint64_t join_number = 0;
  Kind kind = Kind::kReport;
  Version version;
  QuorumId quorum = {};
  int turn = 0;  // How many others were asked to save before this member.
};

struct Finish {
  Version final_version;
};

// Answers a join that is leaving.
struct Released {
  bool others_have_state = false;
  bool outdated = false;          // The member's own state is not the job's newest.
  std::optional<Version> newest;  // Tells a prepared member whether its step committed.
};

// The last message of its connection. Only Unavailable is worth another try.
struct Refusal {
  absl::Status error;
};

// Answers a lookup, each time that the first shard gives its address.
struct LookupResponse {
  std::string address;
  Incarnation incarnation = {};
  absl::Duration heartbeat_timeout;
};

// The member is to leave after its next step, as an operator wants.
struct DrainNotice {
  bool at_once = false;  // Or now: it is terminating, and so is every other holder of the state.
};

// A later answer to the same request takes back a kFollow.
struct FollowAnswer {
  enum class Kind : std::uint8_t {
    kStart,  // No member is known to have the state: read the checkpoint, and join.
    kHeal,   // Join, and be healed.
    kFollow,
    kAskAgain,
  };

  std::uint64_t number = 0;
  Kind kind = Kind::kStart;
  std::vector<ReplicaId> sources;  // Ascending.
  std::string reason;              // For a kHeal that people should hear of.
};

// One source's part in a learner's following.
struct Feed {
  ReplicaId learner = {};
  std::vector<std::string> addresses;
  std::uint64_t ticket = 0;
  int stripe = 0;
  int stripes = 1;
  std::int64_t serial = 0;  // Of the first FeedRequest that had it.
};

// It goes to every member, and replaces the one before. A feed starts after the first vote at which
// all members have heard of it, so that all its sources send the same state.
struct FeedRequest {
  QuorumId quorum = {};
  std::int64_t serial = 0;
  std::vector<Feed> feeds;  // This member's.
};

// An operator wants to know where the program is.
struct StackRequest {};

using CoordinatorMessage =
    std::variant<RegisterResponse, HeartbeatAck, Announcement, ChangeWanted, Abort, WaitNotice,
                 Finish, Released, Refusal, LookupResponse, DrainNotice, Request, FollowAnswer,
                 FeedRequest, StackRequest>;

}  // namespace muster
