// MPICH's own key-value store, on PMI_FD, cannot be borrowed for this. A process that has used it
// must finalize it, or hydra kills the other ranks when that process exits; and finalizing closes
// it, so that MPI_Init fails. Instead each rank listens on an abstract socket named after the one
// hydra proxy that started them all, which leaves no file behind.

#include "placement/port_agreement.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <vector>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "base/interrupt.h"
#include "base/posix.h"
#include "base/process_tree.h"
#include "base/status.h"
#include "base/text.h"
#include "base/time.h"
#include "base/wait.h"
#include "net/socket.h"
#include "placement/variables.h"

namespace muster {
namespace {

constexpr int kSocketType = SOCK_SEQPACKET | SOCK_NONBLOCK;
constexpr const char* kRemedy = "MUSTER_COORDINATOR=:PORT fixes the port instead";

bool PeerIsThisUser(const UniqueFd& socket) {
  const std::optional<ucred> peer = PeerCredentials(socket.get());
  return peer && peer->uid == geteuid();
}

// Ancestors come first, because a wrapper script may have closed PMI_FD. Zero if there is none.
pid_t ProxyPid(const Environment& environment) {
  pid_t pid = getppid();
  while (const std::optional<ProcessInfo> process = Inspect(pid)) {
    if (process->name == "hydra_pmi_proxy") return pid;
    pid = process->parent;
  }
  const std::int64_t fd = placement::ReadHint(environment, "PMI_FD").value_or(-1);
  const std::optional<ucred> peer = PeerCredentials(static_cast<int>(fd));
  return peer ? peer->pid : 0;
}

// With the start time, it stays unique among containers that share the host's network.
absl::StatusOr<std::string> JobName(const Environment& environment) {
  const pid_t pid = ProxyPid(environment);
  if (const std::optional<ProcessInfo> proxy = Inspect(pid)) {
    return absl::StrCat("muster-port-", pid, "-", proxy->start_ticks);
  }
  return absl::FailedPreconditionError(absl::StrCat(
      "the ranks cannot agree on a port: mpiexec's proxy is neither an ancestor of this process "
      "nor behind PMI_FD; ",
      kRemedy));
}

std::string SocketOf(const std::string& job, int rank) { return absl::StrCat(job, "-", rank); }

// False if that rank is not listening yet. The final zero tells an empty text from a closed socket.
absl::StatusOr<bool> Send(const std::string& name, const std::string& text) {
  const UniqueFd fd = ConnectUnix(name, kSocketType);
  if (!fd.valid() && errno != ECONNREFUSED && errno != EAGAIN) {
    return ErrnoError("cannot open a socket to agree on a port");
  }
  return PeerIsThisUser(fd) && send(fd.get(), text.c_str(), text.size() + 1, MSG_NOSIGNAL) > 0;
}

absl::Status Publish(const std::string& job, const Placement& placement, const std::string& text,
                     absl::Duration timeout) {
  const absl::Time deadline = MonotonicNow() + timeout;
  std::vector<ReplicaId> missing;
  for (int rank = 0; rank < placement.world_size; ++rank) {
    if (rank != placement.rank) missing.push_back(ReplicaId{rank});
  }
  Backoff backoff(absl::Milliseconds(1), absl::Milliseconds(16));
  while (true) {
    for (const ReplicaId rank : std::exchange(missing, {})) {
      MUSTER_ASSIGN_OR_RETURN(const bool delivered, Send(SocketOf(job, Raw(rank)), text));
      if (!delivered) missing.push_back(rank);
    }
    if (missing.empty()) return absl::OkStatus();
    if (MonotonicNow() >= deadline) {
      return absl::DeadlineExceededError(
          absl::StrFormat("%s did not come for the coordinator's port within %s",
                          HumanRanks(missing), HumanDuration(timeout)));
    }
    MUSTER_RETURN_IF_ERROR(SleepInterruptibly(backoff.Next()));
  }
}

bool AwaitInput(const UniqueFd& fd, absl::Time deadline) {
  pollfd entry = {.fd = fd.get(), .events = POLLIN};
  return WaitReady({&entry, 1}, deadline).value_or(false);
}

absl::StatusOr<std::string> Receive(const std::string& name, absl::Duration timeout) {
  const absl::Time deadline = MonotonicNow() + timeout;
  const UniqueFd listener = ListenUnix(name, kSocketType);
  if (!listener.valid()) {
    const int error = errno;
    return ErrnoError(absl::StrCat("cannot listen for the coordinator's port (", kRemedy, ")"),
                      error);
  }
  while (AwaitInput(listener, deadline)) {
    const UniqueFd sender(accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (PeerIsThisUser(sender) && AwaitInput(sender, deadline)) {
      std::array<char, kMaxSharedTextBytes + 1> bytes = {};
      const ssize_t count = recv(sender.get(), bytes.data(), bytes.size(), 0);
      if (count > 0) return std::string(bytes.data(), count - 1);
    }
    if (MonotonicNow() >= deadline) break;
  }
  MUSTER_RETURN_IF_ERROR(CheckInterrupt());
  return absl::DeadlineExceededError(absl::StrFormat(
      "rank 0 did not announce the coordinator's port within %s", HumanDuration(timeout)));
}

}  // namespace

absl::StatusOr<std::string> ShareFromHostingRank(const Placement& placement,
                                                 const Environment& environment,
                                                 const std::string& text, absl::Duration timeout) {
  if (text.size() > kMaxSharedTextBytes) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the text to share has over %d bytes", kMaxSharedTextBytes));
  }
  if (placement.world_size == 1) return text;
  MUSTER_ASSIGN_OR_RETURN(const std::string job, JobName(environment));
  if (!placement.hosts_coordinator) return Receive(SocketOf(job, placement.rank), timeout);
  MUSTER_RETURN_IF_ERROR(Publish(job, placement, text, timeout));
  return text;
}

}  // namespace muster
