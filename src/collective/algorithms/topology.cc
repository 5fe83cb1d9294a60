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

Place OwnPlace() {
  static const Place kMachine = [] {
    Place place = {.processors = static_cast<int>(std::max(sysconf(_SC_NPROCESSORS_ONLN), 1L))};
    std::string boot;
    std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
    for (const char digit : boot)
      place.machine = Mix(place.machine, static_cast<std::uint8_t>(digit));
    return place;
  }();
  struct stat network = {};
  stat("/proc/thread-self/ns/net", &network);
  return {.machine = Mix(kMachine.machine, network.st_ino), .processors = kMachine.processors};
}

Fabric FabricOf(std::span<const Place> places, std::span<const int> positions) {
  Fabric fabric = {.ranks = static_cast<int>(positions.size())};
  std::map<int, int> on_host;
  std::map<std::uint64_t, int> on_machine;
  for (const int position : positions) {
    const Place& place = places[position];
    fabric.largest_host = std::max(fabric.largest_host, ++on_host[place.host]);
    fabric.crowding = std::max(fabric.crowding,
                               static_cast<double>(++on_machine[place.machine]) / place.processors);
  }
  fabric.hosts = static_cast<int>(on_host.size());
  if (fabric.hosts > 1)
    fabric.medium = on_machine.size() > 1 ? Medium::kNetwork : Medium::kLoopback;
  return fabric;
}

}  // namespace muster
