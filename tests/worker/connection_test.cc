// Replicas and their coordinator: admission, strangers, lost connections and restarts.

#include <atomic>
#include <string>
#include <vector>

#include <absl/time/clock.h>

#include "support/forwarder.h"
#include "support/status.h"
#include "support/strangers.h"
#include "support/temp_dir.h"
#include "support/wait.h"
#include "worker/test_job.h"

namespace muster::test {
namespace {

using absl::StatusCode;
using testing::AllOf;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::SizeIs;

TEST(ConnectionTest, AWrongOrMissingTokenIsRefusedAndTakesNoPlace) {
  TestJob job(TestJob::WithLongTimeouts(1));
  for (const char* token : {"another", ""}) {
    Replica::Options options = job.OptionsFor(0);
    options.token = token;
    EXPECT_THAT(Replica::Create({}, options),
                StatusIs(StatusCode::kUnauthenticated, HasSubstr("MUSTER_TOKEN")));
  }
  EXPECT_THAT(job.quorum_service().status().replicas, IsEmpty());
}

TEST(ConnectionTest, AnOpenAddressNeedsALongToken) {
  EXPECT_THAT(CoordinatorServer::Start({.server = {.bind = {.host = "0.0.0.0"}, .token = "4242"}}),
              StatusIs(StatusCode::kInvalidArgument, HasSubstr("could guess")));
}

TEST(ConnectionTest, ThePortIsNeverShared) {
  TestJob job(TestJob::WithLongTimeouts(1));
  const absl::Status second =
      CoordinatorServer::Start({.server = {{"127.0.0.1", job.port()}}}).status();
  EXPECT_THAT(std::string(second.message()), HasSubstr(std::to_string(job.port())));
}

TEST(ConnectionTest, AnAbsentCoordinatorIsNamedAtTheDeadline) {
  TestJob job(TestJob::WithLongTimeouts(1));
  job.StopCoordinator();
  Replica::Options options = job.OptionsFor(0);
  options.connect_timeout = absl::Milliseconds(100);
  EXPECT_THAT(Replica::Create({}, options),
              StatusIs(StatusCode::kDeadlineExceeded,
                       AllOf(HasSubstr(*options.coordinator), HasSubstr("100ms"))));
}

TEST(ConnectionTest, WorkersMayStartBeforeTheCoordinator) {
  TestJob job(TestJob::WithLongTimeouts(1));
  job.StopCoordinator();
  Forwarder forwarder(job.port());
  Replica::Options options = job.OptionsFor(0);
  options.coordinator = forwarder.address();
  Trainer early(options);
  ASSERT_TRUE(Eventually([&] { return forwarder.connections() > 0; }));
  job.RestartCoordinator();
  ExpectUndisturbedResult({&early});
}

TEST(ConnectionTest, StrangersAtTheCoordinatorNeitherDelayTheJobNorFillTheLog) {
  TestJob job(TestJob::WithLongTimeouts(2));
  ASSERT_OK(Replica::Create({}));  // Whatever is logged once about the environment comes now.
  testing::internal::CaptureStderr();
  [[maybe_unused]] const std::vector<UniqueFd> before = SendStrangers(job.port(), 20);
  Trainer a(job.OptionsFor(0));
  [[maybe_unused]] const std::vector<UniqueFd> during = SendStrangers(job.port(), 20);
  Trainer b(job.OptionsFor(1));

  ExpectUndisturbedResult({&a, &b});
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
  EXPECT_THAT(job.quorum_service().status().replicas, SizeIs(2));
  EXPECT_THAT(job.Events<event::QuorumFormed>(), SizeIs(1));
}

TEST(ConnectionTest, ABusyWorkerIsNotDead) {
  QuorumOptions options = TestJob::WithLongTimeouts(2);
  options.heartbeat_timeout = absl::Seconds(1);
  TestJob job(options);
  Trainer a(job.OptionsFor(0));
  Trainer busy(job.OptionsFor(1), [&](Trainer& self, Step& step) {
    const absl::Time until = absl::Now() + (step.number() == 5 ? 3 : 0) * options.heartbeat_timeout;
    while (absl::Now() < until) {
    }
    return Trainer::Train(self, step);
  });

  ExpectUndisturbedResult({&a, &busy});
  EXPECT_THAT(job.Events<event::Evicted>(), IsEmpty());
  EXPECT_EQ(a.attempts(), kSteps);
}

TEST(ConnectionTest, AResetConnectionCostsNoStepAndNoHealing) {
  TestJob job(TestJob::WithLongTimeouts(2));
  Forwarder forwarder(job.port());
  Replica::Options behind = job.OptionsFor(1);
  behind.coordinator = forwarder.address();
  Trainer a(job.OptionsFor(0));
  Trainer b(behind, [&](Trainer& self, Step& step) {
    if (step.number() % 5 == 2) {
      const int before = forwarder.connections();
      forwarder.ResetAll();
      EXPECT_TRUE(Eventually([&] { return forwarder.connections() > before; }));
    }
    return Trainer::Train(self, step);
  });

  ExpectUndisturbedResult({&a, &b});
  EXPECT_GE(forwarder.connections(), 5);
  EXPECT_EQ(a.attempts(), kSteps);
  EXPECT_EQ(b.attempts(), kSteps);
  EXPECT_THAT(job.Events<event::Connected>(), SizeIs(2)) << "it is the same incarnation";
  EXPECT_THAT(job.Events<event::QuorumFormed>(), SizeIs(1));
}

// With its directory and without.
class CoordinatorRestartTest : public testing::TestWithParam<bool> {};

TEST_P(CoordinatorRestartTest, TheJobRunsOnWhileItIsDownAndItHandlesTheNextFailure) {
  const TempDir dir;
  TestJob job(TestJob::WithLongTimeouts(2), GetParam() ? dir.path() : "");
  std::atomic<bool> stopped = false;
  std::atomic<bool> restarted = false;
  Trainer a(job.OptionsFor(0), Trainer::PauseAt(2, stopped));
  Trainer b(job.OptionsFor(1), [&](Trainer& self, Step& step) {
    if (step.number() < 10) return Trainer::Train(self, step);
    EXPECT_TRUE(Eventually([&] { return restarted.load(); }));
    return absl::InternalError("a crash");
  });
  ASSERT_TRUE(a.AwaitStep(2));

  job.StopCoordinator();
  stopped = true;
  ASSERT_TRUE(a.AwaitStep(10));
  ASSERT_TRUE(b.AwaitStep(10));
  job.RestartCoordinator();
  ASSERT_TRUE(job.AwaitActivity(1, "training"));
  restarted = true;

  ExpectUndisturbedResult({&a});
  EXPECT_EQ(a.attempts(), kSteps + 1);
  EXPECT_EQ(job.Events<event::QuorumFormed>().back().quorum, QuorumId{2});
}

INSTANTIATE_TEST_SUITE_P(Disk, CoordinatorRestartTest, testing::Bool(),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace muster::test
