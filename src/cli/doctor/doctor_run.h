#pragma once

#include <functional>

#include <absl/time/time.h>

#include "cli/doctor/findings.h"

namespace muster::doctor {

struct Options {
  absl::Duration timeout = absl::Minutes(1);  // For the other ranks to come.
  absl::Duration link_timeout = absl::Seconds(5);
};

// Every rank calls this in place of the program. `show` is called on rank 0 with the findings of
// all, or on a rank that cannot reach the others with its own. Returns whether all is well.
bool RunChecks(const Options& options, const std::function<void(const Findings&)>& show);

}  // namespace muster::doctor
