#include "launch/process/orphan_reaper.h"

#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <map>
#include <optional>
#include <set>

#include <absl/time/clock.h>
#include <absl/time/time.h>

#include "base/process_tree.h"
#include "base/time.h"

namespace muster::launch {
namespace {

struct ReapedGroup {
  LaunchId launch;
  ReplicaId rank;
  pid_t group;
};

bool IsAlive(pid_t pid) {
  const std::optional<ProcessInfo> info = Inspect(pid);
  return info && !info->zombie;
}

// Those that left their worker's group turn up, a generation at a time, as orphans of the same
// process that has adopted this one.
void KillAll(const std::map<ReplicaId, ReapedGroup>& groups, pid_t supervisor) {
  std::set<LaunchId> launches;
  std::set<pid_t> dying = {supervisor};
  for (const auto& [rank, entry] : groups) {
    launches.insert(entry.launch);
    if (entry.group > 0 && kill(-entry.group, SIGKILL) == 0) dying.insert(entry.group);
  }
  const std::uint64_t job_began = Inspect(getpid()).value_or(ProcessInfo{}).start_ticks;
  const absl::Time deadline = MonotonicNow() + absl::Seconds(10);
  // Members of the groups die unseen, so a few rounds in a row must find nothing.
  for (int quiet_rounds = 0; quiet_rounds < 10 && MonotonicNow() < deadline;) {
    std::erase_if(dying, [](pid_t pid) { return !IsAlive(pid); });
    for (const pid_t orphan : ChildrenOf(getppid())) {
      const std::optional<ProcessInfo> info = Inspect(orphan);
      if (!info || info->start_ticks < job_began || orphan == getpid()) continue;
      const LaunchId launch = LaunchOf(orphan);
      if (launch != LaunchId{} && launches.contains(launch) && kill(orphan, SIGKILL) == 0) {
        dying.insert(orphan);
      }
    }
    quiet_rounds = dying.empty() ? quiet_rounds + 1 : 0;
    absl::SleepFor(absl::Milliseconds(10));
  }
}

[[noreturn]] void RunReaper(int socket, pid_t supervisor) {
  setpgid(0, 0);  // To outlive a SIGKILL for the supervisor's whole group.
  prctl(PR_SET_NAME, "muster-guardian");
  // Whoever reads the supervisor's output must see it end.
  for (const int fd : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) close(fd);

  std::map<ReplicaId, ReapedGroup> groups;
  while (true) {
    ReapedGroup entry = {};
    const ssize_t size = recv(socket, &entry, sizeof entry, 0);
    if (size == sizeof entry) {
      groups[entry.rank] = entry;
    } else if (size >= 0 || errno != EINTR) {
      break;
    }
  }
  KillAll(groups, supervisor);
  _exit(0);
}

}  // namespace

absl::StatusOr<OrphanReaper> OrphanReaper::Start() {
  std::array<int, 2> ends = {};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return ErrnoError("cannot make a socket pair");
  }
  UniqueFd ours(ends[0]);
  const UniqueFd theirs(ends[1]);
  const pid_t supervisor = getpid();
  const pid_t pid = fork();
  if (pid < 0) return ErrnoError("cannot start a process");
  if (pid == 0) {
    ours.Reset();
    RunReaper(theirs.get(), supervisor);
  }
  return OrphanReaper(pid, std::move(ours));
}

void OrphanReaper::Watch(ReplicaId rank, LaunchId launch, pid_t group) const {
  // A reaper that someone has stopped or killed must not take the job with it.
  const ReapedGroup entry = {.launch = launch, .rank = rank, .group = group};
  send(socket_.get(), &entry, sizeof entry, MSG_DONTWAIT | MSG_NOSIGNAL);
}

}  // namespace muster::launch
