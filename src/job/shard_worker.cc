#include "job/shard_worker.h"

#include <cstddef>
#include <utility>

#include <absl/strings/str_format.h>

#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "muster/interrupt.h"
#include "net/acceptor.h"

namespace muster {
namespace {

// The quorum, with each leader replaced by its rank that has this shard.
absl::StatusOr<std::shared_ptr<const Quorum>> LaneOf(const Order& enter, Shard shard) {
  if (shard.index == 0) return enter.quorum;
  const auto followers = static_cast<std::size_t>(shard.count - 1);
  auto lane = std::make_shared<Quorum>(*enter.quorum);
  if (enter.addresses.size() != lane->members.size() * followers) {
    return absl::DataLossError("this replica's leader sent the wrong number of addresses");
  }
  auto next = static_cast<std::size_t>(shard.index - 1);
  for (Quorum::Member& member : lane->members) {
    member.replica = ReplicaId{Raw(member.replica) + shard.index};
    member.address = enter.addresses[next];
    next += followers;
  }
  return lane;
}

}  // namespace

absl::StatusOr<std::unique_ptr<ShardWorker>> ShardWorker::Create(ReplicaState state,
                                                                 const Replica::Options& options,
                                                                 const VenueSettings& settings,
                                                                 Shard shard) {
  std::unique_ptr<ShardWorker> worker(new ShardWorker(std::move(state), options, settings, shard));
  // What cannot be opened should fail before this process takes over its rank.
  if (options.listener) {
    MUSTER_ASSIGN_OR_RETURN(worker->listener_, Listener::Bind(*options.listener));
  }
  if (options.checkpoint_dir) {
    MUSTER_ASSIGN_OR_RETURN(worker->folder_, CheckpointFolder::Open(*options.checkpoint_dir, shard,
                                                                    options.checkpoints_kept));
    worker->writer_.emplace(*worker->folder_);
  }
  return worker;
}

ShardWorker::ShardWorker(ReplicaState state, const Replica::Options& options,
                         VenueSettings settings, Shard shard)
    : state_(std::move(state)),
      settings_(std::move(settings)),
      shard_(shard),
      transport_(options.transport),
      timeout_(options.collective_timeout) {}

ShardWorker::~ShardWorker() {
  Unlink();
  if (writer_) writer_->Wait().IgnoreError();
}

absl::Status ShardWorker::Listen(const SocketAddress& coordinator) {
  MUSTER_ASSIGN_OR_RETURN(peers_, PeerAddresses::Create(settings_, coordinator.host_port()));
  if (!listener_) {
    MUSTER_ASSIGN_OR_RETURN(listener_, peers_->Listen());
  }
  listener_->acceptor().KeepFromChildren();
  return absl::OkStatus();
}

absl::Status ShardWorker::Link(const Order& enter, std::shared_ptr<Cancellation> cancellation) {
  Unlink();
  fault_.reset();
  cancellation_ = std::move(cancellation);
  MUSTER_ASSIGN_OR_RETURN(std::shared_ptr<const Quorum> lane, LaneOf(enter, shard_));
  absl::StatusOr<QuorumLinks> links = QuorumLinks::Connect(
      *listener_, link_options(), std::move(lane), enter.position, cancellation_);
  if (!links.ok()) return Absorb(links.status());
  links_ = *std::move(links);
  return absl::OkStatus();
}

absl::StatusOr<Report> ShardWorker::Carry(const Order& order) {
  using enum Order::Kind;
  const CheckpointId id = {.step = order.step, .tag = order.tag};
  Report report;
  if (order.kind == kEnter) {
    if (links_) MUSTER_RETURN_IF_ERROR(links_->heals() ? Heal(report) : Serve(report));
    report.fault = TakeFault();
  } else if (order.kind == kHash) {
    MUSTER_RETURN_IF_ERROR(state_.Capture());
    // The factor tells the shards apart in the sum, and loses no bit as it is odd.
    report.hash = state_.image().Hash() * (2 * static_cast<std::uint64_t>(shard_.index) + 1);
  } else if (!writer_) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "rank %d has no checkpoint_dir, although its replica's leader has", rank()));
  } else if (order.kind == kRead) {
    MUSTER_RETURN_IF_ERROR(Read(id, report));
  } else if (order.kind == kWrite) {
    MUSTER_RETURN_IF_ERROR(state_.Capture());
    writer_->Start(id, state_.buffers());
  } else if (absl::Status result = writer_->Wait(); IsInterrupted(result)) {
    return result;  // The writer has logged any other failure, which costs only that checkpoint.
  }
  return report;
}

absl::Status ShardWorker::Heal(Report& report) {
  const std::string sources = HumanRanks(links_->Partners());
  LogDebug(absl::StrFormat("rank %d: healing from %s", rank(), sources));
  const absl::StatusOr<std::uint64_t> skipped =
      links_->FetchState(state_, [&](std::uint64_t done, std::uint64_t total) {
        LogInfo(absl::StrFormat("rank %d is healing from %s, and has %s of %s", rank(), sources,
                                HumanBytes(done), HumanBytes(total)));
      });
  // No other quorum would cure a state of the wrong layout.
  if (absl::IsFailedPrecondition(skipped.status())) return skipped.status();
  if (!skipped.ok()) return Absorb(skipped.status());
  report.bytes = state_.image().bytes();
  report.skipped_bytes = *skipped;
  return state_.Load(sources);
}

absl::Status ShardWorker::Serve(Report& report) {
  if (!links_->anyone_heals()) return absl::OkStatus();
  // Even with nobody to serve, as the state's size tells how long to wait for the others.
  MUSTER_RETURN_IF_ERROR(state_.Capture());
  report.bytes = state_.image().bytes();
  return Absorb(links_->ServeState(state_.image()));
}

absl::Status ShardWorker::Read(CheckpointId id, Report& report) {
  const std::string source = "the checkpoint " + Printable(folder_->PathOf(id));
  absl::Status result =
      folder_->Read(id, [&](const State& layout) { return state_.MakeRoom(layout, source); });
  if (result.ok()) return state_.Load(source);
  if (!absl::IsDataLoss(result) && !absl::IsNotFound(result)) return result;
  report.damage = std::move(result);
  return absl::OkStatus();
}

void ShardWorker::Unlink() {
  // First, so that the peers see a closed link and not an abort of this rank's making.
  links_.reset();
  started_.clear();
  // The replica's other ranks then stop waiting on their links too.
  if (const std::shared_ptr<Cancellation> cancellation = std::move(cancellation_)) {
    cancellation->Cancel(absl::CancelledError(
        absl::StrFormat("rank %d of this replica has left the quorum", rank())));
  }
}

void ShardWorker::StartAllreduce(Array array, const ReduceOptions& options) {
  started_.push_back(links_->communicator().AllreduceAsync(array, options));
}

absl::Status ShardWorker::FinishStarted() {
  absl::Status result;
  for (const Work& work : started_) result.Update(work.Wait());
  started_.clear();
  return result;
}

absl::Status ShardWorker::Absorb(const absl::Status& result) {
  if (IsInterrupted(result)) return result;
  if (result.ok()) return absl::OkStatus();
  Fault fault = FaultOf(result);
  // The coordinator knows a replica by its leader.
  if (fault.peer) fault.peer = ReplicaId{Raw(*fault.peer) / shard_.count * shard_.count};
  Fail(std::move(fault));
  return absl::OkStatus();
}

void ShardWorker::Fail(Fault fault) {
  LogDebug(absl::StrFormat("rank %d leaves its quorum: %s", rank(), fault.reason));
  Unlink();
  fault_ = std::move(fault);
}

std::optional<Fault> ShardWorker::TakeFault() { return std::exchange(fault_, std::nullopt); }

}  // namespace muster
