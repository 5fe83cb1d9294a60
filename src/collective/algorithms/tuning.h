#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

namespace muster {

// The slowest kind of link among some ranks.
enum class LinkKind : std::uint8_t { kSharedMemory, kLoopback, kNetwork };

// The sizes that cut an algorithm's messages. Every rank must arrive at the same ones, so changing
// them takes a new revision of the protocol.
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

  // Revision 0 has only pieces, and no cost model. An allreduce of up to the direct size takes one
  // round, and a larger one scatters.
  static Tuning ForFirstRevision(int ranks, LinkKind link_kind) {
    return {PieceWithin((link_kind == LinkKind::kSharedMemory ? 192 : 1024) * kKiB, ranks)};
  }

  static std::size_t FirstRevisionDirectBytes(int ranks, LinkKind link_kind) {
    const std::size_t piece = ForFirstRevision(ranks, link_kind).piece_bytes;
    const std::size_t all = (link_kind == LinkKind::kSharedMemory ? 64 : 192) * kKiB;
    return Peers(ranks) == 1 ? piece : std::min(all / Peers(ranks), piece);
  }

  static std::size_t FirstRevisionCapacity(int ranks) {
    return ForFirstRevision(ranks, LinkKind::kLoopback).piece_bytes;
  }

 private:
  // The pieces from all peers should fit in a core's cache together.
  static std::size_t PieceWithin(std::size_t all, int ranks) {
    return std::clamp(std::bit_floor(all / Peers(ranks)), 16 * kKiB, 512 * kKiB);
  }

  static std::size_t Peers(int ranks) { return static_cast<std::size_t>(std::max(ranks - 1, 1)); }
};

}  // namespace muster
