#include "server/native_methods.h"

#include <memory>
#include <optional>
#include <string>

#include "muster/v1/coordinator.pb.h"
#include "server/session_method.h"
#include "server/xla_runtime_method.h"
#include "wire/codec.h"
#include "wire/methods.h"
#include "wire/report.h"

namespace muster {
namespace {

// One replica's stream.
class MemberStream final : public StreamHandler, public Coordinator::Connection {
 public:
  MemberStream(Coordinator& coordinator, ServerStream& stream)
      : coordinator_(coordinator), stream_(stream), id_(coordinator.Attach(*this)) {}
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
    if (*message) coordinator_.Receive(id_, **message);
    return true;
  }

  void Send(const CoordinatorMessage& message) override {
    stream_.Send(absl::Cord(Encode(message).SerializeAsString()));
  }

  void Close() override { stream_.Close(absl::OkStatus()); }

 private:
  Coordinator& coordinator_;
  ServerStream& stream_;
  const ConnectionId id_;
};

}  // namespace

std::vector<StreamMethod> NativeMethods(Coordinator& coordinator, Hub* hub,
                                        const Server::Options& options) {
  const bool standalone = options.standalone;
  const auto participate = [&coordinator](ServerStream& stream) {
    return std::make_unique<MemberStream>(coordinator, stream);
  };
  const auto probe = [standalone](ServerStream& stream) {
    stream.Send(Encode(session::Report{.standalone = standalone}));
    return nullptr;
  };
  const auto status = [&coordinator, hub, standalone](ServerStream& stream) {
    stream.Send(Encode(session::Report{standalone, coordinator.status(),
                                       hub != nullptr ? hub->summary() : coordination::Summary()}));
    return nullptr;
  };
  std::vector<StreamMethod> methods = {
      {.name = kParticipateMethod,
       .max_message_bytes = std::size_t{64} << 10U,
       .max_unsent_messages = 1024,
       .open = participate},
      {.name = kProbeMethod, .token = "", .open = probe},
      {.name = kStatusMethod, .token = options.status_token, .open = status}};
  if (hub != nullptr) {
    methods.push_back(SessionMethod(*hub));
    methods.push_back(XlaRuntimeMethod(options.bind.host));
  }
  return methods;
}

}  // namespace muster
