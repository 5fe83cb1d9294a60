#include "collective/algorithms/topology.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <string>

namespace muster {

std::uint64_t Mix(std::uint64_t hash, std::uint64_t value) {
  hash = (hash ^ value) * 0x9e3779b97f4a7c15;
  hash = (hash ^ (hash >> 32)) * 0xd6e8feb86659fd93;
  return hash ^ (hash >> 32);
}

RankLocation OwnLocation() {
  static const RankLocation kMachine = [] {
    RankLocation location = {.processors =
                                 static_cast<int>(std::max(sysconf(_SC_NPROCESSORS_ONLN), 1L))};
    std::string boot;
    std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
    for (const char digit : boot)
      location.machine = Mix(location.machine, static_cast<std::uint8_t>(digit));
    return location;
  }();
  struct stat network = {};
  stat("/proc/thread-self/ns/net", &network);
  return {.machine = Mix(kMachine.machine, network.st_ino), .processors = kMachine.processors};
}

Topology TopologyOf(std::span<const RankLocation> locations, std::span<const int> positions) {
  Topology topology = {.ranks = static_cast<int>(positions.size())};
  std::map<int, int> on_host;
  std::map<std::uint64_t, int> on_machine;
  for (const int position : positions) {
    const RankLocation& location = locations[position];
    topology.largest_host = std::max(topology.largest_host, ++on_host[location.host]);
    topology.crowding =
        std::max(topology.crowding,
                 static_cast<double>(++on_machine[location.machine]) / location.processors);
  }
  topology.hosts = static_cast<int>(on_host.size());
  if (topology.hosts > 1)
    topology.link_kind = on_machine.size() > 1 ? LinkKind::kNetwork : LinkKind::kLoopback;
  return topology;
}

}  // namespace muster
