// Rank c folds chunk c of all the arrays, and writes the result into each. An array that is only
// part of an allocation cannot be relocated, so no peer writes it, and its rank fetches the
// results.
//
// A rank whose call fails withdraws its offer, and then relocates its array. So a peer that was
// frozen meanwhile writes to pages that nobody has, and sees afterwards that what it read is void.

#include "collective/algorithms/shared_allreduce.h"

#include <optional>
#include <utility>

#include <absl/cleanup/cleanup.h>

#include "base/status.h"
#include "collective/transport/shared_heap.h"

namespace muster {
namespace {

// A result is still in the nearest cache when it is copied to the peers.
constexpr std::size_t kPieceBytes = 16 * Tuning::kKiB;

absl::Status FoldOwnChunk(ProgressEngine& engine, Subgroup& all, const Reduction& reduction) {
  all.SetOperand(all.rank(), reduction.input);
  for (const int other : all.others()) all.SetOperand(other, engine.offered(other).elements);
  const Chunk chunk = ChunkOf(reduction.count, all.size(), all.rank());
  const std::size_t length = kPieceBytes / reduction.width();
  const OfferedArray next = engine.offered(all.After(1));
  for (std::size_t k = 0; k * length < chunk.size(); ++k) {
    const Chunk piece = PieceOf(chunk, length, k);
    ReduceElements(reduction.spec, all.OperandsFrom(all.rank()), reduction.output, piece.begin,
                   piece.end, next.writable ? next.elements : nullptr);
    for (const int other : all.others().subspan(1)) {
      const auto [elements, writable] = engine.offered(other);
      if (writable) Copy(reduction.Input(piece), elements + (piece.begin * reduction.width()));
    }
    MUSTER_RETURN_IF_ERROR(engine.CheckOffers());
  }
  for (const int other : all.others()) {
    all.Post(other, {});
    all.Expect(other, Bytes());
  }
  return all.Await();
}

absl::Status FetchOtherChunks(ProgressEngine& engine, Subgroup& all, const Reduction& reduction) {
  for (const int other : all.others()) {
    const Chunk chunk = ChunkOf(reduction.count, all.size(), other);
    const Bytes output = reduction.Output(all, chunk);
    Copy({engine.offered(other).elements + (chunk.begin * reduction.width()), output.size()},
         output.data());
  }
  MUSTER_RETURN_IF_ERROR(engine.CheckOffers());
  for (const int other : all.others()) all.Post(other, {});
  return absl::OkStatus();
}

absl::Status AllreduceInPlace(ProgressEngine& engine, Subgroup& all, const Reduction& reduction,
                              bool writable) {
  MUSTER_RETURN_IF_ERROR(FoldOwnChunk(engine, all, reduction));
  if (!writable) MUSTER_RETURN_IF_ERROR(FetchOtherChunks(engine, all, reduction));
  for (const int other : all.others()) {
    if (!engine.offered(other).writable) all.Expect(other, Bytes());
  }
  return all.Await();
}

}  // namespace

absl::Status AllreduceShared(ProgressEngine& engine, Subgroup& all, const Reduction& reduction,
                             absl::FunctionRef<absl::Status()> fallback) {
  const std::optional<HeapPlace> found = FindInHeap({reduction.input, reduction.bytes()});
  if (!found) {
    engine.DeclineOffers();
    return fallback();
  }
  const HeapPlace place = *found;
  absl::Cleanup take_back = [&] {
    engine.WithdrawOffers();
    if (place.whole) RelocateShared(reduction.output);
  };
  MUSTER_ASSIGN_OR_RETURN(const bool all_offered, engine.ExchangeOffers(place, reduction.bytes()));
  MUSTER_RETURN_IF_ERROR(all_offered ? AllreduceInPlace(engine, all, reduction, place.whole)
                                     : fallback());
  std::move(take_back).Cancel();
  return absl::OkStatus();
}

}  // namespace muster
