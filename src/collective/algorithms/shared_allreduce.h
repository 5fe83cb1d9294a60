#pragma once

#include <cstddef>

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>

#include "collective/algorithms/reduction.h"
#include "collective/transport/progress_engine.h"

namespace muster {

// Below this, a frame that holds all the elements takes less than the second meeting of the ranks.
inline constexpr std::size_t kLeastSharedBytes = 2048;

// An allreduce among all of the engine's ranks. If all have shared arrays,
// each rank folds its chunk where the operands lie. If not, it is `fallback`.
absl::Status AllreduceShared(ProgressEngine& engine, Subgroup& all, const Reduction& reduction,
                             absl::FunctionRef<absl::Status()> fallback);

}  // namespace muster
