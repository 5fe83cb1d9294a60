#include "protocol/quorum/recovery_plan.h"

#include <algorithm>
#include <cstddef>

namespace muster {

Standing StandingOf(const Quorum& quorum, int position, const Following& following) {
  if (!quorum.members[position].heals) return kHolds;
  const std::int64_t base = quorum.header.base.step;
  if (following.step == base) return kHasFollowed;
  const bool is_behind = following.goes_on && following.step && *following.step < base;
  return is_behind && !quorum.transfer_only ? kIsLate : kFetches;
}

bool HasReached(const Quorum& quorum, const Following& following, std::uint64_t own_hash,
                std::uint64_t holders_hash) {
  return following.step == quorum.header.base.step && own_hash == holders_hash;
}

std::vector<int> DealPartners(const std::vector<bool>& heals, int position, std::size_t stripes,
                              std::size_t first) {
  std::vector<int> holders;
  std::vector<int> healers;
  for (int i = 0; i < std::ssize(heals); ++i) {
    (heals[i] ? healers : holders).push_back(i);
  }

  stripes = std::min(stripes, holders.size());
  std::vector<int> partners;
  std::size_t dealt = first;
  for (const int healer : healers) {
    for (std::size_t stripe = 0; stripe < stripes; ++stripe) {
      const int source = holders[dealt++ % holders.size()];
      if (healer == position) partners.push_back(source);
      if (source == position) partners.push_back(healer);
    }
  }
  std::ranges::sort(partners);
  return partners;
}

std::vector<int> TransferPartners(const Quorum& quorum, int position,
                                  std::span<const int> excused) {
  std::vector<int> positions;
  std::vector<bool> heals;
  for (int i = 0; i < std::ssize(quorum.members); ++i) {
    if (quorum.members[i].heals && std::ranges::binary_search(excused, i)) continue;
    positions.push_back(i);
    heals.push_back(quorum.members[i].heals);
  }
  const auto own = static_cast<int>(std::ranges::find(positions, position) - positions.begin());
  std::vector<int> partners = DealPartners(heals, own, kMaxSources, /*first=*/0);
  for (int& partner : partners) partner = positions[partner];
  return partners;
}

}  // namespace muster
