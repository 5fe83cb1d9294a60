#pragma once

#include <sys/resource.h>
#include <sys/types.h>

#include <map>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "base/posix.h"

namespace muster::launch {

struct SpawnOptions {
  std::vector<std::string> command;
  // Set on top of this process's own. An empty value removes the variable.
  std::map<std::string, std::string> variables;
  rlimit open_files = {};
  int input = -1;  // By default, /dev/null.
};

struct Child {
  pid_t pid = 0;
  UniqueFd out;  // These two do not block.
  UniqueFd err;
};

// Starts a program as the leader of a new process group, with no other descriptors, and
// signals in their default state. It is killed when the calling thread ends.
// InvalidArgument: the program cannot be executed; the message says why.
absl::StatusOr<Child> Spawn(SpawnOptions options);

}  // namespace muster::launch
