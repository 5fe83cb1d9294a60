#pragma once

#include <memory>
#include <optional>

#include <absl/status/statusor.h>

#include "worker/replica/quorum_links.h"

// How the members of a relayed quorum pass its list down a tree, so that the coordinator sends it
// only once. Each dials its source, which sends the byte 1, a length in eight bytes, and a
// CoordinatorMessage that announces the whole quorum.
namespace muster {

struct RelayOptions {
  std::shared_ptr<const Quorum> announced;
  std::optional<RelayParent> relay_parent;  // The first member has none.
  ReplicaId self = {};
  const Cancellation* cancellation = nullptr;
};

// Gives the quorum with its members, once this one has passed them on. Errors are as the links'.
absl::StatusOr<std::shared_ptr<const Quorum>> RelayMemberList(Listener& listener,
                                                              const QuorumLinks::Options& options,
                                                              const RelayOptions& relay);

}  // namespace muster
