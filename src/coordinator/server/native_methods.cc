#include "coordinator/server/native_methods.h"

#include <atomic>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <variant>

#include <absl/strings/str_cat.h>

#include "base/log.h"
#include "base/status.h"
#include "coordinator/core/store_service.h"
#include "coordinator/server/session_method.h"
#include "coordinator/server/xla_runtime_method.h"
#include "muster/v1/coordination.pb.h"
#include "muster/v1/coordinator.pb.h"
#include "net/encryption.h"
#include "net/keys.h"
#include "net/token.h"
#include "rpc/codec/agent_codec.h"
#include "rpc/codec/methods.h"
#include "rpc/codec/quorum_codec.h"
#include "rpc/codec/report_codec.h"
#include "rpc/codec/shared_tables.h"

namespace muster {
namespace {

constexpr std::size_t kMaxMessageBytes = std::size_t{64} << 10U;

// One replica's stream.
class MemberStream final : public StreamHandler, public QuorumService::Connection {
 public:
  MemberStream(QuorumService& quorum_service, StoreService& store_service, ServerStream& stream)
      : quorum_service_(quorum_service),
        store_service_(store_service),
        stream_(stream),
        id_(quorum_service.Attach(*this)) {}
  MemberStream(const MemberStream&) = delete;
  MemberStream& operator=(const MemberStream&) = delete;
  ~MemberStream() override { quorum_service_.Detach(id_); }

  bool OnMessage(std::string bytes) override {
    v1::MemberMessage wire;
    if (!wire.ParseFromString(bytes)) return false;
    const absl::StatusOr<MemberMessage> message = Decode(wire);
    if (!message.ok()) {
      Send(Refusal{message.status()});
      return false;
    }
    if (const auto* registration = std::get_if<RegisterRequest>(&*message)) {
      first_rank_ = Raw(registration->replica);
      ranks_ = registration->ranks_per_replica;
      stages_ = registration->stage + 1;
    }
    if (std::holds_alternative<Join>(*message) && !std::exchange(joined_, true)) {
      NotePhase({.begun = stages_});
    }
    quorum_service_.Receive(id_, *message);
    return true;
  }

  void Send(const CoordinatorMessage& message) override {
    if (std::holds_alternative<Finish>(message)) NotePhase({stages_, stages_});
    stream_.Send(absl::Cord(Encode(message).SerializeAsString()));
  }

  void Close() override { stream_.Close(absl::OkStatus()); }

 private:
  // The barriers go by it when a process is restarted.
  void NotePhase(store::Phase phase) {
    if (ranks_ > 0) store_service_.NotePhase(first_rank_, ranks_, phase);
  }

  QuorumService& quorum_service_;
  StoreService& store_service_;
  ServerStream& stream_;
  std::atomic<int> first_rank_ = 0;
  std::atomic<int> ranks_ = 0;
  std::atomic<int> stages_ = 0;  // With its own.
  bool joined_ = false;
  const ConnectionId id_;
};

// That of one node's agent.
class AgentStream final : public StreamHandler, public QuorumService::AgentConnection {
 public:
  AgentStream(QuorumService& quorum_service, ServerStream& stream)
      : quorum_service_(quorum_service), stream_(stream), id_(quorum_service.Attach(*this)) {}
  AgentStream(const AgentStream&) = delete;
  AgentStream& operator=(const AgentStream&) = delete;
  ~AgentStream() override { quorum_service_.Detach(id_); }

  bool OnMessage(std::string bytes) override {
    const auto message = agents::DecodeAgentMessage(bytes);
    if (!message.ok()) {
      Send(Refusal{message.status()});
    } else {
      quorum_service_.Receive(id_, *message);
    }
    return message.ok();
  }

  void Send(const agents::AgentUpdate& update) override { stream_.Send(agents::Encode(update)); }
  void Close() override { stream_.Close(absl::OkStatus()); }

 private:
  QuorumService& quorum_service_;
  ServerStream& stream_;
  const ConnectionId id_;
};

// Keeps a stream open for as long as the server lasts, and echoes what comes.
class EchoStream final : public StreamHandler {
 public:
  explicit EchoStream(ServerStream& stream) : stream_(stream) {}

  bool OnMessage(std::string bytes) override {
    stream_.Send(absl::Cord(bytes));
    return true;
  }

 private:
  ServerStream& stream_;
};

StreamMethod LeadMethod(std::function<std::optional<std::uint64_t>()> term) {
  const auto open = [term = std::move(term)](ServerStream& stream) {
    if (const std::optional<std::uint64_t> number = term()) {
      v1::Term wire;
      wire.set_number(*number);
      stream.Send(absl::Cord(wire.SerializeAsString()));
    }
    return std::make_unique<EchoStream>(stream);
  };
  return {.name = kLeadMethod, .open = open, .max_message_bytes = 16, .max_unsent_messages = 4};
}

StreamMethod OperateMethod(QuorumService& quorum_service) {
  const auto respond = [&quorum_service](const SocketAddress& /*peer*/,
                                         const std::string& bytes) -> absl::StatusOr<std::string> {
    MUSTER_ASSIGN_OR_RETURN(
        const auto request,
        (tables::FromBytes<agents::OperatorRequest, v1::OperatorRequest>(bytes)));
    MUSTER_ASSIGN_OR_RETURN(const std::vector<ReplicaId> replicas, quorum_service.Operate(request));
    v1::Chosen answer;
    tables::Codec().Write(replicas, *answer.mutable_replicas());
    return answer.SerializeAsString();
  };
  return {
      .name = kOperateMethod, .open = AnswerOnce(respond), .max_message_bytes = kMaxMessageBytes};
}

absl::Status CheckTls(const StreamRequest& request, const ServerOptions& options) {
  if (!options.tls) return absl::OkStatus();
  if (request.tls) return CheckClientCertificate(*options.tls, request.certificates);
  return absl::PermissionDeniedError(
      "the coordinator requires TLS; set MUSTER_TLS_CA to the authority that signed its "
      "certificate");
}

absl::Status CheckCredential(const StreamRequest& request, const ServerOptions& options) {
  if (!request.key.empty() && !request.tls && !MayBePlain(request.peer)) {
    return absl::PermissionDeniedError(
        "the coordinator requires encryption; give every host the same MUSTER_ENCRYPTION");
  }
  // A key that has travelled in the clear is worth nothing inside TLS.
  const std::string key = DeriveHexKey(options.token, request.tls ? kTlsCallKey : kPlainCallKey);
  if (KeysMatch(request.key, key)) return absl::OkStatus();
  return absl::UnauthenticatedError(absl::StrCat("the token is wrong: ", kSameTokenAdvice));
}

absl::Status CheckJob(const StreamRequest& request, const ServerOptions& options) {
  const std::string& job = request.job;
  if (options.job && job != *options.job) {
    return absl::PermissionDeniedError(
        "the coordinator is another job's, or the ranks differ in their world size");
  }
  if (options.job_by_command.empty() || !job.starts_with(kJobByCommand) ||
      job == options.job_by_command) {
    return absl::OkStatus();
  }
  return absl::PermissionDeniedError(
      "the coordinator's job runs another command; give each job its own port, or if they are one "
      "job, give all its hosts the same MUSTER_TOKEN");
}

enum class Callers : std::uint8_t { kAnyone, kOperators, kRanks };

// Who may call one server's methods. For its service's thread.
class Gate {
 public:
  explicit Gate(ServerOptions options) : options_(std::move(options)) {}

  absl::Status Check(const StreamRequest& request, Callers callers) {
    MUSTER_RETURN_IF_ERROR(CheckTls(request, options_));
    if (callers == Callers::kAnyone) return absl::OkStatus();
    absl::Status status = CheckCredential(request, options_);
    if (status.ok() && callers == Callers::kRanks) status = CheckJob(request, options_);
    // Otherwise the job would only seem to wait for that host.
    const std::string host = status.ok() ? "" : request.peer.host_port().host;
    if (!status.ok() && callers == Callers::kRanks && named_.size() < kMostNamed &&
        named_.insert(host).second) {
      LogWarning(absl::StrCat("refused a process at ", host, ": ", status.message()));
    }
    return status;
  }

 private:
  static constexpr std::size_t kMostNamed = 8;  // So that a scanner cannot fill the log.

  const ServerOptions options_;
  std::set<std::string> named_;
};

StreamMethod Guarded(StreamMethod method, const std::shared_ptr<Gate>& gate, Callers callers) {
  method.admit = [gate, callers](const StreamRequest& request) {
    return gate->Check(request, callers);
  };
  return method;
}

}  // namespace

StreamService NativeService(QuorumService& quorum_service, StoreService& store_service,
                            const ServerOptions& options,
                            const std::function<status::Report()>& report) {
  const auto participate = [&quorum_service, &store_service](ServerStream& stream) {
    return std::make_unique<MemberStream>(quorum_service, store_service, stream);
  };
  const auto supervise = [&quorum_service](ServerStream& stream) {
    return std::make_unique<AgentStream>(quorum_service, stream);
  };
  const auto probe = [standalone = options.standalone](ServerStream& stream) {
    stream.Send(session::Encode(status::Report{.standalone = standalone}));
    return nullptr;
  };
  const auto status = [&quorum_service, report](ServerStream& stream) {
    const absl::Status health = quorum_service.health();
    if (health.ok()) stream.Send(session::Encode(report()));
    if (!health.ok()) stream.Close(absl::UnavailableError(health.message()));
    return nullptr;
  };
  const auto term = [&quorum_service, number = quorum_service.report().term] {
    return quorum_service.health().ok() ? std::optional(number) : std::nullopt;
  };
  StreamService service;
  const auto add = [&, gate = std::make_shared<Gate>(options)](Callers callers,
                                                               StreamMethod method) {
    service.methods.push_back(Guarded(std::move(method), gate, callers));
  };
  add(Callers::kRanks, {.name = kParticipateMethod,
                        .open = participate,
                        .max_message_bytes = kMaxMessageBytes,
                        .max_unsent_messages = 1024});
  // Each of a node's workers may bring a few events at once, and each event a heartbeat response.
  add(Callers::kRanks, {.name = kSuperviseMethod,
                        .open = supervise,
                        .max_message_bytes = kMaxMessageBytes,
                        .max_unsent_messages = 16 * agents::kMaxWorkers});
  add(Callers::kRanks, LeadMethod(term));
  add(Callers::kRanks, SessionMethod(store_service, service));
  add(Callers::kRanks, XlaRuntimeMethod(options.bind.host));
  add(Callers::kOperators, {.name = kStatusMethod, .open = status});
  add(Callers::kOperators, OperateMethod(quorum_service));
  add(Callers::kAnyone, {.name = kProbeMethod, .open = probe});
  return service;
}

void AddStandbyMethods(const ServerOptions& options, StreamService& service) {
  const auto stand_by = [](ServerStream& stream) {
    stream.Send({});
    return nullptr;
  };
  service.methods.push_back(Guarded(LeadMethod([] { return std::nullopt; }),
                                    std::make_shared<Gate>(options), Callers::kRanks));
  service.methods.push_back({.name = kStandByMethod, .open = stand_by});
}

}  // namespace muster
