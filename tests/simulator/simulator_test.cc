#include <cstdint>
#include <sstream>
#include <string>
#include <vector>

#include <gtest/gtest.h>

#include "simulator/large_job.h"
#include "simulator/simulation.h"

namespace muster::sim {
namespace {

constexpr std::uint64_t kSeeds = 10'000;
constexpr int kShards = 4;

class SimulatorTest : public testing::TestWithParam<int> {};

TEST_P(SimulatorTest, KeepsEveryPromiseAndEndsOnceFaultsStop) {
  Coverage coverage;
  for (std::uint64_t seed = GetParam(); seed < kSeeds; seed += kShards) {
    const std::optional<std::string> violation = Simulate(seed, coverage);
    ASSERT_FALSE(violation) << *violation;
  }

  // A path that the faults never reach is not being checked.
  EXPECT_GT(coverage.finished_jobs, static_cast<int>(kSeeds) / kShards * 8 / 10);
  EXPECT_GT(coverage.heals, 0);
  EXPECT_GT(coverage.late_commits, 0);
  EXPECT_GT(coverage.late_redos, 0);
  EXPECT_GT(coverage.orphaned_commits, 0);
  EXPECT_GT(coverage.rollbacks, 0);
  EXPECT_GT(coverage.relearned_histories, 0);
  EXPECT_GT(coverage.quarantines, 0);
  EXPECT_GT(coverage.transfer_quorums, 0);
  EXPECT_GT(coverage.latecomers, 0);
  EXPECT_GT(coverage.failed_jobs, 0);
  EXPECT_GT(coverage.forgotten_finishes, 0);
  EXPECT_GT(coverage.gathered_replicas, 0);
  EXPECT_GT(coverage.quorums_with_spares, 0);
  EXPECT_GT(coverage.resumed_checkpoints, 0);
  EXPECT_GT(coverage.drains, 0);
  EXPECT_GT(coverage.failovers, 0);
  EXPECT_GT(coverage.relayed_lists, 0);
  EXPECT_GT(coverage.later_stages, 0);
  EXPECT_GT(coverage.early_ends, 0);
  EXPECT_GT(coverage.late_finishers, 0);
  EXPECT_GT(coverage.outvoted_states, 0);
  EXPECT_GT(coverage.ties, 0);
  EXPECT_GT(coverage.unseen_damage, 0);
  EXPECT_GT(coverage.parting_checkpoints, 0);
  EXPECT_GT(coverage.closed_quorums, 0);
  EXPECT_GT(coverage.quorums_below_minimum, 0);
  EXPECT_GT(coverage.members_left_behind, 0);
  EXPECT_GT(coverage.followers, 0);
  EXPECT_GT(coverage.late_followers, 0);
  EXPECT_GT(coverage.refused_followers, 0);
  EXPECT_GT(coverage.kept_micro_batches, 0);
  EXPECT_GT(coverage.discarded_work, 0);
  EXPECT_GT(coverage.uneven_shares, 0);
  EXPECT_GT(coverage.probes, 0);
}

INSTANTIATE_TEST_SUITE_P(Shard, SimulatorTest, testing::Range(0, kShards));

TEST(SimulatorReplayTest, ASeedGivesTheSameRunEveryTime) {
  const auto trace = [](std::uint64_t seed) {
    Coverage coverage;
    std::ostringstream lines;
    Simulate(seed, coverage, &lines);
    return lines.str();
  };
  for (std::uint64_t seed = 0; seed < 50; ++seed) {
    EXPECT_EQ(trace(seed), trace(seed));
    EXPECT_NE(trace(seed), trace(seed + 1));
  }
}

TEST(LargeJobTest, AQuorumOfAHundredThousandFormsAgainWithAFewRecordsSentToEach) {
  constexpr int kMembers = 100'000;
  const absl::StatusOr<std::vector<Phase>> phases = SimulateLargeJob(kMembers);
  ASSERT_TRUE(phases.ok()) << phases.status();
  ASSERT_EQ(phases->size(), 5);
  for (const Phase& phase : *phases) {
    EXPECT_GE(phase.messages, (kMembers / 2) - 1) << phase.name;
    EXPECT_LE(phase.records, 2 * kMembers) << phase.name;
  }
}

}  // namespace
}  // namespace muster::sim
