#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "collective/transport/frame.h"
#include "muster/communicator.h"

// Chooses each call's algorithm. It is a pure function of what all ranks agree on, so all choose
// alike. docs/collective-algorithms.md states it.
namespace muster {

// The slowest kind of link among some ranks.
enum class LinkKind : std::uint8_t { kSharedMemory, kLoopback, kNetwork };

// The sizes that cut an algorithm's messages. Every rank must arrive at the same ones.
struct Tuning {
  static constexpr std::size_t kKiB = 1024;

  // The most that an algorithm of logarithmic rounds holds.
  static constexpr std::size_t kMostStaged = 4096 * kKiB;

  // What `per-host` and `halving` take at once, as float32 if it is widened. A rank may have to
  // stage a quarter of a plain segment, and a host's other ranks wait idle for all of it.
  static constexpr std::size_t SegmentBytes(bool widens) { return (widens ? 1 : 8) * kMostStaged; }

  std::size_t piece_bytes = 0;  // Of a frame that is folded with one from every other rank.
  std::size_t depth = 1;        // How many such pieces are sent ahead.

  std::size_t ring_piece_bytes = 0;
  std::size_t ring_window = 0;  // How many pieces each rank has on their way around the ring.

  // A network must be kept full for a round trip. Within a host, more would only miss the cache.
  static Tuning For(int ranks, LinkKind link_kind) {
    if (link_kind == LinkKind::kNetwork)
      return {PieceWithin(1024 * kKiB, ranks), 8, 256 * kKiB, 24};
    if (link_kind == LinkKind::kLoopback)
      return {PieceWithin(1024 * kKiB, ranks), 1, 512 * kKiB, 1};
    return {PieceWithin(384 * kKiB, ranks), 1, 128 * kKiB, 2};
  }

 private:
  // The pieces from all peers should fit in a core's cache together.
  static std::size_t PieceWithin(std::size_t all, int ranks) {
    const auto peers = static_cast<std::size_t>(std::max(ranks - 1, 1));
    return std::clamp(std::bit_floor(all / peers), 16 * kKiB, 512 * kKiB);
  }
};

// In nanoseconds. A frame's and a byte's price covers both its sending and its receiving.
struct Prices {
  double round;
  double frame;
  double byte;
};

// What the model knows of the ranks that make a call.
struct Topology {
  int ranks = 1;
  LinkKind link_kind = LinkKind::kSharedMemory;
  int hosts = 1;         // Sets of ranks that share memory.
  int largest_host = 1;  // In ranks.
  double crowding = 1;   // Ranks for each processor, on the machine where that is most; at least 1.
  Prices network = {25'000, 4000, 0.8};
};

struct Task {
  // One of kAllreduce, kReduce, kReduceScatter, kAllgather, kBroadcast, kGather, kScatter,
  // kAllToAll and kBarrier.
  Operation operation = Operation::kBarrier;
  std::size_t bytes = 0;  // Of the longer array.
  bool any_order = false;
  bool widens = false;  // Its partial results are twice as long as its elements.
  bool quantized = false;

  bool operator==(const Task&) const = default;
};

// In nanoseconds. Empty if the algorithm cannot do the task.
std::optional<double> Cost(const Topology& topology, const Task& task, Algorithm algorithm);

// `preferred` if it can do the task, and otherwise the cheapest.
Algorithm Choose(const Topology& topology, const Task& task, Algorithm preferred);

}  // namespace muster
