#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "base/ids.h"

namespace muster::doctor {

enum class Level : std::uint8_t { kOk, kWarning, kProblem };

struct Finding {
  Level level = Level::kOk;
  std::string topic;
  std::string text;
  std::string remedy;            // Every warning and problem has one.
  std::vector<ReplicaId> ranks;  // Those that found it, unless the text says.
};

// One direction of a link.
struct Measurement {
  int from = 0;
  int to = 0;
  absl::Duration round_trip;
  double bytes_per_second = 0;
  bool same_host = false;
};

struct Findings {
  std::vector<Finding> all;
  std::vector<Measurement> links;

  void Add(Finding finding);  // It joins one that differs only in its ranks.
  void Add(const Findings& others);
  bool has_problem() const;

  std::string AsText() const;
  std::string AsJson() const;
  static absl::StatusOr<Findings> FromJson(const std::string& text);
};

}  // namespace muster::doctor
