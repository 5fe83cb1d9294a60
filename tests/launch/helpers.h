#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_split.h>
#include <gmock/gmock.h>

#include "support/process.h"
#include "support/temp_dir.h"
#include "support/wait.h"

namespace muster::test {

// `muster run FLAGS -- sh -c SCRIPT`
inline std::vector<std::string> RunScript(const std::string& flags, const std::string& script) {
  std::vector<std::string> command = absl::StrSplit(MUSTER_CLI_PATH " run " + flags, ' ');
  command.insert(command.end(), {"--", "sh", "-c", script});
  return command;
}

// Runs `command` as the "$@" of a bash script.
inline std::vector<std::string> InShell(const std::string& script,
                                        std::vector<std::string> command) {
  command.insert(command.begin(), {"bash", "-c", script, "bash"});
  return command;
}

inline std::vector<std::string> Lines(const std::string& text) {
  return absl::StrSplit(text, '\n', absl::SkipEmpty());
}

// The number after "pid " in the next line of stdout that has `part`. Throws if none comes, so
// that no signal goes to a made-up number.
inline pid_t AwaitPid(Process& process, const std::string& part = "pid ") {
  const std::string line = process.AwaitOut(part).value();
  return std::stoi(line.substr(line.find("pid ") + 4));
}

}  // namespace muster::test
