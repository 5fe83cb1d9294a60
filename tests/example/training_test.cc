#include <fcntl.h>
#include <sys/stat.h>

#include <csignal>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include <absl/strings/str_cat.h>
#include <absl/time/clock.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "base/posix.h"
#include "example/example_run.h"
#include "support/process.h"
#include "support/temp_dir.h"

namespace muster::test {
namespace {

using testing::AllOf;
using testing::ContainsRegex;
using testing::Each;
using testing::HasSubstr;
using testing::MatchesRegex;
using testing::Not;
using testing::SizeIs;

constexpr int kShortRun = 25;
constexpr int kFaultyRun = 400;  // Far more commits than a page has room to report.

TEST_F(ExampleTest, ReachesEightyFivePercentInThreeThousandSteps) {
  Process alone({FASHION_MNIST_PATH, "--steps", "3000", "--json"});

  ASSERT_THAT(Finish(alone), SizeIs(1));
  EXPECT_GE(Events(alone, "done")[0].at("accuracy").get<double>(), 0.85);
}

TEST_F(ExampleTest, PrintsAnEventForEachCommitAndOneForTheResult) {
  const double started = absl::ToDoubleSeconds(absl::Now() - absl::UnixEpoch());
  Process alone(Example(2), {{"MUSTER_TERMINAL", "1"}});
  const auto commit = [&](int step) {
    return absl::StrCat(R"(\{"event":"commit","rank":0,"pid":)", alone.pid(), R"(,"step":)", step,
                        R"(,"members":1,"time":[0-9]+\.[0-9]{6}\})", "\n");
  };

  ASSERT_EQ(alone.Wait(), 0) << alone.err();

  EXPECT_THAT(alone.out(),
              MatchesRegex(commit(1) + commit(2) +
                           R"(\{"event":"done","rank":0,"step":2,"digest":"[0-9a-f]{16}",)"
                           R"("accuracy":[01]\.[0-9]+\})"
                           "\n"));
  EXPECT_NEAR(Events(alone, "commit").at(0).at("time").get<double>(), started, 600);
  EXPECT_THAT(alone.err(), Not(HasSubstr("\r")));
}

TEST_F(ExampleTest, ShowsProgressOnlyOnATerminal) {
  Process piped(Example(3, {}));
  Process shown(Example(3, {}), {{"MUSTER_TERMINAL", "1"}});

  ASSERT_EQ(piped.Wait(), 0);
  ASSERT_EQ(shown.Wait(), 0);

  EXPECT_THAT(piped.out(), MatchesRegex("rank 0 finished step 3: test accuracy [^\n]*\n"));
  EXPECT_EQ(shown.out(), piped.out());
  EXPECT_THAT(piped.err(), Not(HasSubstr("\r")));
  EXPECT_THAT(shown.err(), ContainsRegex("step 1 of 3, loss [0-9.]+, workers 1\r"));
}

TEST_F(ExampleTest, TheSeedIsDecimalAndChangesTheWeights) {
  const std::string ten = DigestAlone(1, {"--json", "--seed", "10"});

  EXPECT_EQ(DigestAlone(1, {"--json", "--seed", "010"}), ten);
  EXPECT_NE(DigestAlone(1), ten);
}

TEST_F(ExampleTest, NamesABadFlagAndExitsWithTwo) {
  const std::vector<std::pair<Words, std::string>> cases = {
      {{FASHION_MNIST_PATH}, "--steps"},
      {Example(0), "--steps"},
      {{FASHION_MNIST_PATH, "--steps", "99999999999999999999"}, "--steps"},
      {Example(1, {"--seed", "-1"}), "--seed"},
      {Example(1, {"--fast"}), "--fast"}};
  for (const auto& [command, flag] : cases) {
    Process alone(command);
    EXPECT_EQ(alone.Wait(), 2);
    EXPECT_THAT(alone.err(), HasSubstr(flag));
  }
}

TEST_F(ExampleTest, NamesABadTestFileBeforeTrainingAndExitsWithTwo) {
  const std::string path = data_ / "t10k-images-idx3-ubyte";
  WriteFile(path, IdxImages(kTestExamples).substr(0, 100));
  Process alone(Example(1));

  EXPECT_EQ(alone.Wait(), 2);
  EXPECT_THAT(alone.err(), HasSubstr(path + " is truncated"));
  EXPECT_EQ(alone.out(), "");
}

class ExampleJobTest : public ExampleTest, public testing::WithParamInterface<std::string> {
 protected:
  Process Launch(int workers, const Words& program, const Words& flags = WithLongTimeouts()) {
    Words command = {MUSTER_CLI_PATH, "run", "-n", absl::StrCat(workers)};
    for (const Words& part : {flags, Words{"--"}, program}) {
      command.insert(command.end(), part.begin(), part.end());
    }
    return Process(command, {{"MUSTER_TRANSPORT", GetParam()}, {"DIR", dir_.path()}});
  }

  static Words WithLongTimeouts() { return {"--heartbeat-timeout", "10m"}; }

  // A faulty run that cannot end before Release(): until then nobody reads the last rank's
  // output, which goes to a pipe of one page.
  Words Held() {
    const std::string path = dir_ / "pipe";
    EXPECT_EQ(mkfifo(path.c_str(), 0600), 0);
    pipe_.Reset(open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
    EXPECT_GT(fcntl(pipe_.get(), F_SETPIPE_SZ, 1), 0);
    const std::string script = R"(
      [ $MUSTER_RANK = $((MUSTER_WORLD_SIZE - 1)) ] || exec "$@"
      "$@" >"$DIR/pipe" &
      exec <"$DIR/pipe"
      until [ -e "$DIR/released" ]; do sleep 0.01; done
      cat; wait $!)";
    Words command = Example(kFaultyRun);
    command.insert(command.begin(), {"sh", "-c", script, "sh"});
    return command;
  }

  void Release() const { WriteFile(dir_ / "released", ""); }

 private:
  const TempDir dir_;
  UniqueFd pipe_;
};

INSTANTIATE_TEST_SUITE_P(Transports, ExampleJobTest, testing::Values("tcp", "shm"),
                         [](const auto& transport) { return transport.param; });

TEST_P(ExampleJobTest, OneToFiveWorkersReachTheSameWeights) {
  const std::string expected = DigestAlone(kShortRun);
  for (int workers = 1; workers <= 5; ++workers) {
    Process job = Launch(workers, Example(kShortRun));
    EXPECT_THAT(Finish(job), AllOf(SizeIs(workers), Each(expected)));
  }
}

TEST_P(ExampleJobTest, AKilledRankZeroHealsToTheSameWeights) {
  // The job cannot finish without the victim, so it must heal.
  Process job = Launch(3, Held(), {"--min-replicas", "3", "--heartbeat-timeout", "10m"});
  const std::map<int, pid_t> pids = AwaitWorkers(job, 2);

  ASSERT_EQ(kill(pids.at(0), SIGKILL), 0);
  Release();

  const Words digests = Finish(job);
  EXPECT_THAT(digests, AllOf(SizeIs(3), Each(DigestAlone(kFaultyRun))));
  EXPECT_THAT(job.err(), HasSubstr("healed"));
}

TEST_P(ExampleJobTest, TwoKillsAtOnceChangeNothing) {
  Process job = Launch(5, Held());
  const std::map<int, pid_t> pids = AwaitWorkers(job, 4);

  for (const int rank : {1, 3}) ASSERT_EQ(kill(pids.at(rank), SIGKILL), 0);
  Release();

  const Words digests = Finish(job);
  EXPECT_THAT(digests, Each(DigestAlone(kFaultyRun)));
  for (const json& commit : Events(job, "commit")) {
    EXPECT_FALSE(commit.at("step") == kFaultyRun && commit.at("pid") == pids.at(1)) << "too late";
  }
}

TEST_P(ExampleJobTest, AStoppedWorkerChangesNothing) {
  Process job = Launch(4, Held(), {"--heartbeat-timeout", "2s"});
  const std::map<int, pid_t> pids = AwaitWorkers(job, 3);

  ASSERT_EQ(kill(pids.at(2), SIGSTOP), 0);
  Release();

  const Words digests = Finish(job);
  EXPECT_THAT(digests, Each(DigestAlone(kFaultyRun)));
  EXPECT_THAT(job.err(), HasSubstr("rank 2 was stopped"));
}

}  // namespace
}  // namespace muster::test
