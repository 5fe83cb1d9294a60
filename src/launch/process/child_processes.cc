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

#include "base/process_tree.h"
#include "base/status.h"
#include "base/time.h"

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
  RaiseOpenFileLimit(needed + kSpare);
  if (before.rlim_max < needed) {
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
      workers_(workers) {}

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
  reaper_.Watch(rank, launch, 0);  // In case this process dies before it knows the group.
  MUSTER_ASSIGN_OR_RETURN(Child child, Spawn(launch, std::move(options)));
  Adopt(rank, launch, child.pid);
  return child;
}

absl::StatusOr<Child> ChildProcesses::Spawn(LaunchId launch, SpawnOptions options) const {
  options.variables[kLaunchIdVariable] = absl::StrCat(Raw(launch));
  options.open_files = open_files_;
  return muster::launch::Spawn(std::move(options));
}

void ChildProcesses::Adopt(ReplicaId rank, LaunchId launch, pid_t pid) {
  reaper_.Watch(rank, launch, pid);
  workers_[Raw(rank)] = {.pid = pid, .launch = launch};
}

absl::Status ChildProcesses::Fork(ReplicaId rank, const std::function<int()>& body) {
  const pid_t parent = getpid();
  const pid_t pid = fork();
  if (pid < 0) return ErrnoError("cannot start a process");
  if (pid == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    _exit(getppid() == parent ? body() : 1);
  }
  workers_[Raw(rank)] = {.pid = pid};
  return absl::OkStatus();
}

void ChildProcesses::Signal(ReplicaId rank, int signal) {
  const Worker& worker = workers_[Raw(rank)];
  if (worker.pid == 0 || worker.is_over()) return;
  kill(-worker.pid, signal);
  // Either may have joined another group.
  for (const pid_t pid : {worker.exit ? 0 : worker.pid, worker.program}) {
    if (pid != 0 && getpgid(pid) != worker.pid) kill(pid, signal);
  }
  if (signal == SIGKILL) SetProgram(rank, 0);
}

std::vector<pid_t> ChildProcesses::ProcessesOf(ReplicaId rank) const {
  const Worker& worker = workers_[Raw(rank)];
  std::vector<pid_t> found;
  if (worker.pid != 0 && !worker.is_over())
    found.push_back(worker.exit ? worker.program : worker.pid);
  for (std::size_t i = 0; i < found.size(); ++i) {
    std::ranges::copy(ChildrenOf(found[i]), std::back_inserter(found));
  }
  return found;
}

void ChildProcesses::SetProgram(ReplicaId rank, pid_t program) {
  Worker& worker = workers_[Raw(rank)];
  if (worker.is_over()) return;
  worker.program = program == worker.pid ? 0 : program;
  worker.exited_at = MonotonicNow();
}

bool ChildProcesses::IsDying(ReplicaId rank) const {
  const Worker& worker = workers_[Raw(rank)];
  return worker.pid == 0 || worker.is_over() ||
         Inspect(worker.exit ? worker.program : worker.pid).value_or(ProcessInfo{}).exiting;
}

std::vector<ChildProcesses::Change> ChildProcesses::Reap() {
  std::vector<Change> changes;
  int status = 0;
  for (pid_t pid = 0; (pid = waitpid(-1, &status, WNOHANG | WUNTRACED | WCONTINUED)) > 0;) {
    OnWaitStatus(pid, status, changes);
  }
  if (wake_at() == absl::InfiniteFuture()) return changes;

  // Look at the groups first: a process that dies after this has not yet handed over its children.
  std::vector<bool> group_gone;
  group_gone.reserve(workers_.size());
  for (const Worker& worker : workers_) {
    group_gone.push_back(worker.is_over() && kill(-worker.pid, SIGKILL) != 0);
  }
  KillStrays();
  for (int rank = 0; std::cmp_less(rank, workers_.size()); ++rank) {
    Worker& worker = workers_[rank];
    worker.swept = worker.is_over();
    const bool gone = group_gone[rank] && worker.strays.empty();
    if (!worker.is_over() || (!gone && MonotonicNow() < worker.exited_at + kTimeToDie)) continue;
    changes.push_back({ReplicaId{rank}, Change::Kind::kExited, *std::move(worker.exit)});
    reaper_.Watch(ReplicaId{rank}, worker.launch, 0);
    worker = {};
  }
  return changes;
}

absl::Time ChildProcesses::wake_at() const {
  absl::Time wake_at = absl::InfiniteFuture();
  for (const Worker& worker : workers_) {
    if (!worker.is_over()) continue;
    wake_at =
        std::min(wake_at, worker.exited_at + (worker.swept ? kTimeToDie : absl::ZeroDuration()));
  }
  return wake_at;
}

void ChildProcesses::OnWaitStatus(pid_t pid, int status, std::vector<Change>& changes) {
  const bool ended = WIFEXITED(status) || WIFSIGNALED(status);
  if (ended) {
    strangers_.erase(pid);
    for (Worker& worker : workers_) worker.strays.erase(pid);
  }
  const auto worker = std::ranges::find(workers_, pid, &Worker::pid);
  if (worker == workers_.end() || worker->exit) return;
  const ReplicaId rank{static_cast<int>(worker - workers_.begin())};
  if (ended) {
    worker->exit = WIFSIGNALED(status) ? Exit{.signal = WTERMSIG(status)}
                                       : Exit{.status = WEXITSTATUS(status)};
    worker->exited_at = MonotonicNow();
    if (!worker->is_over()) changes.push_back({rank, Change::Kind::kOrphaned});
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
        std::ranges::count(workers_, child, &Worker::pid) > 0) {
      continue;
    }
    const auto worker = std::ranges::find(workers_, LaunchOf(child), &Worker::launch);
    if (worker != workers_.end() && worker->is_over() && kill(child, SIGKILL) == 0) {
      worker->strays.insert(child);
    }
  }
}

}  // namespace muster::launch
