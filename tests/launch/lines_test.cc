#include "launch/output/lines.h"

#include <string>

#include <absl/strings/str_cat.h>
#include <gmock/gmock.h>

namespace muster::launch {
namespace {

TEST(LineBufferTest, GivesTheSameLinesWhereverTheStreamIsCut) {
  const std::string text = std::string("one\n\ntwo\r\n\xff") + '\0' + "three\r\nlast";
  for (const bool with_status : {false, true}) {
    for (std::size_t first = 0; first <= text.size(); ++first) {
      for (std::size_t second = first; second <= text.size(); ++second) {
        LineBuffer buffer(with_status);
        std::string lines;
        for (const std::string& part :
             {text.substr(0, first), text.substr(first, second - first), text.substr(second)}) {
          lines += buffer.Add(part).lines;
          ASSERT_TRUE(lines.empty() || lines.ends_with('\n'));
        }
        ASSERT_EQ(lines + buffer.Finish(), text + "\n") << first << " " << second;
      }
    }
  }
}

TEST(LineBufferTest, GivesOutTheNewestStatusAtOnceAndNeverAsALine) {
  LineBuffer buffer(/*with_status=*/true);
  EXPECT_EQ(buffer.Add("step 1\r").status, "step 1");
  EXPECT_EQ(buffer.Add("step 2\rstep 3\rste").status, "step 3");
  EXPECT_EQ(buffer.Add("p 4\r").status, "step 4");
  EXPECT_EQ(buffer.Add("done\n").lines, "done\n");
  EXPECT_EQ(buffer.Add("step 5\r").lines, "");
  EXPECT_EQ(buffer.Finish(), "");
}

TEST(LineBufferTest, GivesOutAProgressBarForAFileEveryTenSeconds) {
  LineBuffer buffer;
  const auto add = [&](absl::string_view bytes, int second) {
    const std::string lines = buffer.Add(bytes).lines;
    return lines + buffer.TakeProgress(absl::FromUnixSeconds(second));
  };
  EXPECT_EQ(add("\r1%", 0), "");
  EXPECT_EQ(add("\r2%", 9), "");
  EXPECT_EQ(add("\r3%", 10), "\r1%\r2%\n");
  EXPECT_EQ(add("\r4%", 19), "");
  EXPECT_EQ(add("\r5%\nslow", 30), "3%\r4%\r5%\n");
  EXPECT_EQ(add(" line\r", 50), "");
  EXPECT_EQ(add("\n", 60), "slow line\r\n");
}

TEST(LineBufferTest, LetsGoOfALineOnlyPastTheBound) {
  LineBuffer buffer;
  EXPECT_EQ(buffer.Add(std::string(kMaxLineBytes, 'x')).lines, "");
  EXPECT_EQ(buffer.Add("x").lines.size(), kMaxLineBytes + 1);
  EXPECT_EQ(buffer.Finish(), "\n");
}

TEST(OutputTailTest, KeepsTheLastTenLines) {
  OutputTail tail;
  for (int i = 0; i < 5000; ++i) tail.Add(absl::StrCat("line ", i, "\r\n\n"));
  ASSERT_EQ(tail.Lines().size(), 10);
  EXPECT_EQ(tail.Lines().front(), "line 4990");
  EXPECT_EQ(tail.Lines().back(), "line 4999");
}

}  // namespace
}  // namespace muster::launch
