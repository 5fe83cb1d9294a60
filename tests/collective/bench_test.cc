#include <csignal>
#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include "../../src/cli/bench/method.h"
#include "support/process.h"
#include "support/temp_dir.h"
#include "support/wait.h"

namespace muster::test {
namespace {

using testing::HasSubstr;

std::vector<std::string> Bench(std::vector<std::string> flags,
                               const std::string& operation = "allreduce") {
  flags.insert(flags.begin(), {MUSTER_CLI_PATH, "bench", operation});
  return flags;
}

// Starts a benchmark that would go on for minutes.
class RunningBenchTest : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_TRUE(bench_.AwaitOut("median_us"));
    const std::string list =
        ReadFile(absl::StrFormat("/proc/%d/task/%d/children", bench_.pid(), bench_.pid()));
    ranks_ = absl::StrSplit(list, ' ', absl::SkipEmpty());
    ASSERT_EQ(ranks_.size(), 3);
    ranks_.erase(ranks_.begin());  // The orphan reaper, which is started first.
  }

  static bool HasEnded(const std::string& pid) {
    const std::string stat = ReadFile("/proc/" + pid + "/stat");
    return stat.empty() || absl::StrContains(stat, ") Z ");
  }

  Process bench_{Bench({"--json", "--bytes", absl::StrJoin(std::vector(5000, 8), ",")})};
  std::vector<std::string> ranks_;
};

TEST_F(RunningBenchTest, KillingItLeavesNoRankBehind) {
  bench_.Signal(SIGKILL);
  EXPECT_TRUE(Eventually([this] { return HasEnded(ranks_[0]) && HasEnded(ranks_[1]); }));
}

TEST_F(RunningBenchTest, ADeadRankFailsIt) {
  kill(std::stoi(ranks_[1]), SIGKILL);
  EXPECT_EQ(bench_.Wait(), 1);
  EXPECT_TRUE(HasEnded(ranks_[0]));
}

TEST(BenchTest, PrintsOneJsonLineForEachSize) {
  for (const std::string transport : {"tcp", "shm"}) {
    Process bench(Bench({"-n", "3", "--bytes", "8, 0.5 mib", "--transport", transport, "--json"}));
    ASSERT_EQ(bench.Wait(), 0) << bench.err();
    std::vector<int> sizes;
    for (const absl::string_view text : absl::StrSplit(bench.out(), '\n', absl::SkipEmpty())) {
      const nlohmann::json line = nlohmann::json::parse(text);
      sizes.push_back(line["bytes"]);
      EXPECT_EQ(line["ranks"], 3);
      EXPECT_EQ(line["transport"], transport);
      EXPECT_GT(line["median_us"], 0);
    }
    EXPECT_THAT(sizes, testing::ElementsAre(8, 524'288));
  }
}

TEST(BenchTest, RoundsASizeUpWhereEachRankHasAPart) {
  for (const std::string operation : {"allgather", "reduce-scatter", "all-to-all"}) {
    Process bench(Bench({"-n", "3", "--bytes", "4KiB", "--json"}, operation));
    ASSERT_EQ(bench.Wait(), 0) << bench.err();
    const nlohmann::json line = nlohmann::json::parse(bench.out());
    EXPECT_EQ(line["operation"], operation);
    EXPECT_EQ(line["bytes"], 4104);
  }
}

TEST(BenchTest, BroadcastsFromEachRankOrFromOne) {
  Process rotating(Bench({"-n", "3", "--bytes", "4KiB"}, "broadcast"));
  EXPECT_EQ(rotating.Wait(), 0) << rotating.err();
  Process fixed(Bench({"-n", "3", "--bytes", "4KiB", "--fixed-root"}, "broadcast"));
  EXPECT_EQ(fixed.Wait(), 0) << fixed.err();
}

TEST(BenchTest, AcceptsTheErrorOfAQuantizedAllreduce) {
  Process bench(Bench({"-n", "3", "--bytes", "8,64KiB", "--quantized"}));
  EXPECT_EQ(bench.Wait(), 0) << bench.err();
}

TEST(BenchTest, NamesTheAlgorithmThatRan) {
  Process bench(Bench({"-n", "3", "--bytes", "64KiB", "--json"}), {{"MUSTER_ALGORITHM", "ring"}});
  ASSERT_EQ(bench.Wait(), 0) << bench.err();
  EXPECT_EQ(nlohmann::json::parse(bench.out())["algorithm"], "ring");
}

TEST(BenchTest, PrintsATableForPeople) {
  Process bench(Bench({"--bytes", "4096"}), {{"MUSTER_TRANSPORT", "tcp"}});
  EXPECT_EQ(bench.Wait(), 0);
  EXPECT_THAT(bench.out(), testing::ContainsRegex("median us.*\n +4 KiB +2 +tcp +[0-9]"));
}

TEST(BenchTest, WrongUsageNamesTheCause) {
  const auto complaint = [](const std::string& flag, const std::string& value) {
    Process bench(Bench({flag, value}));
    EXPECT_EQ(bench.Wait(), 2);
    return bench.err();
  };
  EXPECT_THAT(complaint("--bytes", "6"), HasSubstr("multiple of 4"));
  EXPECT_THAT(complaint("--bytes", "8,4MB"), HasSubstr("\"4MB\" is not a size"));
  EXPECT_THAT(complaint("--bytes", "900000GiB"), HasSubstr("do not fit"));
  EXPECT_THAT(complaint("--transport", "udp"), HasSubstr("neither tcp nor shm"));
}

TEST(BenchTest, ALibraryThatDoesNothingGetsNoTime) {
  struct Idle : cli::BenchGroup {
    bool Max(double& /*value*/) override { return true; }
    bool Sum(Floats /*data*/) override { return true; }
    bool QuantizedAverage(Floats /*data*/) override { return true; }
    bool Broadcast(Floats /*data*/, int /*root*/) override { return true; }
    bool Allgather(Floats /*input*/, Floats /*output*/) override { return true; }
    bool ReduceScatter(Floats /*input*/, Floats /*output*/) override { return true; }
    bool AllToAll(Floats /*input*/, Floats /*output*/) override { return true; }
  } idle;
  for (std::size_t number = 0; number < cli::kOperationNames.size(); ++number) {
    for (const bool quantized : {false, true}) {
      const auto operation = static_cast<cli::Operation>(number);
      cli::Workload workload({.operation = operation, .bytes = 64, .quantized = quantized}, 0, 2);
      EXPECT_EQ(cli::MedianMicroseconds(idle, workload), std::nullopt) << NameOf(operation);
    }
  }
}

}  // namespace
}  // namespace muster::test
