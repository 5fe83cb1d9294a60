#include "worker/replica/shard_executor.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <utility>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <absl/strings/strip.h>

#include "base/interrupt.h"
#include "base/log.h"
#include "base/path.h"
#include "base/status.h"
#include "base/text.h"
#include "base/time.h"
#include "muster/interrupt.h"
#include "net/acceptor.h"
#include "worker/replica/checkpoint_settings.h"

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

std::string NamesOf(const State& buffers, const std::vector<std::size_t>& positions) {
  constexpr std::size_t kShown = 3;
  std::vector<std::string> names;
  for (std::size_t i = 0; i < std::min(kShown, positions.size()); ++i) {
    // These are how the Python package names the parts of what a save callback gives.
    const absl::string_view name = absl::StripPrefix(buffers[positions[i]].name, "saved/");
    names.push_back(name == "." ? "the values that are not arrays" : Quoted(name));
  }
  if (positions.size() > kShown) names.push_back(absl::StrCat(positions.size() - kShown, " more"));
  return absl::StrJoin(names, ", ");
}

}  // namespace

absl::StatusOr<std::unique_ptr<ShardWorker>> ShardWorker::Create(ReplicaState state,
                                                                 const Replica::Options& options,
                                                                 const VenueSettings& settings,
                                                                 Shard shard, const Stage& stage) {
  std::unique_ptr<ShardWorker> worker(new ShardWorker(std::move(state), options, settings, shard));
  // What cannot be opened should fail before this process takes over its rank.
  if (options.listener) {
    MUSTER_ASSIGN_OR_RETURN(worker->listener_, Listener::Bind(*options.listener));
  }
  worker->stage_ = stage.number();
  if (!stage.folder().empty()) {
    MUSTER_ASSIGN_OR_RETURN(
        worker->folder_, CheckpointFolder::Open(stage.folder(), shard, options.checkpoints_kept));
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

QuorumLinks::Options ShardWorker::link_options() const {
  return {token(), transport_, timeout_, &*peers_, [this] { return members_idle_for(); }};
}

absl::Duration ShardWorker::members_idle_for() const {
  return MonotonicNow() - absl::FromUnixMicros(members_busy_at_);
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
  Report report;
  if (order.kind == kHash) {
    MUSTER_RETURN_IF_ERROR(Capture());
    // The factor tells the shards apart in the sum, and loses no bit as it is odd.
    report.hash = state_.image().Hash() * (2 * static_cast<std::uint64_t>(shard_.index) + 1);
  } else if (order.uses_disk()) {
    MUSTER_RETURN_IF_ERROR(UseDisk(order, report));
  } else {
    if (links_ && order.kind == kFindDifference) MUSTER_RETURN_IF_ERROR(FindDifference(report));
    if (links_ && order.kind == kTransfer) {
      MUSTER_RETURN_IF_ERROR(links_->heals() ? Heal(report) : Serve(report));
    }
    report.fault = TakeFault();
  }
  return report;
}

absl::Status ShardWorker::Capture() {
  return std::exchange(captured_, true) ? absl::OkStatus() : state_.Capture();
}

bool ShardWorker::LooksLikeGradient(Array array) const {
  const State& buffers = state_.buffers();
  const auto is_as_large = [&](const StateBuffer& each) { return each.array.count == array.count; };
  const auto is_smaller = [&](const StateBuffer& each) { return each.array.count < array.count; };
  if (state_.image().bytes() == 0 || array.data == nullptr ||
      !(std::ranges::any_of(buffers, is_as_large) || std::ranges::all_of(buffers, is_smaller))) {
    return false;
  }
  return std::ranges::any_of(std::span(static_cast<const std::byte*>(array.data), array.bytes()),
                             [](std::byte byte) { return byte != std::byte{}; });
}

std::string ShardWorker::BufferNames() const {
  std::vector<std::size_t> all(state_.buffers().size());
  std::iota(all.begin(), all.end(), 0);
  return NamesOf(state_.buffers(), all);
}

absl::Status ShardWorker::FindDifference(Report& report) {
  const auto positions = links_->FindDifferences(captured_ ? state_.image().HashBuffers()
                                                           : std::vector<std::uint64_t>());
  if (positions.ok()) report.buffers = NamesOf(state_.buffers(), *positions);
  return Absorb(positions.status());
}

absl::Status ShardWorker::UseDisk(const Order& order, Report& report) {
  using enum Order::Kind;
  using Copy = CheckpointWriter::Copy;
  const CheckpointId id = {.step = order.step, .tag = order.tag};
  if (!writer_) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "rank %d has no checkpoint_dir, although its replica's leader has", rank()));
  }
  if (order.kind == kRead) return Read(id, report);
  if (order.kind != kFlush) MUSTER_RETURN_IF_ERROR(Capture());
  if (order.kind == kWrite || order.kind == kWriteNow) {
    writer_->Start(id, state_.buffers(), order.kind == kWrite ? Copy::kIfQuicker : Copy::kNever);
  }
  if (order.kind != kWrite) report.damage = order.kind == kRescue ? Rescue(order) : writer_->Wait();
  return PastInterrupt();
}

absl::Status ShardWorker::Rescue(const Order& order) {
  const std::vector<std::string> places = RescueFolders(order.round, stage_);
  MUSTER_ASSIGN_OR_RETURN(
      const std::filesystem::path path,
      ParseLocalPath(places[static_cast<std::size_t>(order.position) % places.size()]));
  mkdir(path.c_str(), 0700);  // Other users may share the place.
  const absl::Cleanup remove_if_empty = [&] { rmdir(path.c_str()); };
  MUSTER_ASSIGN_OR_RETURN(const CheckpointFolder folder, CheckpointFolder::Open(path, shard_, 1));
  return folder.Write({.step = order.step, .tag = order.tag}, state_.buffers());
}

absl::Status ShardWorker::Heal(Report& report) {
  const std::string sources = HumanRanks(links_->Partners());
  LogDebug(absl::StrFormat("rank %d: healing from %s", rank(), sources));
  ForgetCapture();
  const absl::StatusOr<std::uint64_t> skipped =
      links_->FetchState(state_, [&](std::uint64_t done, std::uint64_t total) {
        LogInfo(absl::StrFormat("rank %d is healing from %s, and has %s of %s", rank(), sources,
                                HumanBytes(done), HumanBytes(total)));
      });
  report.overwritten = skipped.ok() || state_.overwritten();
  // No other quorum would cure a state of the wrong layout.
  if (absl::IsFailedPrecondition(skipped.status())) return skipped.status();
  if (!skipped.ok()) return Absorb(skipped.status());
  report.bytes = state_.image().bytes();
  report.skipped_bytes = *skipped;
  return state_.Load(sources);
}

absl::Status ShardWorker::Serve(Report& report) {
  // Even with nobody to serve, as the state's size tells how long to wait for the others.
  MUSTER_RETURN_IF_ERROR(Capture());
  report.bytes = state_.image().bytes();
  return Absorb(links_->ServeState(state_.image()));
}

absl::Status ShardWorker::Read(CheckpointId id, Report& report) {
  ForgetCapture();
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
