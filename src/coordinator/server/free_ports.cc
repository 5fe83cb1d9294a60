#include "coordinator/server/free_ports.h"

#include <array>
#include <atomic>

namespace muster {
namespace {

std::array<std::atomic<int>, UINT16_MAX + 1> times_taken;

}  // namespace

void NoteFreePortTaken(std::uint16_t port) { ++times_taken[port]; }
int TimesTakenAsFree(std::uint16_t port) { return times_taken[port]; }

}  // namespace muster
