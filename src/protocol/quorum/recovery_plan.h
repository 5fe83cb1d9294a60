#pragma once

#include <cstddef>
#include <vector>

#include "protocol/quorum/messages.h"

namespace muster {

// One healer fetches from at most this many members, a stripe from each.
inline constexpr int kMaxSources = 64;

// Deals the members that hold the state out to those that heal, in turn: `stripes` to each, from
// the holder numbered `first` on. Returns the partners of the member at `position`, in order.
std::vector<int> DealPartners(const std::vector<bool>& heals, int position, std::size_t stripes,
                              std::size_t first);

// The members that the one at `position` exchanges state with: its sources if it heals, and else
// those that it serves. Every member works out the same plan from the quorum alone.
std::vector<int> TransferPartners(const Quorum& quorum, int position);

}  // namespace muster
