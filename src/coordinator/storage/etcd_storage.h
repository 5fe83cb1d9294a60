#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include <absl/time/time.h>

#include "coordinator/storage/etcd_client.h"
#include "coordinator/storage/storage.h"

namespace muster {

// One coordinator's time as the leader.
struct LeaderLease {
  std::string prefix;
  std::int64_t term = 0;  // The revision at which it made the leader's key.
  std::int64_t lease = 0;
  absl::Duration length;
  absl::Time asked;  // For the lease, which therefore lasts at least `length` from then.
};

inline std::string LeaderKey(const std::string& prefix) { return prefix + "/leader"; }
inline std::string OwnerKey(const std::string& prefix) { return prefix + "/owner"; }

// It needs no lease, so a standby can see whose the prefix is.
absl::StatusOr<std::optional<std::string>> ReadOwner(etcd::Client& client,
                                                     const std::string& prefix,
                                                     absl::Time deadline);

// Renews the lease for as long as it lives. Each write is a transaction that holds only while the
// leader's key is of this term, so a deposed leader changes nothing, whatever its clock says.
//
// Format 1: a part's bytes are the values of the keys PREFIX/quorum/EDITION/PIECE, or of those
// below PREFIX/store, both numbers in 16 hexadecimal digits. Each value starts with the byte 1, and
// then has a 1 if it ends what Replace() wrote, or else a 0. The last edition with such an end
// counts. The owner is the value of PREFIX/owner, as it is.
std::shared_ptr<Storage> MakeEtcdStorage(std::shared_ptr<etcd::Client> client,
                                         LeaderLease leader_lease);

}  // namespace muster
