#include "coordinator/compat/xla/xla_adapter.h"

#include <atomic>
#include <map>
#include <string>
#include <utility>

#include <absl/strings/cord.h>

#include "coordinator/compat/xla/methods.h"
#include "rpc/grpc/address_gate.h"
#include "rpc/grpc/service.h"

// The store service's replies are handed to the service's thread, so that nothing is encoded or
// sent under the store service's lock.
namespace muster::xla {
namespace {

// Ends the call with the text and the details that XLA expects, and returns `error`.
absl::Status Refuse(ServerCall& call, const absl::Status& error, const ErrorFacts& facts = {}) {
  call.Close({error.code(), ErrorText(error)}, ErrorDetails(facts));
  return error;
}

class XlaAdapter final : public RpcService {
 public:
  XlaAdapter(StoreService& store_service, std::function<bool(const SocketAddress&)> admits)
      : store_service_(store_service), gate_("an XLA client", std::move(admits)) {
    const auto admit = [this](ServerCall& call) {
      const absl::Status refusal = gate_.Check(call.peer());
      return refusal.ok() ? refusal : Refuse(call, refusal);
    };
    for (const Method& method : Methods()) {
      AddMethod({.path = method.path,
                 .admit = admit,
                 .handle = std::bind_front(&XlaAdapter::Handle, this, std::cref(method)),
                 .max_message_bytes = method.max_request_bytes,
                 .screen = method.screen});
    }
  }

  void Drain(absl::Time deadline) override {
    RpcService::Drain(deadline);
    closing_ = true;
  }

 private:
  absl::Status Handle(const Method& method, const ServerCallPtr& call, absl::string_view request) {
    absl::StatusOr<Query> query = method.decode(request);
    if (!query.ok()) return Refuse(*call, query.status());
    if (query->service.value_or(store_service_.incarnation()) != store_service_.incarnation()) {
      return Refuse(*call,
                    absl::InternalError("this client registered with another run of the "
                                        "coordinator; restart the job"),
                    {.other_service = store_service_.incarnation()});
    }
    if (const absl::Status ready = Complete(method, *query); !ready.ok())
      return Refuse(*call, ready);

    const auto kept = std::make_shared<Query>(*std::move(query));
    const store::CallId wait = store_service_.Submit(
        kept->caller, std::move(kept->request),
        [this, &method, call, kept](const store::Reply& reply) {
          Post([this, &method, call, kept, reply] { Answer(method, *call, *kept, reply); });
        });
    call->OnAbandoned([this, wait, caller = kept->caller, role = method.role] {
      // A client holds its poll for life, and aborts if it breaks. So it is dead either way.
      if (store_service_.Abandon(wait) && role == Role::kPoll && !closing_)
        store_service_.Lost(caller, absl::ZeroDuration());
    });
    return absl::OkStatus();
  }

  // Adds what the store service needs and the protocol does not say.
  absl::Status Complete(const Method& method, Query& query) const {
    if (method.role == Role::kRegister) {
      if (query.wants_recovery && !store_service_.options().store.recoverable) {
        return absl::FailedPreconditionError(
            "this client asks for a recoverable job; start the coordinator with --recoverable");
      }
      query.request =
          store::Register{.heartbeat_timeout = store_service_.options().xla_heartbeat_timeout};
    } else if (method.role == Role::kPoll && query.caller.incarnation == Incarnation{}) {
      // Tied to one process now, so that its end cannot be taken for a successor's.
      const auto known = incarnations_.find(query.caller.rank);
      if (known != incarnations_.end()) query.caller.incarnation = known->second;
    }
    return absl::OkStatus();
  }

  void Answer(const Method& method, ServerCall& call, const Query& query,
              const store::Reply& reply) {
    if (!reply.status.ok()) {
      ErrorFacts facts;
      if (method.role == Role::kBarrier) facts.barrier_counter = reply.number;
      return Refuse(call, reply.status, facts).IgnoreError();
    }
    if (method.role == Role::kRegister) incarnations_[query.caller.rank] = query.caller.incarnation;
    absl::StatusOr<std::string> answer = method.encode(query, reply, store_service_.incarnation());
    if (!answer.ok()) return Refuse(call, answer.status()).IgnoreError();
    call.Finish(absl::Cord(*std::move(answer)));
  }

  StoreService& store_service_;
  AddressGate gate_;
  std::atomic<bool> closing_ = false;        // Polls now end because the server does.
  std::map<int, Incarnation> incarnations_;  // The older dialect's polls name none.
};

}  // namespace
}  // namespace muster::xla

namespace muster {

std::shared_ptr<RpcService> MakeXlaAdapter(StoreService& store_service,
                                           std::function<bool(const SocketAddress&)> admits) {
  return std::make_shared<xla::XlaAdapter>(store_service, std::move(admits));
}

}  // namespace muster
