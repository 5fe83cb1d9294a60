#include "base/log.h"

#include <atomic>
#include <memory>
#include <string>

#include <absl/strings/ascii.h>
#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_color_sinks.h>

#include "base/posix.h"
#include "base/text.h"
#include "muster/logging.h"

namespace muster {
namespace {

spdlog::logger* MakeLogger() {
  // Never freed, because other threads may log while the process exits.
  auto* logger =
      new spdlog::logger("muster", std::make_shared<spdlog::sinks::stderr_color_sink_mt>());
  logger->set_pattern("%H:%M:%S.%e muster %^%l%$: %v");
  const std::string name = absl::AsciiStrToLower(GetEnv("MUSTER_LOG").value_or("info"));
  const spdlog::level::level_enum level = spdlog::level::from_str(name);
  if (level == spdlog::level::off && name != "off") {
    logger->warn("MUSTER_LOG is {}; use debug, info, warning, error or off", Quoted(name));
  } else {
    logger->set_level(level);
  }
  return logger;
}

std::atomic<LogSink> program_sink = nullptr;

void Log(LogLevel severity, spdlog::level::level_enum level, absl::string_view message) {
  if (const LogSink sink = program_sink.load()) return sink(severity, Printable(message));
  static spdlog::logger* const logger = MakeLogger();
  if (logger->should_log(level)) logger->log(level, spdlog::string_view_t(Printable(message)));
}

}  // namespace

void SetLogSink(LogSink sink) { program_sink = sink; }

void LogDebug(absl::string_view message) { Log(LogLevel::kDebug, spdlog::level::debug, message); }
void LogInfo(absl::string_view message) { Log(LogLevel::kInfo, spdlog::level::info, message); }
void LogWarning(absl::string_view message) {
  Log(LogLevel::kWarning, spdlog::level::warn, message);
}
void LogError(absl::string_view message) { Log(LogLevel::kError, spdlog::level::err, message); }

}  // namespace muster
