#pragma once

#include <cstdint>
#include <optional>
#include <tuple>

#include "base/ids.h"

namespace muster {

// Names one exact state: equal versions mean equal bits.
struct Version {
  QuorumId quorum = {};   // The quorum that committed the last step; zero for a fresh state.
  std::int64_t step = 0;  // Steps committed.
  // A fresh state's incarnation or checkpoint, or else the quorum's origin. It keeps versions apart
  // even if a coordinator that lost its state uses a quorum id again.
  std::uint64_t origin = 0;
  // The last step had no update. A prepared member that missed the vote learns that from here.
  bool skipped = false;

  bool operator==(const Version&) const = default;
};

// A member prepares a version before it knows whether the step is skipped.
inline bool SameStep(const Version& a, const Version& b) {
  return a.quorum == b.quorum && a.step == b.step && a.origin == b.origin;
}

inline bool IsNewer(const Version& a, const Version& b) {
  return std::tie(a.quorum, a.step) > std::tie(b.quorum, b.step);
}

inline void KeepNewest(std::optional<Version>& newest, const std::optional<Version>& version) {
  if (version && (!newest || IsNewer(*version, *newest))) newest = version;
}

inline void KeepEarliest(std::optional<std::int64_t>& earliest, std::optional<std::int64_t> step) {
  if (step && (!earliest || *step < *earliest)) earliest = step;
}

// What a member remembers of a quorum, and reports to a coordinator that may have forgotten it.
struct QuorumHeader {
  QuorumId id = {};
  std::uint64_t origin = 0;  // Random for each run of a coordinator.
  Version base;
  std::int64_t total_steps = 0;           // Where the job ends,
  std::optional<std::int64_t> stop_step;  // unless the program has stopped it at this one.
  std::uint64_t run = 0;                  // Tells this job from others, in all its stages.

  bool operator==(const QuorumHeader&) const = default;

  bool Committed(const Version& version) const {
    return version.quorum == id && version.origin == origin;
  }
};

}  // namespace muster
