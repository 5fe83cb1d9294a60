#pragma once

#include "cli/doctor/findings.h"
#include "muster/placement.h"

namespace muster::doctor {

// What one rank can find out before it has met any other.
Findings CheckThisHost(const Placement& placement);

}  // namespace muster::doctor
