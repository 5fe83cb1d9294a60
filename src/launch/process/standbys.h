#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/time/time.h>

#include "base/ids.h"
#include "launch/policy/supervisor_env.h"
#include "launch/process/child_processes.h"
#include "launch/process/spawn.h"

namespace muster::launch {

// The command that starts standby.py in place of `command`, if that runs a Python script or module.
std::optional<std::vector<std::string>> StandbyCommand(std::vector<std::string> command);

// For each worker of a Python program, a process that has done the imports of its next start. Ranks
// are local ones here.
class Standbys {
 public:
  using Variables = std::map<std::string, std::string>;

  struct Options {
    std::vector<std::string> command;  // Empty for no standbys.
    int workers = 0;
    std::function<Variables(ReplicaId)> variables;  // Of a rank's next start, as far as is known.
    std::function<void(LogLevel, std::string)> log;
  };

  struct Started {
    Child child;
    LaunchId launch = {};
  };

  explicit Standbys(Options options);

  // Starts and drops them. Returns when it is next due. A worker that `is_joining` needs the cores
  // to catch up, so its standby starts later.
  absl::Time Tick(absl::Time now, ChildProcesses& children,
                  absl::FunctionRef<bool(ReplicaId)> is_joining);

  // Call it for each start of a worker. Has the rank's standby run the program, if it has one.
  std::optional<Started> Take(absl::Time now, ReplicaId rank, const Variables& variables);

 private:
  struct Standby {
    Started process;
    UniqueFd socket;
    Variables variables;
    bool is_ready = false;
  };
  struct Slot {
    std::optional<Standby> standby;
    absl::Time due = absl::InfiniteFuture();
    UniqueFd last_socket;  // Of the one that runs the program now.
  };

  bool Hear(int socket, Standby* standby);
  void Start(ReplicaId rank, const ChildProcesses& children);
  void DropAll(absl::Time until);

  Options options_;
  std::optional<std::vector<std::string>> command_;
  std::vector<Slot> slots_;
  int most_imports_ = 1 << 20;
  int deaths_ = 0;
  bool told_of_memory_ = false;
  absl::Time next_look_ = absl::InfinitePast();
};

}  // namespace muster::launch
