#pragma once

#include <csignal>
#include <string>
#include <vector>

#include "base/signals.h"

namespace muster::launch {

// How a worker ended.
struct Exit {
  int status = 0;
  int signal = 0;           // If not zero, the signal that killed it.
  std::string start_error;  // If not empty, why it never ran.
  std::string symptom;      // If not empty, what is known better than the status: "was stopped".
  std::vector<std::string> last_output;
  int shard = 0;          // Which rank of its replica this was.
  int stages = 0;         // How many its program has said that it finished.
  bool was_main = false;  // It has saved the job's result in rank 0's place.
  bool drilled = false;   // Of a replica on several nodes: a drill has hit it on one of them.

  bool clean() const {
    return status == 0 && signal == 0 && start_error.empty() && symptom.empty();
  }
  // Also one that killed the program inside a wrapper script, which a shell shows as 128 + N.
  int fatal_signal() const { return status > 128 && status < 128 + NSIG ? status - 128 : signal; }
};

// The symptom of a rank whose node was drained or stopped, while its replica has other nodes.
inline constexpr const char* kLeftWithHost = "left with its host";

// How likely a rank's failure is to be the cause of its replica's.
inline constexpr int kNoBlame = 0;
inline constexpr int kBlameForError = 1;
inline constexpr int kBlameForSymptom = 2;
inline constexpr int kBlameForSignal = 3;

// "exited with status 3", "was killed by SIGSEGV".
std::string DescribeExit(const Exit& exit);

}  // namespace muster::launch
