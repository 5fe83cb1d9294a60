#pragma once

#include <memory>
#include <vector>

#include "base/posix.h"
#include "collective/transport/link.h"

namespace muster {

// Both ends must list the connections in one order. They carry the frames by turns.
std::unique_ptr<Link> NewTcpLink(std::vector<UniqueFd> sockets);

}  // namespace muster
