#include "base/signals.h"

#include <array>

#include <absl/strings/str_cat.h>

namespace muster {

std::string SignalName(int signal) {
  // From 1 on, as Linux numbers them on x86 and Arm.
  constexpr std::array kNames = {
      "HUP",  "INT",  "QUIT", "ILL",    "TRAP",   "ABRT",  "BUS",  "FPE",  "KILL", "USR1", "SEGV",
      "USR2", "PIPE", "ALRM", "TERM",   "STKFLT", "CHLD",  "CONT", "STOP", "TSTP", "TTIN", "TTOU",
      "URG",  "XCPU", "XFSZ", "VTALRM", "PROF",   "WINCH", "POLL", "PWR",  "SYS"};
  if (signal < 1 || signal > std::ssize(kNames)) return absl::StrCat("signal ", signal);
  return absl::StrCat("SIG", kNames[signal - 1]);
}

}  // namespace muster
