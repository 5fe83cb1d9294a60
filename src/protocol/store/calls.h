#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include <absl/status/status.h>
#include <absl/time/time.h>

#include "base/ids.h"
#include "base/variants.h"

// The calls of the coordination service, whichever wire protocol brought them. Nothing here needs
// checking by an adapter: the machine takes any value.
namespace muster::store {

enum class CallId : std::uint64_t {};

// What a protocol says of the sender. A call from an incarnation that was replaced is Aborted.
struct Caller {
  int rank = -1;                 // Store calls may leave this out.
  Incarnation incarnation = {};  // Zero if the protocol does not say.
};

// Lets a write that is sent again after a restart of the service take effect only once.
struct RequestId {
  std::uint64_t number = 0;  // Rises with each of the caller's writes. Zero for none.
  std::uint64_t oldest = 0;  // The caller has the answers to all those before this one.
};

// Shared, so that one value can be on its way to many readers. Null stands for a missing key.
using Value = std::shared_ptr<const std::string>;

struct Entry {
  std::string key;
  Value value;
};

// Answered when all ranks have registered; later, at once. Safe to repeat.
//   InvalidArgument: no such rank, or `ranks` is not the service's count.
//   FailedPrecondition: neither the service nor the caller knows the count.
//   AlreadyExists: a later process took this rank's place during start-up.
//   DeadlineExceeded: the registration timeout passed; the message lists who is missing.
//   Aborted: the rank is taken or has failed, in a job that is not recoverable.
//   FailedPrecondition: such a job has shut down.
struct Register {
  int ranks = 0;                     // Zero if the protocol does not say.
  absl::Duration heartbeat_timeout;  // The silence after which this rank fails.
  // In a job that is not recoverable: whether a second process for a rank shows that the first has
  // died. If not, it is a stray, and is only refused.
  bool proves_death = true;
};

struct Heartbeat {
  std::string error;  // If there is one, the rank gives up, and fails with this as the cause.
};

// Never answered OK: it ends with the job's first failure, or Cancelled when the rank shuts down or
// polls again. Abandoning it is harmless; an adapter that takes that for death says so with Lost().
struct PollForError {};

// Answered when all ranks have called it; in a recoverable job, at once.
struct Shutdown {
  bool last_call = false;  // The rank will come to no more barriers, so those fail at once.
};

// All or none. AlreadyExists names the key. ResourceExhausted names the limit.
struct Set {
  std::vector<Entry> entries;
  bool overwrite = false;
};

// Reply::entries has the keys as they were given, in order.
struct Get {
  std::vector<std::string> keys;
  bool wait = true;  // For all of them. If not, a missing key has a null value.
  absl::Duration timeout = absl::InfiniteDuration();  // DeadlineExceeded names a missing key.
};

// Reply::entries has every key below the directory, normalised and in byte order.
struct List {
  std::string directory;
  bool has_root = true;  // All keys are below the empty one. For XLA's clients, none are.
};

// The key and everything below it.
struct Delete {
  std::string key;
  bool has_root = true;
};

// Reply::number is the sum. FailedPrecondition: the value is no integer, or would overflow.
struct Add {
  std::string key;
  std::int64_t amount = 0;
};

// Reply::number is 1 if it was set; Reply::entries has the value that the key then has.
struct CompareAndSet {
  std::string key;
  Value expected;
  Value desired;
};

// Reply::number is the service's counter for this id, with an error too.
struct Barrier {
  std::string id;
  std::int64_t counter = 0;  // Zero, and then one more than the last reply's.
  absl::Duration timeout;
  std::vector<int> ranks;  // Empty means all.
  // What a restarted rank does in a recoverable job. If set, it is told how a round that is over
  // ended, as far as Barriers can tell which round it means; FailedPrecondition if it cannot. If
  // not, counter zero joins the open round or opens the next, as XLA expects.
  bool replay = false;
};

struct CancelBarrier {
  std::string id;
  std::int64_t counter = 0;
};

// Answered, alike for all, when every connected rank of the set has called. Reply::ranks has those.
struct LiveRanks {
  std::vector<int> ranks;
};

// Answered when the ranks' version is not this one. Reply::ranks has all, Reply::number the
// version.
struct Watch {
  std::int64_t version = -1;
};

using Request = std::variant<Register, Heartbeat, PollForError, Shutdown, Set, Get, List, Delete,
                             Add, CompareAndSet, Barrier, CancelBarrier, LiveRanks, Watch>;

inline bool IsWrite(const Request& request) {
  return IsOneOf<Set, Add, CompareAndSet, Delete>(request);
}

// How far the job's replicas have come.
struct Phase {
  int begun = 0;  // Stages.
  int finished = 0;

  bool operator==(const Phase&) const = default;
};

enum class RankState : std::uint8_t { kDisconnected, kConnected, kFailed };

struct RankInfo {
  int rank = 0;
  RankState state = RankState::kDisconnected;
  Incarnation incarnation = {};
  absl::Status error;  // Why it failed.
};

// Whom a call was waiting for, in a size that does not grow with the job.
struct MissingRanks {
  static constexpr std::size_t kMaxRanges = 8;

  int count = 0;
  std::vector<std::pair<int, int>> ranges;  // The lowest ones: each has its first and last rank.
};

struct Reply {
  absl::Status status;
  std::int64_t number = 0;
  std::vector<Entry> entries;
  std::shared_ptr<const std::vector<RankInfo>> ranks;  // Ascending; one list serves many replies.
  MissingRanks missing;                                // If the call was withdrawn.
};

}  // namespace muster::store
