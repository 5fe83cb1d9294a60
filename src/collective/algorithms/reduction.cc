#include "collective/algorithms/reduction.h"

#include <array>
#include <bit>

#include "base/status.h"
#include "collective/algorithms/data_movement.h"
#include "collective/algorithms/quantized_pieces.h"

namespace muster {
namespace {

// Folds the subgroup's operands, which like `result` start at the first element of `part`.
void ReduceInOrder(const Subgroup& subgroup, const Reduction& reduction, Chunk part,
                   std::byte* result) {
  // With two ranks, starting at the other one only swaps the operands.
  if (!reduction.spec.rounds() || subgroup.size() <= 2) {
    return ReduceElements(reduction.spec, subgroup.OperandsFrom(0), result, 0, part.size());
  }
  for (int rank = 0; rank < subgroup.size(); ++rank) {
    const Chunk chunk = ChunkOf(reduction.count, subgroup.size(), rank);
    if (chunk.begin >= part.end) break;
    if (chunk.begin < part.begin) continue;
    ReduceElements(reduction.spec, subgroup.OperandsFrom(rank), result, chunk.begin - part.begin,
                   chunk.end - part.begin);
  }
}

// Takes every other rank's values for `part`, and folds them with this rank's.
absl::Status CollectAndReduce(Subgroup& subgroup, const Reduction& reduction, Chunk part,
                              std::byte* result) {
  const ConstBytes own = reduction.Input(part);
  for (const int other : subgroup.others()) subgroup.Expect(other, own.size());
  // The fold may overwrite the input, so nothing may be left unsent.
  MUSTER_RETURN_IF_ERROR(subgroup.Await());
  subgroup.SetOperand(subgroup.rank(), own.data());
  for (const int other : subgroup.others()) subgroup.SetOperand(other, subgroup.payload(other));
  ReduceInOrder(subgroup, reduction, part, result);
  subgroup.Release();
  return absl::OkStatus();
}

// Every rank sends every other all that it wants: one round, but more traffic.
absl::Status ReduceDirectly(Subgroup& subgroup, const Reduction& reduction) {
  for (const int other : subgroup.others()) {
    subgroup.Post(other, reduction.Input(reduction.WantedBy(subgroup, other)));
  }
  return CollectAndReduce(subgroup, reduction, reduction.WantedBy(subgroup, subgroup.rank()),
                          reduction.output);
}

// Where this rank can put the whole result: its output if it wants all, and otherwise `spare`.
std::byte* WholeResult(const Subgroup& subgroup, const Reduction& reduction, std::byte* spare) {
  return reduction.WantedBy(subgroup, subgroup.rank()).size() == reduction.count ? reduction.output
                                                                                 : spare;
}

void KeepWanted(const Subgroup& subgroup, const Reduction& reduction, const std::byte* whole) {
  const Chunk wanted = reduction.WantedBy(subgroup, subgroup.rank());
  Copy({whole + (wanted.begin * reduction.width()), wanted.size() * reduction.width()},
       reduction.output);
}

// One rank folds for all: two rounds, but the fewest frames.
absl::Status ReduceAtHub(Subgroup& subgroup, const Reduction& reduction) {
  const int hub = std::max(reduction.receiver, 0);
  const Chunk all = {.end = reduction.count};
  if (subgroup.rank() != hub) {
    subgroup.Post(hub, reduction.Input(all));
    subgroup.Expect(hub, reduction.Output(subgroup, reduction.WantedBy(subgroup, subgroup.rank())));
    return subgroup.Await();
  }
  std::byte* result = reduction.receiver == Reduction::kChunkOwners
                          ? subgroup.Stage(reduction.bytes())
                          : reduction.output;
  MUSTER_RETURN_IF_ERROR(CollectAndReduce(subgroup, reduction, all, result));
  for (const int other : subgroup.others()) {
    const Chunk wanted = reduction.WantedBy(subgroup, other);
    subgroup.Post(other,
                  {result + (wanted.begin * reduction.width()), wanted.size() * reduction.width()});
  }
  KeepWanted(subgroup, reduction, result);
  return subgroup.Await();
}

// Every rank gathers all inputs, in logarithmic rounds.
absl::Status ReduceAfterGathering(Subgroup& subgroup, const Reduction& reduction) {
  const std::size_t bytes = reduction.bytes();
  std::byte* inputs = subgroup.Stage(bytes * static_cast<std::size_t>(subgroup.size()));
  MUSTER_RETURN_IF_ERROR(Allgather(subgroup, Algorithm::kLog, {reduction.input, bytes}, inputs));
  const Chunk wanted = reduction.WantedBy(subgroup, subgroup.rank());
  for (int rank = 0; rank < subgroup.size(); ++rank) {
    subgroup.SetOperand(rank, inputs + (static_cast<std::size_t>(rank) * bytes) +
                                  (wanted.begin * reduction.width()));
  }
  ReduceInOrder(subgroup, reduction, wanted, reduction.output);
  return absl::OkStatus();
}

// Each chunk's values go to its owner, and the results to all, both in logarithmic rounds.
absl::Status ReduceAfterExchanging(Subgroup& subgroup, const Reduction& reduction) {
  const auto chunk = [&](int rank) { return ChunkOf(reduction.count, subgroup.size(), rank); };
  const std::size_t width = reduction.width();
  const std::size_t part_bytes = chunk(0).size() * width;
  std::byte* parts = subgroup.Stage(RotatedBytes(subgroup, part_bytes));
  const auto part = [&](int j) { return parts + (static_cast<std::size_t>(j) * part_bytes); };
  for (int j = 0; j < subgroup.size(); ++j)
    Copy(reduction.Input(chunk(subgroup.After(j))), part(j));
  MUSTER_RETURN_IF_ERROR(ExchangeRotated(subgroup, parts, part_bytes));
  for (int j = 0; j < subgroup.size(); ++j) subgroup.SetOperand(subgroup.Before(j), part(j));

  const Chunk own = chunk(subgroup.rank());
  const bool done = reduction.receiver == Reduction::kChunkOwners;
  std::byte* whole = WholeResult(subgroup, reduction, part(subgroup.size()));
  std::byte* result = done ? reduction.output : whole + (own.begin * width);
  ReduceElements(reduction.spec, subgroup.OperandsFrom(subgroup.rank()), result, 0, own.size());
  if (done) return absl::OkStatus();
  return Allgather(subgroup, Algorithm::kLog, {result, own.size() * width}, whole, [&](int rank) {
    return (rank == subgroup.size() ? reduction.count : chunk(rank).begin) * width;
  });
}

// The same for blocks of 8-bit values, with the bits that scattering them gives.
absl::Status ExchangeQuantized(Subgroup& subgroup, const Reduction& reduction) {
  const int size = subgroup.size();
  const std::size_t most = Tuning::kMostStaged / static_cast<std::size_t>(size);
  const std::size_t length = std::max(most / kQuantizedBlock, std::size_t{1}) * kQuantizedBlock;
  for (std::size_t k = 0; k < PiecesPerChunk(reduction.count, size, length); ++k) {
    const auto piece = [&](int rank) {
      return PieceOf(ChunkOf(reduction.count, size, rank), length, k);
    };
    const std::size_t wide_bytes = piece(0).size() * sizeof(float);
    const std::size_t part_bytes = QuantizedBytes(piece(0).size());
    std::byte* const wide = subgroup.Stage(wide_bytes + RotatedBytes(subgroup, part_bytes));
    const auto part = [&](int j) {
      return wide + wide_bytes + (static_cast<std::size_t>(j) * part_bytes);
    };
    const QuantizedPieces arithmetic(subgroup, reduction, wide);
    for (int j = 1; j < size; ++j) arithmetic.Encode(piece(subgroup.After(j)), part(j));
    MUSTER_RETURN_IF_ERROR(ExchangeRotated(subgroup, part(0), part_bytes));
    const int own = subgroup.rank();
    arithmetic.Fold(
        piece(own), [&](int other) { return part((own - other + size) % size); }, part(own));
    MUSTER_RETURN_IF_ERROR(Allgather(subgroup, Algorithm::kLog, {part(own), part_bytes}, part(0)));
    for (int rank = 0; rank < size; ++rank) arithmetic.Decode(part(rank), piece(rank));
  }
  return absl::OkStatus();
}

// Up a binomial tree to rank 0, and down again. Only where any order will do.
absl::Status AllreduceInTree(Subgroup& subgroup, const Reduction& reduction) {
  const bool widens = reduction.spec.widens();
  const ReduceSpec spec = widens ? reduction.spec.Widened() : reduction.spec;
  const std::size_t count = reduction.count;
  const std::size_t bytes = count * SizeOf(spec.type);
  const Bytes values(widens ? subgroup.Stage(bytes) : reduction.output, bytes);
  if (widens) Widen(reduction.spec.type, reduction.input, values.data(), count);

  const int rank = subgroup.rank();
  const int reach = rank == 0 ? subgroup.size() : std::min(rank & -rank, subgroup.size() - rank);
  for (int distance = 1; distance < reach; distance *= 2) {
    subgroup.Expect(rank + distance, bytes);
    MUSTER_RETURN_IF_ERROR(subgroup.Await());
    const bool last = rank == 0 && 2 * distance >= reach;
    const std::array<const std::byte*, 2> operands = {values.data(),
                                                      subgroup.payload(rank + distance)};
    ReduceElements(last ? spec : spec.Partial(), operands, values.data(), 0, count);
    subgroup.Release();
  }
  if (rank != 0) {
    const int parent = rank & (rank - 1);
    subgroup.Post(parent, values);
    subgroup.Expect(parent, values);
    MUSTER_RETURN_IF_ERROR(subgroup.Await());
  }
  for (auto distance = std::bit_floor(static_cast<unsigned>(reach - 1)); distance != 0;
       distance /= 2) {
    subgroup.Post(rank + static_cast<int>(distance), values);
  }
  if (widens) Narrow(reduction.spec.type, values.data(), reduction.output, count);
  return subgroup.Await();
}

}  // namespace

absl::Status Reduce(Subgroup& subgroup, Algorithm algorithm, const Reduction& reduction) {
  switch (algorithm) {
    case Algorithm::kDirect:
      return ReduceDirectly(subgroup, reduction);
    case Algorithm::kStar:
      return ReduceAtHub(subgroup, reduction);
    case Algorithm::kRing:
      return ReduceAroundRing(subgroup, reduction);
    case Algorithm::kLog:
      return ReduceAfterGathering(subgroup, reduction);
    case Algorithm::kLogScatter:
      return reduction.quantized ? ExchangeQuantized(subgroup, reduction)
                                 : ReduceAfterExchanging(subgroup, reduction);
    case Algorithm::kHalving:
      return AllreduceByHalving(subgroup, reduction);
    case Algorithm::kTree:
      return AllreduceInTree(subgroup, reduction);
    default:
      return ReduceByScattering(subgroup, reduction);
  }
}

}  // namespace muster
