#pragma once

#include <memory>
#include <optional>
#include <unordered_map>

#include <absl/status/status.h>
#include <absl/time/time.h>

#include "coordinator/compat/torchft/lighthouse_link.h"
#include "coordinator/compat/torchft/manager_machine.h"
#include "muster/torchft.h"
#include "rpc/grpc/service.h"
#include "rpc/grpc/unary_client.h"

namespace muster::torchft {

// Runs a ManagerMachine behind torchft.ManagerService.
class ManagerService final : public RpcService {
 public:
  // `address` is this Manager's own, as other replicas reach it.
  ManagerService(const ManagerServer::Options& options, const std::string& address,
                 std::shared_ptr<UnaryClient> lighthouse);

  void Start() override;
  void Drain(absl::Time deadline) override;
  void Stop() override;

 private:
  using CallId = ManagerMachine::CallId;

  absl::Status OnQuorum(const ServerCallPtr& call, absl::string_view request);
  absl::Status OnShouldCommit(const ServerCallPtr& call, absl::string_view request);
  absl::Status OnMetadata(const ServerCallPtr& call, absl::string_view request);
  absl::Status OnKill(const ServerCallPtr& call, absl::string_view request);
  void OnAnswer(std::uint64_t question, const absl::StatusOr<Quorum>& quorum);
  void Hold(CallId id, const ServerCallPtr& call);
  ServerCallPtr Release(CallId id);
  absl::Time Tick();

  const ManagerServer::Options options_;
  const std::shared_ptr<UnaryClient> lighthouse_;
  std::optional<LighthouseLink> link_;

  // For the service's thread alone.
  ManagerMachine machine_;
  std::unordered_map<CallId, ServerCallPtr> calls_;
  CallId last_call_ = 0;
  absl::Time kill_at_ = absl::InfiniteFuture();
};

}  // namespace muster::torchft
