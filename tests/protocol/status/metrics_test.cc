#include "protocol/status/metrics.h"

#include <gmock/gmock.h>

namespace muster::status {
namespace {

using testing::HasSubstr;

TEST(Metrics, AFamilyHasItsHelpItsTypeAndItsValue) {
  EXPECT_EQ(MetricsOfStandby(),
            "# HELP muster_leader Whether this coordinator leads, and does not stand by.\n"
            "# TYPE muster_leader gauge\n"
            "muster_leader 0\n");
  EXPECT_THAT(MetricsOf({}), HasSubstr("# TYPE muster_failures_total counter\n"));
}

TEST(Metrics, ALabelCannotEndItsQuotesOrItsLine) {
  Report report;
  report.job.replicas.emplace_back().name = "a\"} 1\n\\é\xff";
  EXPECT_THAT(MetricsOf(report),
              HasSubstr(R"(muster_replica_step{rank="0",name="a\"} 1\\x0a\\é\\xff",host=""} 0)"));
}

TEST(Metrics, NumbersKeepAllTheirDigits) {
  Report report;
  report.job.step = 123'456'789'012;
  report.progress.steps_per_second = 0.1 + 0.2;
  report.progress.lost = absl::InfiniteDuration();
  EXPECT_THAT(MetricsOf(report),
              testing::AllOf(HasSubstr("\nmuster_step 123456789012\n"),
                             HasSubstr("\nmuster_steps_per_second 0.30000000000000004\n"),
                             HasSubstr("\nmuster_lost_seconds +Inf\n")));
}

}  // namespace
}  // namespace muster::status
