// Rank c takes every rank's values for chunk c, folds them, and sends the result on.

#include <algorithm>
#include <bit>

#include "base/status.h"
#include "collective/algorithms/quantized_pieces.h"
#include "collective/algorithms/reduction.h"
#include "collective/kernels/quantize.h"

namespace muster {
namespace {

// At most two frames are posted between waits.
constexpr std::size_t kUnsent = ProgressEngine::kMaxUnsent - 2;

// What both kinds of stages share: the cutting of chunks into pieces, and the order of the stages.
template <typename Stages>
class Pipeline {
 public:
  // `length` is that of a piece, in elements.
  // NOLINTNEXTLINE(bugprone-crtp-constructor-accessibility): the stages inherit it.
  Pipeline(Subgroup& subgroup, const Reduction& reduction, std::size_t length)
      : subgroup_(subgroup), reduction_(reduction), length_(length) {}

  // A piece is scattered `depth` rounds before it is folded, and its result is read as many after,
  // so that no rank waits for what was just sent.
  absl::Status Run() {
    auto& stages = static_cast<Stages&>(*this);
    const std::size_t depth = std::min(subgroup_.tuning().depth, pieces_);
    for (std::size_t k = 0; k < depth; ++k) stages.Scatter(k);
    for (std::size_t k = 0; k < pieces_ + depth; ++k) {
      if (k + depth < pieces_) stages.Scatter(k + depth);
      if (k < pieces_) MUSTER_RETURN_IF_ERROR(stages.ReduceAndPost(k));
      if (k >= depth) MUSTER_RETURN_IF_ERROR(stages.ReceiveResults(k - depth));
    }
    return subgroup_.Await();
  }

 private:
  friend Stages;

  Chunk Piece(int rank, std::size_t k) const {
    return PieceOf(ChunkOf(reduction_.count, subgroup_.size(), rank), length_, k);
  }

  Subgroup& subgroup_;
  const Reduction& reduction_;
  const std::size_t length_;
  const std::size_t pieces_ = PiecesPerChunk(reduction_.count, subgroup_.size(), length_);
  // No rank gets further ahead of another than the pipeline is long. So a piece that many rounds
  // back has been received, and its memory can be used again.
  const std::size_t slots_ = std::min((2 * subgroup_.tuning().depth) + 2, pieces_);
};

class ExactStages : public Pipeline<ExactStages> {
 public:
  using Pipeline::Pipeline;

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
  bool GetsResults(int rank) const {
    return reduction_.receiver == Reduction::kEveryRank || reduction_.receiver == rank;
  }

  // If the results are only for a root that is another rank.
  std::byte* const results_ = reduction_.receiver >= 0 && reduction_.receiver != subgroup_.rank()
                                  ? subgroup_.Stage(slots_ * subgroup_.tuning().piece_bytes)
                                  : nullptr;
};

class QuantizedStages : public Pipeline<QuantizedStages> {
 public:
  using Pipeline::Pipeline;

  void Scatter(std::size_t k) {
    for (const int other : subgroup_.others())
      subgroup_.Post(other, arithmetic_.Encode(Piece(other, k), Slot(other, k)));
  }

  absl::Status ReduceAndPost(std::size_t k) {
    const Chunk piece = Piece(subgroup_.rank(), k);
    for (const int other : subgroup_.others())
      subgroup_.Expect(other, QuantizedBytes(piece.size()));
    MUSTER_RETURN_IF_ERROR(subgroup_.Await(kUnsent));
    const ConstBytes blocks = arithmetic_.Fold(
        piece, [&](int other) { return subgroup_.payload(other); }, Slot(subgroup_.rank(), k));
    subgroup_.Release();
    for (const int other : subgroup_.others()) subgroup_.Post(other, blocks);
    arithmetic_.Decode(blocks.data(), piece);
    return absl::OkStatus();
  }

  absl::Status ReceiveResults(std::size_t k) {
    for (const int other : subgroup_.others())
      subgroup_.Expect(other, QuantizedBytes(Piece(other, k).size()));
    MUSTER_RETURN_IF_ERROR(subgroup_.Await(kUnsent));
    for (const int other : subgroup_.others())
      arithmetic_.Decode(subgroup_.payload(other), Piece(other, k));
    subgroup_.Release();
    return absl::OkStatus();
  }

 private:
  // For piece `k` of the chunk of `rank`.
  std::byte* Slot(int rank, std::size_t k) const {
    const std::size_t slot = (static_cast<std::size_t>(rank) * slots_) + (k % slots_);
    return wide_ + (length_ * sizeof(float)) + (slot * QuantizedBytes(length_));
  }

  // One piece as float32, and then the slots.
  std::byte* const wide_ =
      subgroup_.Stage((length_ * sizeof(float)) + (static_cast<std::size_t>(subgroup_.size()) *
                                                   slots_ * QuantizedBytes(length_)));
  const QuantizedPieces arithmetic_{subgroup_, reduction_, wide_};
};

}  // namespace

absl::Status ReduceByScattering(Subgroup& subgroup, const Reduction& reduction) {
  if (!reduction.quantized) {
    return ExactStages(subgroup, reduction, subgroup.tuning().piece_bytes / reduction.width())
        .Run();
  }
  // Whole blocks, so that the result does not depend on the pieces.
  constexpr std::size_t kAllPieces = 512 * Tuning::kKiB;
  const std::size_t length =
      std::clamp(std::bit_floor(kAllPieces / static_cast<std::size_t>(subgroup.size())),
                 kQuantizedBlock, 128 * Tuning::kKiB);
  return QuantizedStages(subgroup, reduction, length).Run();
}

}  // namespace muster
