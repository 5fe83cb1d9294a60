#include "coordinator/compat/torchft/manager_service.h"

#include <cstdlib>
#include <utility>

#include <absl/strings/str_format.h>

#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "base/time.h"
#include "coordinator/compat/torchft/codec.h"

namespace muster::torchft {

ManagerService::ManagerService(const ManagerServer::Options& options, const std::string& address,
                               std::shared_ptr<UnaryClient> lighthouse)
    : options_(options),
      lighthouse_(std::move(lighthouse)),
      machine_({.replica_id = options.replica_id,
                .address = address,
                .store_address = options.store_address,
                .world_size = static_cast<std::uint64_t>(options.world_size)}) {
  for (const auto& [path, handle] :
       {std::pair(kManagerQuorum, &ManagerService::OnQuorum),
        std::pair(kManagerShouldCommit, &ManagerService::OnShouldCommit),
        std::pair(kManagerMetadata, &ManagerService::OnMetadata),
        std::pair(kManagerKill, &ManagerService::OnKill)}) {
    AddMethod({.path = path, .handle = std::bind_front(handle, this)});
  }
  AddTick([this] { return Tick(); });
}

void ManagerService::Start() {
  const auto on_answer = [this](std::uint64_t question, absl::StatusOr<Quorum> answer) {
    Post([this, question, quorum = std::move(answer)] { OnAnswer(question, quorum); });
  };
  link_.emplace(lighthouse_, LighthouseLink::Options{
                                 options_.replica_id, options_.heartbeat_interval,
                                 options_.connect_timeout, options_.quorum_retries, on_answer});
  RpcService::Start();
}

void ManagerService::Drain(absl::Time deadline) {
  Post([this] {
    for (const auto& [id, call] : std::exchange(calls_, {})) {
      machine_.Abandon(id);
      call->Close(absl::UnavailableError("the Manager is shutting down"));
    }
  });
  RpcService::Drain(deadline);
}

void ManagerService::Stop() {
  RpcService::Stop();
  link_.reset();
}

absl::Status ManagerService::OnQuorum(const ServerCallPtr& call, absl::string_view request) {
  if (call->deadline() == absl::InfiniteFuture())
    return absl::InvalidArgumentError("missing timeout");
  MUSTER_ASSIGN_OR_RETURN(RankRequest asked, DecodeRankRequest(request));
  MUSTER_RETURN_IF_ERROR(machine_.Arrive(++last_call_, std::move(asked), call->deadline()));
  Hold(last_call_, call);
  call->OnDeadline([this] {
    return TimeoutExpired(machine_.question() ? link_->Describe() : machine_.MissingFromQuorum());
  });
  if (const std::string steps = machine_.question() ? machine_.StepsThatDiffer() : "";
      !steps.empty()) {
    LogWarning(absl::StrFormat("in replica %s, %s; it asks to be healed",
                               Quoted(options_.replica_id), steps));
  }
  return absl::OkStatus();
}

void ManagerService::OnAnswer(std::uint64_t question, const absl::StatusOr<Quorum>& quorum) {
  for (const auto& [id, result] : machine_.Answer(question, quorum)) {
    const ServerCallPtr call = Release(id);
    result.ok() ? call->Finish(absl::Cord(Encode(*result))) : call->Close(result.status());
  }
}

absl::Status ManagerService::OnShouldCommit(const ServerCallPtr& call, absl::string_view request) {
  MUSTER_ASSIGN_OR_RETURN(const Vote vote, DecodeVote(request));
  MUSTER_RETURN_IF_ERROR(machine_.Cast(++last_call_, vote));
  Hold(last_call_, call);
  call->OnDeadline([this] { return TimeoutExpired(machine_.MissingFromVote()); });

  const std::optional<ManagerMachine::Tally> tally = machine_.TakeTally();
  if (!tally) return absl::OkStatus();
  if (!tally->disagreement.empty()) {
    LogWarning(absl::StrFormat("replica %s does not commit, as %s", Quoted(options_.replica_id),
                               tally->disagreement));
  }
  const absl::Cord verdict(Encode(Vote{tally->commit}));
  for (const CallId id : tally->calls) Release(id)->Finish(verdict);
  return absl::OkStatus();
}

absl::Status ManagerService::OnMetadata(const ServerCallPtr& call, absl::string_view request) {
  MUSTER_ASSIGN_OR_RETURN(const std::int64_t rank, DecodeRank(request));
  MUSTER_ASSIGN_OR_RETURN(const std::string metadata, machine_.CheckpointMetadata(rank));
  call->Finish(absl::Cord(EncodeText(metadata)));
  return absl::OkStatus();
}

absl::Status ManagerService::OnKill(const ServerCallPtr& call, absl::string_view request) {
  MUSTER_ASSIGN_OR_RETURN(const std::string reason, DecodeText(request));
  LogError(absl::StrFormat("replica %s is killed from %s: %s", Quoted(options_.replica_id),
                           call->peer().host_port().host, Quoted(reason)));
  call->Finish({});
  // Time for the answer and the line to get out.
  kill_at_ = std::min(kill_at_, MonotonicNow() + absl::Milliseconds(50));
  return absl::OkStatus();
}

void ManagerService::Hold(CallId id, const ServerCallPtr& call) {
  calls_[id] = call;
  call->OnAbandoned([this, id] {
    calls_.erase(id);
    machine_.Abandon(id);
  });
}

ServerCallPtr ManagerService::Release(CallId id) { return std::move(calls_.extract(id).mapped()); }

absl::Time ManagerService::Tick() {
  link_->Ask(machine_.question());
  if (MonotonicNow() >= kill_at_) {
    kill_at_ = absl::InfiniteFuture();
    options_.on_kill ? options_.on_kill() : std::_Exit(1);
  }
  return kill_at_;
}

}  // namespace muster::torchft
