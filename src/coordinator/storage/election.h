#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "coordinator/storage/storage.h"
#include "net/address.h"
#include "net/tls.h"

namespace muster {

namespace etcd {
class Client;
}

// etcd keeps every revision until it is compacted, and its default quota is 2 GiB.
inline constexpr std::size_t kMaxStoreBytesInEtcd = std::size_t{64} << 20U;

struct EtcdOptions {
  std::vector<HostPort> members;  // Empty for no etcd.
  bool secure = false;
  TlsFiles tls = {{"--etcd-cert"}, {"--etcd-key"}, {"--etcd-ca"}};
  std::string prefix = "/muster";
  bool prefix_given = false;  // It then names the job, which the default cannot.
  absl::Duration lease = absl::Seconds(5);

  // Reads "http://a:2379,https://b:2379" or "a:2379" into `members` and `secure`.
  absl::Status ParseUrls(absl::string_view urls);
};

// One coordinator's part in choosing the leader: the one whose lease holds the key PREFIX/leader.
class Election {
 public:
  struct Result {
    std::shared_ptr<Storage> storage;  // If this one has won. It resigns when the storage goes.
    std::string leader;                // Otherwise the address of the one that leads.
  };

  // `address` is how this coordinator is known. InvalidArgument: the message names the flag.
  static absl::StatusOr<Election> Create(const EtcdOptions& options, std::string address);

  // Tries once, for a second or so. Unavailable: etcd does not answer.
  absl::StatusOr<Result> Stand() const;

  // The record of the job that has the prefix, if one has. Fails as Stand() does.
  absl::StatusOr<std::optional<std::string>> Owner() const;

  const std::string& prefix() const { return options_.prefix; }

 private:
  Election() = default;

  EtcdOptions options_;
  std::string address_;
  std::shared_ptr<etcd::Client> client_;
};

}  // namespace muster
