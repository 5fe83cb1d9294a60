#include "protocol/quorum/recovery_plan.h"

#include <algorithm>
#include <cstddef>

namespace muster {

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

std::vector<int> TransferPartners(const Quorum& quorum, int position) {
  std::vector<bool> heals;
  heals.reserve(quorum.members.size());
  for (const Quorum::Member& member : quorum.members) heals.push_back(member.heals);
  return DealPartners(heals, position, kMaxSources, /*first=*/0);
}

}  // namespace muster
