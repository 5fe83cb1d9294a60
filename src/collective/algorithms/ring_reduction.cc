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
  Ring(Team& team, const Reduction& reduction)
      : team_(team),
        reduction_(reduction),
        widens_(reduction.folding.widens()),
        folding_(widens_ ? reduction.folding.Widened() : reduction.folding),
        length_(team.tuning().ring_piece_bytes / SizeOf(folding_.type)),
        pieces_(PiecesPerChunk(reduction.count, team.size(), length_)),
        window_(std::min(team.tuning().ring_window, pieces_)),
        last_fold_(team.size() - 2),
        hops_(reduction.receiver == Reduction::kChunkOwners ? team.size() : 2 * (team.size() - 1)),
        slots_(team.Stage((window_ + 1) * team.tuning().ring_piece_bytes)) {}

  // A window of each chunk's pieces makes every hop together. As a piece ends, the next sets out.
  absl::Status Run() {
    for (std::size_t k = 0; k < window_; ++k) SetOut(k);
    for (std::size_t first = 0; first < pieces_; first += window_) {
      for (int hop = 0; hop < hops_; ++hop) {
        for (std::size_t k = first; k < std::min(first + window_, pieces_); ++k) {
          MUSTER_RETURN_IF_ERROR(hop <= last_fold_ ? FoldIn(hop, k) : PassResult(hop, k));
          if (hop + 1 == hops_ && k + window_ < pieces_) SetOut(k + window_);
        }
      }
    }
    return team_.Await();
  }

 private:
  // The chunk that reaches this rank on a hop.
  int ChunkAt(int hop) const { return team_.Before((hop + 1) % team_.size()); }

  Chunk Piece(int chunk, std::size_t k) const {
    return PieceOf(ChunkOf(reduction_.count, team_.size(), chunk), length_, k);
  }

  // For the next frame. Each wait leaves at most a window unsent, so this slot is free after one.
  std::byte* Slot() const {
    return slots_ + ((posted_ % (window_ + 1)) * team_.tuning().ring_piece_bytes);
  }

  void Post(ConstBytes payload) {
    team_.Post(team_.After(1), payload);
    ++posted_;
  }

  // This rank's values, as partial results travel.
  ConstBytes Own(Chunk piece) const {
    if (!widens_) return reduction_.Input(piece);
    Widen(reduction_.folding.type, reduction_.Input(piece).data(), Slot(), piece.size());
    return {Slot(), piece.size() * sizeof(float)};
  }

  void SetOut(std::size_t k) { Post(Own(Piece(team_.rank(), k))); }

  absl::Status FoldIn(int hop, std::size_t k) {
    const Chunk piece = Piece(ChunkAt(hop), k);
    const std::size_t bytes = piece.size() * SizeOf(folding_.type);
    team_.Expect(team_.Before(1), bytes);
    MUSTER_RETURN_IF_ERROR(team_.Await(window_));
    const std::array operands = {team_.payload(team_.Before(1)), Own(piece).data()};
    if (hop < last_fold_) {
      Fold(folding_.Partial(), operands, Slot(), 0, piece.size());
      team_.Release();
      Post({Slot(), bytes});
      return absl::OkStatus();
    }
    const Bytes result = ResultPlace(hop, piece);
    Fold(folding_, operands, widens_ ? Slot() : result.data(), 0, piece.size());
    team_.Release();
    // Narrowing in place is safe, as it writes behind what it reads.
    if (widens_) Narrow(reduction_.folding.type, Slot(), result.data(), piece.size());
    Post(Carries(hop + 1, ChunkAt(hop)) ? result : Bytes());
    return absl::OkStatus();
  }

  absl::Status PassResult(int hop, std::size_t k) {
    const int chunk = ChunkAt(hop);
    // The slot is written as the frame arrives, so it must be free first.
    MUSTER_RETURN_IF_ERROR(team_.Await(window_));
    const Bytes result = Carries(hop, chunk) ? ResultPlace(hop, Piece(chunk, k)) : Bytes();
    team_.Expect(team_.Before(1), result);
    MUSTER_RETURN_IF_ERROR(team_.Await(window_));
    if (hop + 1 < hops_) Post(Carries(hop + 1, chunk) ? result : Bytes());
    return absl::OkStatus();
  }

  // Past the root, frames go on empty, as they set the pace.
  bool Carries(int hop, int chunk) const {
    const int root = reduction_.receiver;
    return root < 0 || hop - last_fold_ <= (root + team_.size() - chunk + 1) % team_.size();
  }

  Bytes ResultPlace(int hop, Chunk piece) const {
    const int receiver =
        reduction_.receiver == Reduction::kChunkOwners ? ChunkAt(hop) : reduction_.receiver;
    if (receiver == Reduction::kEveryRank || receiver == team_.rank()) {
      return reduction_.Output(team_, piece);
    }
    return {Slot(), piece.size() * reduction_.width()};
  }

  Team& team_;
  const Reduction& reduction_;
  const bool widens_;
  const Folding folding_;     // Of partial results.
  const std::size_t length_;  // Of a piece, in elements.
  const std::size_t pieces_;
  const std::size_t window_;
  const int last_fold_;  // The hop after which a chunk is whole.
  const int hops_;
  std::byte* const slots_;
  std::size_t posted_ = 0;
};

}  // namespace

absl::Status ReduceAroundRing(Team& team, const Reduction& reduction) {
  return Ring(team, reduction).Run();
}

}  // namespace muster
