#include "coordinator/compat/torchft/assignment.h"

#include <algorithm>
#include <vector>

#include "base/text.h"
#include "protocol/quorum/recovery_plan.h"

namespace muster::torchft {

absl::StatusOr<QuorumResult> Assign(const Quorum& quorum, const std::string& replica_id,
                                    std::int64_t group_rank, bool init_sync) {
  std::vector<const QuorumMember*> members;
  members.reserve(quorum.participants.size());
  for (const QuorumMember& member : quorum.participants) members.push_back(&member);
  std::ranges::sort(members, {}, &QuorumMember::replica_id);
  const auto own = std::ranges::find(members, replica_id, &QuorumMember::replica_id);
  if (own == members.end()) {
    return absl::NotFoundError("replica " + Printable(replica_id) +
                               " not participating in returned quorum");
  }

  const auto position = static_cast<int>(own - members.begin());
  QuorumResult result = {
      .quorum_id = quorum.quorum_id,
      .replica_rank = position,
      .replica_world_size = std::ssize(members),
      .commit_failures =
          std::ranges::max(members, {}, &QuorumMember::commit_failures)->commit_failures,
      .max_step = std::ranges::max(members, {}, &QuorumMember::step)->step};
  std::vector<const QuorumMember*> up_to_date;
  for (const QuorumMember* member : members) {
    result.replica_ids.push_back(member->replica_id);
    const std::vector<std::string>& handles = member->reconfigure_handles;
    result.reconfigure_handles.push_back(group_rank < std::ssize(handles) ? handles[group_rank]
                                                                          : "");
    if (member->step != result.max_step) continue;
    if (member == *own) result.max_replica_rank = std::ssize(up_to_date);
    up_to_date.push_back(member);
  }
  result.max_world_size = std::ssize(up_to_date);
  // Each rank of a replica has another primary, to spread the load.
  const QuorumMember* primary = up_to_date[group_rank % std::ssize(up_to_date)];
  result.store_address = primary->store_address;

  std::vector<bool> heals;
  heals.reserve(members.size());
  for (const QuorumMember* member : members) {
    heals.push_back(init_sync && result.max_step == 0 ? member != primary
                                                      : member->step != result.max_step);
  }
  const std::vector<int> partners =
      DealPartners(heals, position, /*stripes=*/1, /*first=*/group_rank);
  result.heal = heals[position];
  if (result.heal) {
    result.recover_src_replica_rank = partners.front();
    result.recover_src_manager_address = members[partners.front()]->address;
  } else {
    result.recover_dst_replica_ranks.assign(partners.begin(), partners.end());
  }
  return result;
}

}  // namespace muster::torchft
