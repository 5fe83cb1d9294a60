#pragma once

#include <cstdint>

// The kernel hands a free port out again, so a process that runs many jobs in turn may find two of
// them at one address. Thread-safe.
namespace muster {

void NoteFreePortTaken(std::uint16_t port);  // By a CoordinationService of this process.
int TimesTakenAsFree(std::uint16_t port);

}  // namespace muster
