#pragma once

#include <cstdint>
#include <initializer_list>
#include <utility>

#include <absl/status/status.h>
#include <absl/strings/str_format.h>
#include <absl/time/time.h>

// Checks of options. Each error is InvalidArgument, and names the option.
namespace muster {

inline absl::Status CheckRange(absl::string_view name, std::int64_t value, std::int64_t least,
                               std::int64_t most) {
  if (value >= least && value <= most) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("%s is %d; it must be from %d to %d", name, value, least, most));
}

inline absl::Status CheckTimeouts(
    std::initializer_list<std::pair<const char*, absl::Duration>> timeouts) {
  for (const auto& [name, timeout] : timeouts) {
    if (timeout > absl::ZeroDuration()) continue;
    return absl::InvalidArgumentError(absl::StrFormat("%s must be above zero", name));
  }
  return absl::OkStatus();
}

}  // namespace muster
