// The example's checkpoints, through the death of every process and on a full disk.

#include <csignal>
#include <filesystem>
#include <random>
#include <string>

#include "example/example_run.h"
#include "support/wait.h"

namespace muster::test {
namespace {

using testing::Each;
using testing::HasSubstr;

class ExampleCheckpointTest : public ExampleTest {
 protected:
  Words Saving(int steps, int every) const {
    return Example(steps, {"--json", "--checkpoint-dir", dir_.path(), "--checkpoint-every",
                           absl::StrCat(every)});
  }

  static Words Supervised(int workers, Words command) {
    command.insert(command.begin(), {MUSTER_CLI_PATH, "run", "-n", absl::StrCat(workers), "--"});
    return command;
  }

  bool HasTempPart() const {
    std::error_code unused;
    return std::ranges::any_of(
        std::filesystem::directory_iterator(dir_.path(), unused), [](const auto& entry) {
          return entry.path().filename().string().starts_with(".muster-draft-");
        });
  }

  // Stops them all at a moment when one is writing.
  void FreezeInAWrite(const std::map<int, pid_t>& pids) const {
    const auto signal_all = [&](int signal) {
      for (const auto& [rank, pid] : pids) kill(pid, signal);
    };
    ASSERT_TRUE(Eventually([&] {
      signal_all(SIGSTOP);
      for (const auto& [rank, pid] : pids) EXPECT_TRUE(ReachesState(pid, 'T'));
      if (HasTempPart()) return true;
      signal_all(SIGCONT);
      return false;
    }));
  }

  static constexpr int kEndless = 1'000'000;
  TempDir dir_;
};

TEST_F(ExampleCheckpointTest, KillingEveryProcessAtAnyMomentLeadsToTheUndisturbedDigest) {
  std::mt19937 random(7);  // NOLINT(*-random-generator-seed, cert-msc*)
  int furthest = 0;
  int torn_writes = 0;
  for (int life = 0; life < 16; ++life) {
    const int workers = 1 + static_cast<int>(random() % 3);
    Process job(Supervised(workers, Saving(kEndless, /*every=*/1)));
    const std::map<int, pid_t> pids = AwaitWorkers(job, workers);
    ASSERT_THAT(pids, testing::SizeIs(workers)) << job.err();
    // By now, what the last life left half written has been cleared away.
    ASSERT_TRUE(job.AwaitErr("wrote the checkpoint")) << job.err();
    for (auto commits = random() % 10; commits > 0; --commits) job.AwaitOut("commit");
    if (life % 2 == 0) FreezeInAWrite(pids);
    job.Signal(SIGKILL);  // The kernel then kills the workers.
    job.Wait();
    for (const auto& [rank, pid] : pids) ASSERT_TRUE(ReachesState(pid, 'Z'));

    torn_writes += HasTempPart() ? 1 : 0;
    EXPECT_EQ(Events(job, "commit").at(0).at("step") > 1, life > 0);
    EXPECT_THAT(job.err(), testing::Not(HasSubstr("passes over")));
    for (const auto& commit : Events(job, "commit"))
      furthest = std::max<int>(furthest, commit.at("step"));
  }
  EXPECT_GT(torn_writes, 0);

  const int steps = furthest + 200;
  Process last(Supervised(2, Saving(steps, /*every=*/1)));
  EXPECT_THAT(Finish(last), Each(DigestAlone(steps)));
  EXPECT_FALSE(HasTempPart());
}

TEST_F(ExampleCheckpointTest, ASigtermToTheJobLosesNoStep) {
  Process job(Supervised(3, Saving(kEndless, kEndless)));
  AwaitWorkers(job, 3);
  job.Signal(SIGTERM);
  EXPECT_EQ(job.Wait(), 128 + SIGTERM);
  int furthest = 0;
  for (const auto& commit : Events(job, "commit"))
    furthest = std::max<int>(furthest, commit.at("step"));

  Process resumed(Saving(furthest + 5, kEndless));
  EXPECT_THAT(Finish(resumed), Each(DigestAlone(furthest + 5)));
  EXPECT_EQ(Events(resumed, "commit").at(0).at("step"), furthest + 1) << job.err();
}

TEST_F(ExampleCheckpointTest, ItsOwnIntervalIsOnlyForItsOwnFolder) {
  Process job(Supervised(2, Example(250)));
  Finish(job);
  EXPECT_THAT(job.err(), HasSubstr("wrote the checkpoint of step 250,"));
  EXPECT_THAT(job.err(), testing::Not(HasSubstr("wrote the checkpoint of step 100,")));
}

TEST_F(ExampleCheckpointTest, AFullDiskFailsTheRunAndCostsNoStepAndNoGoodCheckpoint) {
  const Words own_mounts = {"unshare", "--map-root-user", "--mount", "sh", "-ec"};
  Words probe = own_mounts;
  probe.push_back("mount -t tmpfs none " + dir_.path());
  if (Process(probe).Wait() != 0) GTEST_SKIP() << "this host lets no user mount a tmpfs";

  // There is room for one checkpoint, and not for two.
  Words command = own_mounts;
  command.insert(command.end(), {R"(
    mount -t tmpfs -o size=600k none "$DIR"
    run() { "$EXAMPLE" --json --data "$DATA" --checkpoint-dir "$DIR" --checkpoint-every 10 "$@"; }
    run --steps 5 >/dev/null
    EXAMPLE=$(realpath "$EXAMPLE")
    cd "$ELSEWHERE"
    run --steps 20 >/dev/null && exit 1
    run --steps 20 >/dev/null && exit 1
    ls -A "$DIR" >&2
    DIR=$(ls -d muster-rescued-* | head -n 1)
    run --steps 40)"});
  const TempDir elsewhere;
  Process job(command, {{"DIR", dir_.path()},
                        {"ELSEWHERE", elsewhere.path()},
                        {"DATA", data_.path()},
                        {"EXAMPLE", FASHION_MNIST_PATH}});

  EXPECT_THAT(Finish(job), Each(DigestAlone(40)));
  EXPECT_EQ(Events(job, "commit").at(0).at("step"), 21);
  EXPECT_THAT(job.err(), testing::ContainsRegex("step 20 was not written: .*No space left"));
  EXPECT_THAT(job.err(),
              testing::ContainsRegex("device\nstep-000000005-[0-9a-f]+\n[0-9:.]+ muster"));
}

}  // namespace
}  // namespace muster::test
