#pragma once

#include <sys/resource.h>
#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "base/ids.h"
#include "launch/policy/exit.h"
#include "launch/process/orphan_reaper.h"
#include "launch/process/spawn.h"

namespace muster::launch {

// The workers' processes and all that they start. It reaps every child of this process and adopts
// their orphans, so there can be only one. Use it from the main thread alone.
class ChildProcesses {
 public:
  struct Change {
    enum class Kind : std::uint8_t {
      kStopped,
      kContinued,
      kOrphaned,  // Its wrapper has exited, and its program has not.
      kExited,
    };
    ReplicaId rank;
    Kind kind;
    Exit exit;
  };

  // Forks, so call it before any thread starts.
  // InvalidArgument: the limit on open files is too low for this many workers.
  static absl::StatusOr<std::unique_ptr<ChildProcesses>> Create(int workers);
  ChildProcesses(const ChildProcesses&) = delete;
  ChildProcesses& operator=(const ChildProcesses&) = delete;
  ~ChildProcesses();  // Kills every descendant.

  absl::StatusOr<Child> Start(ReplicaId rank, LaunchId launch, SpawnOptions options);
  // The same in two parts, for a process that becomes the rank's worker only later.
  absl::StatusOr<Child> Spawn(LaunchId launch, SpawnOptions options) const;
  void Adopt(ReplicaId rank, LaunchId launch, pid_t pid);
  // The child exits with what `body` returns. This process must have no other thread.
  absl::Status Fork(ReplicaId rank, const std::function<int()>& body);
  void Signal(ReplicaId rank, int signal);
  std::vector<pid_t> ProcessesOf(ReplicaId rank) const;
  bool IsChild(ReplicaId rank, pid_t pid) const { return workers_[Raw(rank)].pid == pid; }
  // The process that has the worker's state, or zero. While that one lives, the exit of a wrapper
  // around it kills nothing.
  void SetProgram(ReplicaId rank, pid_t program);
  bool IsDying(ReplicaId rank) const;  // Or gone.

  // Call it after SIGCHLD and at wake_at(). An exit is reported once the worker's descendants have
  // gone too, so that its restart finds their memory and ports free.
  std::vector<Change> Reap();
  absl::Time wake_at() const;

 private:
  struct Worker {
    pid_t pid = 0;  // Also its group's id; zero when there is none.
    LaunchId launch = {};
    std::optional<Exit> exit;  // Until it has been reported.
    absl::Time exited_at;
    std::set<pid_t> strays;  // Descendants outside its group that were killed, until reaped.
    pid_t program = 0;       // Unless that is `pid`.
    bool swept = false;      // Its descendants have been killed.

    bool is_over() const { return exit && program == 0; }
  };

  ChildProcesses(int workers, OrphanReaper reaper, std::set<pid_t> inherited, rlimit open_files);
  void OnWaitStatus(pid_t pid, int status, std::vector<Change>& changes);
  void KillStrays();

  OrphanReaper reaper_;
  std::set<pid_t> strangers_;  // Children from before exec, such as the tee of `> >(tee log)`.
  rlimit open_files_;          // As it was given to this process.
  std::vector<Worker> workers_;
};

}  // namespace muster::launch
