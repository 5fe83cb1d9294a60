#include "collective/algorithms/reduction.h"

#include <array>
#include <bit>

#include "base/status.h"
#include "collective/algorithms/data_movement.h"

namespace muster {
namespace {

// Folds the team's operands, which like `result` start at the first element of `part`.
void FoldInOrder(const Team& team, const Reduction& reduction, Chunk part, std::byte* result) {
  // With two ranks, starting at the other one only swaps the operands.
  if (!reduction.folding.rounds() || team.size() <= 2) {
    return Fold(reduction.folding, team.OperandsFrom(0), result, 0, part.size());
  }
  for (int rank = 0; rank < team.size(); ++rank) {
    const Chunk chunk = ChunkOf(reduction.count, team.size(), rank);
    if (chunk.begin >= part.end) break;
    if (chunk.begin < part.begin) continue;
    Fold(reduction.folding, team.OperandsFrom(rank), result, chunk.begin - part.begin,
         chunk.end - part.begin);
  }
}

// Takes every other rank's values for `part`, and folds them with this rank's.
absl::Status CollectAndFold(Team& team, const Reduction& reduction, Chunk part, std::byte* result) {
  const ConstBytes own = reduction.Input(part);
  for (const int other : team.others()) team.Expect(other, own.size());
  // The fold may overwrite the input, so nothing may be left unsent.
  MUSTER_RETURN_IF_ERROR(team.Await());
  team.SetOperand(team.rank(), own.data());
  for (const int other : team.others()) team.SetOperand(other, team.payload(other));
  FoldInOrder(team, reduction, part, result);
  team.Release();
  return absl::OkStatus();
}

// Every rank sends every other all that it wants: one round, but more traffic.
absl::Status ReduceDirectly(Team& team, const Reduction& reduction) {
  for (const int other : team.others()) {
    team.Post(other, reduction.Input(reduction.WantedBy(team, other)));
  }
  return CollectAndFold(team, reduction, reduction.WantedBy(team, team.rank()), reduction.output);
}

// Where this rank can put the whole result: its output if it wants all, and otherwise `spare`.
std::byte* WholeResult(const Team& team, const Reduction& reduction, std::byte* spare) {
  return reduction.WantedBy(team, team.rank()).size() == reduction.count ? reduction.output : spare;
}

void KeepWanted(const Team& team, const Reduction& reduction, const std::byte* whole) {
  const Chunk wanted = reduction.WantedBy(team, team.rank());
  Copy({whole + (wanted.begin * reduction.width()), wanted.size() * reduction.width()},
       reduction.output);
}

// One rank folds for all: two rounds, but the fewest frames.
absl::Status ReduceAtHub(Team& team, const Reduction& reduction) {
  const int hub = std::max(reduction.receiver, 0);
  const Chunk all = {.end = reduction.count};
  if (team.rank() != hub) {
    team.Post(hub, reduction.Input(all));
    team.Expect(hub, reduction.Output(team, reduction.WantedBy(team, team.rank())));
    return team.Await();
  }
  std::byte* result = reduction.receiver == Reduction::kChunkOwners ? team.Stage(reduction.bytes())
                                                                    : reduction.output;
  MUSTER_RETURN_IF_ERROR(CollectAndFold(team, reduction, all, result));
  for (const int other : team.others()) {
    const Chunk wanted = reduction.WantedBy(team, other);
    team.Post(other,
              {result + (wanted.begin * reduction.width()), wanted.size() * reduction.width()});
  }
  KeepWanted(team, reduction, result);
  return team.Await();
}

// Every rank gathers all inputs, in logarithmic rounds.
absl::Status ReduceAfterGathering(Team& team, const Reduction& reduction) {
  const std::size_t bytes = reduction.bytes();
  std::byte* inputs = team.Stage(bytes * static_cast<std::size_t>(team.size()));
  MUSTER_RETURN_IF_ERROR(Allgather(team, Algorithm::kLog, {reduction.input, bytes}, inputs));
  const Chunk wanted = reduction.WantedBy(team, team.rank());
  for (int rank = 0; rank < team.size(); ++rank) {
    team.SetOperand(rank, inputs + (static_cast<std::size_t>(rank) * bytes) +
                              (wanted.begin * reduction.width()));
  }
  FoldInOrder(team, reduction, wanted, reduction.output);
  return absl::OkStatus();
}

// Each chunk's values go to its owner, and the results to all, both in logarithmic rounds.
absl::Status ReduceAfterExchanging(Team& team, const Reduction& reduction) {
  const auto chunk = [&](int rank) { return ChunkOf(reduction.count, team.size(), rank); };
  const std::size_t width = reduction.width();
  const std::size_t part_bytes = chunk(0).size() * width;
  std::byte* parts = team.Stage(RotatedBytes(team, part_bytes));
  const auto part = [&](int j) { return parts + (static_cast<std::size_t>(j) * part_bytes); };
  for (int j = 0; j < team.size(); ++j) Copy(reduction.Input(chunk(team.After(j))), part(j));
  MUSTER_RETURN_IF_ERROR(ExchangeRotated(team, parts, part_bytes));
  for (int j = 0; j < team.size(); ++j) team.SetOperand(team.Before(j), part(j));

  const Chunk own = chunk(team.rank());
  const bool done = reduction.receiver == Reduction::kChunkOwners;
  std::byte* whole = WholeResult(team, reduction, part(team.size()));
  std::byte* result = done ? reduction.output : whole + (own.begin * width);
  Fold(reduction.folding, team.OperandsFrom(team.rank()), result, 0, own.size());
  if (done) return absl::OkStatus();
  return Allgather(team, Algorithm::kLog, {result, own.size() * width}, whole, [&](int rank) {
    return (rank == team.size() ? reduction.count : chunk(rank).begin) * width;
  });
}

// Up a binomial tree to rank 0, and down again. Only where any order will do.
absl::Status AllreduceInTree(Team& team, const Reduction& reduction) {
  const bool widens = reduction.folding.widens();
  const Folding folding = widens ? reduction.folding.Widened() : reduction.folding;
  const std::size_t count = reduction.count;
  const std::size_t bytes = count * SizeOf(folding.type);
  const Bytes values(widens ? team.Stage(bytes) : reduction.output, bytes);
  if (widens) Widen(reduction.folding.type, reduction.input, values.data(), count);

  const int rank = team.rank();
  const int reach = rank == 0 ? team.size() : std::min(rank & -rank, team.size() - rank);
  for (int distance = 1; distance < reach; distance *= 2) {
    team.Expect(rank + distance, bytes);
    MUSTER_RETURN_IF_ERROR(team.Await());
    const bool last = rank == 0 && 2 * distance >= reach;
    const std::array<const std::byte*, 2> operands = {values.data(), team.payload(rank + distance)};
    Fold(last ? folding : folding.Partial(), operands, values.data(), 0, count);
    team.Release();
  }
  if (rank != 0) {
    const int parent = rank & (rank - 1);
    team.Post(parent, values);
    team.Expect(parent, values);
    MUSTER_RETURN_IF_ERROR(team.Await());
  }
  for (auto distance = std::bit_floor(static_cast<unsigned>(reach - 1)); distance != 0;
       distance /= 2) {
    team.Post(rank + static_cast<int>(distance), values);
  }
  if (widens) Narrow(reduction.folding.type, values.data(), reduction.output, count);
  return team.Await();
}

}  // namespace

absl::Status Reduce(Team& team, Algorithm algorithm, const Reduction& reduction) {
  switch (algorithm) {
    case Algorithm::kDirect:
      return ReduceDirectly(team, reduction);
    case Algorithm::kStar:
      return ReduceAtHub(team, reduction);
    case Algorithm::kRing:
      return ReduceAroundRing(team, reduction);
    case Algorithm::kLog:
      return ReduceAfterGathering(team, reduction);
    case Algorithm::kLogScatter:
      return ReduceAfterExchanging(team, reduction);
    case Algorithm::kTree:
      return AllreduceInTree(team, reduction);
    default:
      return ReduceByScattering(team, reduction);
  }
}

}  // namespace muster
