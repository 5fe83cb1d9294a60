#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <vector>

namespace muster::stand_in {

// __init__.py has the same layout.
struct Copy {
  std::int64_t direction;  // A cudaMemcpyKind.
  std::int64_t bytes;
  std::int64_t pinned;
  std::int64_t stream;
};

struct Memory {
  std::int64_t bytes = 0;
  std::int64_t peak = 0;
};

struct Counters {
  std::atomic<std::int64_t> host_waits = 0;
  std::atomic<std::int64_t> collectives = 0;
  std::atomic<std::int64_t> communicators = 0;
  std::mutex mutex;  // For the rest.
  std::vector<Copy> copies;
  Memory device;
  Memory pinned;
};

inline Counters& Counts() {
  static auto* const counters = new Counters;  // Streams' threads outlive static objects.
  return *counters;
}

}  // namespace muster::stand_in
