#include <limits>
#include <string>
#include <vector>

#include "protocol/store/harness.h"
#include "support/status.h"

namespace muster::store {
namespace {

using absl::StatusCode;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr absl::Duration kLong = absl::Hours(1);

Caller Rank(int id, int restarts = 0) { return Harness::Rank(id, restarts); }

auto Fails(StatusCode code, const char* text) {
  return testing::Field(&Reply::status, test::StatusIs(code, HasSubstr(text)));
}

auto Succeeds() { return testing::Field(&Reply::status, absl::OkStatus()); }

std::vector<int> Ids(const Reply& reply) {
  std::vector<int> ids;
  if (!reply.ranks) return ids;
  for (const RankInfo& rank : *reply.ranks) ids.push_back(rank.rank);
  return ids;
}

TEST(MembershipTest, StartUpWaitsForAllAndSaysForWhom) {
  Harness job({.ranks = 4, .registration_timeout = absl::Minutes(1)});
  const CallId first = job.Connect(Rank(2));
  job.Wait(absl::Seconds(59));
  EXPECT_TRUE(job.waiting(first));
  EXPECT_THAT(job.trouble(), ElementsAre("waiting for ranks 0, 1, 3 to connect"));
  EXPECT_EQ(job.machine().summary().waits, job.trouble());

  job.Wait(absl::Seconds(1));
  EXPECT_THAT(job[first], Fails(StatusCode::kDeadlineExceeded, "ranks 0, 1, 3 did not connect"));
}

TEST(MembershipTest, EachOfACrowdThatGivesUpIsToldWhoNeverCame) {
  constexpr int kRanks = 20'000;
  constexpr int kAbsent = 12'345;
  const auto give_up = [&](Harness& job, const Request& request) {
    std::vector<CallId> calls;
    for (int i = 0; i < kRanks; ++i) {
      if (const int id = i * 7 % kRanks; id != kAbsent)
        calls.push_back(job.Call(Rank(id), request));
    }
    for (const CallId call : calls) {
      const MissingRanks missing = job.machine().Withdraw(call).value();
      ASSERT_EQ(missing.count, 1);
      ASSERT_THAT(missing.ranges, ElementsAre(std::pair(kAbsent, kAbsent)));
    }
    EXPECT_EQ(job.machine().summary().pending_calls, 0U);
  };
  Harness job({.ranks = kRanks});
  give_up(job, Register{0, kLong});
  job.ConnectAll();
  give_up(job, Barrier{"b", 0, kLong});
  give_up(job, LiveRanks{});
  give_up(job, Shutdown{});
}

TEST(MembershipTest, ThoseThatGaveUpAreNamedOnceAllOthersHaveCome) {
  Harness job({.ranks = 40});
  std::vector<CallId> calls;
  for (int id = 0; id < 40; id += 2) calls.push_back(job.Connect(Rank(id)));
  const MissingRanks scattered = job.machine().Withdraw(calls[1]).value();
  EXPECT_EQ(scattered.count, 20);
  EXPECT_EQ(scattered.ranges.size(), MissingRanks::kMaxRanges);
  const CallId third = job.Connect(Rank(3));
  const CallId first = job.Connect(Rank(1));
  for (int id = 5; id < 40; id += 2) job.Connect(Rank(id));
  EXPECT_THAT(job.machine().Withdraw(third).value().ranges, ElementsAre(std::pair(2, 2)));
  EXPECT_THAT(job.machine().Withdraw(first).value().ranges, ElementsAre(std::pair(2, 3)));
  EXPECT_THAT(job.machine().Withdraw(calls[0]).value().ranges, ElementsAre(std::pair(1, 3)));
  EXPECT_FALSE(job.machine().Withdraw(first));
}

TEST(MembershipTest, ARestartDuringStartUpRefusesTheOldProcessAlone) {
  Harness job({.ranks = 3});
  const CallId other = job.Connect(Rank(0));
  const CallId old = job.Connect(Rank(1));
  const CallId successor = job.Connect(Rank(1, 1));
  EXPECT_THAT(job[old], Fails(StatusCode::kAlreadyExists, "taken over rank 1"));
  EXPECT_THAT(job[job.Connect(Rank(1))], Fails(StatusCode::kAlreadyExists, "taken over rank 1"));

  job.Connect(Rank(2));
  EXPECT_THAT(job[other], Succeeds());
  EXPECT_THAT(job[successor], Succeeds());
}

TEST(MembershipTest, ADeadProcessDoesNotCountTowardStartUp) {
  Harness job({.ranks = 2});
  EXPECT_TRUE(job.machine().Abandon(job.Connect(Rank(0))));
  EXPECT_TRUE(job.waiting(job.Connect(Rank(1))));
}

TEST(MembershipTest, TheCountComesFromTheFirstRankThatKnowsIt) {
  Harness job({});
  EXPECT_THAT(job[job.Connect(Rank(0))], Fails(StatusCode::kFailedPrecondition, "--nodes"));
  EXPECT_THAT(job.Ask(Rank(0), Register{std::numeric_limits<int>::max(), kLong}),
              Fails(StatusCode::kInvalidArgument, "rank 0 of 2147483647"));
  EXPECT_THAT(job.Ask(Rank(0), Register{1, kLong}), Succeeds());
  EXPECT_THAT(job.Ask(Rank(1), Register{2, kLong}), Fails(StatusCode::kInvalidArgument, "has 1"));
}

TEST(MembershipTest, SilenceFailsTheJobAndEndsEveryWait) {
  Harness job({.ranks = 3});
  job.ConnectAll();
  const CallId poll = job.Call(Rank(0), PollForError{});
  const CallId barrier = job.Call(Rank(0), Barrier{"b", 0, kLong});
  const CallId shutdown = job.Call(Rank(1), Shutdown{});
  job.Wait(Harness::kHeartbeatTimeout / 2);
  job.Call(Rank(0), Heartbeat{});
  job.Call(Rank(1), Heartbeat{});
  job.Wait(Harness::kHeartbeatTimeout / 2);

  EXPECT_THAT(job[poll], Fails(StatusCode::kUnavailable, "rank 2 failed: it sent no heartbeat"));
  EXPECT_THAT(job[barrier], Fails(StatusCode::kInternal, "rank 2 failed"));
  EXPECT_THAT(job[shutdown], Fails(StatusCode::kInternal, "rank 2 failed"));
  EXPECT_THAT(job.Ask(Rank(1), PollForError{}), Fails(StatusCode::kUnavailable, "rank 2"));
  EXPECT_THAT(job.Ask(Rank(0), Barrier{"later", 0, kLong}), Fails(StatusCode::kInternal, "rank 2"));
  EXPECT_THAT(job[job.Connect(Rank(2, 1))], Fails(StatusCode::kAborted, "not recoverable"));
}

TEST(MembershipTest, TheServicesOwnPauseIsNobodysSilence) {
  Harness job({.ranks = 1});
  job.ConnectAll();
  job.Jump(10 * Harness::kHeartbeatTimeout);
  EXPECT_THAT(job.Ask(Rank(0), Heartbeat{}), Succeeds());
}

TEST(MembershipTest, ALostConnectionIsADeathUnlessItsRankIsBackInTime) {
  Harness job({.ranks = 2});
  job.ConnectAll();
  const CallId poll = job.Call(Rank(0), PollForError{});
  job.Lose(Rank(1), absl::Seconds(1));
  job.Connect(Rank(1));
  job.Wait(absl::Seconds(2));
  EXPECT_TRUE(job.waiting(poll));

  job.Lose(Rank(1));
  EXPECT_THAT(job[poll], Fails(StatusCode::kUnavailable, "rank 1 failed: its connection closed"));
}

TEST(MembershipTest, ShutdownWaitsForAllAndThenNothingIsAFailure) {
  Harness job({.ranks = 2});
  job.ConnectAll();
  const CallId poll = job.Call(Rank(0), PollForError{});
  const CallId first = job.Call(Rank(0), Shutdown{});
  EXPECT_TRUE(job.waiting(first));
  EXPECT_THAT(job.Ask(Rank(1), Shutdown{}), Succeeds());
  EXPECT_THAT(job[first], Succeeds());
  EXPECT_EQ(job[poll].status.code(), StatusCode::kCancelled);

  job.Lose(Rank(1));
  job.Wait(kLong);
  EXPECT_OK(job.machine().summary().failure);
  EXPECT_EQ(job.machine().wake_at(), absl::InfiniteFuture());
}

TEST(MembershipTest, AShutdownThatTimesOutNamesWhoNeverCalled) {
  Harness job({.ranks = 3, .shutdown_timeout = absl::Seconds(5)});
  job.ConnectAll();
  const CallId call = job.Call(Rank(1), Shutdown{});
  job.Wait(absl::Seconds(5));
  EXPECT_THAT(job[call], Fails(StatusCode::kInternal, "ranks 0, 2 did not shut down"));
}

TEST(MembershipTest, AReplacedIncarnationIsFencedAndItsEndIsNobodysDeath) {
  Harness job({.ranks = 2, .recoverable = true});
  job.ConnectAll();
  const CallId arrival = job.Call(Rank(1), Barrier{"b", 0, kLong});
  EXPECT_THAT(job[job.Connect(Rank(1, 1))], Succeeds());

  EXPECT_THAT(job[arrival], Fails(StatusCode::kInternal, "rank 1 was restarted"));
  EXPECT_TRUE(job.waiting(job.Call(Rank(0), Barrier{"b", 0, kLong})));
  EXPECT_THAT(job.Ask({.incarnation = Rank(1).incarnation}, Set{{{"k", Text("v")}}}),
              Fails(StatusCode::kAborted, "taken over"));
  job.Lose(Rank(1));
  EXPECT_THAT(job.Ask(Rank(1, 1), Barrier{"b", 0, kLong}), Succeeds());
}

TEST(MembershipTest, AWatchEndsWithTheNextChange) {
  Harness job({.ranks = 2, .recoverable = true});
  job.ConnectAll();
  const Reply now = job.Ask(Rank(0), Watch{-1});
  const CallId watch = job.Call(Rank(0), Watch{now.number});
  job.Call(Rank(1), Heartbeat{});
  EXPECT_TRUE(job.waiting(watch));

  job.Lose(Rank(1));
  ASSERT_THAT(Ids(job[watch]), ElementsAre(0, 1));
  EXPECT_GT(job[watch].number, now.number);
  EXPECT_EQ(job[watch].ranks->back().state, RankState::kFailed);
}

TEST(LiveRanksTest, ADeathCompletesTheQueryAlikeForAll) {
  Harness job({.ranks = 3, .recoverable = true});
  job.ConnectAll();
  const CallId a = job.Call(Rank(0), LiveRanks{});
  const CallId b = job.Call(Rank(2), LiveRanks{{2, 1, 0, 99}});
  EXPECT_TRUE(job.waiting(a));
  job.Lose(Rank(1));
  EXPECT_THAT(Ids(job[a]), ElementsAre(0, 2));
  EXPECT_THAT(Ids(job[b]), ElementsAre(0, 2));
  EXPECT_THAT(job.Ask(Rank(0), LiveRanks{{99}}), Fails(StatusCode::kInvalidArgument, "not in it"));
}

TEST(BarrierTest, ATimeoutListsWhoIsMissingAndReachesTheLatecomer) {
  Harness job({.ranks = 4});
  job.ConnectAll();
  const CallId call = job.Call(Rank(1), Barrier{"b", 0, absl::Seconds(1), {3, 1, 0}});
  job.Wait(absl::Seconds(1));
  const auto timed_out =
      Fails(StatusCode::kDeadlineExceeded, "ranks 0, 3 did not reach barrier \"b\"");
  EXPECT_THAT(job[call], timed_out);
  EXPECT_THAT(job.Ask(Rank(0), Barrier{"b", 0, kLong, {0, 1, 3}}), timed_out);
}

TEST(BarrierTest, AMembersWrongListFailsTheRoundButAStraysDoesNot) {
  Harness job({.ranks = 3});
  job.ConnectAll();
  const CallId call = job.Call(Rank(0), Barrier{"b", 0, kLong, {0, 1}});
  EXPECT_THAT(job.Ask(Rank(2), Barrier{"b", 0, kLong}),
              Fails(StatusCode::kInvalidArgument, "rank 2 named"));
  EXPECT_TRUE(job.waiting(call));
  job.Call(Rank(1), Barrier{"b", 0, kLong});
  EXPECT_THAT(job[call],
              Fails(StatusCode::kInvalidArgument, "is for ranks 0, 1, but rank 1 named"));
}

TEST(BarrierTest, ARestartedXlaClientJoinsTheOpenRound) {
  Harness job({.ranks = 2, .recoverable = true});
  job.ConnectAll();
  for (const int counter : {0, 1}) {
    for (const int id : {0, 1}) job.Call(Rank(id), Barrier{"b", counter, kLong});
  }
  const CallId survivor = job.Call(Rank(0), Barrier{"b", 2, kLong});
  job.Connect(Rank(1, 1));
  EXPECT_EQ(job.Ask(Rank(1, 1), Barrier{"b", 0, kLong}).number, 2);
  EXPECT_THAT(job[survivor], Succeeds());
}

TEST(BarrierTest, ALatecomerIsToldHowEachRoundEndedAndNeverOfAFalseSuccess) {
  for (const bool recoverable : {false, true}) {
    Harness job({.ranks = 2, .recoverable = recoverable});
    job.ConnectAll();
    const auto round = [](int counter) {
      return Barrier{"b", counter, absl::Seconds(1), {}, /*replay=*/true};
    };
    for (int counter = 0; counter < 20; ++counter) {
      job.Call(Rank(0), round(counter));
      job.Wait(absl::Seconds(1));
    }
    EXPECT_THAT(job.Ask(Rank(1), round(3)), Fails(StatusCode::kInternal, "forgotten"));
    EXPECT_THAT(job.Ask(Rank(1), round(4)),
                Fails(StatusCode::kDeadlineExceeded, "rank 1 did not reach"));
  }
}

TEST(BarrierTest, AStraysCallUsesUpNoRound) {
  Harness job({.ranks = 2});
  job.ConnectAll();
  EXPECT_EQ(job.Ask(Rank(1), Barrier{"b", 0, kLong, {0}, /*replay=*/true}).number, -1);
  job.Call(Rank(0), Barrier{"b", 0, kLong, {}, /*replay=*/true});
  EXPECT_THAT(job.Ask(Rank(1), Barrier{"b", 0, kLong, {}, /*replay=*/true}), Succeeds());
}

TEST(BarrierTest, NobodyWaitsForARankThatIsShuttingDown) {
  Harness job({.ranks = 2});
  job.ConnectAll();
  const CallId before = job.Call(Rank(0), Barrier{"before", 0, kLong});
  job.Call(Rank(1), Shutdown{.last_call = true});
  const auto names_it = Fails(StatusCode::kInternal, "rank 1 is shutting down");
  EXPECT_THAT(job[before], names_it);
  EXPECT_THAT(job.Ask(Rank(0), Barrier{"after", 0, kLong}), names_it);
  EXPECT_THAT(job.Ask(Rank(0), Shutdown{}), Succeeds());
}

TEST(MembershipTest, AnotherJobsProcessIsRefusedDuringTheJobAndAfterIt) {
  Harness job({.ranks = 1});
  job.ConnectAll();
  const Register stray = {.heartbeat_timeout = kLong, .proves_death = false};
  EXPECT_THAT(job.Ask(Rank(0, 1), stray), Fails(StatusCode::kAborted, "has a rank 0 already"));
  EXPECT_THAT(job.Ask(Rank(0), Shutdown{}), Succeeds());
  EXPECT_THAT(job.Ask(Rank(0, 1), stray), Fails(StatusCode::kFailedPrecondition, "has shut down"));
}

TEST(MembershipTest, ARankThatWasGivenUpOnWritesNothing) {
  Harness job({.ranks = 2, .recoverable = true});
  job.ConnectAll();
  job.Lose(Rank(1));
  for (const Request& write :
       std::vector<Request>{Set{{{"k", Text("v")}}}, Add{"k", 1},
                            CompareAndSet{"k", nullptr, Text("v")}, Delete{"k"}}) {
    EXPECT_THAT(job.Ask(Rank(1), write), Fails(StatusCode::kAborted, "rank 1 failed"));
  }
  EXPECT_EQ(job.machine().summary().keys, 0U);
}

TEST(BarrierTest, FinishedOnesAreFreedAndTheirNamesStillWork) {
  Harness job({.ranks = 1});
  job.ConnectAll();
  for (std::size_t i = 0; i < 2 * Barriers::kMaxCount; ++i)
    job.Call(Rank(0), Barrier{std::to_string(i)});
  EXPECT_EQ(job.machine().summary().barriers, Barriers::kMaxCount);
  EXPECT_EQ(job.machine().summary().pending_calls, 0U);
  EXPECT_THAT(job.Ask(Rank(0), Barrier{"0", 1}), Succeeds());
}

TEST(StoreTest, LimitsRefuseTheWholeCallAndAreNamed) {
  Harness job({.max_store_bytes = 4096});
  const Entry small = {"small", Text("v")};
  EXPECT_THAT(job.Ask({}, Set{{small, {std::string(kMaxKeyBytes + 1, 'k'), Text("")}}}),
              Fails(StatusCode::kResourceExhausted, "limit of 64 KiB"));
  EXPECT_THAT(job.Ask({}, Set{{small, {"big", Text(std::string(4096, 'v'))}}}),
              Fails(StatusCode::kResourceExhausted, "limit of 4 KiB"));
  EXPECT_THAT(job.Ask({}, Get{{std::string(4096, 'k')}}),
              Fails(StatusCode::kResourceExhausted, "4 KiB"));
  EXPECT_EQ(job.machine().summary().store_bytes, 0U);
}

TEST(StoreTest, CountersHaveAll64BitsAndNeverWrap) {
  Harness job({});
  constexpr std::int64_t kMost = std::numeric_limits<std::int64_t>::max();
  job.Call({}, Add{"n", kMost - 1});
  EXPECT_EQ(job.Ask({}, Add{"n", 1}).number, kMost);
  EXPECT_THAT(job.Ask({}, Add{"n", 1}), Fails(StatusCode::kFailedPrecondition, "overflow"));
}

TEST(StoreTest, AGetThatTimesOutNamesTheMissingKey) {
  Harness job({});
  job.Call({}, Set{{{"here", Text("")}}});
  const CallId call = job.Call({}, Get{{"here", "absent"}, true, absl::Seconds(2)});
  job.Wait(absl::Seconds(2));
  EXPECT_THAT(job[call], Fails(StatusCode::kDeadlineExceeded, "\"absent\" within 2s"));
}

}  // namespace
}  // namespace muster::store
