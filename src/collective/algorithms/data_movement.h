#pragma once

#include <cstddef>
#include <span>

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>

#include "collective/algorithms/subgroup.h"
#include "muster/communicator.h"

// The collectives that move bytes and fold nothing. Each takes an algorithm that the cost model
// gives for it, and has sent everything when it returns.
namespace muster {

// Where a rank's part of a buffer starts, in bytes. For the subgroup's size, it gives the end.
using PartOffsets = absl::FunctionRef<std::size_t(int rank)>;

absl::Status Barrier(Subgroup& subgroup, Algorithm algorithm);
absl::Status Broadcast(Subgroup& subgroup, Algorithm algorithm, Bytes data, int root);

// `own` may be in its place in `all`.
absl::Status Allgather(Subgroup& subgroup, Algorithm algorithm, ConstBytes own, std::byte* all,
                       PartOffsets offsets);
absl::Status Allgather(Subgroup& subgroup, Algorithm algorithm, ConstBytes own, std::byte* all);

// Only the root's `all` is used.
absl::Status Gather(Subgroup& subgroup, Algorithm algorithm, ConstBytes own, std::byte* all,
                    int root);
absl::Status Scatter(Subgroup& subgroup, Algorithm algorithm, const std::byte* all, Bytes own,
                     int root);

absl::Status AllToAll(Subgroup& subgroup, Algorithm algorithm, const std::byte* input,
                      std::byte* output, std::size_t part_bytes);

// Offsets are in elements, with one more for the end. Each frame names the length of its part, so
// that a pair that disagrees on it is out of step.
absl::Status VariableAllToAll(ProgressEngine& engine, Subgroup& subgroup, ConstArray input,
                              std::span<const std::size_t> input_offsets, Array output,
                              std::span<const std::size_t> output_offsets);

// An all-to-all in logarithmic rounds, in place. Part j is for the rank j steps after this one, and
// is replaced by that from the rank j steps before. `parts` has RotatedBytes() of room.
absl::Status ExchangeRotated(Subgroup& subgroup, std::byte* parts, std::size_t part_bytes);
std::size_t RotatedBytes(const Subgroup& subgroup, std::size_t part_bytes);

}  // namespace muster
