// Chunk c sets out from rank c, and each rank that it passes folds its own values in. That is the
// fixed order. The rank before c has the result, which goes on around the ring to those who want
// it.

#include <algorithm>
#include <array>

#include "base/status.h"
#include "collective/algorithms/reduction.h"

namespace muster {
namespace {

class Ring {
 public:
  Ring(Subgroup& subgroup, const Reduction& reduction)
      : subgroup_(subgroup),
        reduction_(reduction),
        widens_(reduction.spec.widens()),
        spec_(widens_ ? reduction.spec.Widened() : reduction.spec),
        length_(subgroup.tuning().ring_piece_bytes / SizeOf(spec_.type)),
        pieces_(PiecesPerChunk(reduction.count, subgroup.size(), length_)),
        window_(std::min(subgroup.tuning().ring_window, pieces_)),
        last_reduce_(subgroup.size() - 2),
        hops_(reduction.receiver == Reduction::kChunkOwners ? subgroup.size()
                                                            : 2 * (subgroup.size() - 1)),
        slots_(subgroup.Stage((window_ + 1) * subgroup.tuning().ring_piece_bytes)) {}

  // A window of each chunk's pieces makes every hop together. As a piece ends, the next sets out.
  absl::Status Run() {
    for (std::size_t k = 0; k < window_; ++k) SetOut(k);
    for (std::size_t first = 0; first < pieces_; first += window_) {
      for (int hop = 0; hop < hops_; ++hop) {
        for (std::size_t k = first; k < std::min(first + window_, pieces_); ++k) {
          MUSTER_RETURN_IF_ERROR(hop <= last_reduce_ ? ReduceIn(hop, k) : PassResult(hop, k));
          if (hop + 1 == hops_ && k + window_ < pieces_) SetOut(k + window_);
        }
      }
    }
    return subgroup_.Await();
  }

 private:
  // The chunk that reaches this rank on a hop.
  int ChunkAt(int hop) const { return subgroup_.Before((hop + 1) % subgroup_.size()); }

  Chunk Piece(int chunk, std::size_t k) const {
    return PieceOf(ChunkOf(reduction_.count, subgroup_.size(), chunk), length_, k);
  }

  // For the next frame. Each wait leaves at most a window unsent, so this slot is free after one.
  std::byte* Slot() const {
    return slots_ + ((posted_ % (window_ + 1)) * subgroup_.tuning().ring_piece_bytes);
  }

  void Post(ConstBytes payload) {
    subgroup_.Post(subgroup_.After(1), payload);
    ++posted_;
  }

  // This rank's values, as partial results travel.
  ConstBytes Own(Chunk piece) const {
    if (!widens_) return reduction_.Input(piece);
    Widen(reduction_.spec.type, reduction_.Input(piece).data(), Slot(), piece.size());
    return {Slot(), piece.size() * sizeof(float)};
  }

  void SetOut(std::size_t k) { Post(Own(Piece(subgroup_.rank(), k))); }

  absl::Status ReduceIn(int hop, std::size_t k) {
    const Chunk piece = Piece(ChunkAt(hop), k);
    const std::size_t bytes = piece.size() * SizeOf(spec_.type);
    subgroup_.Expect(subgroup_.Before(1), bytes);
    MUSTER_RETURN_IF_ERROR(subgroup_.Await(window_));
    const std::array operands = {subgroup_.payload(subgroup_.Before(1)), Own(piece).data()};
    if (hop < last_reduce_) {
      ReduceElements(spec_.Partial(), operands, Slot(), 0, piece.size());
      subgroup_.Release();
      Post({Slot(), bytes});
      return absl::OkStatus();
    }
    const Bytes result = ResultPlace(hop, piece);
    ReduceElements(spec_, operands, widens_ ? Slot() : result.data(), 0, piece.size());
    subgroup_.Release();
    // Narrowing in place is safe, as it writes behind what it reads.
    if (widens_) Narrow(reduction_.spec.type, Slot(), result.data(), piece.size());
    Post(Carries(hop + 1, ChunkAt(hop)) ? result : Bytes());
    return absl::OkStatus();
  }

  absl::Status PassResult(int hop, std::size_t k) {
    const int chunk = ChunkAt(hop);
    // The slot is written as the frame arrives, so it must be free first.
    MUSTER_RETURN_IF_ERROR(subgroup_.Await(window_));
    const Bytes result = Carries(hop, chunk) ? ResultPlace(hop, Piece(chunk, k)) : Bytes();
    subgroup_.Expect(subgroup_.Before(1), result);
    MUSTER_RETURN_IF_ERROR(subgroup_.Await(window_));
    if (hop + 1 < hops_) Post(Carries(hop + 1, chunk) ? result : Bytes());
    return absl::OkStatus();
  }

  // Past the root, frames go on empty, as they set the pace.
  bool Carries(int hop, int chunk) const {
    const int root = reduction_.receiver;
    return root < 0 ||
           hop - last_reduce_ <= (root + subgroup_.size() - chunk + 1) % subgroup_.size();
  }

  Bytes ResultPlace(int hop, Chunk piece) const {
    const int receiver =
        reduction_.receiver == Reduction::kChunkOwners ? ChunkAt(hop) : reduction_.receiver;
    if (receiver == Reduction::kEveryRank || receiver == subgroup_.rank()) {
      return reduction_.Output(subgroup_, piece);
    }
    return {Slot(), piece.size() * reduction_.width()};
  }

  Subgroup& subgroup_;
  const Reduction& reduction_;
  const bool widens_;
  const ReduceSpec spec_;     // Of partial results.
  const std::size_t length_;  // Of a piece, in elements.
  const std::size_t pieces_;
  const std::size_t window_;
  const int last_reduce_;  // The hop after which a chunk is whole.
  const int hops_;
  std::byte* const slots_;
  std::size_t posted_ = 0;
};

}  // namespace

absl::Status ReduceAroundRing(Subgroup& subgroup, const Reduction& reduction) {
  return Ring(subgroup, reduction).Run();
}

}  // namespace muster
