#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include <absl/status/status.h>
#include <absl/time/time.h>

#include "base/ids.h"
#include "base/limits.h"
#include "muster/v1/coordinator.pb.h"

namespace muster::session {

inline void Put(const absl::Status& status, v1::Error& wire) {
  wire.set_code(static_cast<int>(status.code()));
  wire.set_message(std::string(status.message()));
}

inline absl::Status StatusFrom(const v1::Error& wire) {
  const bool known = wire.code() >= 0 && wire.code() <= Raw(absl::StatusCode::kUnauthenticated);
  return {known ? static_cast<absl::StatusCode>(wire.code()) : absl::StatusCode::kUnknown,
          wire.message()};
}

// The largest value means never.
inline absl::Duration FromMicros(std::int64_t micros) {
  if (micros == std::numeric_limits<std::int64_t>::max()) return absl::InfiniteDuration();
  return absl::Microseconds(std::max<std::int64_t>(micros, 0));
}

template <typename Repeated>
void Put(const std::vector<ReplicaId>& ranks, Repeated& wire) {
  for (const ReplicaId rank : ranks) wire.Add(Raw(rank));
}

// Without those that no job has.
template <typename Repeated>
std::vector<ReplicaId> RanksFrom(const Repeated& wire) {
  std::vector<ReplicaId> ranks;
  for (const int rank : wire) {
    if (rank >= 0 && rank < kMaxRanks) ranks.push_back(ReplicaId{rank});
  }
  return ranks;
}

}  // namespace muster::session
