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

ManagerService::ManagerService(grpc::ServerBuilder& builder, const ManagerServer::Options& options,
                               const std::string& address, std::shared_ptr<UnaryClient> lighthouse)
    : options_(options),
      lighthouse_(std::move(lighthouse)),
      machine_({.replica_id = options.replica_id,
                .address = address,
                .store_address = options.store_address,
                .world_size = static_cast<std::uint64_t>(options.world_size)}) {
  const auto method = [this](const char* path, auto handle) {
    return UnaryService::Method{
        path, [this, handle](const UnaryCallPtr& call, absl::string_view request) {
          if (const absl::Status error = (this->*handle)(call, request); !error.ok())
            call->Fail(error);
        }};
  };
  service_ = UnaryService::Create(
      builder, {.methods = {method(kManagerQuorum, &ManagerService::OnQuorum),
                            method(kManagerShouldCommit, &ManagerService::OnShouldCommit),
                            method(kManagerMetadata, &ManagerService::OnMetadata),
                            method(kManagerKill, &ManagerService::OnKill)},
                .tick = [this] { return Tick(); }});
}

void ManagerService::Start() {
  const auto on_answer = [this](std::uint64_t question, absl::StatusOr<Quorum> answer) {
    service_->Post([this, question, quorum = std::move(answer)] { OnAnswer(question, quorum); });
  };
  link_.emplace(lighthouse_, LighthouseLink::Options{
                                 options_.replica_id, options_.heartbeat_interval,
                                 options_.connect_timeout, options_.quorum_retries, on_answer});
  service_->Start();
}

void ManagerService::Drain(absl::Time deadline) {
  service_->Post([this] {
    for (const auto& [id, call] : std::exchange(calls_, {})) {
      machine_.Abandon(id);
      call->Fail(absl::UnavailableError("the Manager is shutting down"));
    }
  });
  service_->Drain(deadline);
}

void ManagerService::Stop() {
  service_->Stop();
  link_.reset();
}

absl::Status ManagerService::OnQuorum(const UnaryCallPtr& call, absl::string_view request) {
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
    const UnaryCallPtr call = Release(id);
    result.ok() ? call->Finish(absl::Cord(Encode(*result))) : call->Fail(result.status());
  }
}

absl::Status ManagerService::OnShouldCommit(const UnaryCallPtr& call, absl::string_view request) {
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

absl::Status ManagerService::OnMetadata(const UnaryCallPtr& call, absl::string_view request) {
  MUSTER_ASSIGN_OR_RETURN(const std::int64_t rank, DecodeRank(request));
  MUSTER_ASSIGN_OR_RETURN(const std::string metadata, machine_.CheckpointMetadata(rank));
  call->Finish(absl::Cord(EncodeText(metadata)));
  return absl::OkStatus();
}

absl::Status ManagerService::OnKill(const UnaryCallPtr& call, absl::string_view request) {
  MUSTER_ASSIGN_OR_RETURN(const std::string reason, DecodeText(request));
  LogError(absl::StrFormat("replica %s is killed from %s: %s", Quoted(options_.replica_id),
                           call->peer().host_port().host, Quoted(reason)));
  call->Finish({});
  // Time for the answer and the line to get out.
  kill_at_ = std::min(kill_at_, MonotonicNow() + absl::Milliseconds(50));
  return absl::OkStatus();
}

void ManagerService::Hold(CallId id, const UnaryCallPtr& call) {
  calls_[id] = call;
  call->OnAbandoned([this, id] {
    calls_.erase(id);
    machine_.Abandon(id);
  });
}

UnaryCallPtr ManagerService::Release(CallId id) { return std::move(calls_.extract(id).mapped()); }

absl::Time ManagerService::Tick() {
  link_->Ask(machine_.question());
  if (MonotonicNow() >= kill_at_) {
    kill_at_ = absl::InfiniteFuture();
    options_.on_kill ? options_.on_kill() : std::_Exit(1);
  }
  return kill_at_;
}

}  // namespace muster::torchft
