#include "protocol/quorum/last_quorum.h"

namespace muster {

QuorumMember* LastQuorum::MemberOf(ReplicaId replica, const ReplicaRecord& process) {
  const auto found = members.find(replica);
  const bool in_last_quorum =
      found != members.end() && found->second.incarnation == process.incarnation;
  return in_last_quorum ? &found->second : nullptr;
}

const QuorumMember* LastQuorum::MemberOf(ReplicaId replica, const ReplicaRecord& process) const {
  const auto found = members.find(replica);
  const bool in_last_quorum =
      found != members.end() && found->second.incarnation == process.incarnation;
  return in_last_quorum ? &found->second : nullptr;
}

bool LastQuorum::IsCurrent(const std::optional<Version>& version) const {
  return version && (version == header.base || header.Committed(*version));
}

std::optional<Version> LastQuorum::BroughtBy(const Join& join) const {
  // It has given this quorum up, even if the checkpoint that it then read was the base.
  if (join.reloaded == header.id) return std::nullopt;
  if (IsCurrent(join.version)) return join.version;
  // It was prepared for the base, and missed the announcement that would have told it to commit.
  if (join.Brings(header.base)) return header.base;
  return std::nullopt;
}

bool LastQuorum::IsHolder(ReplicaId replica, const ReplicaRecord& process) const {
  const QuorumMember* member = MemberOf(replica, process);
  return member != nullptr && member->has_state && process.presence == Presence::kConnected &&
         process.responsive();
}

}  // namespace muster
