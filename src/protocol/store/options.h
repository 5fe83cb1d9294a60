#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include <absl/status/status.h>
#include <absl/time/time.h>

#include "base/ids.h"

namespace muster::store {

inline constexpr std::size_t kMaxKeyBytes = std::size_t{64} << 10U;  // A barrier's id too.
inline constexpr std::size_t kMaxValueBytes = std::size_t{256} << 20U;
// Of the keys and values of one request or reply. Adapters accept messages a little larger.
inline constexpr std::size_t kMaxBatchBytes = kMaxValueBytes + (std::size_t{16} << 20U);

struct Options {
  int ranks = 0;  // Zero takes the count from the first rank that gives one.
  // A failure is then one rank's and not the job's, and a new process may take its place.
  bool recoverable = false;
  absl::Duration registration_timeout = absl::Minutes(60);  // From the first registration.
  absl::Duration shutdown_timeout = absl::Minutes(5);       // From the first call.
  std::size_t max_store_bytes = std::size_t{4} << 30U;

  absl::Status Validate() const;
};

// How the service stands, for `muster status`.
struct Summary {
  int ranks = 0;
  bool started = false;  // All have registered.
  int connected = 0;
  std::vector<ReplicaId> failed;
  std::vector<ReplicaId> shut_down;
  absl::Status failure;            // The job's, if it is not recoverable.
  std::vector<std::string> waits;  // Who is missing from start-up, a barrier or shutdown.
  std::size_t keys = 0;
  std::size_t store_bytes = 0;
  std::size_t pending_calls = 0;
  std::size_t barriers = 0;  // Open or remembered.
};

}  // namespace muster::store
