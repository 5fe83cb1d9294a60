#pragma once

#include <string>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>
#include <absl/time/time.h>

#include "base/ids.h"
#include "protocol/agents/messages.h"
#include "protocol/quorum/events.h"

namespace muster::launch {

// LogDebug, LogInfo, LogWarning or LogError.
using LogLevel = void (*)(absl::string_view);

// All that the policy classes know of the world, so that tests can stand in for it.
// No call blocks for long or calls back.
class SupervisorEnv {
 public:
  SupervisorEnv() = default;
  SupervisorEnv(const SupervisorEnv&) = delete;
  SupervisorEnv& operator=(const SupervisorEnv&) = delete;
  virtual ~SupervisorEnv() = default;

  virtual absl::Time Now() = 0;
  virtual void Log(LogLevel level, std::string message) = 0;

  // These take the rank of one process. A replica's first shard starts before its other ranks.
  // InvalidArgument: the program cannot be executed.
  virtual absl::StatusOr<LaunchId> Start(ReplicaId rank) = 0;
  virtual void Signal(ReplicaId rank, int signal) = 0;  // To its whole process group.
  virtual bool IsDying(ReplicaId rank) = 0;             // Its exit is under way, but not reported.
  // To the process that has its Replica, and to the rest of its group once that one has gone.
  virtual void StopProgram(ReplicaId rank, int signal) = 0;
  // To those of its processes that handle the signal. Returns whether there is one.
  virtual bool SignalHandlers(ReplicaId rank, int signal) = 0;

  // Has every replica that is still in its loop save its state. Returns whether there is one.
  virtual bool AskToSave() = 0;
  virtual absl::Time SavingAt() = 0;  // When a worker was last on its way to a checkpoint.

  // As in QuorumService.
  virtual JobStatus Status() = 0;
  virtual void ConfirmExit(ReplicaId rank, LaunchId launch, bool restarting) = 0;

  // Tells the other nodes of this one's replica. It fills in `master`.
  virtual void ReportPart(const agents::ReplicaPart& part) = 0;

  // Under `--restart all`: has every node stop its workers. An error says which limit is reached.
  virtual absl::Status RestartAll(const std::string& reason) = 0;
};

}  // namespace muster::launch
