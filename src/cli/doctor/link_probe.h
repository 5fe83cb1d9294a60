#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "cli/doctor/findings.h"
#include "muster/listener.h"

namespace muster::doctor {

// In a larger job, a rank is paired only with those whose number differs from its own in one bit.
inline constexpr int kMostRanksForAllPairs = 128;

struct ProbeOptions {
  int rank = 0;
  std::vector<std::string> addresses;  // What this rank dials, by rank.
  std::vector<std::string> hosts;      // Their names.
  std::string token;
  std::uint64_t generation = 0;
  absl::Duration timeout;  // For one connection, and of inactivity on it.
  // Returns once every rank has called it with that name. It may be called on another thread.
  std::function<absl::Status(const std::string& name)> barrier;
};

// Every rank dials each of its partners, since a firewall may let one direction through, and the
// pairs then take turns to measure their links. An error means that the ranks lost each other.
absl::StatusOr<Findings> ProbeLinks(Listener& listener, const ProbeOptions& setting);

}  // namespace muster::doctor
