#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

namespace muster {

// The slowest kind of link among some ranks.
enum class Medium : std::uint8_t { kSharedMemory, kLoopback, kNetwork };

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

  static Tuning For(int ranks, Medium medium) {
    const bool shared = medium == Medium::kSharedMemory;
    const bool far = medium == Medium::kNetwork;

    // The pieces from all peers should fit in a core's cache together. TCP wants them as long as
    // that allows, as each costs system calls; a shared ring also has to be faulted in.
    const std::size_t all_pieces = (shared ? 192 : 1024) * kKiB;
    // A network must be kept full for a round trip. Within a host, more would only miss the cache.
    return {
        .piece_bytes = std::clamp(std::bit_floor(all_pieces / Peers(ranks)), 16 * kKiB, 512 * kKiB),
        .depth = far ? 8UL : 1UL,
        .ring_piece_bytes = (shared ? 64 : 256) * kKiB,
        .ring_window = far ? 24UL : 2UL};
  }

  // Revision 0 has no cost model. An allreduce is direct up to this size, and scatters above it.
  static std::size_t FirstRevisionDirectBytes(int ranks, Medium medium) {
    const std::size_t piece = For(ranks, medium).piece_bytes;
    const std::size_t all = (medium == Medium::kSharedMemory ? 64 : 192) * kKiB;
    return Peers(ranks) == 1 ? piece : std::min(all / Peers(ranks), piece);
  }

  static std::size_t FirstRevisionCapacity(int ranks) {
    return For(ranks, Medium::kLoopback).piece_bytes;
  }

 private:
  static std::size_t Peers(int ranks) { return static_cast<std::size_t>(std::max(ranks - 1, 1)); }
};

}  // namespace muster
