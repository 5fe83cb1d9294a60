#include "protocol/quorum/job_machine.h"

#include <algorithm>
#include <iterator>
#include <utility>
#include <variant>

#include "base/status.h"

namespace muster {
namespace {

int StageOf(const MemberMessage& first) {
  return std::visit(
      [](const auto& message) {
        if constexpr (requires { message.stage; }) return message.stage;
        return 0;
      },
      first);
}

template <typename T>
void Append(std::vector<T>& all, std::vector<T>& more) {
  std::ranges::move(more, std::back_inserter(all));
}

}  // namespace

absl::StatusOr<JobMachine> JobMachine::Create(absl::Time now, const QuorumOptions& options,
                                              std::uint64_t origin,
                                              const std::optional<DurableState>& stored) {
  std::vector<DurableState> states = {stored.value_or(DurableState{})};
  for (DurableState& later : std::exchange(states[0].later_stages, {})) {
    states.push_back(std::move(later));
  }
  JobMachine job;
  for (const DurableState& state : states) {
    MUSTER_ASSIGN_OR_RETURN(QuorumMachine machine,
                            QuorumMachine::Create(now, options, origin, state));
    job.highest_id_ = std::max(job.highest_id_, machine.highest_id());
    job.stages_.emplace(state.stage, Stage{std::move(machine), state});
  }
  job.FindCurrent();
  return job;
}

JobMachine::Stage& JobMachine::Open(absl::Time now, int number) {
  Stage& earlier = std::prev(stages_.upper_bound(number))->second;
  if (earlier.stored.stage == number) return earlier;
  Stage& stage =
      stages_.emplace(number, Stage{earlier.machine.ForStage(now, number), {.stage = number}})
          .first->second;
  const absl::Status failure = current().failure();
  if (!failure.ok()) Run(now, stage, [&](QuorumMachine& each) { return each.Fail(now, failure); });
  return stage;
}

void JobMachine::Run(absl::Time now, Stage& stage, Input input) {
  const bool was_in_progress = stage.machine.in_progress();
  stage.machine.NoteQuorum(highest_id_);
  Effects effects = input(stage.machine);
  highest_id_ = stage.machine.highest_id();
  stage.wake_at = effects.wake_at;
  for (const ConnectionId closed : effects.close) connections_.erase(closed);
  Append(effects_.events, effects.events);
  Append(effects_.send, effects.send);
  Append(effects_.close, effects.close);
  if (effects.persist || stage.machine.in_progress() != was_in_progress) FindCurrent();
  if (!effects.persist) return;
  stage.stored = *std::move(effects.persist);
  changed_ = true;
  const absl::Status failure = stage.machine.failure();
  if (failure.ok()) return;
  for (auto& [number, other] : stages_) {
    if (other.machine.finished() || !other.machine.failure().ok()) continue;
    Run(now, other, [&](QuorumMachine& each) { return each.Fail(now, failure); });
  }
}

// The first that is in progress, or else the last that has finished.
void JobMachine::FindCurrent() {
  for (const auto& [number, stage] : stages_) {
    if (stage.machine.finished() || stage.machine.in_progress()) current_ = number;
    if (stage.machine.in_progress()) return;
  }
}

Effects JobMachine::End() {
  effects_.wake_at = absl::InfiniteFuture();
  for (const auto& [number, stage] : stages_) {
    if (number != current_ && stage.machine.idle()) continue;
    effects_.wake_at = std::min(effects_.wake_at, stage.wake_at);
  }
  if (std::exchange(changed_, false)) {
    for (auto& [number, stage] : stages_) {
      // Who finished an earlier stage no longer matters.
      if (number < current_) stage.stored.members.clear();
      if (number == 0) {
        effects_.persist = stage.stored;
      } else {
        effects_.persist->later_stages.push_back(stage.stored);
      }
    }
  }
  return std::exchange(effects_, {});
}

Effects JobMachine::Receive(absl::Time now, ConnectionId from, const MemberMessage& message) {
  const int number = connections_.try_emplace(from, StageOf(message)).first->second;
  Run(now, Open(now, number),
      [&](QuorumMachine& each) { return each.Receive(now, from, message); });
  return End();
}

Effects JobMachine::Disconnected(absl::Time now, ConnectionId connection) {
  if (const auto known = connections_.extract(connection)) {
    Run(now, stages_.at(known.mapped()),
        [&](QuorumMachine& each) { return each.Disconnected(now, connection); });
  }
  return End();
}

Effects JobMachine::ConfirmExit(absl::Time now, ReplicaId replica, LaunchId launch,
                                bool restarting) {
  for (auto& [number, stage] : stages_) {
    Run(now, stage,
        [&](QuorumMachine& each) { return each.ConfirmExit(now, replica, launch, restarting); });
  }
  return End();
}

void JobMachine::Vacate(ReplicaId replica) {
  for (auto& [number, stage] : stages_) stage.machine.Vacate(replica);
}

void JobMachine::ForgetExits() {
  for (auto& [number, stage] : stages_) stage.machine.ForgetExits();
}

Effects JobMachine::Drain(absl::Time now, const std::vector<ReplicaId>& replicas) {
  for (auto& [number, stage] : stages_) {
    if (number < current_) continue;
    Run(now, stage, [&](QuorumMachine& each) {
      Effects effects = each.Drain(now, replicas);
      if (number != current_) effects.events.clear();
      return effects;
    });
  }
  return End();
}

Effects JobMachine::Restart(absl::Time now, const std::vector<ReplicaId>& replicas) {
  Run(now, stages_.at(current_), [&](QuorumMachine& each) { return each.Restart(now, replicas); });
  return End();
}

Effects JobMachine::AskForStacks(absl::Time now, const std::vector<ReplicaId>& replicas) {
  Run(now, stages_.at(current_),
      [&](QuorumMachine& each) { return each.AskForStacks(now, replicas); });
  return End();
}

Effects JobMachine::Tick(absl::Time now) {
  for (auto& [number, stage] : stages_) {
    if (number != current_ && stage.machine.idle()) continue;
    Run(now, stage, [&](QuorumMachine& each) { return each.Tick(now); });
  }
  return End();
}

}  // namespace muster
