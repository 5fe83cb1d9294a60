#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "muster/cancellation.h"
#include "muster/data_type.h"
#include "muster/listener.h"
#include "muster/reduction.h"
#include "muster/work.h"

namespace muster {

class KeptConnections;

enum class Transport : std::uint8_t {
  kAuto,  // MUSTER_TRANSPORT if set; else shared memory within a host and TCP between hosts.
  kTcp,
  kSharedMemory,
};

// How a call moves its data. docs/collective-algorithms.md has each one's cost.
enum class Algorithm : std::uint8_t {
  kAuto,  // MUSTER_ALGORITHM if set; else the cheapest by the cost model.
  kDirect,
  kStar,
  kScatter,
  kRing,
  kLog,
  kLogScatter,
  kTree,
  kPerHost,
  kHalving,
  kShared,  // Only in records: an allreduce of a SharedArray. It cannot be asked for.
};

// As MUSTER_ALGORITHM spells it, such as "log-scatter".
const char* NameOf(Algorithm algorithm);

// An entry of the flight recorder.
struct CallRecord {
  enum class State : std::uint8_t { kRunning, kCompleted, kFailed };

  std::string call;  // "allreduce #7 (sum of 1024 f32)".
  Algorithm algorithm = Algorithm::kAuto;
  absl::Time began;  // To a few milliseconds.
  State state = State::kRunning;
};

// Deterministic collectives among a fixed set of ranks. Calls block, do their I/O on the caller's
// thread, and must come in the same order on every rank. A collective succeeds on no rank unless
// every rank has made the same call. Not thread-safe, except for Abort() and RecentCalls().
//
// The first failure sticks, and closes the links so that every other rank fails at once:
//   FailedPrecondition: "out of step"; ranks made different calls, and the message shows both.
//   DeadlineExceeded:   a peer was inactive for the timeout; the message has its rank and address.
//   Unavailable:        a link closed, or a peer was aborted.
//   DataLoss:           a peer sent bytes that break the protocol.
//   InvalidArgument:    this rank's own arguments.
// A failed call leaves its output unspecified, and nothing touches it after the call returns.
//
// A call's input and output have one type, and may not overlap, except that the shorter may be
// exactly this rank's part of the longer.
class Communicator {
 public:
  // Each rank's part of an AllgatherBytes() may be this long.
  static constexpr std::size_t kMaxAllgatherBytes = std::size_t{1} << 30;

  // Any array may have this many elements.
  static constexpr std::size_t kMaxCount = (std::size_t{1} << 40) - 1;

  static constexpr int kMaxConnections = 16;
  static constexpr std::size_t kRecordedCalls = 64;

  struct Options {
    int rank = 0;
    std::vector<std::string> addresses;         // Every rank's Listener::address(), by rank.
    std::string token;                          // If empty, MUSTER_TOKEN or the user's own.
    std::uint64_t generation = 0;               // Tells apart communicators that share listeners.
    absl::Duration timeout = absl::Minutes(5);  // Of inactivity, while connecting too.
    Transport transport = Transport::kAuto;
    std::shared_ptr<Cancellation> cancellation;  // Optional; can also end Connect().
    std::vector<int> rank_names;      // Optional: the rank that errors show for each position.
    std::uint32_t memory_domain = 0;  // Ranks whose values differ never share memory.
    int connections = 0;  // For each TCP link's data. Zero: MUSTER_CONNECTIONS if set, else one.
    Algorithm algorithm = Algorithm::kAuto;  // Taken by every call that it can serve.
    // Optional, and called on any thread: how long ago a peer was known to be at work of its own.
    // Until then it does not count as inactive.
    std::function<absl::Duration()> peers_idle_for;
    std::shared_ptr<KeptConnections> kept;  // For Muster's own use, on all ranks or on none.
  };

  // Blocks until this rank's first links are up. `listener` may be null in a world of one. It may
  // be destroyed or used again once this returns.
  static absl::StatusOr<Communicator> Connect(Listener* listener, const Options& options);

  Communicator(Communicator&&) noexcept;
  Communicator& operator=(Communicator&&) noexcept;

  // Peers still complete every call that this rank has completed. Unfinished Work is aborted.
  ~Communicator();

  int rank() const;
  int world_size() const;

  // kTcp or kSharedMemory; kAuto where `peer` is not the position of another rank.
  Transport transport_to(int peer) const;

  // In place, on any type but bool. Every rank gets the same bits on every transport, and every NaN
  // among them is the positive quiet one with no payload.
  absl::Status Allreduce(Array array, ReduceOp op = ReduceOp::kSum);
  absl::Status Allreduce(Array array, const ReduceOptions& options);

  // The root's array gets what Allreduce() would give. The others' are only read.
  absl::Status Reduce(Array array, int root, ReduceOp op = ReduceOp::kSum);

  // `output` gets ChunkOf(input.count, world_size(), rank()) of what Allreduce() would give.
  absl::Status ReduceScatter(ConstArray input, Array output, ReduceOp op = ReduceOp::kSum);

  // `output` gets every rank's input, by rank. `counts` has their lengths, and is the same on all.
  absl::Status Allgather(ConstArray input, Array output);
  absl::Status Allgather(ConstArray input, Array output, std::span<const std::size_t> counts);

  // Every rank's bytes, by rank. Lengths may differ, and need not be known.
  absl::StatusOr<std::vector<std::vector<std::byte>>> AllgatherBytes(
      std::span<const std::byte> bytes);

  // The root's array is only read.
  absl::Status Broadcast(Array array, int root);

  // The root's `output` gets every rank's input, by rank. The others' is ignored.
  absl::Status Gather(ConstArray input, Array output, int root);

  // Each rank gets its part of the root's `input`. The others' is ignored.
  absl::Status Scatter(ConstArray input, Array output, int root);

  // Part r of `input` goes to rank r, and part r of `output` comes from it. The parts lie end to
  // end, and are of equal length unless counts are given.
  absl::Status AllToAll(ConstArray input, Array output);
  absl::Status AllToAll(ConstArray input, std::span<const std::size_t> input_counts, Array output,
                        std::span<const std::size_t> output_counts);

  // Messages from one rank to another arrive in order, and both must give the same type and length.
  // Send() may wait until the peer receives, so ranks that send to each other use SendReceive().
  absl::Status Send(ConstArray array, int to);
  absl::Status Receive(Array array, int from);
  absl::Status SendReceive(ConstArray input, int to, Array output, int from);

  absl::Status Barrier();

  // A communicator of the ranks that give the same `color`, ordered by `key` and then by rank. It
  // has this one's options and rank names, and fails, is aborted and is destroyed on its own.
  absl::StatusOr<Communicator> Split(int color, int key = 0);

  // Runs `calls` on this communicator's own thread, after all that was started before. A blocking
  // call first waits for all of those. `calls` must use the communicator that it is given.
  Work Async(std::function<absl::Status(Communicator&)> calls);
  Work AllreduceAsync(Array array, const ReduceOptions& options = {});

  // Between collectives that all ranks have yet to make: fails as the next one would, if a rank
  // that is linked with this one has left. It does not wait for any peer.
  absl::Status CheckPeers();

  // For the waits that begin from now on, in Work too.
  void set_timeout(absl::Duration timeout);

  // From any thread: the pending call and all later ones fail with `reason`. Peers blame this
  // rank.
  void Abort(absl::Status reason);

  // From any thread: up to kRecordedCalls of this rank's last calls, the oldest first.
  std::vector<CallRecord> RecentCalls() const;

 private:
  class Impl;
  explicit Communicator(std::unique_ptr<Impl> impl);
  explicit Communicator(Impl& borrowed);

  // Waits for the Work that was started, unless this is the communicator that Work is given.
  Impl& Settled();

  std::unique_ptr<Impl> owned_;
  Impl* impl_ = nullptr;
};

// The rank (from `rank_names`, if given) that an error of a Communicator blames, if any.
std::optional<int> BlamedRank(const absl::Status& error);

}  // namespace muster
