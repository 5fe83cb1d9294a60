// Runs the manual's C++ samples, as they are printed.

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include <gmock/gmock.h>

#include "muster/communicator.h"
#include "muster/job.h"
#include "muster/placement.h"
#include "muster/replica.h"
#include "support/status.h"

namespace {

void AddGradient(const std::vector<float>& /*weights*/, std::int64_t /*step*/,
                 std::int64_t /*micro_batch*/, std::vector<float>& gradient) {
  gradient[0] += 1;
}

void Update(std::vector<float>& weights, const std::vector<float>& gradient) {
  weights[0] += gradient[0];
}

}  // namespace

// NOLINTBEGIN(bugprone-suspicious-include)
#include "samples/collectives.inc"
#include "samples/coordination.inc"
#include "samples/cpp.inc"
#include "samples/job.inc"

namespace {

TEST(SamplesTest, AddingADetector) {
#include "samples/launchers.inc"
  ASSERT_OK(placement);
  const muster::Environment site({{"SITE_RANK", "1"}, {"SITE_SIZE", "2"}, {"SITE_PORT", "7"}});
  EXPECT_EQ(muster::Detect(site, {}, detectors)->coordinator, "head:7");
}
// NOLINTEND(bugprone-suspicious-include)

TEST(SamplesTest, TheStepLoop) {
  std::vector<float> weights = {0};
  std::vector<float> gradient = {0};
  ASSERT_OK(Train(weights, gradient));
  EXPECT_EQ(weights[0], 16 * 1000);
}

TEST(SamplesTest, JobsClientsAndCommunicators) {
  std::vector<float> values = {3};
  ASSERT_OK_AND_ASSIGN(muster::Listener listener, muster::Listener::Bind({}));
  EXPECT_OK(Average(listener, 0, {listener.address()}, "token", values));
  EXPECT_OK(SumOverRanks(values));
  EXPECT_OK(Greet());
  EXPECT_EQ(values[0], 3);
}

}  // namespace
