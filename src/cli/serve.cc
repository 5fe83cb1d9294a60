#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <memory>
#include <string>
#include <utility>

#include <absl/strings/str_cat.h>
#include <absl/time/clock.h>

#include "base/log.h"
#include "base/posix.h"
#include "base/status.h"
#include "base/time.h"
#include "base/variants.h"
#include "cli/command.h"
#include "cli/coordinator_flags.h"
#include "coordinator/server/coordinator_daemon.h"
#include "launch/output/console.h"
#include "launch/policy/exit.h"
#include "launch/process/signals.h"
#include "net/socket.h"

namespace muster::cli {
namespace {

constexpr const char* kFooter = R"(Examples:
  muster serve --nodes 4
  MUSTER_TOKEN_FILE=token muster serve --bind 0.0.0.0:29510 --nodes 16 --state-dir job-state
  muster serve --bind 0.0.0.0:29510 --etcd e1:2379,e2:2379,e3:2379 --etcd-prefix /muster-7

Start each worker with MUSTER_COORDINATOR, MUSTER_RANK and MUSTER_WORLD_SIZE. Unless all are one
user's and share a home folder, give them and this command the same MUSTER_TOKEN.
`muster dashboard` prints the dashboard's link.
XLA's clients may be silent for 100s, unless --heartbeat-timeout is given.
)";

constexpr absl::Duration kHealthInterval = absl::Milliseconds(250);

launch::LogLevel LevelOf(const Event& event) {
  if (IsOneOf<event::Committed>(event)) return LogDebug;
  if (IsOneOf<event::Failed>(event)) return LogError;
  return IsTrouble(event) ? LogWarning : LogInfo;
}

// Closing the console waits for the reader of stderr, who may never read again.
void ExitIfLogIsStuck(const launch::Console& console, int status) {
  const absl::Time deadline = MonotonicNow() + absl::Seconds(2);
  while (!console.idle()) {
    if (MonotonicNow() > deadline) std::_Exit(status);
    absl::SleepFor(absl::Milliseconds(1));
  }
}

struct Arguments {
  CoordinatorDaemon::Options daemon_options;
  TlsFiles tls = TlsFiles::OfThisServer();
};

absl::Status Serve(CoordinatorDaemon::Options options, const TlsFiles& tls) {
  CoordinatorServer::Options& arguments = options.coordinator;
  MUSTER_ASSIGN_OR_RETURN(arguments.server.tls, ReadServerTls(tls));
  RaiseOpenFileLimit();
  constexpr std::array kSignals = {SIGINT, SIGTERM};
  MUSTER_ASSIGN_OR_RETURN(auto signals, launch::SignalReader::Open(kSignals));

  // Events come under the coordinator's lock, where a slow stderr would stall every worker.
  launch::Console console(/*wake=*/-1);
  arguments.quorum_service.on_event = [&](absl::Time /*time*/, const Event& event) {
    console.Log(LevelOf(event), Describe(event));
  };
  arguments.store_service.on_trouble = [&](const std::string& line) {
    console.Log(LogWarning, line);
  };
  arguments.store_service.store.ranks = arguments.quorum_service.quorum.expected_replicas;
  const QuorumOptions& quorum = arguments.quorum_service.quorum;
  arguments.server.lighthouse = {quorum.min_replicas, quorum.join_timeout,
                                 quorum.heartbeat_timeout};
  options.on_log = [&](bool trouble, const std::string& line) {
    console.Log(trouble ? LogWarning : LogInfo, line);
  };
  MUSTER_RETURN_IF_ERROR(quorum.Validate());
  MUSTER_ASSIGN_OR_RETURN(UniqueFd listener, ListenTcp(arguments.server.bind));
  MUSTER_ASSIGN_OR_RETURN(const auto daemon,
                          CoordinatorDaemon::Start(std::move(listener), std::move(options)));
  console.Log(LogInfo, absl::StrCat("listening on ", daemon->address().ToString()));

  while (true) {
    if (absl::Status health = daemon->health(); !health.ok()) {
      ExitIfLogIsStuck(console, kExitFailure);
      return WithContext(health, "stopping");
    }
    if (const std::optional<int> signal = signals.Next(MonotonicNow() + kHealthInterval)) {
      console.Log(LogInfo, absl::StrCat("stopping on ", SignalName(*signal)));
      ExitIfLogIsStuck(console, kExitSuccess);
      return absl::OkStatus();
    }
  }
}

Flag TlsFlag(const char* name, const std::string& help, TlsFile& file) {
  return ParsedFlag(name, "FILE", absl::StrCat(help, " (default $", file.setting, ")"), file,
                    [name](absl::string_view path) {
                      return absl::StatusOr<TlsFile>(TlsFile{name, std::string(path)});
                    });
}

void AddStoreFlags(std::vector<Flag>& flags, StoreService::Options& store_service) {
  // One flag sets every protocol's timeout, though their defaults differ.
  Flag& heartbeat = *std::ranges::find(flags, "--heartbeat-timeout", &Flag::names);
  heartbeat.read = [&store_service, read = heartbeat.read](absl::string_view text) -> absl::Status {
    MUSTER_ASSIGN_OR_RETURN(store_service.heartbeat_timeout, ParseDuration(text));
    store_service.xla_heartbeat_timeout = store_service.heartbeat_timeout;
    return read(text);
  };
  flags.push_back(SwitchFlag("--recoverable", "Let a new process take a failed one's rank",
                             store_service.store.recoverable));
  flags.push_back(DurationFlag("--registration-timeout", "How long all ranks have to connect",
                               store_service.store.registration_timeout));
  flags.push_back(DurationFlag("--shutdown-timeout", "How long all ranks have to shut down",
                               store_service.store.shutdown_timeout));
}

}  // namespace

Command ServeCommand() {
  const auto arguments = std::make_shared<Arguments>();
  CoordinatorServer::Options& coordinator = arguments->daemon_options.coordinator;
  HostPort& bind = coordinator.server.bind = {.host = "127.0.0.1", .port = 29510};
  std::vector<Flag> flags = {
      ParsedFlag("--bind", "HOST:PORT", "Port 0 takes a free one (default " + bind.ToString() + ")",
                 bind, HostPort::Parse),
      IntFlag("--nodes", "N", "How many workers to expect (default: what they report)",
              coordinator.quorum_service.quorum.expected_replicas, 1, kMaxRanks)};
  AddQuorumFlags(flags, coordinator.quorum_service.quorum);
  AddStoreFlags(flags, coordinator.store_service);
  AddDaemonFlags(flags, arguments->daemon_options);
  flags.push_back(
      TlsFlag("--tls-cert", "Speak TLS, with this certificate", arguments->tls.certificate));
  flags.push_back(TlsFlag("--tls-key", "Its key", arguments->tls.key));
  flags.push_back(TlsFlag("--tls-client-ca", "Admit only certificates that this has signed",
                          arguments->tls.authority));
  return {
      .name = "serve",
      .summary = "Run a coordinator for workers that something else starts",
      .footer = kFooter,
      .flags = std::move(flags),
      .run = [arguments] { return ExitStatus(Serve(arguments->daemon_options, arguments->tls)); }};
}

}  // namespace muster::cli
