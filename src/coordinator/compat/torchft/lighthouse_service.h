#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include <absl/status/status.h>
#include <absl/time/time.h>

#include "coordinator/compat/torchft/lighthouse_machine.h"
#include "net/close_watch.h"
#include "rpc/grpc/address_gate.h"
#include "rpc/grpc/service.h"

namespace muster::torchft {

// Runs a LighthouseMachine behind torchft.LighthouseService.
class LighthouseService final : public RpcService {
 public:
  struct View {
    std::shared_ptr<const Quorum> previous;
    std::string reason;
    std::vector<LighthouseMachine::LastSeen> alive;
  };

  LighthouseService(const LighthouseRules& rules, std::function<bool(const SocketAddress&)> admits);

  void Start() override;
  void Drain(absl::Time deadline) override;
  void OnConnection(int socket, const SocketAddress& peer) override { watch_.Note(socket, peer); }

  View view();  // Thread-safe.

 private:
  absl::Status Hear(const ServerCall& call, const std::string& replica_id);
  absl::Status OnHeartbeat(const ServerCallPtr& call, absl::string_view request);
  absl::Status OnQuorum(const ServerCallPtr& call, absl::string_view request);
  void OnAbandoned(const std::string& replica_id, const ServerCall* call);
  void OnClosed(CloseWatch::Id connection);
  absl::Time Tick();
  void Announce(const Quorum& quorum, const Quorum& before);
  void ReportWait(absl::Time now);

  std::mutex mutex_;  // Guards the machine. The rest is for the service's thread alone.
  LighthouseMachine machine_;
  AddressGate gate_;
  CloseWatch watch_;
  std::unordered_map<std::string, std::vector<ServerCallPtr>> calls_;
  absl::Time next_report_ = absl::InfiniteFuture();
  std::string reported_;
};

}  // namespace muster::torchft
