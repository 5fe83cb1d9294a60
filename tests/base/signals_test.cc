#include "base/signals.h"

#include <csignal>
#include <cstring>

#include <absl/strings/str_cat.h>
#include <gtest/gtest.h>

namespace muster {
namespace {

TEST(SignalName, IsTheSystemsNameOrTheNumber) {
  for (int signal = -1; signal <= SIGRTMAX; ++signal) {
    const char* name = sigabbrev_np(signal);
    EXPECT_EQ(SignalName(signal), name != nullptr && signal > 0 ? absl::StrCat("SIG", name)
                                                                : absl::StrCat("signal ", signal));
  }
}

}  // namespace
}  // namespace muster
