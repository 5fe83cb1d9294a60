#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "protocol/quorum/messages.h"

namespace muster {

// One healer fetches from at most this many members, a stripe from each.
inline constexpr int kMaxSources = 64;

// How a member stands to its quorum's base. The numbers travel.
enum Standing : std::int64_t {
  kHolds,
  kFetches,
  kHasFollowed,  // A learner that has replayed every step.
  kIsLate,       // One that has steps left. It enters all the same, with no share.
};

// How far a learner has come.
struct Following {
  std::optional<std::int64_t> step;  // Of its memory, if nothing has gone wrong on the way.
  bool goes_on = false;
};

Standing StandingOf(const Quorum& quorum, int position, const Following& following);
// A learner's replay is taken for the base only on this evidence.
bool HasReached(const Quorum& quorum, const Following& following, std::uint64_t own_hash,
                std::uint64_t holders_hash);

// Deals the members that hold the state out to those that heal, in turn: `stripes` to each, from
// the holder numbered `first` on. Returns the partners of the member at `position`, in order.
std::vector<int> DealPartners(const std::vector<bool>& heals, int position, std::size_t stripes,
                              std::size_t first);

// The members that the one at `position` exchanges state with: its sources if it heals, and else
// those that it serves. Every member works out the same plan from the quorum, and from the
// positions of those that are `excused` from both.
std::vector<int> TransferPartners(const Quorum& quorum, int position,
                                  std::span<const int> excused = {});

}  // namespace muster
