#include "launch/run_job.h"

#include <fcntl.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <system_error>
#include <utility>

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include "base/checks.h"
#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"
#include "launch/agent_loop.h"
#include "net/keys.h"
#include "net/token.h"

namespace muster::launch {
namespace {

constexpr std::array kSignals = {SIGCHLD, SIGINT,  SIGTERM, SIGHUP,
                                 SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP};

// Otherwise a pipe or a socket could take a closed stream's number, and be written to as that.
void OpenMissingStreams() {
  UniqueFd null(open("/dev/null", O_RDWR));
  while (null.valid() && null.get() <= STDERR_FILENO) null.Reset(dup(null.Release()));
}

absl::Status Validate(const RunOptions& options) {
  if (!options.shape().is_valid()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "-n is %d, which is no multiple of --ranks-per-replica (%d) and does not divide it; -n "
        "counts this host's processes, and either a host has whole replicas or a replica has whole "
        "hosts",
        options.workers, options.ranks_per_replica));
  }
  MUSTER_RETURN_IF_ERROR(CheckTimeouts({{"--drill-interval", options.drill.interval}}));
  if (options.restart_all &&
      (options.drill.kind != DrillKind::kNone || options.quorum.shrink_only)) {
    return absl::InvalidArgumentError(
        "--drill and --shrink-only are for programs that heal, and not for --restart all");
  }
  if (options.log_dir.empty()) return absl::OkStatus();
  std::error_code error;
  std::filesystem::create_directories(options.log_dir, error);
  if (!error && access(options.log_dir.c_str(), W_OK | X_OK) == 0) return absl::OkStatus();
  return absl::InvalidArgumentError(
      ErrnoError("--log-dir: cannot use " + Quoted(options.log_dir), error ? error.value() : errno)
          .message());
}

absl::Status Validate(const RunOptions& options, const NodePlacement& placement,
                      const CoordinatorDaemon::Options& daemon_options) {
  if (placement.coordinators.empty() &&
      (!daemon_options.state_dir.empty() || !daemon_options.etcd.members.empty())) {
    return absl::InvalidArgumentError(
        "--state-dir and --etcd are for a job of several hosts, since workers do not outlive their "
        "`muster run`");
  }
  if (std::int64_t{placement.nodes} * options.workers > kMaxRanks) {
    return absl::InvalidArgumentError(absl::StrFormat("a job has at most %d ranks", kMaxRanks));
  }
  if (const int nodes = options.shape().nodes_per_replica(); placement.nodes % nodes != 0) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "with -n %d, a replica of %d ranks has %d hosts, but the job starts with %d; --nnodes must "
        "be a multiple of %d",
        options.workers, options.ranks_per_replica, nodes, placement.nodes, nodes));
  }
  QuorumOptions quorum = options.quorum;
  quorum.expected_replicas = placement.nodes * options.workers;
  const int replicas = quorum.expected_replicas / options.ranks_per_replica;
  if (options.ranks_per_replica > 1 && placement.nodes > 0 && quorum.min_replicas > replicas) {
    return absl::InvalidArgumentError(
        absl::StrFormat("--min-replicas is %d, but -n %d with --ranks-per-replica %d makes only %d",
                        quorum.min_replicas, options.workers, options.ranks_per_replica, replicas));
  }
  if (!placement.coordinators.empty()) MUSTER_RETURN_IF_ERROR(ClientTlsOfProcess().status());
  return quorum.Validate();
}

absl::Status PrepareCoordinator(NodePlacement& placement,
                                CoordinatorDaemon::Options& daemon_options) {
  ServerOptions& server = daemon_options.coordinator.server;
  if (placement.listener.valid() && !placement.is_private) {
    MUSTER_ASSIGN_OR_RETURN(server.tls, ReadServerTls(TlsFiles::OfThisServer()));
    MUSTER_ASSIGN_OR_RETURN(const std::optional<ClientTls> client, ClientTlsOfProcess());
    if (server.tls && !client) {
      return absl::InvalidArgumentError(
          "with MUSTER_TLS_CERT the coordinator requires TLS, so the workers need MUSTER_TLS_CA");
    }
  }
  const bool has_flags = !daemon_options.state_dir.empty() || !daemon_options.event_log.empty() ||
                         !server.allow.empty();
  if (has_flags && placement.node == 0 && !placement.listener.valid() &&
      daemon_options.etcd.members.empty()) {
    placement.warnings.emplace_back(
        "--state-dir, --event-log and --allow have no effect here, as another process is the "
        "coordinator; give them to `muster serve`");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<int> RunJob(const RunOptions& options, NodeOptions node_options,
                           CoordinatorDaemon::Options daemon_options) {
  MUSTER_RETURN_IF_ERROR(Validate(options));
  OpenMissingStreams();
  MUSTER_ASSIGN_OR_RETURN(SignalReader signals, SignalReader::Open(kSignals));
  MUSTER_ASSIGN_OR_RETURN(std::unique_ptr<ChildProcesses> children,
                          ChildProcesses::Create(options.workers));
  UniqueFd wake(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!wake.valid()) return ErrnoError("cannot make an eventfd");

  node_options.elected = !daemon_options.etcd.members.empty();
  MUSTER_ASSIGN_OR_RETURN(NodePlacement placement,
                          FindNodePlacement(node_options, Environment::OfProcess()));
  MUSTER_RETURN_IF_ERROR(Validate(options, placement, daemon_options));
  if (placement.owner == "") {
    placement.job = kJobByCommand + DeriveHexKey(absl::StrJoin(options.command, "\n"), "command");
  }
  MUSTER_RETURN_IF_ERROR(PrepareCoordinator(placement, daemon_options));
  MUSTER_ASSIGN_OR_RETURN(Programs programs, Programs::Open(options.workers));
  AgentLoop loop(options, std::move(placement), std::move(signals), std::move(wake),
                 std::move(children), std::move(programs));
  MUSTER_RETURN_IF_ERROR(loop.Connect(std::move(daemon_options)));
  return loop.Run();
}

}  // namespace muster::launch
