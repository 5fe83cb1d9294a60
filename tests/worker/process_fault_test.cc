// Real worker processes that are killed and stopped. Their collective timeout is ten minutes, so a
// test that ends shows that nobody waited for it.

#include <csignal>
#include <deque>
#include <string>
#include <vector>

#include <absl/strings/str_cat.h>

#include "support/status.h"
#include "support/wait.h"
#include "worker/test_job.h"

namespace muster::test {
namespace {

using testing::HasSubstr;
using testing::IsEmpty;
using testing::SizeIs;

// The parameter is the transport.
class ProcessFaultTest : public testing::TestWithParam<const char*> {
 protected:
  // `fault` is toy_worker's last three arguments.
  Process& Start(const TestJob& job, int rank, const std::vector<std::string>& fault = {}) {
    std::vector<std::string> command = {TOY_WORKER_PATH, std::to_string(kSteps),
                                        std::to_string(size_)};
    command.insert(command.end(), fault.begin(), fault.end());
    Process::Environment environment = job.EnvironmentFor(rank);
    environment["MUSTER_TRANSPORT"] = GetParam();
    environment["MUSTER_LOG"] = "debug";
    return workers_.emplace_back(command, environment);
  }

  void ExpectUndisturbedResult(Process& worker) const {
    EXPECT_EQ(worker.Wait(), 0) << worker.err();
    EXPECT_THAT(worker.out(),
                HasSubstr(absl::StrCat("digest ", ToyModel::DigestAfter(kSteps, -1, 0, size_))));
  }

  static QuorumOptions WithHeartbeats(int replicas, absl::Duration timeout) {
    QuorumOptions options = TestJob::WithLongTimeouts(replicas);
    options.heartbeat_timeout = timeout;
    return options;
  }

  std::size_t size_ = 1000;
  std::deque<Process> workers_;
  const std::string kill_ = std::to_string(SIGKILL);
  const std::string stop_ = std::to_string(SIGSTOP);
};

TEST_P(ProcessFaultTest, AfterAKillInMidCollectiveTheOthersCommitWithoutAnyTimeout) {
  const TestJob job(TestJob::WithLongTimeouts(3));
  Start(job, 0, {"reduce", "5", kill_});
  Process& b = Start(job, 1);
  Process& c = Start(job, 2);

  ExpectUndisturbedResult(b);
  ExpectUndisturbedResult(c);
  EXPECT_THAT(b.out(), HasSubstr("commit 4 of 3\ncommit 5 of 2\n"));
  EXPECT_THAT(job.Events<event::QuorumFormed>().back().healing, IsEmpty());
}

TEST_P(ProcessFaultTest, AKillBetweenReductionAndCommitLosesNoMicroBatch) {
  const TestJob job(TestJob::WithLongTimeouts(4));
  Process& a = Start(job, 0);
  Start(job, 1, {"commit", "5", kill_});
  Start(job, 2, {"commit", "5", kill_});
  Process& d = Start(job, 3);

  ExpectUndisturbedResult(a);
  ExpectUndisturbedResult(d);
  EXPECT_THAT(a.out(), HasSubstr("commit 4 of 4\ncommit 5 of 2\n"));
}

TEST_P(ProcessFaultTest, AfterAStopInMidCollectiveTheOthersCommitOnceHeartbeatsTimeOut) {
  const TestJob job(WithHeartbeats(3, absl::Seconds(2)));
  Process& a = Start(job, 0);
  Process& stopped = Start(job, 1, {"reduce", "5", stop_});
  Process& c = Start(job, 2);

  ExpectUndisturbedResult(a);
  ExpectUndisturbedResult(c);
  EXPECT_THAT(a.out(), HasSubstr("commit 4 of 3\ncommit 5 of 2\n"));
  ASSERT_THAT(job.Events<event::Evicted>(), SizeIs(1));
  EXPECT_EQ(job.Events<event::Evicted>()[0].replica, ReplicaId{1});

  stopped.Signal(SIGCONT);
  EXPECT_EQ(stopped.Wait(), 0);
  EXPECT_THAT(stopped.err(), HasSubstr("the job finished at step 20 without this replica"));
}

TEST_P(ProcessFaultTest, AJobOfOneNeverLosesItsWorkerToAMissedHeartbeat) {
  const TestJob job(WithHeartbeats(1, absl::Milliseconds(500)));
  Process& only = Start(job, 0, {"reduce", "5", stop_});
  ASSERT_TRUE(only.AwaitOut("commit 4 of 1"));
  ASSERT_TRUE(job.AwaitActivity(0, "silent"));

  ASSERT_TRUE(Eventually([&] {
    only.Signal(SIGCONT);
    return !job.Events<event::Finished>().empty();
  }));

  ExpectUndisturbedResult(only);
  EXPECT_THAT(job.Events<event::Evicted>(), IsEmpty());
  EXPECT_THAT(job.Events<event::QuorumFormed>(), SizeIs(1));
}

TEST(WaitingWorkerTest, SaysForWhomItWaits) {
  QuorumOptions options = TestJob::WithLongTimeouts(3);
  options.heartbeat_timeout = absl::Seconds(1);
  const TestJob job(options);
  Process worker({TOY_WORKER_PATH, "5", "100"}, job.EnvironmentFor(1));
  EXPECT_TRUE(worker.AwaitErr("warning: rank 1: waiting for ranks 0, 2 to join"));
}

TEST(WaitingWorkerTest, SaysWhichCoordinatorItCannotReach) {
  TestJob job(TestJob::WithLongTimeouts(1));
  job.StopCoordinator();
  Process worker({TOY_WORKER_PATH, "5", "100"}, job.EnvironmentFor(0));
  EXPECT_TRUE(worker.AwaitErr(absl::StrCat("to reach the coordinator at 127.0.0.1:", job.port())));
}

TEST_P(ProcessFaultTest, ASourceThatDiesInMidHealIsReplacedByAnother) {
  size_ = 8'000'000;
  QuorumOptions options = TestJob::WithLongTimeouts(3);
  options.min_replicas = 3;
  const TestJob job(options);
  Process& source = Start(job, 0);
  Process& other = Start(job, 1);
  ASSERT_EQ(Start(job, 2, {"reduce", "5", kill_}).Wait(), 128 + SIGKILL);
  Process& healer = Start(job, 2);
  ASSERT_TRUE(healer.AwaitErr("healing from ranks 0, 1"));

  source.Signal(SIGKILL);
  source.Wait();
  Process& restarted = Start(job, 0);

  ExpectUndisturbedResult(other);
  ExpectUndisturbedResult(healer);
  EXPECT_EQ(restarted.Wait(), 0);
  EXPECT_THAT(job.Events<event::RolledBack>(), IsEmpty());
}

INSTANTIATE_TEST_SUITE_P(Over, ProcessFaultTest, testing::Values("tcp", "shm"),
                         [](const auto& entry) { return std::string(entry.param); });

}  // namespace
}  // namespace muster::test
