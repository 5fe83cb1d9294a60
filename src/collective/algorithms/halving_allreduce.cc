// Bruck's allgather backwards, and then forwards. At each distance, from the longest down, a rank
// passes on the far half of the chunks that it still adds up, and takes the near half's sums from
// behind. So any number of ranks send what a ring sends, in logarithmic rounds, to neighbours only.

#include <algorithm>
#include <array>
#include <bit>

#include "base/status.h"
#include "collective/algorithms/data_movement.h"
#include "collective/algorithms/reduction.h"
#include "collective/kernels/quantize.h"

namespace muster {
namespace {

// Where the ranks' chunks begin, if each is a whole number of units.
struct Boundaries {
  std::size_t count;
  std::size_t unit;
  int ranks;

  std::size_t operator()(int rank) const {
    const std::size_t units = (count + unit - 1) / unit;
    return rank == ranks ? count : std::min(ChunkOf(units, ranks, rank).begin * unit, count);
  }
};

// The chunks of some ranks in a row, which may go on at the array's start, cut into pieces.
class Pieces {
 public:
  Pieces(const Boundaries& boundaries, int first, int chunks, std::size_t length)
      : head_{boundaries(first), boundaries(std::min(first + chunks, boundaries.ranks))},
        rest_{0, boundaries(std::max(first + chunks - boundaries.ranks, 0))},
        length_(length),
        in_head_(PiecesPerChunk(head_.size(), 1, length)) {}

  std::size_t size() const { return in_head_ + ((rest_.size() + length_ - 1) / length_); }
  Chunk operator[](std::size_t k) const {
    return k < in_head_ ? PieceOf(head_, length_, k) : PieceOf(rest_, length_, k - in_head_);
  }

 private:
  Chunk head_;
  Chunk rest_;
  std::size_t length_;
  std::size_t in_head_;
};

// Each element is sent at most once. `wire` says how a piece travels, and how it is folded in.
template <typename Wire>
absl::Status Halve(Subgroup& subgroup, const Boundaries& boundaries, std::size_t length,
                   const Wire& wire) {
  const std::size_t window = subgroup.tuning().ring_window;
  const int size = subgroup.size();
  for (auto distance = static_cast<int>(std::bit_floor(static_cast<unsigned>(size - 1)));
       distance != 0; distance /= 2) {
    const int chunks = std::min(distance, size - distance);
    const int to = subgroup.After(distance);
    const int from = subgroup.Before(distance);
    const Pieces out(boundaries, to, chunks, length);
    const Pieces in(boundaries, subgroup.rank(), chunks, length);
    for (std::size_t k = 0; k < std::max(out.size(), in.size() + window); ++k) {
      if (k < out.size()) subgroup.Post(to, wire.Encode(out[k]));
      const bool takes = k >= window && k - window < in.size();
      if (takes) subgroup.Expect(from, wire.BytesOf(in[k - window]));
      if (k >= window) MUSTER_RETURN_IF_ERROR(subgroup.Await(window));
      if (takes) wire.Fold(subgroup.payload(from), in[k - window], distance == 1);
      subgroup.Release();
    }
    MUSTER_RETURN_IF_ERROR(subgroup.Await());
  }
  return absl::OkStatus();
}

struct PlainWire {
  const Reduction& reduction;

  std::size_t BytesOf(Chunk piece) const { return piece.size() * reduction.width(); }
  ConstBytes Encode(Chunk piece) const { return reduction.Input(piece); }
  void Fold(const std::byte* payload, Chunk piece, bool last) const {
    std::byte* const own = reduction.output + (piece.begin * reduction.width());
    ReduceElements(last ? reduction.spec : reduction.spec.Partial(),
                   std::array<const std::byte*, 2>{payload, own}, own, 0, piece.size());
  }
};

struct QuantizedWire {
  const Reduction& reduction;
  std::byte* blocks;  // For the whole array.

  float* At(Chunk piece) const { return reinterpret_cast<float*>(reduction.output) + piece.begin; }
  static std::size_t BytesOf(Chunk piece) { return QuantizedBytes(piece.size()); }

  ConstBytes Encode(Chunk piece) const {
    std::byte* const place = blocks + QuantizedBytes(piece.begin);
    Quantize(At(piece), piece.size(), place);
    return {place, BytesOf(piece)};
  }
  void Fold(const std::byte* payload, Chunk piece, bool last) const {
    Dequantize(payload, piece.size(), At(piece), At(piece));
    if (!last || reduction.spec.divisor == 1) return;
    ReduceElements(reduction.spec, std::array{reduction.input}, reduction.output, piece.begin,
                   piece.end);
  }
};

// The sums' blocks are passed on as they are, so that all ranks have the same bits.
absl::Status HalveQuantized(Subgroup& subgroup, const Reduction& reduction) {
  const Boundaries boundaries = {reduction.count, kQuantizedBlock, subgroup.size()};
  const QuantizedWire wire = {reduction, subgroup.Stage(QuantizedBytes(reduction.count))};
  MUSTER_RETURN_IF_ERROR(Halve(subgroup, boundaries, subgroup.tuning().ring_piece_bytes / 2, wire));
  const ConstBytes own =
      wire.Encode({boundaries(subgroup.rank()), boundaries(subgroup.rank() + 1)});
  MUSTER_RETURN_IF_ERROR(Allgather(subgroup, Algorithm::kLog, own, wire.blocks,
                                   [&](int rank) { return QuantizedBytes(boundaries(rank)); }));
  Dequantize(wire.blocks, reduction.count, nullptr, wire.At({}));
  return absl::OkStatus();
}

}  // namespace

absl::Status AllreduceByHalving(Subgroup& subgroup, const Reduction& reduction) {
  if (reduction.quantized) return HalveQuantized(subgroup, reduction);
  const Boundaries boundaries = {reduction.count, 1, subgroup.size()};
  const std::size_t length = subgroup.tuning().ring_piece_bytes / reduction.width();
  MUSTER_RETURN_IF_ERROR(Halve(subgroup, boundaries, length, PlainWire{reduction}));
  const Chunk own = {boundaries(subgroup.rank()), boundaries(subgroup.rank() + 1)};
  return Allgather(subgroup, Algorithm::kLog, reduction.Input(own), reduction.output,
                   [&](int rank) { return boundaries(rank) * reduction.width(); });
}

}  // namespace muster
