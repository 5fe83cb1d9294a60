#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

namespace muster {

// The slowest kind of link among some ranks.
enum class LinkKind : std::uint8_t { kSharedMemory, kLoopback, kNetwork };

// The sizes that cut an algorithm's messages. Every rank must arrive at the same ones.
struct Tuning {
  static constexpr std::size_t kKiB = 1024;

  // The most that an algorithm of logarithmic rounds holds, and that a per-host one takes at once.
  static constexpr std::size_t kMostStaged = 4096 * kKiB;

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

}  // namespace muster
