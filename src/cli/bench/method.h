#pragma once

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "workload.h"

// How a collective is timed. The programs in bench/ include this too, so that every library is
// measured by the same code.
namespace muster::cli {

// How many the calling thread may run on.
inline int ProcessorCount() {
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
}

// Gives the calling thread a processor of its own, if there is one for every rank.
inline void BindToProcessor(int rank, int ranks) {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0 || CPU_COUNT(&allowed) < ranks) return;
  int seen = 0;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &allowed) == 0 || seen++ != rank) continue;
    cpu_set_t own;
    CPU_ZERO(&own);
    CPU_SET(cpu, &own);
    sched_setaffinity(0, sizeof own, &own);
  }
}

// The slowest rank's seconds, so that all ranks take the same decisions from it.
inline std::optional<double> TimeBatch(BenchGroup& group, Workload& workload, std::int64_t calls) {
  double seconds = 0;
  if (!group.Max(seconds)) return std::nullopt;
  const auto began = std::chrono::steady_clock::now();
  for (std::int64_t call = 0; call < calls; ++call) {
    if (!workload.Call(group)) return std::nullopt;
  }
  seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
  if (!group.Max(seconds)) return std::nullopt;
  return seconds;
}

// For each call of the median batch. Empty if a call failed, or a result before or after was wrong.
inline std::optional<double> MedianMicroseconds(BenchGroup& group, Workload& workload) {
  constexpr double kBatchSeconds = 0.01;
  constexpr std::size_t kBatches = 5;
  constexpr std::size_t kLongBatches = 3;  // Enough once they have taken kLongSeconds.
  constexpr double kLongSeconds = 0.06;

  if (!workload.CallAndCheck(group)) return std::nullopt;
  std::vector<double> batches;
  double total = 0;
  std::int64_t calls = 1;
  while (batches.size() != kBatches && (batches.size() != kLongBatches || total < kLongSeconds)) {
    const std::optional<double> seconds = TimeBatch(group, workload, calls);
    if (!seconds) return std::nullopt;
    if (*seconds >= kBatchSeconds / 2) {
      batches.push_back(*seconds);
      total += *seconds;
      continue;
    }
    // Growing the batch is also the warm-up. Earlier batches were long only by accident.
    calls *= static_cast<std::int64_t>(std::min(kBatchSeconds / *seconds, 8.0));
    batches.clear();
    total = 0;
  }
  if (!workload.CallAndCheck(group)) return std::nullopt;
  std::ranges::sort(batches);
  return batches[batches.size() / 2] * 1e6 / static_cast<double>(calls);
}

}  // namespace muster::cli
