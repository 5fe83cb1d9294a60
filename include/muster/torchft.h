#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <absl/time/time.h>

// torchft's Lighthouse and Manager, and clients for them. Each works with torchft's own others.
// All are thread-safe. Addresses are "http://host:port", or "host:port". docs/torchft.md is the
// manual.
namespace muster {

class UnaryClient;

namespace torchft {

struct QuorumMember {
  std::string replica_id;
  std::string address;  // Of its Manager.
  std::string store_address;
  std::int64_t step = 0;
  std::uint64_t world_size = 0;
  bool shrink_only = false;
  std::string data;  // JSON, or empty. Only passed on.
  std::int64_t commit_failures = 0;
  std::vector<std::string> reconfigure_handles;  // Of its ranks, by group rank.
  std::string unknown_fields;  // Those of a newer torchft, as protobuf's bytes. Only passed on.
};

struct Quorum {
  std::int64_t quorum_id = 0;
  std::vector<QuorumMember> participants;
  absl::Time created;
};

// What one rank of a replica asks its Manager.
struct RankRequest {
  std::int64_t group_rank = 0;
  std::int64_t step = 0;
  std::string checkpoint_metadata;
  bool shrink_only = false;
  bool init_sync = true;  // At step zero, all take one replica's state.
  std::int64_t commit_failures = 0;
  std::string reconfigure_handle;  // What its peers need to build a process group with it.
};

// A replica's rank is its position among the quorum's ids, in byte order.
struct QuorumResult {
  std::int64_t quorum_id = 0;
  std::int64_t replica_rank = 0;
  std::int64_t replica_world_size = 1;
  std::vector<std::string> replica_ids;
  std::vector<std::string> reconfigure_handles;  // Of this group rank in each replica.
  std::string store_address;
  std::int64_t commit_failures = 0;

  // Of the replicas that are at the highest step.
  std::int64_t max_step = 0;
  std::optional<std::int64_t> max_replica_rank;
  std::int64_t max_world_size = 1;

  bool heal = false;
  std::optional<std::int64_t> recover_src_replica_rank;
  std::string recover_src_manager_address;
  std::vector<std::int64_t> recover_dst_replica_ranks;
};

// Decides which replicas take part in each step, and shows that on a web page.
class LighthouseServer {
 public:
  struct Options {
    std::string bind = "127.0.0.1:0";  // Port zero takes a free one.
    int min_replicas = 1;
    absl::Duration join_timeout = absl::Milliseconds(100);  // For replicas that are alive but late.
    absl::Duration heartbeat_timeout = absl::Seconds(5);
    // Who may connect, beside this user's processes on this host. If empty, MUSTER_TORCHFT_ALLOW.
    std::vector<std::string> allow;
    std::string
        token;  // Its page key may kill a replica. If empty, MUSTER_TOKEN or the user's own.
  };

  static absl::StatusOr<LighthouseServer> Start(const Options& options);

  LighthouseServer(LighthouseServer&&) noexcept;
  LighthouseServer& operator=(LighthouseServer&&) noexcept;
  ~LighthouseServer();  // Calls that are waiting fail with Unavailable.

  const std::string& address() const;  // With this machine's name, whatever host was bound.

 private:
  class Impl;
  explicit LighthouseServer(std::unique_ptr<Impl> impl);
  std::unique_ptr<Impl> impl_;
};

// Gathers the ranks of one replica, and speaks for them to the Lighthouse. It admits this user's
// processes on this host, and the ranges of MUSTER_TORCHFT_ALLOW.
class ManagerServer {
 public:
  struct Options {
    std::string replica_id;
    std::string lighthouse_address;
    std::string hostname = "127.0.0.1";  // By which the other replicas reach this server.
    std::string bind = "127.0.0.1:0";
    std::string store_address;
    int world_size = 1;  // The ranks of this replica.
    absl::Duration heartbeat_interval = absl::Milliseconds(100);
    // For the first contact with the Lighthouse, and for its return after an outage.
    absl::Duration connect_timeout = absl::Seconds(60);
    std::int64_t quorum_retries = 0;  // Negative means no limit.
    // What a Kill call does. By default the process exits with status 1, as torchft's does.
    std::function<void()> on_kill;
  };

  // Unavailable: no Lighthouse answered within `connect_timeout`.
  // InvalidArgument: the Lighthouse is on another host, and MUSTER_TORCHFT_ALLOW is not set.
  static absl::StatusOr<ManagerServer> Start(const Options& options);

  ManagerServer(ManagerServer&&) noexcept;
  ManagerServer& operator=(ManagerServer&&) noexcept;
  ~ManagerServer();  // The replica leaves the job. Calls that are waiting fail with Unavailable.

  const std::string& address() const;

 private:
  class Impl;
  explicit ManagerServer(std::unique_ptr<Impl> impl);
  std::unique_ptr<Impl> impl_;
};

// For both clients, a call that runs out of time gives DeadlineExceeded, and a lost connection is
// made again by the next call.
class LighthouseClient {
 public:
  static absl::StatusOr<LighthouseClient> Connect(const std::string& address,
                                                  absl::Duration timeout);

  // Waits for a quorum that has this member. That counts as one heartbeat, at its start.
  absl::StatusOr<Quorum> RequestQuorum(const QuorumMember& member, absl::Duration timeout) const;
  absl::Status Heartbeat(const std::string& replica_id, absl::Duration timeout) const;

 private:
  explicit LighthouseClient(std::shared_ptr<UnaryClient> client);
  std::shared_ptr<UnaryClient> client_;
};

class ManagerClient {
 public:
  static absl::StatusOr<ManagerClient> Connect(const std::string& address, absl::Duration timeout);

  // Waits for the replica's other ranks, and then for the Lighthouse.
  absl::StatusOr<QuorumResult> RequestQuorum(const RankRequest& request,
                                             absl::Duration timeout) const;
  // What that rank gave with its latest request.
  absl::StatusOr<std::string> CheckpointMetadata(std::int64_t rank, absl::Duration timeout) const;
  // Waits for the replica's other ranks. True if all voted yes, on the same step.
  absl::StatusOr<bool> ShouldCommit(std::int64_t group_rank, std::int64_t step, bool vote,
                                    absl::Duration timeout) const;
  // Ends the Manager's process.
  absl::Status Kill(const std::string& reason, absl::Duration timeout) const;

 private:
  explicit ManagerClient(std::shared_ptr<UnaryClient> client);
  std::shared_ptr<UnaryClient> client_;
};

}  // namespace torchft
}  // namespace muster
