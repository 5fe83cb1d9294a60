#include <array>
#include <csignal>
#include <cstdint>
#include <memory>
#include <string>

#include <absl/strings/str_cat.h>

#include "base/limits.h"
#include "base/log.h"
#include "base/posix.h"
#include "base/status.h"
#include "cli/command.h"
#include "launch/process/signals.h"
#include "muster/torchft.h"
#include "net/address.h"
#include "net/this_host.h"

namespace muster::cli {
namespace {

using Options = torchft::LighthouseServer::Options;

constexpr const char* kFooter = R"(Examples:
  muster lighthouse --min_replicas 2
  muster lighthouse --min_replicas 2 --join_timeout_ms 10000 --allow 10.0.0.0/8

These are the flags of torchft_lighthouse. Start each replica with
TORCHFT_LIGHTHOUSE=http://HOST:29510, and open that address for the status page.
Replicas on other hosts need --allow, whose default is $MUSTER_TORCHFT_ALLOW.
Killing a replica needs the key that `muster dashboard --key` prints.
)";

absl::Status Serve(const Options& options) {
  RaiseOpenFileLimit();
  constexpr std::array kSignals = {SIGINT, SIGTERM};
  MUSTER_ASSIGN_OR_RETURN(auto signals, launch::SignalReader::Open(kSignals));
  MUSTER_ASSIGN_OR_RETURN(const auto server, torchft::LighthouseServer::Start(options));
  if (options.allow.empty() && !GetEnv("MUSTER_TORCHFT_ALLOW") &&
      !IsLoopbackHost(HostPort::Parse(options.bind)->host)) {
    LogWarning("only your own processes on this host may join; --allow names the ranges to admit");
  }
  LogInfo("listening on " + server.address());
  signals.Next(absl::InfiniteFuture());
  return absl::OkStatus();
}

Flag MillisecondsFlag(const std::string& name, const std::string& help, absl::Duration& target) {
  const auto parse = [](absl::string_view text) -> absl::StatusOr<absl::Duration> {
    MUSTER_ASSIGN_OR_RETURN(const std::int64_t count, ParseInteger(text, 0, INT64_MAX));
    return absl::Milliseconds(count);
  };
  return ParsedFlag(name, "MS",
                    absl::StrCat(help, " (default ", absl::ToInt64Milliseconds(target), ")"),
                    target, parse);
}

}  // namespace

Command LighthouseCommand() {
  struct Arguments {
    Options options = {.bind = "[::]:29510", .join_timeout = absl::Seconds(60)};
    absl::Duration tick = absl::Milliseconds(100);
  };
  const auto arguments = std::make_shared<Arguments>();
  Options& options = arguments->options;
  return {
      .name = "lighthouse",
      .summary = "Run a Lighthouse for torchft",
      .footer = kFooter,
      .flags =
          {Required(IntFlag("--min_replicas", "N", "The fewest replicas of a quorum",
                            options.min_replicas, 0, kMaxRanks)),
           TextFlag("--bind", "HOST:PORT", "Port 0 takes a free one (default [::]:29510)",
                    options.bind),
           MillisecondsFlag("--join_timeout_ms", "The wait for replicas that are alive but late",
                            options.join_timeout),
           MillisecondsFlag("--heartbeat_timeout_ms", "Give up on a silent replica after this",
                            options.heartbeat_timeout),
           MillisecondsFlag("--quorum_tick_ms",
                            "Has no effect: a quorum is issued when it is ready", arguments->tick),
           ListFlag("--allow", "CIDR", "Admit replicas from this range", options.allow, ParseText)},
      .run = [arguments] { return ExitStatus(Serve(arguments->options)); }};
}

}  // namespace muster::cli
