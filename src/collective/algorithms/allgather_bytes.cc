#include "collective/algorithms/allgather_bytes.h"

#include <algorithm>
#include <cstdint>

#include <absl/strings/str_format.h>

#include "base/status.h"
#include "base/text.h"
#include "collective/algorithms/data_movement.h"

namespace muster {
namespace {

using Parts = std::vector<std::vector<std::byte>>;
using Lengths = std::vector<std::uint64_t>;

constexpr std::size_t kLimit = Communicator::kMaxAllgatherBytes;

absl::StatusOr<Lengths> ExchangeLengths(Group& group, const std::uint64_t own) {
  Lengths lengths(group.all().size());
  MUSTER_RETURN_IF_ERROR(Allgather(group.all(), group.BootstrapAlgorithm(),
                                   std::as_bytes(std::span(&own, 1)),
                                   reinterpret_cast<std::byte*>(lengths.data())));
  const auto longest = std::ranges::max_element(lengths);
  if (*longest <= kLimit) return lengths;
  return group.engine().Reject(
      static_cast<int>(longest - lengths.begin()),
      absl::StrFormat("announced %d bytes, and the limit is %s", *longest, HumanBytes(kLimit)));
}

absl::Status GatherDirectly(Subgroup& subgroup, ConstBytes own, const Lengths& lengths,
                            Parts& parts) {
  const std::size_t piece_bytes = subgroup.tuning().piece_bytes;
  const std::size_t longest = std::ranges::max(lengths);
  for (std::size_t k = 0; k * piece_bytes < longest; ++k) {
    const Chunk mine = PieceOf({.end = own.size()}, piece_bytes, k);
    for (const int other : subgroup.others()) {
      if (mine.size() != 0) subgroup.Post(other, own.subspan(mine.begin, mine.size()));
      const Chunk piece = PieceOf({.end = lengths[other]}, piece_bytes, k);
      if (piece.size() == 0) continue;
      parts[other].resize(piece.end);
      subgroup.Expect(other, Bytes(parts[other]).subspan(piece.begin));
    }
    MUSTER_RETURN_IF_ERROR(subgroup.Await(ProgressEngine::kMaxUnsent - 1));
  }
  parts[subgroup.rank()].assign(own.begin(), own.end());
  return absl::OkStatus();
}

absl::Status GatherByDoubling(Subgroup& subgroup, ConstBytes own, const Lengths& lengths,
                              Parts& parts) {
  const std::size_t piece_bytes = Tuning::kMostStaged / lengths.size();
  const std::size_t longest = std::ranges::max(lengths);
  std::vector<std::size_t> offsets(lengths.size() + 1);
  for (std::size_t k = 0; k * piece_bytes < longest; ++k) {
    for (std::size_t rank = 0; rank < lengths.size(); ++rank) {
      offsets[rank + 1] = offsets[rank] + PieceOf({.end = lengths[rank]}, piece_bytes, k).size();
    }
    std::byte* pieces = subgroup.Stage(offsets.back());
    const Chunk mine = PieceOf({.end = own.size()}, piece_bytes, k);
    MUSTER_RETURN_IF_ERROR(Allgather(subgroup, Algorithm::kLog,
                                     own.subspan(mine.begin, mine.size()), pieces,
                                     [&offsets](int rank) { return offsets[rank]; }));
    for (std::size_t rank = 0; rank < lengths.size(); ++rank) {
      parts[rank].insert(parts[rank].end(), pieces + offsets[rank], pieces + offsets[rank + 1]);
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Parts> AllgatherBytes(Group& group, ConstBytes own) {
  if (own.size() > kLimit) {
    return group.engine().GiveUp(absl::InvalidArgumentError(absl::StrFormat(
        "cannot allgather %d bytes: the limit is %s for each rank; send them in parts", own.size(),
        HumanBytes(kLimit))));
  }
  MUSTER_ASSIGN_OR_RETURN(const Lengths lengths, ExchangeLengths(group, own.size()));
  Parts parts(lengths.size());
  const auto gather =
      group.BootstrapAlgorithm() == Algorithm::kDirect ? GatherDirectly : GatherByDoubling;
  MUSTER_RETURN_IF_ERROR(gather(group.all(), own, lengths, parts));
  return parts;
}

}  // namespace muster
