#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

#include "muster/placement.h"

// What detectors have in common: reading variables, and saying what is wrong with them.
namespace muster::placement {

using Number = absl::StatusOr<Sourced<std::int64_t>>;
using Text = absl::StatusOr<Sourced<std::string>>;
using Hosts = absl::StatusOr<Sourced<std::vector<std::string>>>;

absl::Status NotSet(absl::string_view name);
absl::Status Malformed(absl::string_view name, absl::string_view value, absl::string_view why);
// For a variable that was read, and so has one source.
absl::Status Malformed(const Sourced<std::string>& variable, absl::string_view why);

bool IsDigits(absl::string_view text);
std::optional<std::int64_t> ParseDigits(absl::string_view text);
std::optional<std::uint16_t> ParsePort(absl::string_view text);  // From 1 to 65535.

// An IP address or a host name. Brackets around an IPv6 address are dropped.
std::optional<std::string> ParseHost(absl::string_view text);

Text ReadText(const Environment& environment, const std::string& name);

Hosts ReadHost(const Environment& environment, const std::string& name);

// A number that is small enough to be a rank or a count of ranks, so that products do not overflow.
Number ReadCount(const Environment& environment, const std::string& name);
Number ReadCountOr(const Environment& environment, const std::string& name, std::int64_t otherwise);

// Reads `name`, or `fallback` if that is not set.
Number ReadEither(const Environment& environment, const std::string& name,
                  const std::string& fallback);

// The size that arguments or MUSTER_WORLD_SIZE give, or else the variable `name`.
Number WorldSize(const Environment& environment, const ExplicitPlacement& known,
                 const std::string& name);

// For what only refines a placement: a malformed value counts as absent.
std::optional<std::int64_t> ReadHint(const Environment& environment, const std::string& name);

std::vector<std::string> Joined(std::vector<std::string> first,
                                const std::vector<std::string>& second);

// A port above Linux's default ephemeral range, which no outgoing connection will have taken.
inline constexpr std::int64_t kDerivedPorts = 4096;
inline std::int64_t PortFor(std::int64_t id) { return 65536 - kDerivedPorts + id % kDerivedPorts; }

// A port for the coordinator, from torchrun's in the variable `name`. torchrun listens on that one
// itself, and the port after it is often the next job's.
Number PortBeside(const Environment& environment, const std::string& name);

}  // namespace muster::placement
