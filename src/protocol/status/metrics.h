#pragma once

#include <cstddef>
#include <string>

#include "protocol/status/report.h"

namespace muster::status {

// Only so many replicas have series of their own, the lowest ranks first.
inline constexpr std::size_t kMostReplicaSeries = 10'000;

// In Prometheus's text format. docs/monitoring.md lists them.
std::string MetricsOf(const Report& report);

// All that a standby says: that it does not lead.
std::string MetricsOfStandby();

}  // namespace muster::status
