#pragma once

#include <mutex>
#include <set>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "net/address.h"

namespace muster {

// Who may use a protocol that cannot prove a token, as JAX's and torchft's cannot. Thread-safe.
class AllowList {
 public:
  // With `own_user`, it also has this user's processes on this host.
  AllowList(std::vector<Cidr> ranges, bool own_user)
      : ranges_(std::move(ranges)), own_user_(own_user) {}

  // For each new connection, before Admits() is asked about it.
  void Note(int socket, const SocketAddress& peer);
  bool Admits(const SocketAddress& peer) const;

 private:
  const std::vector<Cidr> ranges_;
  const bool own_user_;
  mutable std::mutex mutex_;
  std::set<std::string> own_peers_;  // An entry lasts until its port is another user's.
};

bool InRanges(const std::vector<Cidr>& ranges, const SocketAddress& address);

// InvalidArgument: the message names the option `allow`.
absl::StatusOr<std::vector<Cidr>> ParseRanges(const std::vector<std::string>& texts);

// Those that MUSTER_TORCHFT_ALLOW lists, between commas.
absl::StatusOr<std::vector<Cidr>> TorchftRanges();

}  // namespace muster
