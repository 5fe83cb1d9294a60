#include "protocol/quorum/last_quorum.h"

namespace muster {

Seat* History::SeatOf(ReplicaId replica, const ReplicaRecord& process) {
  const auto found = seats.find(replica);
  const bool seated = found != seats.end() && found->second.incarnation == process.incarnation;
  return seated ? &found->second : nullptr;
}

const Seat* History::SeatOf(ReplicaId replica, const ReplicaRecord& process) const {
  const auto found = seats.find(replica);
  const bool seated = found != seats.end() && found->second.incarnation == process.incarnation;
  return seated ? &found->second : nullptr;
}

bool History::IsCurrent(const std::optional<Version>& version) const {
  return version && (version == header.base || header.Committed(*version));
}

std::optional<Version> History::BroughtBy(const Join& join) const {
  // It has given this quorum up, even if the checkpoint that it then read was the base.
  if (join.reloaded == header.id) return std::nullopt;
  if (IsCurrent(join.version)) return join.version;
  // It was prepared for the base, and missed the announcement that would have told it to commit.
  if (join.Brings(header.base)) return header.base;
  return std::nullopt;
}

bool History::IsHolder(ReplicaId replica, const ReplicaRecord& process) const {
  const Seat* seat = SeatOf(replica, process);
  return seat != nullptr && seat->has_state && process.presence == Presence::kConnected &&
         process.responsive();
}

}  // namespace muster
