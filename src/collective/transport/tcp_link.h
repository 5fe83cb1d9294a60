#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "collective/transport/link.h"
#include "net/connection.h"

namespace muster {

// Both ends must list the connections in one order. They carry the frames by turns.
// `keep` gets them when the link is destroyed, unless they have carried something wrong.
using KeepConnections = std::function<void(std::vector<Connection>)>;
std::unique_ptr<Link> NewTcpLink(std::vector<Connection> connections, KeepConnections keep = {});

}  // namespace muster
