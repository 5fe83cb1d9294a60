#include "launch/process/child_processes.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <iterator>
#include <utility>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/time/clock.h>

#include "base/status.h"
#include "base/time.h"
#include "launch/process/process_tree.h"

namespace muster::launch {
namespace {

// The longest wait for killed descendants. One may be stuck in a driver, or belong to another user.
constexpr absl::Duration kTimeToDie = absl::Seconds(5);

// Returns the limit as it was.
absl::StatusOr<rlimit> ReserveDescriptors(int workers) {
  rlimit before = {};
  if (getrlimit(RLIMIT_NOFILE, &before) != 0) return ErrnoError("cannot read the open file limit");
  // Two pipes and two connections each, and the connection of a start that is on its way out.
  const rlim_t needed = 64 + (5 * static_cast<rlim_t>(workers));
  constexpr rlim_t kSpare = 4096;  // So that stray connections cannot make a restart fail.
  const rlimit after = {.rlim_cur = std::clamp(needed + kSpare, before.rlim_cur, before.rlim_max),
                        .rlim_max = before.rlim_max};
  if (after.rlim_cur < needed || setrlimit(RLIMIT_NOFILE, &after) != 0) {
    return absl::InvalidArgumentError(
        absl::StrFormat("-n %d needs %d open files, but the limit is %d; raise it with ulimit -n",
                        workers, needed, before.rlim_max));
  }
  return before;
}

}  // namespace

absl::StatusOr<std::unique_ptr<ChildProcesses>> ChildProcesses::Create(int workers) {
  MUSTER_ASSIGN_OR_RETURN(const rlimit open_files, ReserveDescriptors(workers));
  const std::vector<pid_t> inherited = ChildrenOf(getpid());
  if (prctl(PR_SET_CHILD_SUBREAPER, 1) != 0) return ErrnoError("cannot become a subreaper");
  MUSTER_ASSIGN_OR_RETURN(OrphanReaper reaper, OrphanReaper::Start());
  return std::unique_ptr<ChildProcesses>(new ChildProcesses(
      workers, std::move(reaper), {inherited.begin(), inherited.end()}, open_files));
}

ChildProcesses::ChildProcesses(int workers, OrphanReaper reaper, std::set<pid_t> inherited,
                               rlimit open_files)
    : reaper_(std::move(reaper)),
      strangers_(std::move(inherited)),
      open_files_(open_files),
      members_(workers) {}

ChildProcesses::~ChildProcesses() {
  // Each generation that dies hands the next to this process.
  const absl::Time deadline = MonotonicNow() + kTimeToDie;
  while (MonotonicNow() < deadline) {
    std::vector<pid_t> children = ChildrenOf(getpid());
    std::erase_if(children, [this](pid_t pid) { return strangers_.contains(pid); });
    if (children.empty()) return;
    if (children.size() > 1) std::erase(children, reaper_.pid());  // It goes last.
    for (const pid_t child : children) kill(child, SIGKILL);
    absl::SleepFor(absl::Milliseconds(1));
    for (const pid_t child : children) waitpid(child, nullptr, WNOHANG);
  }
}

absl::StatusOr<Child> ChildProcesses::Start(ReplicaId rank, LaunchId launch, SpawnOptions options) {
  options.variables[kLaunchIdVariable] = absl::StrCat(Raw(launch));
  options.open_files = open_files_;
  reaper_.Watch(rank, launch, 0);  // In case this process dies before it knows the group.
  MUSTER_ASSIGN_OR_RETURN(Child child, Spawn(std::move(options)));
  reaper_.Watch(rank, launch, child.pid);
  members_[Raw(rank)] = {.pid = child.pid, .launch = launch};
  return child;
}

void ChildProcesses::Signal(ReplicaId rank, int signal) {
  const Member& member = members_[Raw(rank)];
  if (member.pid == 0 || member.is_over()) return;
  kill(-member.pid, signal);
  // Either may have joined another group.
  for (const pid_t pid : {member.exit ? 0 : member.pid, member.program}) {
    if (pid != 0 && getpgid(pid) != member.pid) kill(pid, signal);
  }
  if (signal == SIGKILL) SetProgram(rank, 0);
}

std::vector<pid_t> ChildProcesses::ProcessesOf(ReplicaId rank) const {
  const Member& member = members_[Raw(rank)];
  std::vector<pid_t> found;
  if (member.pid != 0 && !member.is_over())
    found.push_back(member.exit ? member.program : member.pid);
  for (std::size_t i = 0; i < found.size(); ++i) {
    std::ranges::copy(ChildrenOf(found[i]), std::back_inserter(found));
  }
  return found;
}

void ChildProcesses::SetProgram(ReplicaId rank, pid_t program) {
  Member& member = members_[Raw(rank)];
  if (member.is_over()) return;
  member.program = program == member.pid ? 0 : program;
  member.exited_at = MonotonicNow();
}

bool ChildProcesses::IsDying(ReplicaId rank) const {
  const Member& member = members_[Raw(rank)];
  return member.pid == 0 || member.is_over() ||
         Inspect(member.exit ? member.program : member.pid).value_or(ProcessInfo{}).exiting;
}

std::vector<ChildProcesses::Change> ChildProcesses::Reap() {
  std::vector<Change> changes;
  int status = 0;
  for (pid_t pid = 0; (pid = waitpid(-1, &status, WNOHANG | WUNTRACED | WCONTINUED)) > 0;) {
    OnWaitStatus(pid, status, changes);
  }
  if (wake_at() == absl::InfiniteFuture()) return changes;

  // Look at the groups first: a member that dies after this has not yet handed over its children.
  std::vector<bool> group_gone;
  group_gone.reserve(members_.size());
  for (const Member& member : members_) {
    group_gone.push_back(member.is_over() && kill(-member.pid, SIGKILL) != 0);
  }
  KillStrays();
  for (int rank = 0; std::cmp_less(rank, members_.size()); ++rank) {
    Member& member = members_[rank];
    member.swept = member.is_over();
    const bool gone = group_gone[rank] && member.strays.empty();
    if (!member.is_over() || (!gone && MonotonicNow() < member.exited_at + kTimeToDie)) continue;
    changes.push_back({ReplicaId{rank}, Change::Kind::kExited, *std::move(member.exit)});
    reaper_.Watch(ReplicaId{rank}, member.launch, 0);
    member = {};
  }
  return changes;
}

absl::Time ChildProcesses::wake_at() const {
  absl::Time wake_at = absl::InfiniteFuture();
  for (const Member& member : members_) {
    if (!member.is_over()) continue;
    wake_at =
        std::min(wake_at, member.exited_at + (member.swept ? kTimeToDie : absl::ZeroDuration()));
  }
  return wake_at;
}

void ChildProcesses::OnWaitStatus(pid_t pid, int status, std::vector<Change>& changes) {
  const bool ended = WIFEXITED(status) || WIFSIGNALED(status);
  if (ended) {
    strangers_.erase(pid);
    for (Member& member : members_) member.strays.erase(pid);
  }
  const auto member = std::ranges::find(members_, pid, &Member::pid);
  if (member == members_.end() || member->exit) return;
  const ReplicaId rank{static_cast<int>(member - members_.begin())};
  if (ended) {
    member->exit = WIFSIGNALED(status) ? Exit{.signal = WTERMSIG(status)}
                                       : Exit{.status = WEXITSTATUS(status)};
    member->exited_at = MonotonicNow();
    if (!member->is_over()) changes.push_back({rank, Change::Kind::kOrphaned});
  } else {
    changes.push_back(
        {rank, WIFSTOPPED(status) ? Change::Kind::kStopped : Change::Kind::kContinued});
  }
}

// setsid(1), timeout(1) and shells with job control all put their children in other groups. Those
// of a worker that is still running, such as a daemon that it uses, are left alone.
void ChildProcesses::KillStrays() {
  for (const pid_t child : ChildrenOf(getpid())) {
    if (child == reaper_.pid() || strangers_.contains(child) ||
        std::ranges::count(members_, child, &Member::pid) > 0) {
      continue;
    }
    const auto member = std::ranges::find(members_, LaunchOf(child), &Member::launch);
    if (member != members_.end() && member->is_over() && kill(child, SIGKILL) == 0) {
      member->strays.insert(child);
    }
  }
}

}  // namespace muster::launch
