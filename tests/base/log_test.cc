#include "base/log.h"

#include <cstdlib>
#include <string>

#include <gtest/gtest.h>

#include "support/variable.h"

namespace muster {
namespace {

// The level is read once, so each case takes a new process.
void ExpectLog(const char* setting, const std::string& pattern) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto log = [&] {
    const test::ScopedVariable level("MUSTER_LOG", setting);
    LogDebug("a");
    LogInfo("b");
    LogWarning("c");
    LogError("d\ne");
    std::_Exit(0);
  };
  EXPECT_EXIT(log(), testing::ExitedWithCode(0), "^" + pattern + "$");
}

std::string Line(const std::string& text) {
  return "[0-9]{2}:[0-9]{2}:[0-9]{2}\\.[0-9]{3} muster " + text + "\n";
}

std::string FromWarnings() { return Line("warning: c") + Line(R"(error: d\\x0ae)"); }

TEST(Log, ShowsOneLineForEachMessageFromTheChosenLevelOn) {
  ExpectLog("debug", Line("debug: a") + Line("info: b") + FromWarnings());
  ExpectLog("", Line("info: b") + FromWarnings());
  ExpectLog("Warning", FromWarnings());
  ExpectLog("off", "");
}

TEST(Log, WarnsOfAnUnknownLevelAndUsesTheDefault) {
  ExpectLog("loud",
            Line("warning: MUSTER_LOG is \"loud\"; use debug, info, warning, error or off") +
                Line("info: b") + FromWarnings());
}

}  // namespace
}  // namespace muster
