#include <poll.h>

#include <cstdlib>
#include <string>
#include <vector>

#include "base/huge_pages.h"
#include "base/random.h"
#include "base/text.h"
#include "base/time.h"
#include "muster/cancellation.h"
#include "support/status.h"

namespace muster {
namespace {

using test::StatusIs;
using testing::HasSubstr;

TEST(DurationTest, ReadsDurationsAsPeopleTypeThem) {
  EXPECT_EQ(*ParseDuration("250ms"), absl::Milliseconds(250));
  EXPECT_EQ(*ParseDuration(" 5 S\r\n"), absl::Seconds(5));
  EXPECT_EQ(*ParseDuration("1h 30m"), absl::Minutes(90));
  EXPECT_EQ(*ParseDuration("0.5s"), absl::Milliseconds(500));
  EXPECT_EQ(*ParseDuration("Never"), absl::InfiniteDuration());
}

TEST(DurationTest, RefusesWhatItWouldHaveToGuess) {
  for (const char* text : {"5", "", "-1s", "5 fortnights", "1,5s"}) {
    EXPECT_THAT(ParseDuration(text),
                StatusIs(absl::StatusCode::kInvalidArgument, HasSubstr(Quoted(text))));
  }
}

TEST(DurationTest, RoundsForPeople) {
  EXPECT_EQ(HumanDuration(absl::Microseconds(420)), "0.4ms");
  EXPECT_EQ(HumanDuration(absl::Microseconds(12600)), "13ms");
  EXPECT_EQ(HumanDuration(absl::Milliseconds(1254)), "1.25s");
  EXPECT_EQ(HumanDuration(absl::Milliseconds(150400)), "2m30s");
}

TEST(DurationTest, PollTimeoutCoversBothInfinities) {
  EXPECT_EQ(PollTimeout(absl::InfiniteFuture()), -1);
  EXPECT_EQ(PollTimeout(absl::InfinitePast()), 0);
}

TEST(TextTest, EscapesWhatWouldControlATerminalAndKeepsTheRest) {
  EXPECT_EQ(Printable("a\nb\x1b[2J"), "a\\x0ab\\x1b[2J");
  EXPECT_EQ(Printable("größe 重み 🙂"), "größe 重み 🙂");
  EXPECT_EQ(Printable("\xc2\x9b\xff\xe0\x80\x8a\xe9"), "\\xc2\\x9b\\xff\\xe0\\x80\\x8a\\xe9");
}

TEST(TextTest, TrimsSpaceAndAByteOrderMark) { EXPECT_EQ(Trim("\xEF\xBB\xBF 7\r\n"), "7"); }

TEST(TextTest, FormatsBytesInBinaryUnits) {
  EXPECT_EQ(HumanBytes(812), "812 B");
  EXPECT_EQ(HumanBytes(4096), "4 KiB");
  EXPECT_EQ(HumanBytes(3U << 19U), "1.5 MiB");
}

TEST(TextTest, FormatsRanksAsBoundedRuns) {
  const auto format = [](const std::vector<int>& numbers) {
    std::vector<ReplicaId> ranks(numbers.size());
    std::ranges::transform(numbers, ranks.begin(), [](int n) { return ReplicaId{n}; });
    return HumanRanks(ranks);
  };
  EXPECT_EQ(format({3}), "rank 3");
  EXPECT_EQ(format({0, 1, 2, 5, 7, 8}), "ranks 0-2, 5, 7, 8");
  EXPECT_EQ(format({0, 2, 4, 6, 8, 10, 12, 14, 16, 18}),
            "ranks 0, 2, 4, 6, 8, 10, 12, 14 and 2 more");
}

TEST(CancellationTest, KeepsTheFirstReasonAndWakesAPoll) {
  ASSERT_OK_AND_ASSIGN(const auto cancellation, Cancellation::Create());
  pollfd watch = {cancellation->fd(), POLLIN, 0};
  EXPECT_EQ(poll(&watch, 1, 0), 0);

  cancellation->Cancel(absl::AbortedError("first"));
  cancellation->Cancel(absl::AbortedError("second"));

  EXPECT_EQ(poll(&watch, 1, 0), 1);
  EXPECT_THAT(cancellation->reason(), StatusIs(absl::StatusCode::kAborted, "first"));
}

// A coordinator's threads may still run while the program exits.
TEST(RandomDeathTest, GoesOnWorkingDuringExit) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto draw_before_and_during_exit = [] {
    std::atexit([] { std::_Exit(RandomToken().size() == 32 ? 7 : 1); });
    RandomId();
    std::exit(0);  // NOLINT(concurrency-mt-unsafe)
  };
  EXPECT_EXIT(draw_before_and_during_exit(), testing::ExitedWithCode(7), "");
}

TEST(HugePagesTest, AStringTakesWhatItHasRoomForWithoutMoving) {
  for (const std::size_t bytes : {0U, 100U, (33U << 20U) + 1}) {
    std::string text = StringWithRoomFor(bytes);
    EXPECT_TRUE(text.empty());
    const void* const start = text.data();
    text.append(bytes, 'x');
    EXPECT_EQ(text.data(), start);
  }
}

TEST(HugePagesTest, AKeptStringServesOnlyASizeThatItFitsAndComesBackEmpty) {
  constexpr std::size_t kBytes = 1 << 20;
  std::string first(kBytes, 'x');
  const void* const start = first.data();
  KeepForReuse(std::move(first));
  for (const std::size_t other : {kBytes / 2, kBytes + 1}) {
    EXPECT_NE(StringWithRoomFor(other).data(), start);
  }
  const std::string second = StringWithRoomFor(kBytes - 1);
  EXPECT_EQ(second.data(), start);
  EXPECT_TRUE(second.empty());
}

}  // namespace
}  // namespace muster
