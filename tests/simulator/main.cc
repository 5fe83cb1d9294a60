// simulate SEED          replays one seed, and prints all that happens
// simulate FIRST COUNT   runs many, and prints those that fail
// simulate --members N   takes a job of that size through its life, and prints a JSON line a phase

#include <cstdint>
#include <iostream>
#include <string_view>

#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>

#include "base/limits.h"
#include "simulator/large_job.h"
#include "simulator/simulation.h"

namespace muster::sim {
namespace {

int RunSeeds(std::uint64_t first, std::uint64_t count, std::ostream* trace) {
  Coverage coverage;
  std::uint64_t failed = 0;
  for (std::uint64_t i = 0; i < count; ++i) {
    const auto violation = Simulate(first + i, coverage, trace);
    if (!violation) continue;
    std::cout << *violation << "\n";
    ++failed;
  }
  std::cout << count - failed << " passed, " << failed << " failed\n";
  return failed == 0 ? 0 : 1;
}

int RunLargeJob(int members) {
  const auto phases = SimulateLargeJob(members);
  if (!phases.ok()) {
    std::cerr << phases.status().message() << "\n";
    return 1;
  }
  for (const Phase& phase : *phases) {
    std::cout << absl::StrFormat(
                     R"({"phase": "%s", "seconds": %.6f, "messages": %d, "records": %d})",
                     phase.name, absl::ToDoubleSeconds(phase.work), phase.messages, phase.records)
              << "\n";
  }
  return 0;
}

}  // namespace
}  // namespace muster::sim

int main(int argc, char** argv) {
  std::uint64_t first = 0;
  int count = 0;
  const bool seeded = argc > 1 && absl::SimpleAtoi(argv[1], &first);
  const bool counted = argc == 3 && absl::SimpleAtoi(argv[2], &count) && count > 0;
  if (seeded && argc == 2) return muster::sim::RunSeeds(first, 1, &std::cout);
  if (seeded && counted) return muster::sim::RunSeeds(first, count, nullptr);
  if (counted && std::string_view(argv[1]) == "--members" && count >= 4 &&
      count <= muster::kMaxRanks) {
    return muster::sim::RunLargeJob(count);
  }
  std::cerr
      << "usage: simulate SEED, simulate FIRST_SEED COUNT, or simulate --members N (from 4)\n";
  return 2;
}
