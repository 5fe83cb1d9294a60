#include "protocol/quorum/recovery_plan.h"

#include <algorithm>
#include <vector>

#include <gmock/gmock.h>

namespace muster {
namespace {

Quorum QuorumOf(int size, unsigned healers) {
  Quorum quorum;
  for (int i = 0; i < size; ++i) {
    quorum.members.push_back({.replica = ReplicaId{i}, .heals = (healers >> i & 1U) != 0});
  }
  return quorum;
}

TEST(RecoveryPlanTest, BothEndsAgreeAndTheLoadIsEven) {
  constexpr int kSize = 9;
  for (unsigned healers = 0; healers + 1 < 1U << kSize; ++healers) {
    const Quorum quorum = QuorumOf(kSize, healers);
    const auto holders = std::ranges::count(quorum.members, false, &Quorum::Member::heals);
    std::vector<std::size_t> loads;
    for (int self = 0; self < kSize; ++self) {
      const std::vector<int> partners = TransferPartners(quorum, self);
      EXPECT_EQ(std::ranges::adjacent_find(partners), partners.end());
      if (quorum.members[self].heals) {
        EXPECT_EQ(std::ssize(partners), holders);
      } else {
        loads.push_back(partners.size());
      }
      for (const int partner : partners) {
        EXPECT_NE(quorum.members[partner].heals, quorum.members[self].heals);
        EXPECT_THAT(TransferPartners(quorum, partner), testing::Contains(self));
      }
    }
    EXPECT_LE(std::ranges::max(loads) - std::ranges::min(loads), 1U);
  }
}

}  // namespace
}  // namespace muster
