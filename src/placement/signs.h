#pragma once

#include <absl/status/status.h>

#include "muster/placement.h"

namespace muster::placement {

// Which signs of a larger job count.
struct SignRules {
  // RANK, WORLD_SIZE and the others that users and their scripts set.
  bool by_hand = true;
  // A rank of 0 with no size. Its launcher does not say whether there are others.
  bool first_rank = true;
};

// For a process that is about to be taken for a world of one.
// InvalidArgument: it is one of several. The message has the variables that say so, and no remedy.
absl::Status CheckAlone(const Environment& environment, const SignRules& rules);

}  // namespace muster::placement
