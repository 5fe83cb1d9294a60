#include "launch/policy/shard_group.h"

#include <algorithm>
#include <csignal>
#include <string>

#include "base/status.h"

namespace muster::launch {

absl::StatusOr<LaunchId> ShardGroup::Start() {
  *this = ShardGroup(first_rank_, *options_, *env_);
  const int first = options_->first_shard();
  MUSTER_ASSIGN_OR_RETURN(const LaunchId launch, env_->Start(RankOf(first)));
  ranks_[first].running = true;
  for (int shard = first + 1; shard < first + options_->local_shards() && !failed_at_; ++shard) {
    const absl::Status status = env_->Start(RankOf(shard)).status();
    ranks_[shard].running = status.ok();
    if (!status.ok()) OnExit(shard, {.start_error = std::string(status.message())}, {});
  }
  return launch;
}

void ShardGroup::Signal(int signal) const {
  for (int shard = 0; shard < size(); ++shard) {
    if (running(shard)) env_->Signal(RankOf(shard), signal);
  }
}

void ShardGroup::StopPrograms(int signal) const {
  for (int shard = 0; shard < size(); ++shard) {
    if (running(shard)) env_->StopProgram(RankOf(shard), signal);
  }
}

bool ShardGroup::SignalHandlers(int signal) const {
  bool any = false;
  for (int shard = 0; shard < size(); ++shard) {
    any |= running(shard) && env_->SignalHandlers(RankOf(shard), signal);
  }
  return any;
}

void ShardGroup::Resume() const {
  for (int shard = 0; shard < size(); ++shard) {
    if (running(shard) && !ranks_[shard].stopped_at) env_->Signal(RankOf(shard), SIGCONT);
  }
}

void ShardGroup::Kill() {
  kill_at_ = absl::InfiniteFuture();
  for (int shard = 0; shard < size(); ++shard) {
    if (running(shard) && !env_->IsDying(RankOf(shard))) ranks_[shard].killed = true;
  }
  Signal(SIGKILL);
}

void ShardGroup::Fail(absl::Duration exit_timeout) {
  if (failed_at_) return;
  failed_at_ = env_->Now();
  kill_at_ = *failed_at_ + exit_timeout;
}

std::optional<Exit> ShardGroup::OnExit(int shard, const Exit& exit, absl::Duration exit_timeout) {
  Rank& rank = ranks_[shard];
  rank.running = false;
  if (!exit.clean()) {
    Exit& failure = failures_.emplace_back(exit);
    failure.shard = shard;
    if (rank.killed && rank.stopped_at) failure.symptom = "was stopped";
    Fail(exit_timeout);
  }
  Tick();
  if (std::ranges::any_of(ranks_, &Rank::running)) return std::nullopt;
  if (failures_.empty()) return exit;
  return std::ranges::max(failures_, {},
                          [this](const Exit& failure) { return BlameScore(failure); });
}

// A dying process closes its sockets before its parent hears of it, so a sibling that fails for
// lack of it may well be seen first. The order of the exits therefore only breaks ties.
int ShardGroup::BlameScore(const Exit& exit) const {
  if (!exit.symptom.empty()) return kBlameForSymptom;
  if (ranks_[exit.shard].killed && exit.signal == SIGKILL) return kNoBlame;
  // An uncaught error and a closed socket raise these two. Others come from outside, or from a bug.
  const int signal = exit.fatal_signal();
  return signal == 0 || signal == SIGABRT || signal == SIGPIPE ? kBlameForError : kBlameForSignal;
}

void ShardGroup::OnStopped(int shard) {
  if (!ranks_[shard].stopped_at) ranks_[shard].stopped_at = env_->Now();
}

void ShardGroup::OnContinued(int shard) { ranks_[shard].stopped_at.reset(); }

absl::Time ShardGroup::Tick() {
  if (env_->Now() >= kill_at_) Kill();
  return kill_at_;
}

std::optional<ShardGroup::Stop> ShardGroup::stopped() const {
  std::optional<Stop> stop;
  for (int shard = 0; shard < size(); ++shard) {
    const std::optional<absl::Time>& since = ranks_[shard].stopped_at;
    if (since && (!stop || *since < stop->since)) stop = {.shard = shard, .since = *since};
  }
  return stop;
}

}  // namespace muster::launch
