#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "state/transfer/spill_buffer.h"
#include "state/transfer/transfer.h"

// The results of the members' calls, step by step, on their way to a learner. Each source sends one
// stripe of every result, so the same entries come from all.
//
// A connection carries frames: a byte, a number in eight, and the steps committed so far in eight.
// After a 0 come so many bytes of the log, and after a 1 so many of text, which says why it ends.
// The log is a series of Entry, as it lies in memory. A stripe of a result follows its entry.
namespace muster::step_log {

// What the members' programs saw of an attempt.
struct Attempt {
  std::int64_t step = 0;
  std::uint64_t quorum = 0;
  std::int32_t members = 0;
  std::int32_t active = 0;
  std::uint8_t starts_quorum = 0;
  std::uint8_t resumed = 0;
  std::uint8_t unseen = 0;  // It was skipped without them.
  std::array<std::uint8_t, 5> zero = {};

  bool operator==(const Attempt&) const = default;
};

struct Entry {
  // An attempt that fails is followed by the kBegin of the next.
  enum class Kind : std::uint64_t { kBegin, kResult, kApplied, kSkipped };

  Kind kind = Kind::kBegin;
  Attempt attempt;          // Of a kBegin.
  std::uint64_t call = 0;   // Tells kinds of call apart.
  std::uint64_t bytes = 0;  // Of the whole result. In a kBegin, of all the last attempt's.

  bool operator==(const Entry&) const = default;
};

// A source's end. Thread-safe.
class Writer {
 public:
  // It ends by itself once `most_bytes` are waiting.
  Writer(int stripe, int stripes, std::uint64_t most_bytes, std::shared_ptr<MemoryBudget> budget);

  // These never wait for the learner.
  void Add(const Entry& entry, std::span<const std::byte> result = {});
  void End(absl::Status why);

  // Returns when the log has ended, or the connection has.
  void Send(const TransferPeer& learner, const TransferOptions& options);

 private:
  const int stripe_;
  const int stripes_;
  const std::uint64_t most_bytes_;
  SpillBuffer unsent_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::uint64_t due_ = 0;  // How far `unsent_` may be sent.
  std::int64_t step_ = 0;
  std::int64_t committed_ = 0;
  absl::Status end_;
};

// The learner's end. One thread is in Receive(), and another makes the other calls.
class Reader {
 public:
  // A step that has committed, and is whole here.
  struct Step {
    Attempt attempt;
    bool skipped = false;
  };

  Reader(std::vector<TransferPeer> sources, const std::shared_ptr<MemoryBudget>& budget);

  void Receive(const TransferOptions& options);  // Until the log ends.
  void LimitBacklog(std::uint64_t bytes) { most_bytes_ = bytes; }

  // These wait until `deadline`, and are then empty. An error says why the log has ended.
  absl::StatusOr<std::optional<Attempt>> AwaitFirstAttempt(absl::Time deadline);
  absl::StatusOr<std::optional<Step>> AwaitStep(absl::Time deadline);
  absl::Status AwaitEnd(absl::Time deadline);
  std::uint64_t usual_bytes() const { return usual_bytes_; }  // Of a step's results.
  std::int64_t committed() const { return committed_; }       // By the members, as far as is known.

  // The results of that step, in turn. FailedPrecondition: the members made another call.
  absl::Status Take(std::uint64_t call, std::span<std::byte> result);
  absl::StatusOr<std::vector<std::byte>> Take(std::uint64_t call);
  void Rewind() { taken_ = 0; }
  void DropStep();

 private:
  class Stream;
  struct Result {
    Entry entry;
    std::uint64_t offset = 0;
  };
  struct Source {
    explicit Source(std::shared_ptr<MemoryBudget> budget) : log(std::move(budget)) {}

    SpillBuffer log;
    std::uint64_t parsed = 0;
    std::optional<Attempt> first;
    std::optional<Step> step;  // The one that is being parsed.
    bool is_whole = false;
    std::vector<Result> results;
  };

  absl::Status Parse(Source& source, int stripe);
  // Until `has` holds for each source.
  absl::StatusOr<bool> Await(absl::Time deadline, bool (*has)(const Source&));

  const std::vector<TransferPeer> peers_;
  std::deque<Source> sources_;
  std::size_t taken_ = 0;
  std::uint64_t usual_bytes_ = 0;
  std::atomic<std::int64_t> committed_ = 0;
  std::atomic<std::uint64_t> most_bytes_ = UINT64_MAX;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::uint64_t turns_ = 0;
  absl::Status end_;
};

}  // namespace muster::step_log
