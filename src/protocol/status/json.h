#pragma once

#include <string>

#include <absl/time/time.h>

#include "protocol/quorum/events.h"
#include "protocol/status/report.h"

// Each gives one line of ASCII, with its newline. docs/monitoring.md has the keys.
namespace muster::status {

std::string JsonOf(const Report& report);
std::string JsonOf(absl::Time time, const Event& event);

}  // namespace muster::status
