// The part of Supervisor that follows the coordinator's and the other hosts' word.

#include <algorithm>
#include <csignal>
#include <utility>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "base/log.h"
#include "base/variants.h"
#include "launch/policy/supervisor.h"

namespace muster::launch {

LogLevel LevelOf(const Event& event, int own_node) {
  if (const auto* host = std::get_if<event::HostChanged>(&event)) {
    if (host->node == own_node) return LogDebug;
    return IsTrouble(event) ? LogWarning : LogInfo;
  }
  const bool warn = IsOneOf<event::RolledBack, event::Benched, event::Misconfigured, event::Waiting,
                            event::Diverged>(event);
  return warn ? LogWarning : LogDebug;
}

void Supervisor::OnStatus(const JobStatus& job) {
  if (job.finished) On(event::Finished{job.step, job.stage});
  if (!job.failure.ok()) On(event::Failed{job.failure});
  any_quorum_ |= job.quorum != QuorumId{};
  // Workers that were cut off with this host need as long to be heard again.
  const bool settled = host_.Now() >= resumed_at_ + options_.quorum.heartbeat_timeout;
  for (const ReplicaStatus& replica : job.replicas) {
    Worker* const worker = Find(replica.replica, replica.launch);
    if (worker == nullptr) continue;
    if (!worker->connected) OnEvent(host_.Now(), event::Connected{replica.replica, replica.launch});
    worker->joined |= replica.in_quorum;
    if (replica.committed && !worker->committed) {
      OnEvent(host_.Now(),
              event::Committed{replica.replica, replica.launch, job.quorum, replica.step});
    }
    if (replica.evicted && settled)
      On(event::Evicted{replica.replica, replica.launch, "was evicted"});
  }
}

void Supervisor::Drain(ReplicaId rank) {
  if (!options_.owns(rank) || ending_) return;
  Worker& worker = workers_[ReplicaOf(rank)];
  if (std::exchange(worker.drained, true)) return;
  if (worker.running()) {
    // The coordinator tells those that it knows, since a signal would end a shell around them.
    if (worker.connected) return;
    worker.gang.StopPrograms(SIGTERM);
    worker.kill_at = host_.Now() + options_.grace_period;
  } else if (std::exchange(worker.phase, Worker::Phase::kDone) == Worker::Phase::kDue) {
    recoveries_.Close(worker.rank, "was drained");
    host_.ConfirmExit(worker.rank, worker.launch, /*restarting=*/false);
  }
}

bool Supervisor::needs_coordinator() const {
  return any_connected_ && !ending_ && std::ranges::any_of(workers_, [](const Worker& worker) {
           return worker.running() && !worker.connected;
         });
}

void Supervisor::PlanRestartOfAll(const Worker& worker, const Exit& exit) {
  const absl::Status limit = host_.RestartAll(
      absl::StrFormat("rank %d %s", Raw(worker.rank) + exit.shard, DescribeExit(exit)));
  if (!limit.ok()) {
    recoveries_.Close(worker.rank, "was not restarted");
    verdict_.FailBecauseOf(worker.rank, exit, absl::StrCat("and ", limit.message()));
  }
  AskToStop(SIGTERM);
}

void Supervisor::StopAll(const absl::Status& error) {
  verdict_.Fail(error);
  if (!asked_to_stop_) AskToStop(SIGTERM);
}

}  // namespace muster::launch
