#pragma once

#include <utility>

#include <absl/status/statusor.h>

#include "../../collectives/rank_program.h"
#include "muster.h"

// Each ends the program after an error.
namespace muster::bench {

inline void Check(muster_code code) {
  if (code != MUSTER_OK) Fail(muster_error_message());
}

inline void Check(const absl::Status& status) {
  if (!status.ok()) Fail(status.ToString());
}

template <typename T>
T ValueOf(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

}  // namespace muster::bench
