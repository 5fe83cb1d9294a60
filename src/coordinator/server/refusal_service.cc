#include "coordinator/server/refusal_service.h"

#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/server_builder.h>

#include "rpc/grpc/grpc_support.h"

namespace muster {
namespace {

class RefusalService final : public Adapter {
 public:
  RefusalService(grpc::ServerBuilder& builder,
                 std::function<absl::Status(const SocketAddress&)> why)
      : why_(std::move(why)), queue_(builder.AddCompletionQueue()) {
    builder.RegisterAsyncGenericService(&service_);
  }

  void Start() override {
    Await();
    thread_ = std::thread([this] { Run(); });
  }

  void Drain(absl::Time /*deadline*/) override {}

  void Stop() override {
    {
      const std::lock_guard lock(mutex_);
      stopped_ = true;
      queue_->Shutdown();
    }
    thread_.join();
  }

 private:
  // While gRPC has it as a tag, it owns itself.
  struct Call {
    grpc::GenericServerContext context;
    grpc::GenericServerAsyncReaderWriter stream{&context};
    bool answered = false;
  };

  void Await() {
    auto* const call = new Call;
    service_.RequestCall(&call->context, &call->stream, queue_.get(), queue_.get(), call);
  }

  void Run() {
    void* tag = nullptr;
    for (bool ok = false; queue_->Next(&tag, &ok);) {
      std::unique_ptr<Call> call(static_cast<Call*>(tag));
      // No operation may start on a queue that has shut down.
      const std::lock_guard lock(mutex_);
      if (!ok || stopped_ || std::exchange(call->answered, true)) continue;
      Await();
      const std::optional<SocketAddress> peer = ParsePeer(call->context.peer());
      const absl::Status why = peer ? why_(*peer) : absl::UnavailableError("it has no address");
      Call* const sent = call.release();
      sent->stream.Finish({static_cast<grpc::StatusCode>(why.code()), std::string(why.message())},
                          sent);
    }
  }

  const std::function<absl::Status(const SocketAddress&)> why_;
  grpc::AsyncGenericService service_;
  const std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::mutex mutex_;
  bool stopped_ = false;
  std::thread thread_;
};

}  // namespace

std::unique_ptr<Adapter> MakeRefusalService(grpc::ServerBuilder& builder,
                                            std::function<absl::Status(const SocketAddress&)> why) {
  return std::make_unique<RefusalService>(builder, std::move(why));
}

}  // namespace muster
