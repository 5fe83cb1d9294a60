#pragma once

#include <span>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

#include "muster/communicator.h"
#include "net/rendezvous.h"

namespace muster {

// A communicator's options, checked, and with the environment's defaults filled in.
struct Settings : Communicator::Options {
  static absl::StatusOr<Settings> From(const Communicator::Options& options);

  int size() const { return static_cast<int>(addresses.size()); }

  // The rank that errors show for a position.
  int NameOf(int position) const { return rank_names.empty() ? position : rank_names[position]; }

  // With `dial` set for the ranks before this one.
  Rendezvous::Peer PeerAt(int position) const {
    return {NameOf(position), addresses[position], position < rank};
  }
  absl::Status CannotConnect(int position, absl::StatusCode code, absl::string_view why) const;

  // For a communicator of the ranks at `positions`, this one among them.
  Settings Among(std::span<const int> positions) const;

  // With no peers yet. A link's connection 0 is for control, and those from 1 on are for data.
  Rendezvous PlanFor(int connection) const;
};

// Whether two positions are linked from the start: all pairs in a small world, and otherwise those
// that are a power of two apart around the ring. Failures spread along these links.
bool AreNeighbours(int size, int one, int other);
bool IsFullMesh(int size);

}  // namespace muster
