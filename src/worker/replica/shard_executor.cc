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

// The quorum, with each member replaced by its rank that has this shard.
absl::StatusOr<std::shared_ptr<const Quorum>> QuorumOfShard(const ShardCommand& enter,
                                                            Shard shard) {
  if (shard.index == 0) return enter.quorum;
  const auto others = static_cast<std::size_t>(shard.count - 1);
  auto of_shard = std::make_shared<Quorum>(*enter.quorum);
  if (enter.addresses.size() != of_shard->members.size() * others) {
    return absl::DataLossError("this replica's first rank sent the wrong number of addresses");
  }
  auto next = static_cast<std::size_t>(shard.index - 1);
  for (Quorum::Member& member : of_shard->members) {
    member.replica = ReplicaId{Raw(member.replica) + shard.index};
    member.address = enter.addresses[next];
    next += others;
  }
  return of_shard;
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

absl::StatusOr<std::unique_ptr<ShardExecutor>> ShardExecutor::Create(
    ReplicaState state, const Replica::Options& options, const BootstrapConfig& settings,
    Shard shard, const Stage& stage) {
  std::unique_ptr<ShardExecutor> executor(
      new ShardExecutor(std::move(state), options, settings, shard));
  // What cannot be opened should fail before this process takes over its rank.
  if (options.listener) {
    MUSTER_ASSIGN_OR_RETURN(executor->listener_, Listener::Bind(*options.listener));
  }
  executor->stage_ = stage.number();
  if (!stage.folder().empty()) {
    MUSTER_ASSIGN_OR_RETURN(
        executor->folder_, CheckpointFolder::Open(stage.folder(), shard, options.checkpoints_kept));
    executor->writer_.emplace(*executor->folder_);
  }
  return executor;
}

ShardExecutor::ShardExecutor(ReplicaState state, const Replica::Options& options,
                             BootstrapConfig settings, Shard shard)
    : state_(std::move(state)),
      settings_(std::move(settings)),
      shard_(shard),
      transport_(options.transport),
      timeout_(options.collective_timeout) {}

ShardExecutor::~ShardExecutor() {
  Unlink();
  if (writer_) writer_->Wait().IgnoreError();
}

absl::Status ShardExecutor::Listen(const SocketAddress& coordinator) {
  MUSTER_ASSIGN_OR_RETURN(peers_, PeerAddresses::Create(settings_, coordinator.host_port()));
  if (!listener_) {
    MUSTER_ASSIGN_OR_RETURN(listener_, peers_->Listen());
  }
  listener_->acceptor().KeepFromChildren();
  return absl::OkStatus();
}

QuorumLinks::Options ShardExecutor::link_options() const {
  return {token(), transport_, timeout_, &*peers_, [this] { return members_idle_for(); }};
}

absl::Duration ShardExecutor::members_idle_for() const {
  return MonotonicNow() - absl::FromUnixMicros(members_busy_at_);
}

absl::Status ShardExecutor::Link(const ShardCommand& enter,
                                 std::shared_ptr<Cancellation> cancellation) {
  Unlink();
  fault_.reset();
  cancellation_ = std::move(cancellation);
  MUSTER_ASSIGN_OR_RETURN(std::shared_ptr<const Quorum> of_shard, QuorumOfShard(enter, shard_));
  absl::StatusOr<QuorumLinks> links = QuorumLinks::Connect(
      *listener_, link_options(), std::move(of_shard), enter.position, cancellation_);
  if (!links.ok()) return RecordLinkError(links.status());
  links_ = *std::move(links);
  return absl::OkStatus();
}

absl::StatusOr<ShardReport> ShardExecutor::Execute(const ShardCommand& command) {
  using enum ShardCommand::Kind;
  ShardReport report;
  if (command.kind == kHash) {
    MUSTER_RETURN_IF_ERROR(Capture());
    // The factor tells the shards apart in the sum, and loses no bit as it is odd.
    report.hash = state_.image().Hash() * (2 * static_cast<std::uint64_t>(shard_.index) + 1);
  } else if (command.uses_disk()) {
    MUSTER_RETURN_IF_ERROR(UseDisk(command, report));
  } else {
    if (links_ && command.kind == kFindDifference) MUSTER_RETURN_IF_ERROR(FindDifference(report));
    if (links_ && command.kind == kTransfer) {
      MUSTER_RETURN_IF_ERROR(links_->heals() ? Heal(report) : Serve(report));
    }
    report.fault = TakeFault();
  }
  return report;
}

absl::Status ShardExecutor::Capture() {
  return std::exchange(captured_, true) ? absl::OkStatus() : state_.Capture();
}

bool ShardExecutor::LooksLikeGradient(Array array) const {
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

std::string ShardExecutor::BufferNames() const {
  std::vector<std::size_t> all(state_.buffers().size());
  std::iota(all.begin(), all.end(), 0);
  return NamesOf(state_.buffers(), all);
}

absl::Status ShardExecutor::FindDifference(ShardReport& report) {
  const auto positions = links_->FindDifferences(captured_ ? state_.image().HashBuffers()
                                                           : std::vector<std::uint64_t>());
  if (positions.ok()) report.buffers = NamesOf(state_.buffers(), *positions);
  return RecordLinkError(positions.status());
}

absl::Status ShardExecutor::UseDisk(const ShardCommand& command, ShardReport& report) {
  using enum ShardCommand::Kind;
  using Copy = CheckpointWriter::Copy;
  const CheckpointId id = {.step = command.step, .tag = command.tag};
  if (!writer_) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "rank %d has no checkpoint_dir, although its replica's first rank has", rank()));
  }
  if (command.kind == kRead) return Read(id, report);
  if (command.kind != kFlush) MUSTER_RETURN_IF_ERROR(Capture());
  if (command.kind == kWrite || command.kind == kWriteNow) {
    writer_->Start(id, state_.buffers(), command.kind == kWrite ? Copy::kIfQuicker : Copy::kNever);
  }
  if (command.kind != kWrite)
    report.damage = command.kind == kRescue ? Rescue(command) : writer_->Wait();
  return PastInterrupt();
}

absl::Status ShardExecutor::Rescue(const ShardCommand& command) {
  const std::vector<std::string> places = RescueFolders(command.round, stage_);
  MUSTER_ASSIGN_OR_RETURN(
      const std::filesystem::path path,
      ParseLocalPath(places[static_cast<std::size_t>(command.position) % places.size()]));
  mkdir(path.c_str(), 0700);  // Other users may share the place.
  const absl::Cleanup remove_if_empty = [&] { rmdir(path.c_str()); };
  MUSTER_ASSIGN_OR_RETURN(const CheckpointFolder folder, CheckpointFolder::Open(path, shard_, 1));
  return folder.Write({.step = command.step, .tag = command.tag}, state_.buffers());
}

absl::Status ShardExecutor::Heal(ShardReport& report) {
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
  if (!skipped.ok()) return RecordLinkError(skipped.status());
  report.bytes = state_.image().bytes();
  report.skipped_bytes = *skipped;
  return state_.Load(sources);
}

absl::Status ShardExecutor::Serve(ShardReport& report) {
  // Even with nobody to serve, as the state's size tells how long to wait for the others.
  MUSTER_RETURN_IF_ERROR(Capture());
  report.bytes = state_.image().bytes();
  return RecordLinkError(links_->ServeState(state_.image()));
}

absl::Status ShardExecutor::Read(CheckpointId id, ShardReport& report) {
  ForgetCapture();
  const std::string source = "the checkpoint " + Printable(folder_->PathOf(id));
  absl::Status result =
      folder_->Read(id, [&](const State& layout) { return state_.MakeRoom(layout, source); });
  if (result.ok()) return state_.Load(source);
  if (!absl::IsDataLoss(result) && !absl::IsNotFound(result)) return result;
  report.damage = std::move(result);
  return absl::OkStatus();
}

void ShardExecutor::Unlink() {
  // First, so that the peers see a closed link and not an abort of this rank's making.
  links_.reset();
  started_.clear();
  // The replica's other ranks then stop waiting on their links too.
  if (const std::shared_ptr<Cancellation> cancellation = std::move(cancellation_)) {
    cancellation->Cancel(absl::CancelledError(
        absl::StrFormat("rank %d of this replica has left the quorum", rank())));
  }
}

void ShardExecutor::StartAllreduce(Array array, const ReduceOptions& options) {
  started_.push_back(links_->communicator().AllreduceAsync(array, options));
}

absl::Status ShardExecutor::FinishStarted() {
  absl::Status result;
  for (const Work& work : started_) result.Update(work.Wait());
  started_.clear();
  return result;
}

absl::Status ShardExecutor::RecordLinkError(const absl::Status& result) {
  if (IsInterrupted(result)) return result;
  if (result.ok()) return absl::OkStatus();
  Fault fault = FaultOf(result);
  // The coordinator knows a replica by its first shard.
  if (fault.peer) fault.peer = ReplicaId{Raw(*fault.peer) / shard_.count * shard_.count};
  Fail(std::move(fault));
  return absl::OkStatus();
}

void ShardExecutor::Fail(Fault fault) {
  LogDebug(absl::StrFormat("rank %d leaves its quorum: %s", rank(), fault.reason));
  Unlink();
  fault_ = std::move(fault);
}

std::optional<Fault> ShardExecutor::TakeFault() { return std::exchange(fault_, std::nullopt); }

}  // namespace muster
