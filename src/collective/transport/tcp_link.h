#pragma once

#include <memory>
#include <vector>

#include "collective/transport/link.h"
#include "net/connection.h"

namespace muster {

// Both ends must list the connections in one order. They carry the frames by turns.
std::unique_ptr<Link> NewTcpLink(std::vector<Connection> connections);

}  // namespace muster
