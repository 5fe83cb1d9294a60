#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "etcd/etcd.pb.h"
#include "rpc/grpc/unary_client.h"

namespace muster::etcd {

// Calls on an etcd cluster. Each goes to one member after another until `deadline`, so it must be
// safe to repeat. Unavailable: none answered. Thread-safe.
class Client {
 public:
  // A member that has not answered within `attempt_timeout` is passed over.
  Client(const std::vector<HostPort>& members, const std::optional<ClientTls>& tls,
         absl::Duration attempt_timeout);

  absl::StatusOr<Found> Read(const Range& range, absl::Time deadline);
  absl::StatusOr<Outcome> Transact(const Transaction& transaction, absl::Time deadline);
  absl::StatusOr<Lease> Grant(absl::Duration length, absl::Time deadline);
  absl::StatusOr<Lease> Renew(std::int64_t lease, absl::Time deadline);
  void Revoke(std::int64_t lease, absl::Time deadline);

 private:
  template <typename Reply>
  absl::StatusOr<Reply> Call(const char* method, const std::string& request, absl::Time deadline);

  std::deque<UnaryClient> members_;
  const absl::Duration attempt_timeout_;
  const bool secure_;
  std::atomic<std::size_t> preferred_ = 0;
};

// A transaction that holds only if `key` was made at that revision, or is absent for zero.
Transaction IfCreatedAt(const std::string& key, std::int64_t revision);

// The same, if that lease has the key too. An etcd that was restored or made anew repeats its
// revisions, but not its leases' ids.
Transaction IfStillHeld(const std::string& key, std::int64_t revision, std::int64_t lease);

}  // namespace muster::etcd
