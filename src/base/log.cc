#include "base/log.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <ctime>
#include <string>

#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/time/clock.h>
#include <absl/time/time.h>

#include "base/posix.h"
#include "base/text.h"
#include "muster/logging.h"

namespace muster {
namespace {

// In the order of LogLevel.
constexpr std::array<absl::string_view, 5> kLevelNames = {"debug", "info", "warning", "error",
                                                          "off"};

// One write for each line keeps those of other threads and processes out of it.
void WriteLine(LogLevel level, absl::string_view line) {
  const timespec now = absl::ToTimespec(absl::Now());
  std::tm local = {};
  localtime_r(&now.tv_sec, &local);
  const std::string text = absl::StrFormat("%02d:%02d:%02d.%03d muster %s: %s\n", local.tm_hour,
                                           local.tm_min, local.tm_sec, now.tv_nsec / 1'000'000,
                                           kLevelNames[static_cast<std::size_t>(level)], line);
  std::fputs(text.c_str(), stderr);
}

LogLevel LeastLevelShown() {
  const std::string name = absl::AsciiStrToLower(GetEnv("MUSTER_LOG").value_or("info"));
  const auto* const found = std::ranges::find(kLevelNames, name);
  if (found != kLevelNames.end()) return static_cast<LogLevel>(found - kLevelNames.begin());
  WriteLine(LogLevel::kWarning, absl::StrCat("MUSTER_LOG is ", Quoted(name),
                                             "; use debug, info, warning, error or off"));
  return LogLevel::kInfo;
}

std::atomic<LogSink> program_sink = nullptr;

void Log(LogLevel level, absl::string_view message) {
  if (const LogSink sink = program_sink.load()) return sink(level, Printable(message));
  static const LogLevel least = LeastLevelShown();
  if (level >= least) WriteLine(level, Printable(message));
}

}  // namespace

void SetLogSink(LogSink sink) { program_sink = sink; }

void LogDebug(absl::string_view message) { Log(LogLevel::kDebug, message); }
void LogInfo(absl::string_view message) { Log(LogLevel::kInfo, message); }
void LogWarning(absl::string_view message) { Log(LogLevel::kWarning, message); }
void LogError(absl::string_view message) { Log(LogLevel::kError, message); }

}  // namespace muster
