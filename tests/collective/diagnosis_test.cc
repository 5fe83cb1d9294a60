// Whatever the algorithm, ranks that disagree are shown both calls, and a timeout names the absent.

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <deque>
#include <future>
#include <random>
#include <string>
#include <vector>

#include <absl/strings/str_cat.h>
#include <absl/time/clock.h>
#include <gmock/gmock.h>

#include "base/status.h"
#include "muster/communicator.h"
#include "support/wait.h"
#include "trial.h"
#include "world.h"

namespace muster::test {
namespace {

using absl::StatusCode;
using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::Field;
using testing::HasSubstr;
using State = CallRecord::State;
using Counts = std::vector<std::size_t>;

class DiagnosisTest : public testing::TestWithParam<Links> {};
INSTANTIATE_TEST_SUITE_P(, DiagnosisTest, AllLinks(), LinksName);

std::vector<absl::Status> WithOneOdd(World& world, int odd_rank, const Trial& usual,
                                     const Trial& odd) {
  const auto usual_call = Prepare(usual, world.size());
  const auto odd_call = Prepare(odd, world.size());
  return world.Run([&](Communicator& comm) {
    return comm.rank() == odd_rank ? odd_call(comm) : usual_call(comm);
  });
}

std::string LastCall(World& world, int rank) {
  return world.communicator(rank).RecentCalls().back().call;
}

TEST_P(DiagnosisTest, NoRankCompletesACollectiveThatAnotherMakesDifferently) {
  std::mt19937 random(static_cast<unsigned>(GetParam()));
  for (const int size : {3, 11}) {
    for (const Operation operation : kOperations) {
      if (operation == Operation::kSend) continue;
      const Trial usual = {
          .operation = operation, .count = random() % 2 == 0 ? 40UL : 40'000, .root = 1};
      Trial odd = usual;
      const bool has_length = operation != Operation::kBarrier && operation != Operation::kSplit &&
                              operation != Operation::kAllgatherBytes &&
                              operation != Operation::kVariableAllToAll;
      if (has_length && random() % 2 == 0) {
        odd.count = 40'040 - usual.count;
      } else {
        odd.operation = operation == Operation::kScatter ? Operation::kGather : Operation::kScatter;
      }
      World world = Forced(size, GetParam(), kAlgorithms[random() % kAlgorithms.size()]);
      const auto odd_rank = static_cast<int>(random() % size);
      SCOPED_TRACE(absl::StrCat(usual.ToString(), " against ", odd.ToString()));
      const std::vector<absl::Status> errors = WithOneOdd(world, odd_rank, usual, odd);
      EXPECT_THAT(errors, Each(OutOfStep(LastCall(world, odd_rank), NameOf(operation))));
    }
  }
}

TEST(AnyOrderDiagnosisTest, NoRankCompletesATreeOrPerHostAllreduceOfAnotherLength) {
  for (const Algorithm algorithm : {Algorithm::kTree, Algorithm::kPerHost, Algorithm::kHalving}) {
    for (const int odd_rank : {0, 3, 4}) {
      World world = Forced(5, Links::kMixed, algorithm);
      EXPECT_THAT(WithOneOdd(world, odd_rank, {.count = 40, .type = DataType::kInt32},
                             {.count = 41, .type = DataType::kInt32}),
                  Each(OutOfStep("40 i32", "41 i32")));
      EXPECT_EQ(LastAlgorithm(world), algorithm);
    }
  }
}

TEST_P(DiagnosisTest, RanksThatEachTakeAnotherForTheRootAreShownBothRoots) {
  for (const Algorithm algorithm : {Algorithm::kStar, Algorithm::kRing}) {
    for (const int shift : {0, 1}) {
      World world = Forced(2, GetParam(), algorithm);
      EXPECT_THAT(world.Run([shift](Communicator& comm) {
        return comm.Broadcast(std::vector<float>(3), (comm.rank() + shift) % 2);
      }),
                  Each(OutOfStep("(3 f32, root 0)", "(3 f32, root 1)")));
    }
  }
}

TEST_P(DiagnosisTest, RanksThatDisagreeOnTheOrderOrOnQuantizingAreShownThat) {
  const auto against_a_sum = [](const ReduceOptions& options) {
    return Connected(3, GetParam()).Run([&options](Communicator& comm) {
      return comm.Allreduce(std::vector<float>(9), comm.rank() == 1 ? options : ReduceOptions());
    });
  };
  EXPECT_THAT(against_a_sum({.order = ReduceOrder::kFast}),
              Each(OutOfStep("9 f32)", "in any order")));
  EXPECT_THAT(against_a_sum({.quantized = true}), Each(OutOfStep("9 f32)", "quantized")));
}

TEST_P(DiagnosisTest, RanksThatDisagreeOnCountsWithTheSameSumAreOutOfStep) {
  EXPECT_THAT(Connected(3, GetParam()).Run([](Communicator& comm) {
    const Counts counts = comm.rank() == 0 ? Counts{1, 2, 3} : Counts{1, 3, 2};
    return comm.Allgather(std::vector<float>(counts[comm.rank()]), std::vector<float>(6), counts);
  }),
              Each(OutOfStep("variable allgather #1", "6 f32 in all")));
  EXPECT_THAT(Connected(2, GetParam()).Run([](Communicator& comm) {
    const Counts sent = comm.rank() == 0 ? Counts{0, 3} : Counts{3, 0};
    const Counts received = comm.rank() == 0 ? Counts{0, 4} : Counts{4, 0};
    return comm.AllToAll(std::vector<float>(3), sent, std::vector<float>(4), received);
  }),
              Each(OutOfStep("3 f32 in this part", "4 f32 in this part")));
}

TEST_P(DiagnosisTest, ATimeoutLeadsEveryRankToTheAbsentOneThoughItIsNoNeighbour) {
  constexpr int kAbsent = 7;
  for (const Algorithm algorithm :
       {Algorithm::kStar, Algorithm::kRing, Algorithm::kLog, Algorithm::kTree}) {
    World world = Forced(13, GetParam(), algorithm);
    const auto call = Prepare({.count = 50, .type = DataType::kInt32}, world.size());
    std::deque<Pending> waiting;
    for (int rank = 0; rank < world.size(); ++rank) {
      if (rank == kAbsent || rank == 1) continue;
      waiting.emplace_back([&, rank] { return call(world.communicator(rank)); }).AwaitSleep();
    }
    // Only rank 1 times out.
    world.communicator(1).set_timeout(absl::Milliseconds(100));
    std::vector<absl::Status> errors = {call(world.communicator(1))};
    for (Pending& each : waiting) errors.push_back(each.Get());

    EXPECT_THAT(errors,
                Each(StatusIs(StatusCode::kDeadlineExceeded,
                              AllOf(HasSubstr("allreduce #1 (sum of 50 i32)"), HasSubstr("100ms"),
                                    HasSubstr(world.address(kAbsent) + ") has not joined")))))
        << NameOf(algorithm);
    EXPECT_THAT(errors, Each(Blames(kAbsent)));
  }
}

auto Record(const std::string& call, State state) {
  return AllOf(Field(&CallRecord::call, call), Field(&CallRecord::state, state));
}

TEST(RecorderTest, ShowsAnotherThreadTheCallThatIsStuckAndThenItsFailure) {
  World world = Connected(2, Links::kShm);
  ASSERT_ALL_OK(
      world.Run([](Communicator& comm) { return comm.Broadcast(std::vector<double>(5), 1); }));
  Communicator& comm = world.communicator(0);
  Pending stuck([&comm] { return comm.Receive(std::vector<float>(2), 1); });
  stuck.AwaitSleep();

  EXPECT_THAT(comm.RecentCalls(),
              ElementsAre(Record("connect", State::kCompleted),
                          Record("broadcast #1 (5 f64, root 1)", State::kCompleted),
                          Record("receive #0 (2 f32 from rank 1)", State::kRunning)));
  EXPECT_LT(absl::AbsDuration(comm.RecentCalls().back().began - absl::Now()), absl::Hours(1));
  world.Destroy(1);
  EXPECT_FALSE(stuck.Get().ok());
  EXPECT_EQ(comm.RecentCalls().back().state, State::kFailed);
}

TEST(RecorderTest, KeepsTheLastCallsWholeAndInOrderWhileMoreAreMade) {
  World world = Connected(1, Links::kShm);
  Communicator& comm = world.communicator(0);
  std::atomic<bool> stop = false;
  std::vector<float> values(7);
  auto caller = std::async(std::launch::async, [&] {
    for (std::size_t call = 1; !stop; ++call)
      EXPECT_OK(comm.Allreduce(std::span(values).first(call % 7)));
  });
  EXPECT_TRUE(Eventually([&] { return comm.RecentCalls().front().call != "connect"; }));
  for (int reading = 0; reading < 300; ++reading) {
    const std::vector<CallRecord> records = comm.RecentCalls();
    EXPECT_EQ(records.size(), Communicator::kRecordedCalls);
    std::size_t call = std::stoul(records[0].call.substr(records[0].call.find('#') + 1));
    for (const CallRecord& record : records) {
      EXPECT_EQ(record.call, absl::StrCat("allreduce #", call, " (sum of ", call % 7, " f32)"));
      ++call;
    }
  }
  stop = true;
}

}  // namespace
}  // namespace muster::test
