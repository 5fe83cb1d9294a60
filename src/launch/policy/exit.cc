#include "launch/policy/exit.h"

#include <absl/strings/str_cat.h>

namespace muster::launch {

std::string DescribeExit(const Exit& exit) {
  if (!exit.start_error.empty()) return absl::StrCat("did not start (", exit.start_error, ")");
  if (!exit.symptom.empty()) return exit.symptom;
  if (exit.signal != 0) return absl::StrCat("was killed by ", SignalName(exit.signal));
  return absl::StrCat("exited with status ", exit.status);
}

}  // namespace muster::launch
