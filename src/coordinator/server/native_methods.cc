#include "coordinator/server/native_methods.h"

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>

#include "base/status.h"
#include "coordinator/core/store_service.h"
#include "coordinator/server/session_method.h"
#include "coordinator/server/xla_runtime_method.h"
#include "muster/v1/coordination.pb.h"
#include "muster/v1/coordinator.pb.h"
#include "rpc/codec/agent_codec.h"
#include "rpc/codec/fields.h"
#include "rpc/codec/methods.h"
#include "rpc/codec/quorum_codec.h"
#include "rpc/codec/report_codec.h"

namespace muster {
namespace {

constexpr std::size_t kMaxMessageBytes = std::size_t{64} << 10U;

// One replica's stream.
class MemberStream final : public StreamHandler, public Coordinator::Connection {
 public:
  MemberStream(Coordinator& coordinator, Hub* hub, ServerStream& stream)
      : coordinator_(coordinator), hub_(hub), stream_(stream), id_(coordinator.Attach(*this)) {}
  MemberStream(const MemberStream&) = delete;
  MemberStream& operator=(const MemberStream&) = delete;
  ~MemberStream() override { coordinator_.Detach(id_); }

  bool OnMessage(const std::string& bytes) override {
    v1::MemberMessage wire;
    if (!wire.ParseFromString(bytes)) return false;
    const absl::StatusOr<std::optional<MemberMessage>> message = Decode(wire);
    if (!message.ok()) {
      Send(Refusal{message.status()});
      return false;
    }
    if (!*message) return true;
    if (const auto* greeting = std::get_if<Greeting>(&**message)) {
      first_rank_ = Raw(greeting->replica);
      ranks_ = greeting->ranks_per_replica;
      stages_ = greeting->stage + 1;
    }
    if (std::holds_alternative<Join>(**message) && !std::exchange(joined_, true)) {
      NotePhase({.begun = stages_});
    }
    coordinator_.Receive(id_, **message);
    return true;
  }

  void Send(const CoordinatorMessage& message) override {
    if (std::holds_alternative<Finish>(message)) NotePhase({stages_, stages_});
    stream_.Send(absl::Cord(Encode(message).SerializeAsString()));
  }

  void Close() override { stream_.Close(absl::OkStatus()); }

 private:
  // The barriers go by it when a process is restarted.
  void NotePhase(coordination::Phase phase) {
    if (hub_ != nullptr && ranks_ > 0) hub_->NotePhase(first_rank_, ranks_, phase);
  }

  Coordinator& coordinator_;
  Hub* const hub_;
  ServerStream& stream_;
  std::atomic<int> first_rank_ = 0;
  std::atomic<int> ranks_ = 0;
  std::atomic<int> stages_ = 0;  // With its own.
  bool joined_ = false;
  const ConnectionId id_;
};

// That of one host's `muster run`.
class HostStream final : public StreamHandler, public Coordinator::HostConnection {
 public:
  HostStream(Coordinator& coordinator, ServerStream& stream)
      : coordinator_(coordinator), stream_(stream), id_(coordinator.Attach(*this)) {}
  HostStream(const HostStream&) = delete;
  HostStream& operator=(const HostStream&) = delete;
  ~HostStream() override { coordinator_.Detach(id_); }

  bool OnMessage(const std::string& bytes) override {
    const auto message = fleet::DecodeHostMessage(bytes);
    if (!message.ok()) {
      Send(Refusal{message.status()});
    } else if (*message) {
      coordinator_.Receive(id_, **message);
    }
    return message.ok();
  }

  void Send(const fleet::News& news) override { stream_.Send(fleet::Encode(news)); }
  void Close() override { stream_.Close(absl::OkStatus()); }

 private:
  Coordinator& coordinator_;
  ServerStream& stream_;
  const ConnectionId id_;
};

// Keeps a stream open for as long as the server lasts, and echoes what comes.
class Vigil final : public StreamHandler {
 public:
  explicit Vigil(ServerStream& stream) : stream_(stream) {}

  bool OnMessage(const std::string& bytes) override {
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
    return std::make_unique<Vigil>(stream);
  };
  return {.name = kLeadMethod, .max_message_bytes = 16, .max_unsent_messages = 4, .open = open};
}

// Anyone may call it, so it reads nothing.
StreamMethod HealthMethod(std::function<bool()> serving) {
  const auto open = [serving = std::move(serving)](ServerStream& stream) {
    stream.Send(absl::Cord(serving() ? kServing : kNotServing));
    return nullptr;
  };
  return {.name = kHealthMethod, .token = "", .open = open, .needs_tls = false};
}

StreamMethod DrainMethod(Coordinator& coordinator, const Server::Options& options) {
  const auto respond = [&coordinator, local = options.is_guarded_by_job_id()](
                           const std::string& bytes,
                           const SocketAddress& peer) -> absl::StatusOr<std::string> {
    if (local && !peer.is_loopback()) {
      return absl::PermissionDeniedError(
          "this job was started without MUSTER_TOKEN, so it is drained only through loopback");
    }
    v1::DrainRequest wire;
    if (!wire.ParseFromString(bytes)) return absl::InvalidArgumentError("it is malformed");
    MUSTER_ASSIGN_OR_RETURN(const std::vector<ReplicaId> replicas,
                            coordinator.Drain({session::RanksFrom(wire.ranks()),
                                               {wire.nodes().begin(), wire.nodes().end()},
                                               {wire.hosts().begin(), wire.hosts().end()},
                                               {wire.names().begin(), wire.names().end()},
                                               wire.force()}));
    v1::Drained answer;
    session::Put(replicas, *answer.mutable_replicas());
    return answer.SerializeAsString();
  };
  return {.name = kDrainMethod,
          .token = options.status_token,
          .max_message_bytes = kMaxMessageBytes,
          .open = AnswerOnce(respond)};
}

}  // namespace

std::vector<StreamMethod> NativeMethods(Coordinator& coordinator, Hub* hub,
                                        const Server::Options& options,
                                        const std::function<monitor::Report()>& report) {
  const auto participate = [&coordinator, hub](ServerStream& stream) {
    return std::make_unique<MemberStream>(coordinator, hub, stream);
  };
  const auto supervise = [&coordinator](ServerStream& stream) {
    return std::make_unique<HostStream>(coordinator, stream);
  };
  const auto probe = [standalone = options.standalone](ServerStream& stream) {
    stream.Send(session::Encode(monitor::Report{.standalone = standalone}));
    return nullptr;
  };
  const auto status = [&coordinator, report](ServerStream& stream) {
    const absl::Status health = coordinator.health();
    if (health.ok()) stream.Send(session::Encode(report()));
    if (!health.ok()) stream.Close(absl::UnavailableError(health.message()));
    return nullptr;
  };
  const auto term = [&coordinator, number = coordinator.report().term] {
    return coordinator.health().ok() ? std::optional(number) : std::nullopt;
  };
  std::vector<StreamMethod> methods = {
      {.name = kParticipateMethod,
       .max_message_bytes = kMaxMessageBytes,
       .max_unsent_messages = 1024,
       .open = participate},
      // Each of a host's workers may bring a few events at once, and each event a briefing.
      {.name = kSuperviseMethod,
       .max_message_bytes = kMaxMessageBytes,
       .max_unsent_messages = 16 * fleet::kMaxWorkers,
       .open = supervise},
      {.name = kProbeMethod, .token = "", .open = probe},
      {.name = kStatusMethod, .token = options.status_token, .open = status},
      LeadMethod(term),
      DrainMethod(coordinator, options),
      HealthMethod([&coordinator] { return coordinator.health().ok(); })};
  if (hub != nullptr) {
    methods.push_back(SessionMethod(*hub));
    methods.push_back(XlaRuntimeMethod(options.bind.host));
  }
  return methods;
}

std::vector<StreamMethod> StandbyMethods() {
  return {LeadMethod([] { return std::nullopt; }), HealthMethod([] { return false; })};
}

}  // namespace muster
