#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/ids.h"

// What /proc says about processes. Any of them may be gone by the time the answer is used.
namespace muster {

inline constexpr const char* kLaunchIdVariable = "MUSTER_LAUNCH_ID";

struct ProcessInfo {
  std::string name;
  bool zombie = false;
  bool exiting = false;  // It may take long to free its memory, and closes its sockets meanwhile.
  pid_t parent = 0;
  std::uint64_t start_ticks = 0;  // Since boot.
};
std::optional<ProcessInfo> Inspect(pid_t pid);

// Those of its first thread, which is also the one that adopts orphans.
std::vector<pid_t> ChildrenOf(pid_t parent);

bool HasHandler(pid_t pid, int signal);
std::string CommandOf(pid_t pid);

// The launch that a process descends from, by the variable that it inherited; zero for none.
LaunchId LaunchOf(pid_t pid);

}  // namespace muster
