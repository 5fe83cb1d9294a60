// Rank c takes every rank's values for chunk c, folds them, and sends the result on.

#include <algorithm>
#include <array>
#include <bit>

#include "base/status.h"
#include "collective/algorithms/reduction.h"
#include "collective/kernels/quantize.h"

namespace muster {
namespace {

// At most two frames are posted between waits.
constexpr std::size_t kUnsent = ProgressEngine::kMaxUnsent - 2;

// A piece is scattered `depth` rounds before it is folded, and its result is read as many after, so
// that no rank waits for what was just sent.
template <typename Stages>
absl::Status RunPipeline(Subgroup& subgroup, std::size_t pieces, Stages stages) {
  const std::size_t depth = std::min(subgroup.tuning().depth, pieces);
  for (std::size_t k = 0; k < depth; ++k) stages.Scatter(k);
  for (std::size_t k = 0; k < pieces + depth; ++k) {
    if (k + depth < pieces) stages.Scatter(k + depth);
    if (k < pieces) MUSTER_RETURN_IF_ERROR(stages.ReduceAndPost(k));
    if (k >= depth) MUSTER_RETURN_IF_ERROR(stages.ReceiveResults(k - depth));
  }
  return subgroup.Await();
}

// No rank gets further ahead of another than the pipeline is long. So a piece that many rounds back
// has been received, and its memory can be used again.
std::size_t SlotsFor(const Subgroup& subgroup, std::size_t pieces) {
  return std::min((2 * subgroup.tuning().depth) + 2, pieces);
}

class ExactStages {
 public:
  ExactStages(Subgroup& subgroup, const Reduction& reduction, std::size_t length,
              std::size_t pieces)
      : subgroup_(subgroup),
        reduction_(reduction),
        length_(length),
        slots_(SlotsFor(subgroup, pieces)) {
    if (reduction.receiver >= 0 && reduction.receiver != subgroup.rank()) {
      results_ = subgroup.Stage(slots_ * subgroup.tuning().piece_bytes);
    }
  }

  void Scatter(std::size_t k) {
    for (const int other : subgroup_.others())
      subgroup_.Post(other, reduction_.Input(Piece(other, k)));
  }

  absl::Status ReduceAndPost(std::size_t k) {
    const Chunk piece = Piece(subgroup_.rank(), k);
    const ConstBytes own = reduction_.Input(piece);
    for (const int other : subgroup_.others()) subgroup_.Expect(other, own.size());
    MUSTER_RETURN_IF_ERROR(subgroup_.Await(kUnsent));
    subgroup_.SetOperand(subgroup_.rank(), own.data());
    for (const int other : subgroup_.others())
      subgroup_.SetOperand(other, subgroup_.payload(other));

    const Bytes result =
        results_ != nullptr
            ? Bytes(results_ + ((k % slots_) * subgroup_.tuning().piece_bytes), own.size())
            : reduction_.Output(subgroup_, piece);
    ReduceElements(reduction_.spec, subgroup_.OperandsFrom(subgroup_.rank()), result.data(), 0,
                   piece.size());
    subgroup_.Release();
    for (const int other : subgroup_.others()) {
      if (GetsResults(other)) subgroup_.Post(other, result);
    }
    return absl::OkStatus();
  }

  // A peer sends a result only once it has this rank's part of it, so that is no longer needed.
  absl::Status ReceiveResults(std::size_t k) {
    if (!GetsResults(subgroup_.rank())) return absl::OkStatus();
    for (const int other : subgroup_.others()) {
      subgroup_.Expect(other, reduction_.Output(subgroup_, Piece(other, k)));
    }
    return subgroup_.Await(kUnsent);
  }

 private:
  Chunk Piece(int rank, std::size_t k) const {
    return PieceOf(ChunkOf(reduction_.count, subgroup_.size(), rank), length_, k);
  }
  bool GetsResults(int rank) const {
    return reduction_.receiver == Reduction::kEveryRank || reduction_.receiver == rank;
  }

  Subgroup& subgroup_;
  const Reduction& reduction_;
  const std::size_t length_;  // Of a piece, in elements.
  const std::size_t slots_;
  std::byte* results_ = nullptr;  // If they are only for the root.
};

// The owner adds the others' quantized values to its own exact ones, and quantizes the sum. It too
// takes the result from those blocks, so all ranks have the same bits.
class QuantizedStages {
 public:
  QuantizedStages(Subgroup& subgroup, const Reduction& reduction, std::size_t length,
                  std::size_t pieces)
      : subgroup_(subgroup),
        reduction_(reduction),
        length_(length),
        slots_(SlotsFor(subgroup, pieces)),
        wide_(subgroup.Stage((length * sizeof(float)) + (static_cast<std::size_t>(subgroup.size()) *
                                                         slots_ * QuantizedBytes(length)))) {}

  void Scatter(std::size_t k) {
    for (const int other : subgroup_.others())
      subgroup_.Post(other, Encode(Values(Piece(other, k)), other, k));
  }

  absl::Status ReduceAndPost(std::size_t k) {
    const Chunk piece = Piece(subgroup_.rank(), k);
    for (const int other : subgroup_.others())
      subgroup_.Expect(other, QuantizedBytes(piece.size()));
    MUSTER_RETURN_IF_ERROR(subgroup_.Await(kUnsent));
    const float* sums = Values(piece);
    for (const int other : subgroup_.others()) {
      Dequantize(subgroup_.payload(other), piece.size(), sums, floats());
      sums = floats();
    }
    subgroup_.Release();
    if (reduction_.spec.divisor != 1) {
      ReduceElements(reduction_.spec.Widened(), std::array<const std::byte*, 1>{wide_}, wide_, 0,
                     piece.size());
    }
    const ConstBytes blocks = Encode(sums, subgroup_.rank(), k);
    for (const int other : subgroup_.others()) subgroup_.Post(other, blocks);
    Decode(blocks.data(), piece);
    return absl::OkStatus();
  }

  absl::Status ReceiveResults(std::size_t k) {
    for (const int other : subgroup_.others())
      subgroup_.Expect(other, QuantizedBytes(Piece(other, k).size()));
    MUSTER_RETURN_IF_ERROR(subgroup_.Await(kUnsent));
    for (const int other : subgroup_.others()) Decode(subgroup_.payload(other), Piece(other, k));
    subgroup_.Release();
    return absl::OkStatus();
  }

 private:
  Chunk Piece(int rank, std::size_t k) const {
    return PieceOf(ChunkOf(reduction_.count, subgroup_.size(), rank), length_, k);
  }
  float* floats() const { return reinterpret_cast<float*>(wide_); }

  const float* Values(Chunk piece) const {
    const std::byte* input = reduction_.Input(piece).data();
    if (!reduction_.spec.widens()) return reinterpret_cast<const float*>(input);
    Widen(reduction_.spec.type, input, wide_, piece.size());
    return floats();
  }

  // Into the slot for piece `k` of the chunk of `rank`.
  ConstBytes Encode(const float* values, int rank, std::size_t k) const {
    const std::size_t slot = (static_cast<std::size_t>(rank) * slots_) + (k % slots_);
    std::byte* blocks = wide_ + (length_ * sizeof(float)) + (slot * QuantizedBytes(length_));
    const std::size_t count = Piece(rank, k).size();
    Quantize(values, count, blocks);
    return {blocks, QuantizedBytes(count)};
  }

  void Decode(const std::byte* blocks, Chunk piece) const {
    std::byte* output = reduction_.Output(subgroup_, piece).data();
    const bool widens = reduction_.spec.widens();
    Dequantize(blocks, piece.size(), nullptr, widens ? floats() : reinterpret_cast<float*>(output));
    if (widens) Narrow(reduction_.spec.type, wide_, output, piece.size());
  }

  Subgroup& subgroup_;
  const Reduction& reduction_;
  const std::size_t length_;
  const std::size_t slots_;
  std::byte* const wide_;  // One piece as float32, and then the slots.
};

}  // namespace

absl::Status ReduceByScattering(Subgroup& subgroup, const Reduction& reduction) {
  const std::size_t length = subgroup.tuning().piece_bytes / reduction.width();
  const std::size_t pieces = PiecesPerChunk(reduction.count, subgroup.size(), length);
  return RunPipeline(subgroup, pieces, ExactStages(subgroup, reduction, length, pieces));
}

absl::Status AllreduceQuantized(Subgroup& subgroup, const Reduction& reduction) {
  // Whole blocks, so that the result does not depend on the pieces.
  constexpr std::size_t kAllPieces = 512 * Tuning::kKiB;
  const std::size_t length =
      std::clamp(std::bit_floor(kAllPieces / static_cast<std::size_t>(subgroup.size())),
                 kQuantizedBlock, 128 * Tuning::kKiB);
  const std::size_t pieces = PiecesPerChunk(reduction.count, subgroup.size(), length);
  return RunPipeline(subgroup, pieces, QuantizedStages(subgroup, reduction, length, pieces));
}

}  // namespace muster
