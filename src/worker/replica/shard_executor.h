#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "collective/transport/kept_connections.h"
#include "muster/replica.h"
#include "state/checkpoint/folder.h"
#include "state/checkpoint/writer.h"
#include "state/replica_state.h"
#include "worker/bootstrap/peer_addresses.h"
#include "worker/replica/feeds.h"
#include "worker/replica/learner.h"
#include "worker/replica/quorum_links.h"
#include "worker/replica/shard_messages.h"
#include "worker/replica/stage.h"

namespace muster {

// One rank's part of a replica: its state, its links to the same shard of the other members, and
// its checkpoints. It decides nothing.
//
// A failure of the links is no error here: it closes them, and is given as a Fault. An error
// that is returned is one that no other quorum would cure, and ends the replica.
class ShardExecutor {
 public:
  static absl::StatusOr<std::unique_ptr<ShardExecutor>> Create(ReplicaState state,
                                                               const Replica::Options& options,
                                                               const BootstrapConfig& settings,
                                                               Shard shard, const Stage& stage);
  ShardExecutor(const ShardExecutor&) = delete;
  ShardExecutor& operator=(const ShardExecutor&) = delete;
  ~ShardExecutor();  // Waits for a checkpoint that is being written.

  int rank() const { return settings_.placement.rank; }
  Shard shard() const { return shard_; }
  const std::string& token() const { return settings_.token; }
  const std::optional<CheckpointFolder>& folder() const { return folder_; }
  bool writing() const { return writer_ && writer_->busy(); }
  absl::Duration write_cost() const { return writer_->cost(); }

  std::uint64_t state_bytes() const { return state_.image().bytes(); }  // When last seen.

  // A checkpoint or a feed is reading the program's memory.
  bool reads_state() const;
  void Detach();  // The program is about to change that.
  // The program is about to run, so what its save() gave last is no longer the state.
  void ForgetCapture();
  // The program may still be running, so these are to be read where they have been copied to.
  absl::Status MoveBuffers(const State& buffers) { return state_.Move(buffers); }
  // It has the size of one of the state's buffers or more than any, and is not all zeros.
  bool LooksLikeGradient(Array array) const;
  std::string BufferNames() const;

  // When a member of the quorum was last known to be at work. Thread-safe.
  void NoteMembersBusy(absl::Time time) { members_busy_at_ = absl::ToUnixMicros(time); }
  absl::Duration members_idle_for() const;

  // Must come before listener() and peers().
  absl::Status Listen(const SocketAddress& coordinator);
  Listener& listener() { return *listener_; }
  const PeerAddresses& peers() const { return *peers_; }

  QuorumLinks::Options link_options() const;

  absl::StatusOr<shard::Linked> Link(const shard::Enter& enter,
                                     std::shared_ptr<Cancellation> cancellation);
  absl::StatusOr<shard::Transferred> Execute(const shard::Transfer& command);
  absl::StatusOr<shard::Hashed> Execute(shard::Hash command);
  absl::StatusOr<shard::Difference> Execute(shard::FindDifference command);
  absl::StatusOr<shard::DiskResult> Execute(const shard::UseDisk& command);
  // The first is for Follow::Kind::kFetch, and the second for the other kinds.
  absl::StatusOr<shard::Followed> Follow(const shard::Follow& command,
                                         const std::shared_ptr<Cancellation>& cancellation);
  absl::StatusOr<shard::Followed> Execute(const shard::Follow& command);
  void NoteSkipped(std::int64_t step);

  bool linked() const { return links_.has_value(); }
  QuorumLinks& links() { return *links_; }
  void Unlink();

  // An attempt's calls go to the links and from there to the feeds, or else come from the log.
  absl::Status BeginAttempt(const shard::BeginStep& begin);
  void NoteCommit(bool skipped);
  std::shared_ptr<const Cancellation> attempt_end() const;
  Feeds& feeds() { return feeds_; }
  // A learner could not replay such steps, so there are no feeds from now on.
  void NoteIrreversible();
  // Where the attempt's reductions have written, once none is under way.
  std::span<const void* const> touched() const { return touched_; }

  absl::Status Allreduce(Array array, const ReduceOptions& options);
  absl::StatusOr<GatheredBytes> AllgatherBytes(std::span<const std::byte> bytes);
  void StartAllreduce(Array array, const ReduceOptions& options);
  bool has_started() const { return !started_.empty(); }
  absl::Status FinishStarted();  // Gives a result of the links.

  // Takes the result of a call on the links, and closes them if that has failed.
  absl::StatusOr<std::optional<Fault>> CheckLinks(const absl::Status& result);
  void CloseLinks(const Fault& why);

 private:
  ShardExecutor(ReplicaState state, const Replica::Options& options, BootstrapConfig settings,
                Shard shard);

  absl::Status Capture();
  void ForgetState();  // Before it is overwritten.
  absl::Status Allreduce(Communicator& links, Array array, const ReduceOptions& options);
  absl::StatusOr<shard::Transferred> Heal();
  absl::StatusOr<shard::DiskResult> Read(CheckpointId id);
  void StartWrite(const shard::UseDisk& command);
  absl::Status Rescue(const shard::UseDisk& command);

  ReplicaState state_;
  bool captured_ = false;
  int stage_ = 0;
  std::atomic<std::int64_t> members_busy_at_ = 0;
  const BootstrapConfig settings_;
  const Shard shard_;
  const Transport transport_;
  const absl::Duration timeout_;
  std::optional<absl::Time> attempt_began_;
  absl::Duration last_attempt_;  // Until its Detach(), as the best guess at the next.

  std::optional<CheckpointFolder> folder_;
  std::optional<CheckpointWriter> writer_;

  std::optional<PeerAddresses> peers_;
  std::optional<Listener> listener_;
  const std::shared_ptr<KeptConnections> kept_ = std::make_shared<KeptConnections>();
  Feeds feeds_;
  bool irreversible_ = false;
  std::unique_ptr<Learner> learner_;
  bool replays_ = false;
  std::uint64_t reduced_bytes_ = 0;  // In this attempt.
  std::vector<const void*> touched_;
  bool reduction_failed_ = false;
  std::shared_ptr<Cancellation> cancellation_;
  std::vector<Work> started_;
  std::optional<QuorumLinks> links_;
};

// Where a state may go that cannot be written to its own folder, best first.
std::vector<std::string> RescueFolders(std::uint64_t run, int stage);

}  // namespace muster
