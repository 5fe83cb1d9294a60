#include "support/process.h"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstddef>
#include <functional>
#include <future>
#include <optional>
#include <random>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <gmock/gmock.h>

#include "collective/transport/shared_heap.h"
#include "muster/shared_array.h"
#include "support/status.h"
#include "support/wait.h"
#include "trial.h"
#include "world.h"

namespace muster::test {
namespace {

using absl::StatusCode;
using testing::Each;
using testing::HasSubstr;

// One rank is a process, and the others are threads.
class PeerProcessTest : public testing::TestWithParam<Links> {
 protected:
  // With no trial, the victim passes a barrier and exits.
  void Start(std::optional<Trial> trial, int size = 4, int victim = 3,
             Algorithm algorithm = Algorithm::kAuto) {
    world_.emplace(size, GetParam());
    victim_rank_ = victim;
    const std::string mode =
        trial ? absl::StrJoin({static_cast<int>(trial->operation), static_cast<int>(trial->count),
                               trial->root, static_cast<int>(algorithm),
                               static_cast<int>(trial->type), static_cast<int>(trial->quantized),
                               static_cast<int>(trial->memory), static_cast<int>(trial->order)},
                              ",")
              : mode_without_trial_;
    std::vector<std::string> command = {COLLECTIVE_RANK_PATH, mode,
                                        absl::StrCat(static_cast<int>(GetParam())),
                                        absl::StrCat(victim)};
    for (int rank = 0; rank < size; ++rank) command.push_back(world_->address(rank));
    victim_.emplace(command);
    address_ = victim_->AwaitOut("127.0.0.1").value();
    ASSERT_ALL_OK(OnSurvivors([&](int rank) {
      world_->options(rank).addresses[victim] = address_;
      world_->options(rank).algorithm = algorithm;
      return world_->Connect(rank);
    }));
    ASSERT_TRUE(victim_->AwaitOut("connected"));
    if (trial) call_ = Prepare(*trial, size);
  }

  std::vector<absl::Status> OnSurvivors(const std::function<absl::Status(int)>& body) {
    return OnThreads(world_->size() - 1, [&](int i) { return body(i < victim_rank_ ? i : i + 1); });
  }

  // Signals the victim once the others have made that many calls each, and so in the middle of a
  // later one. Returns how that ends for the others.
  std::vector<absl::Status> SignalAfter(int calls, int signal) {
    std::atomic<int> made = 0;
    auto survivors = std::async(std::launch::async, [&] {
      return OnSurvivors([&](int rank) {
        while (true) {
          MUSTER_RETURN_IF_ERROR(call_(survivor(rank)));
          ++made;
        }
      });
    });
    EXPECT_TRUE(Eventually([&] { return made >= calls * (world_->size() - 1); }));
    victim_->Signal(signal);
    return survivors.get();
  }

  Communicator& survivor(int rank) { return world_->communicator(rank); }

  std::optional<World> world_;
  std::optional<Process> victim_;
  std::string mode_without_trial_ = "barrier";
  int victim_rank_ = 0;
  std::string address_;
  std::function<absl::Status(Communicator&)> call_;
};
INSTANTIATE_TEST_SUITE_P(, PeerProcessTest, AllLinks(), LinksName);

// The timeout is longer than the test's own, so only seeing the death can end these calls.
TEST_P(PeerProcessTest, EveryRankSeesAKillAtARandomPointOfAnyCallAndBlamesTheDeadRank) {
  std::mt19937 random(static_cast<unsigned>(GetParam()));
  const auto below = [&random](int end) { return static_cast<int>(random() % end); };
  for (const int size : {4, 4, 11}) {
    for (const Operation operation : kOperations) {
      const Trial trial = {.operation = operation,
                           .count = below(2) == 0 ? 30UL : 400'000UL / size,
                           .root = below(size - 1)};
      const Algorithm algorithm = kAlgorithms[below(kAlgorithms.size())];
      SCOPED_TRACE(absl::StrCat(trial.ToString(), " by ", NameOf(algorithm), " among ", size));
      Start(trial, size, below(size), algorithm);
      // With no call made, links are still being opened.
      const std::vector<absl::Status> errors = SignalAfter(below(3), SIGKILL);
      EXPECT_THAT(errors, Each(StatusIs(StatusCode::kUnavailable, HasSubstr(address_))));
      EXPECT_THAT(errors, Each(Blames(victim_rank_)));
    }
  }
}

TEST_P(PeerProcessTest, EveryRankSeesAKillInEachKindOfAllreduce) {
  std::mt19937 random(static_cast<unsigned>(GetParam()));
  const auto kill_during = [&](const Trial& trial, int size, Algorithm algorithm) {
    SCOPED_TRACE(absl::StrCat(NameOf(algorithm), " among ", size));
    Start(trial, size, static_cast<int>(random() % size), algorithm);
    EXPECT_THAT(SignalAfter(1, SIGKILL), Each(Blames(victim_rank_)));
    EXPECT_EQ(survivor((victim_rank_ + 1) % size).RecentCalls().back().algorithm, algorithm);
  };
  for (const int size : {5, 11}) {
    for (const Algorithm algorithm : kAlgorithms) {
      if (algorithm == Algorithm::kPerHost && GetParam() != Links::kMixed) continue;
      kill_during({.count = 4'000, .type = DataType::kInt32}, size, algorithm);
    }
    kill_during({.count = 200'000, .quantized = true}, size, Algorithm::kScatter);
    for (const Algorithm algorithm : {Algorithm::kLogScatter, Algorithm::kHalving}) {
      kill_during({.count = 50'000, .order = ReduceOrder::kFast, .quantized = true}, size,
                  algorithm);
    }
  }
}

class SharedArrayProcessTest : public PeerProcessTest {};
INSTANTIATE_TEST_SUITE_P(, SharedArrayProcessTest, testing::Values(Links::kShm), LinksName);

TEST_P(SharedArrayProcessTest, EveryRankSeesAKill) {
  for (const int size : {2, 3, 5}) {
    for (const Memory memory : {Memory::kShared, Memory::kSharedOrPart, Memory::kAny}) {
      Start(Trial{.count = 100'000, .memory = memory}, size, size / 2);
      EXPECT_THAT(SignalAfter(size, SIGKILL), Each(Blames(victim_rank_)));
    }
  }
}

// The victim writes the second half of the survivor's array from its start to its end, and the
// survivor leaves that half alone. So the test can see how far the victim has got.
TEST_P(SharedArrayProcessTest, ARankFrozenInMidWriteTouchesNothingLaterAndFailsItself) {
  mode_without_trial_ = "ones";
  const auto array = SharedArray<float>::Create(kLongSharedCount).value();
  PeerHeap first_pages;
  first_pages.set_file(UniqueFd(dup(HeapFile().get())));
  ASSERT_TRUE(Eventually([&] {
    Start(std::nullopt, 2, 1);
    std::ranges::fill(array, 1);
    const std::span<const std::byte> bytes = std::as_bytes(std::span(array));
    const volatile float* const seen =
        reinterpret_cast<float*>(first_pages.Map(FindInHeap(bytes)->offset, bytes.size()).value());
    Pending call([&] { return survivor(0).Allreduce(array); });
    while (seen[kLongSharedCount / 2] == 1) std::this_thread::yield();
    victim_->Signal(SIGSTOP);
    siginfo_t stopped = {};
    waitid(P_PID, victim_->pid(), &stopped, WSTOPPED | WNOWAIT);
    const bool in_mid_write = seen[kLongSharedCount - 1] == 1;
    if (in_mid_write) call.AwaitSleep();
    survivor(0).Abort(absl::AbortedError("it took too long"));
    return !call.Get().ok() && in_mid_write;
  }));
  std::ranges::fill(array, 7);
  victim_->Signal(SIGCONT);
  EXPECT_EQ(victim_->Wait(), 1) << "it has the survivor's last frame, but must not trust its sums";
  EXPECT_EQ(std::ranges::count(array, 7), kLongSharedCount);
}

TEST_P(SharedArrayProcessTest, AStoppedRankIsNamedByEveryRanksTimeout) {
  Start(Trial{.count = 300'000, .memory = Memory::kShared});
  ASSERT_ALL_OK(OnSurvivors([this](int rank) { return call_(survivor(rank)); }));
  for (int rank = 0; rank < victim_rank_; ++rank) survivor(rank).set_timeout(absl::Seconds(1));
  const std::vector<absl::Status> errors = SignalAfter(2, SIGSTOP);
  EXPECT_THAT(errors, Each(StatusIs(StatusCode::kDeadlineExceeded, HasSubstr(address_))));
  victim_->Signal(SIGCONT);
  EXPECT_EQ(victim_->Wait(), 1);
}

TEST_P(PeerProcessTest, AKillIsSeenByARankThatIsWaitingForSomeoneElse) {
  Start(std::nullopt);
  Pending first([this] { return survivor(0).Barrier(); });
  first.AwaitSleep();
  ASSERT_TRUE(Eventually([this] { return IsAsleep(victim_->pid()); }));
  victim_->Signal(SIGKILL);
  EXPECT_THAT(first.Get(), Blames(victim_rank_));
}

TEST_P(PeerProcessTest, AStoppedRankIsNamedByEveryRanksTimeout) {
  Start(Trial{.count = 300'000});
  // The victim may take longer than the timeout to draw its values.
  ASSERT_ALL_OK(OnSurvivors([this](int rank) { return call_(survivor(rank)); }));
  for (int rank = 0; rank < victim_rank_; ++rank) survivor(rank).set_timeout(absl::Seconds(1));
  const std::vector<absl::Status> errors = SignalAfter(2, SIGSTOP);
  EXPECT_THAT(errors, Each(StatusIs(StatusCode::kDeadlineExceeded, HasSubstr(address_))));
  EXPECT_THAT(errors, Each(Blames(victim_rank_)));

  victim_->Signal(SIGCONT);
  EXPECT_EQ(victim_->Wait(), 1) << "it should fail too, and not by SIGPIPE";
}

TEST_P(PeerProcessTest, AStoppedRankIsNamedInAHalving) {
  Start(Trial{.count = 100'000, .type = DataType::kInt32}, 6, 5, Algorithm::kHalving);
  ASSERT_ALL_OK(OnSurvivors([this](int rank) { return call_(survivor(rank)); }));
  for (int rank = 0; rank < victim_rank_; ++rank) survivor(rank).set_timeout(absl::Seconds(1));
  EXPECT_THAT(SignalAfter(2, SIGSTOP), Each(Blames(victim_rank_)));
}

TEST_P(PeerProcessTest, ARankThatExitsWithStatusZeroCompletesItsCallAndFailsTheNext) {
  Start(std::nullopt);
  const auto barrier = [this](int rank) { return survivor(rank).Barrier(); };
  EXPECT_ALL_OK(OnSurvivors(barrier));
  EXPECT_EQ(victim_->Wait(), 0);
  EXPECT_THAT(OnSurvivors(barrier), Each(Blames(victim_rank_)));
}

}  // namespace
}  // namespace muster::test
