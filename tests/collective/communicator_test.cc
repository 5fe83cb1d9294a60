#include "muster/communicator.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <absl/strings/str_cat.h>
#include <absl/time/clock.h>
#include <gmock/gmock.h>

#include "collective/algorithms/cost_model.h"
#include "support/status.h"
#include "support/temp_dir.h"
#include "support/wait.h"
#include "world.h"

namespace muster::test {
namespace {

using absl::StatusCode;
using testing::AllOf;
using testing::Each;
using testing::HasSubstr;

// Far more than a link holds, so that a failure finds frames half sent.
constexpr std::size_t kLarge = 4'000'000;

class CommunicatorTest : public testing::TestWithParam<Links> {};
INSTANTIATE_TEST_SUITE_P(, CommunicatorTest, AllLinks(), LinksName);

TEST_P(CommunicatorTest, AllgatherReturnsEveryRanksBytesWhateverTheirLengths) {
  const std::size_t piece = Tuning::For(6, LinkKindOf(GetParam())).piece_bytes;
  std::vector<std::vector<std::byte>> parts;
  for (const std::size_t length : {piece + 1, 0UL, (11 * piece) + 7, 1UL, piece, piece - 1}) {
    std::vector<std::byte>& part = parts.emplace_back(length);
    for (std::size_t i = 0; i < length; ++i) part[i] = static_cast<std::byte>((length + i) % 251);
  }
  World world = Connected(6, GetParam());
  EXPECT_ALL_OK(world.Run([&parts](Communicator& comm) {
    MUSTER_ASSIGN_OR_RETURN(const auto gathered, comm.AllgatherBytes(parts[comm.rank()]));
    EXPECT_TRUE(gathered == parts);
    return comm.Barrier();
  }));
}

TEST_P(CommunicatorTest, NoRankPassesABarrierBeforeAllHaveReachedIt) {
  World world = Connected(4, GetParam());
  std::atomic<int> arrivals = 0;
  EXPECT_ALL_OK(world.Run([&arrivals](Communicator& comm) {
    for (int round = 1; round <= 300; ++round) {
      ++arrivals;
      MUSTER_RETURN_IF_ERROR(comm.Barrier());
      EXPECT_GE(arrivals, 4 * round);
    }
    return absl::OkStatus();
  }));
}

TEST_P(CommunicatorTest, AnEmptyBufferIsValidAndItsCallIsStillCompared) {
  World world = Connected(3, GetParam());
  EXPECT_ALL_OK(world.Run([](Communicator& comm) { return SumOnes(comm, 0); }));
  EXPECT_THAT(world.Run([](Communicator& comm) {
    return comm.rank() == 2 ? comm.Allreduce(std::span<double>()) : SumOnes(comm, 0);
  }),
              Each(OutOfStep("0 f32", "0 f64")));
}

TEST_P(CommunicatorTest, RanksThatDisagreeOnALengthAreAllShownBothCalls) {
  using Lengths = std::pair<std::size_t, std::size_t>;
  for (const Lengths& lengths :
       {Lengths(409'600, 409'598), Lengths(1, 2), Lengths(0, 1), Lengths(3, kLarge)}) {
    World world = Connected(4, GetParam());
    EXPECT_THAT(world.Run([&lengths](Communicator& comm) {
      return SumOnes(comm, comm.rank() == 0 ? lengths.first : lengths.second);
    }),
                Each(OutOfStep(absl::StrCat("allreduce #1 (sum of ", lengths.first, " f32)"),
                               absl::StrCat("allreduce #1 (sum of ", lengths.second, " f32)"))));
  }
}

TEST_P(CommunicatorTest, RanksThatDisagreeOnTheOperationOrTypeAreAllShownBothCalls) {
  const auto against_a_sum = [](const std::function<absl::Status(Communicator&)>& odd_call) {
    return Connected(3, GetParam()).Run([&odd_call](Communicator& comm) {
      return comm.rank() == 1 ? odd_call(comm) : comm.Allreduce(std::vector<double>(1));
    });
  };
  EXPECT_THAT(against_a_sum([](Communicator& comm) { return comm.Barrier(); }),
              Each(OutOfStep("sum of 1 f64", "barrier #1")));
  EXPECT_THAT(against_a_sum([](Communicator& comm) { return comm.AllgatherBytes({}).status(); }),
              Each(OutOfStep("sum of 1 f64", "allgather #1")));
  EXPECT_THAT(against_a_sum([](Communicator& comm) {
                return comm.Allreduce(std::vector<double>(1), ReduceOp::kMax);
              }),
              Each(OutOfStep("sum of 1 f64", "max of 1 f64")));
  EXPECT_THAT(against_a_sum(
                  [](Communicator& comm) { return comm.Allreduce(std::vector<std::int64_t>(1)); }),
              Each(OutOfStep("sum of 1 f64", "sum of 1 i64")));
}

TEST_P(CommunicatorTest, ATimeoutCanBeChangedAndLeadsEveryRankToTheAbsentOne) {
  World world(4, GetParam());
  for (int rank = 0; rank < 4; ++rank) world.options(rank).rank_names = {10, 7, 30, 41};
  ASSERT_ALL_OK(world.Connect());
  ASSERT_ALL_OK(world.Run([](Communicator& comm) { return comm.Barrier(); }));

  // Only rank 0 times out. The others hear of it.
  Pending second([&world] { return SumOnes(world.communicator(1), 10); });
  Pending third([&world] { return SumOnes(world.communicator(2), 10); });
  second.AwaitSleep();
  third.AwaitSleep();
  world.communicator(0).set_timeout(absl::Milliseconds(50));
  const std::array errors = {SumOnes(world.communicator(0), 10), second.Get(), third.Get()};

  EXPECT_THAT(errors, Each(StatusIs(StatusCode::kDeadlineExceeded,
                                    AllOf(HasSubstr("allreduce #2"), HasSubstr("50ms"),
                                          HasSubstr("rank 41 (" + world.address(3) + ")")))));
  EXPECT_THAT(errors, Each(Blames(41)));
}

TEST_P(CommunicatorTest, TheFirstFailureSticksAndFailsEveryOtherRankAtOnce) {
  World world = Connected(4, GetParam());
  const absl::Status refusal = world.communicator(2).Allreduce(std::array<bool, 3>());
  EXPECT_THAT(refusal, StatusIs(StatusCode::kInvalidArgument, HasSubstr("must be a number's")));

  std::vector<absl::Status> errors =
      world.Run([](Communicator& comm) { return SumOnes(comm, kLarge); });
  EXPECT_EQ(world.Run([](Communicator& comm) { return comm.Barrier(); }), errors);
  EXPECT_EQ(errors[2], refusal);
  errors.erase(errors.begin() + 2);
  EXPECT_THAT(errors, Each(StatusIs(StatusCode::kUnavailable, HasSubstr("must be a number's"))));
  EXPECT_THAT(errors, Each(Blames(2)));
}

TEST_P(CommunicatorTest, NothingTouchesTheBufferOfACallThatHasFailed) {
  World world = Connected(2, GetParam());
  std::vector<float> values(kLarge, 1);
  world.communicator(0).set_timeout(absl::Milliseconds(1));
  ASSERT_FALSE(world.communicator(0).Allreduce(values).ok());
  std::ranges::fill(values, 7);

  EXPECT_FALSE(SumOnes(world.communicator(1), kLarge).ok());
  EXPECT_FALSE(world.communicator(0).Barrier().ok());
  world.Destroy(0);
  EXPECT_EQ(std::ranges::count(values, 7), kLarge);
}

TEST_P(CommunicatorTest, AnAbortWakesItsOwnRankAndIsBlamedByTheOthers) {
  World world = Connected(3, GetParam());
  Pending aborted([&world] { return SumOnes(world.communicator(0), kLarge); });
  Pending other([&world] { return SumOnes(world.communicator(1), kLarge); });
  aborted.AwaitSleep();
  other.AwaitSleep();

  world.communicator(0).Abort(absl::AbortedError("enough"));

  EXPECT_EQ(aborted.Get(), absl::AbortedError("enough"));
  EXPECT_THAT((std::array{other.Get(), world.communicator(2).Barrier()}), Each(Blames(0)));
}

TEST_P(CommunicatorTest, AnAbortBetweenCallsFailsThePeersWithoutAnotherCall) {
  World world = Connected(2, GetParam());
  world.communicator(0).Abort(absl::AbortedError("line one\nline two"));
  EXPECT_THAT(world.communicator(1).Barrier(),
              StatusIs(StatusCode::kUnavailable, HasSubstr("rank 0 gave up: line one\\x0aline")));
}

TEST_P(CommunicatorTest, ACancellationWakesASleepingRank) {
  World world(2, GetParam());
  ASSERT_OK_AND_ASSIGN(world.options(0).cancellation, Cancellation::Create());
  ASSERT_ALL_OK(world.Connect());
  Pending call([&world] { return world.communicator(0).Barrier(); });
  call.AwaitSleep();
  world.options(0).cancellation->Cancel(absl::CancelledError("stop"));
  EXPECT_EQ(call.Get(), absl::CancelledError("stop"));
}

TEST_P(CommunicatorTest, AWaitingRankDoesNotRunUntilItsPeerArrives) {
  World world = Connected(2, GetParam());
  Pending call([&world] { return SumOnes(world.communicator(0), kLarge); });
  // This file counts the thread's context switches.
  const pid_t thread = call.AwaitSleep();
  const std::string counters = absl::StrCat("/proc/", thread, "/status");
  const auto switches = [&counters] {
    const std::string text = ReadFile(counters);
    return text.substr(text.find("voluntary_ctxt_switches"));
  };
  EXPECT_TRUE(Eventually([&] {
    const std::string before = switches();
    absl::SleepFor(absl::Milliseconds(100));
    return IsAsleep(thread) && switches() == before;
  }));
  EXPECT_OK(SumOnes(world.communicator(1), kLarge));
  EXPECT_OK(call.Get());
}

TEST_P(CommunicatorTest, NoWakeUpIsLostWhenRanksArriveJustAsOthersFallAsleep) {
  World world = Connected(3, GetParam());
  EXPECT_ALL_OK(world.Run([](Communicator& comm) {
    for (int call = 0; call < 600; ++call) {
      if (call % 3 == comm.rank()) absl::SleepFor(absl::Microseconds(call / 2));
      MUSTER_RETURN_IF_ERROR(SumOnes(comm, call % 50 == 0 ? 300'000 : 5));
    }
    return absl::OkStatus();
  }));
}

TEST_P(CommunicatorTest, ARankThatLeavesRightAfterACallDoesNotFailItForThePeers) {
  World world(4, GetParam());
  EXPECT_ALL_OK(OnThreads(4, [&world](int rank) {
    for (std::size_t round = 0; round < 40; ++round) {
      world.options(rank).generation = round;
      MUSTER_RETURN_IF_ERROR(world.Connect(rank));
      if (round % 4 != 0) {
        MUSTER_RETURN_IF_ERROR(SumOnes(world.communicator(rank), round % 4 == 1 ? 500'000 : 9));
      }
      world.Destroy(rank);
    }
    return absl::OkStatus();
  }));
}

TEST_P(CommunicatorTest, ARankThatLeavesInsteadOfCallingFailsTheOthersAtOnce) {
  World world = Connected(4, GetParam());
  world.Destroy(3);
  const std::vector<absl::Status> errors =
      OnThreads(3, [&world](int rank) { return SumOnes(world.communicator(rank), kLarge); });
  EXPECT_THAT(errors, Each(StatusIs(StatusCode::kUnavailable, HasSubstr("without making this"))));
  EXPECT_THAT(errors, Each(Blames(3)));
}

}  // namespace
}  // namespace muster::test
