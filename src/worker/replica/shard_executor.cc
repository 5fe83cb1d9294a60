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

#include "base/array_bytes.h"
#include "base/interrupt.h"
#include "base/log.h"
#include "base/path.h"
#include "base/posix.h"
#include "base/status.h"
#include "base/text.h"
#include "base/time.h"
#include "muster/interrupt.h"
#include "net/acceptor.h"

namespace muster {
namespace {

// The quorum, with each member replaced by its rank that has this shard.
absl::StatusOr<std::shared_ptr<const Quorum>> QuorumOfShard(const shard::Enter& enter,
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
    names.push_back(name == "." ? "a value that is no array, such as a best loss" : Quoted(name));
  }
  if (positions.size() > kShown) names.push_back(absl::StrCat(positions.size() - kShown, " more"));
  return absl::StrJoin(names, ", ");
}

TransferProgress ProgressOfHeal(int rank, const std::string& sources) {
  return [rank, sources](std::uint64_t done, std::uint64_t total) {
    LogInfo(absl::StrFormat("rank %d is healing from %s, and has %s of %s", rank, sources,
                            HumanBytes(done), HumanBytes(total)));
  };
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
  return {token(), transport_, timeout_, &*peers_, [this] { return members_idle_for(); }, kept_};
}

absl::Duration ShardExecutor::members_idle_for() const {
  return MonotonicNow() - absl::FromUnixMicros(members_busy_at_);
}

absl::StatusOr<shard::Linked> ShardExecutor::Link(const shard::Enter& enter,
                                                  std::shared_ptr<Cancellation> cancellation) {
  Unlink();
  cancellation_ = std::move(cancellation);
  MUSTER_ASSIGN_OR_RETURN(std::shared_ptr<const Quorum> of_shard, QuorumOfShard(enter, shard_));
  absl::StatusOr<QuorumLinks> links = QuorumLinks::Connect(
      *listener_, link_options(), std::move(of_shard), enter.position, cancellation_);
  MUSTER_ASSIGN_OR_RETURN(std::optional<Fault> fault, CheckLinks(links.status()));
  if (!fault) links_ = *std::move(links);
  return shard::Linked{std::move(fault)};
}

absl::StatusOr<shard::Hashed> ShardExecutor::Execute(shard::Hash /*command*/) {
  MUSTER_RETURN_IF_ERROR(Capture());
  MUSTER_ASSIGN_OR_RETURN(const std::uint64_t hash, state_.image().Hash());
  // The factor tells the shards apart in the sum, and loses no bit as it is odd.
  return shard::Hashed{hash * (2 * static_cast<std::uint64_t>(shard_.index) + 1)};
}

absl::Status ShardExecutor::Capture() {
  return std::exchange(captured_, true) ? absl::OkStatus() : state_.Capture();
}

bool ShardExecutor::reads_state() const {
  return feeds_.reads_state() || (writer_ && writer_->reads_state());
}

void ShardExecutor::Detach() {
  if (attempt_began_) last_attempt_ = MonotonicNow() - *std::exchange(attempt_began_, std::nullopt);
  feeds_.Detach();
  if (writer_) writer_->Detach();
}

void ShardExecutor::ForgetCapture() {
  captured_ = false;
  if (writer_) writer_->Detach();
}

void ShardExecutor::ForgetState() {
  ForgetCapture();
  feeds_.EndAll(absl::UnavailableError("it has taken another state"));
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

absl::StatusOr<shard::Difference> ShardExecutor::Execute(shard::FindDifference /*command*/) {
  if (!links_) return shard::Difference{};
  std::vector<std::uint64_t> hashes;
  if (captured_) {
    MUSTER_ASSIGN_OR_RETURN(hashes, state_.image().HashBuffers());
  }
  const auto positions = links_->FindDifferences(hashes);
  MUSTER_RETURN_IF_ERROR(CheckLinks(positions.status()).status());
  return shard::Difference{positions.ok() ? NamesOf(state_.buffers(), *positions) : ""};
}

absl::StatusOr<shard::Transferred> ShardExecutor::Execute(const shard::Transfer& command) {
  if (!links_) return shard::Transferred{};
  links_->Excuse(command.excused);
  if (links_->heals()) return links_->Partners().empty() ? shard::Transferred{} : Heal();
  // Even with nobody to serve, as the state's size tells how long to wait for the others.
  MUSTER_RETURN_IF_ERROR(Capture());
  MUSTER_ASSIGN_OR_RETURN(auto fault, CheckLinks(links_->ServeState(state_.image())));
  return shard::Transferred{std::move(fault), state_.image().bytes()};
}

absl::StatusOr<shard::Transferred> ShardExecutor::Heal() {
  const std::string sources = HumanRanks(links_->Partners());
  LogDebug(absl::StrFormat("rank %d: healing from %s", rank(), sources));
  ForgetState();
  const absl::StatusOr<std::uint64_t> skipped =
      links_->FetchState(state_, ProgressOfHeal(rank(), sources));
  // No other quorum would cure a state of the wrong layout.
  if (absl::IsFailedPrecondition(skipped.status())) return skipped.status();
  MUSTER_ASSIGN_OR_RETURN(auto fault, CheckLinks(skipped.status()));
  if (fault) return shard::Transferred{.fault = fault, .overwritten = state_.overwritten()};
  const std::uint64_t bytes = state_.image().bytes();
  MUSTER_RETURN_IF_ERROR(state_.Load(sources));
  return shard::Transferred{.bytes = bytes, .skipped_bytes = *skipped, .overwritten = true};
}

absl::StatusOr<shard::Followed> ShardExecutor::Follow(
    const shard::Follow& command, const std::shared_ptr<Cancellation>& cancellation) {
  learner_.reset();
  Rendezvous rendezvous = {
      .token = token(), .generation = command.ticket, .rank = rank(), .timeout = timeout_};
  for (const ReplicaId source : command.sources)
    rendezvous.peers.push_back({.rank = Raw(source) + shard_.index, .address = "a source"});
  auto learner = Learner::Meet(*listener_, std::move(rendezvous), cancellation);
  shard::Followed report = {.error = learner.status()};
  if (learner.ok()) {
    const absl::Time start = MonotonicNow();
    const std::string sources = HumanRanks(command.sources);
    ForgetCapture();
    const absl::StatusOr<std::uint64_t> skipped =
        state_.Fetch((*learner)->TakeStateSources(),
                     {timeout_, cancellation.get(), ProgressOfHeal(rank(), sources)});
    // No other source would cure a state of the wrong layout.
    if (absl::IsFailedPrecondition(skipped.status())) return skipped.status();
    report = {.error = skipped.status(),
              .attempt = (*learner)->first(),
              .overwritten = skipped.ok() || state_.overwritten()};
    if (skipped.ok()) {
      report.bytes = state_.image().bytes();
      report.skipped_bytes = *skipped;
      MUSTER_RETURN_IF_ERROR(state_.Load(sources));
      report.duration = MonotonicNow() - start;
      learner_ = *std::move(learner);
      report.usual_bytes = learner_->log().usual_bytes();
      learner_->log().LimitBacklog(MostBacklog(report.bytes));
    } else if (absl::IsUnavailable(report.error)) {
      // A source that has given up says why on its other connection.
      const absl::Status why = (*learner)->log().AwaitEnd(MonotonicNow() + absl::Milliseconds(100));
      if (absl::IsResourceExhausted(why)) report.error = why;
    }
  }
  if (IsInterrupted(report.error)) return report.error;
  if (!report.error.ok()) cancellation->Cancel(report.error);
  return report;
}

absl::StatusOr<shard::Followed> ShardExecutor::Execute(const shard::Follow& command) {
  using enum shard::Follow::Kind;
  if (command.kind == kStop) learner_.reset();
  if (!learner_) return shard::Followed{.error = absl::CancelledError("it has no feeds")};
  step_log::Reader& log = learner_->log();
  if (command.kind == kRewind) log.Rewind();
  if (command.kind == kDropStep) log.DropStep();
  if (command.kind != kAwaitStep) return shard::Followed{};
  const auto step = log.AwaitStep(MonotonicNow() + command.wait);
  if (IsInterrupted(step.status())) return step.status();
  shard::Followed report = {.error = step.status(), .committed = log.committed()};
  if (step.ok() && *step) {
    report.attempt = (*step)->attempt;
    report.skipped = (*step)->skipped;
  }
  return report;
}

void ShardExecutor::NoteSkipped(std::int64_t step) {
  feeds_.Add({.attempt = {.step = step, .members = 1, .active = 1, .unseen = 1}});
  feeds_.Add({.kind = step_log::Entry::Kind::kSkipped});
}

absl::Status ShardExecutor::BeginAttempt(const shard::BeginStep& begin) {
  replays_ = begin.role != shard::Role::kMember;
  if (replays_ ? !learner_ : !links_)
    return absl::DataLossError("the replica's first rank began a step with no quorum");
  touched_.clear();
  const std::uint64_t last_bytes = std::exchange(reduced_bytes_, 0);
  if (replays_) learner_->set_warms_up(begin.role == shard::Role::kWarmUp);
  reduction_failed_ = false;
  attempt_began_ = MonotonicNow();
  if (!begin.feeds.empty()) {
    MUSTER_RETURN_IF_ERROR(Capture());
    feeds_.Start(begin.feeds, state_.image(), last_attempt_, rank(), shard_.index, *listener_,
                 link_options());
    if (irreversible_) NoteIrreversible();
    if (!state_.lasting()) feeds_.Detach();
  }
  if (feeds_.empty()) return absl::OkStatus();
  feeds_.ForgetEnded();
  feeds_.Add({.attempt = {begin.step, begin.quorum, begin.members, begin.shares.active,
                          static_cast<std::uint8_t>(begin.starts_quorum),
                          static_cast<std::uint8_t>(begin.resumed)},
              .bytes = last_bytes});
  return absl::OkStatus();
}

void ShardExecutor::NoteCommit(bool skipped) {
  using enum step_log::Entry::Kind;
  feeds_.Add({.kind = skipped ? kSkipped : kApplied});
}

std::shared_ptr<const Cancellation> ShardExecutor::attempt_end() const {
  return replays_ ? learner_->cancellation() : links_->cancellation();
}

void ShardExecutor::NoteIrreversible() {
  irreversible_ = true;
  if (writer_) writer_->Detach();
  feeds_.EndAll(absl::FailedPreconditionError("the program changes its state before each commit"));
}

absl::Status ShardExecutor::Allreduce(Array array, const ReduceOptions& options) {
  return replays_ ? learner_->Allreduce(array, options)
                  : Allreduce(links_->communicator(), array, options);
}

absl::Status ShardExecutor::Allreduce(Communicator& links, Array array,
                                      const ReduceOptions& options) {
  if (!reduction_failed_) touched_.push_back(array.data);
  absl::Status result = links.Allreduce(array, options);
  reduction_failed_ = !result.ok();
  reduced_bytes_ += BytesOf(array).size();
  if (result.ok() && !feeds_.empty()) feeds_.AddResult(CallOf(array, options), BytesOf(array));
  return result;
}

absl::StatusOr<GatheredBytes> ShardExecutor::AllgatherBytes(std::span<const std::byte> bytes) {
  if (replays_) return learner_->AllgatherBytes();
  MUSTER_ASSIGN_OR_RETURN(GatheredBytes parts, links_->communicator().AllgatherBytes(bytes));
  if (!feeds_.empty()) feeds_.AddResult(kGatherCall, Concatenate(parts));
  return parts;
}

absl::StatusOr<shard::DiskResult> ShardExecutor::Execute(const shard::UseDisk& command) {
  using enum shard::UseDisk::Kind;
  if (!writer_) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "rank %d has no checkpoint_dir, although its replica's first rank has", rank()));
  }
  const auto kind = command.kind;
  if (kind == kRead) return Read(command.id);
  if (kind != kFlush) MUSTER_RETURN_IF_ERROR(Capture());
  if (kind == kCheck) {
    if (!folder_->DiscardIfOther(command.id, state_.buffers())) return shard::DiskResult{};
    return shard::DiskResult{absl::DataLossError("it held another state than the agreed one")};
  }
  if (kind == kWrite || kind == kWriteNow) StartWrite(command);
  shard::DiskResult result;
  if (kind != kWrite && kind != kWatch)
    result.error = kind == kRescue ? Rescue(command) : writer_->Wait();
  MUSTER_RETURN_IF_ERROR(PastInterrupt());
  return result;
}

void ShardExecutor::StartWrite(const shard::UseDisk& command) {
  const bool in_background = command.kind == shard::UseDisk::Kind::kWrite;
  const bool overlaps = in_background && state_.lasting() && !irreversible_;
  writer_->Start({command.id, shard_, command.writer, command.attempt}, state_.image(),
                 overlaps ? last_attempt_ : absl::InfiniteDuration());
  if (in_background && !overlaps) writer_->Detach();
}

absl::StatusOr<shard::DiskResult> ShardExecutor::Read(CheckpointId id) {
  ForgetState();
  const std::string path = folder_->PathOf(id);
  const std::string source = "the checkpoint " + Printable(path);
  const absl::Status result =
      folder_->Read(id, [&](const State& layout) { return state_.MakeRoom(layout, source); });
  if (absl::IsDataLoss(result) || absl::IsNotFound(result)) return shard::DiskResult{result};
  MUSTER_RETURN_IF_ERROR(result.ok() ? state_.Load(source, path) : result);
  return shard::DiskResult{};
}

absl::Status ShardExecutor::Rescue(const shard::UseDisk& command) {
  const std::vector<std::string> places = RescueFolders(command.run, stage_);
  MUSTER_ASSIGN_OR_RETURN(const auto path, ParseLocalPath(places[command.place % places.size()]));
  mkdir(path.c_str(), 0700);  // Other users may share the place.
  const absl::Cleanup remove_if_empty = [&] { rmdir(path.c_str()); };
  MUSTER_ASSIGN_OR_RETURN(const CheckpointFolder folder, CheckpointFolder::Open(path, shard_, 1));
  return folder.Write(command.id, state_.buffers(), command.attempt);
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
  started_.push_back(links_->communicator().Async(
      [this, array, options](Communicator& links) { return Allreduce(links, array, options); }));
}

absl::Status ShardExecutor::FinishStarted() {
  absl::Status result;
  for (const Work& work : started_) result.Update(work.Wait());
  started_.clear();
  return result;
}

absl::StatusOr<std::optional<Fault>> ShardExecutor::CheckLinks(const absl::Status& result) {
  if (IsInterrupted(result)) return result;
  if (result.ok()) return std::nullopt;
  Fault fault = FaultOf(result);
  // The coordinator knows a replica by its first shard.
  if (fault.peer) fault.peer = ReplicaId{Raw(*fault.peer) / shard_.count * shard_.count};
  CloseLinks(fault);
  return fault;
}

void ShardExecutor::CloseLinks(const Fault& why) {
  LogDebug(absl::StrFormat("rank %d leaves its quorum: %s", rank(), why.reason));
  Unlink();
}

std::vector<std::string> RescueFolders(std::uint64_t run, int stage) {
  const std::string name = absl::StrFormat("muster-rescued-%016x-%d", run, stage + 1);
  return {"./" + name, "~/" + name, GetEnv("TMPDIR").value_or("/var/tmp") + "/" + name};
}

}  // namespace muster
