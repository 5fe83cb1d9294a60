#include "rpc/grpc/stream_service.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <thread>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include <grpc/grpc_security_constants.h>
#include <grpcpp/impl/rpc_service_method.h>
#include <grpcpp/impl/service_type.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/async_stream.h>

#include "base/status.h"
#include "base/time.h"
#include "rpc/grpc/completion_queue_pool.h"
#include "rpc/grpc/compression.h"
#include "rpc/grpc/grpc_support.h"
#include "rpc/grpc/grpc_types.h"

// This uses a completion queue, because the threads behind gRPC 1.51's callback API sleep for 100
// ms whenever they have been idle for a second, and a healthy job leaves the coordinator idle.
namespace muster {
namespace {

using Completion = std::function<void(bool ok)>;

// What gRPC's generated code would declare, for methods whose messages are left as bytes.
class RawService final : public grpc::Service {
 public:
  void Add(const char* name) {
    AddMethod(new grpc::internal::RpcServiceMethod(name, grpc::internal::RpcMethod::BIDI_STREAMING,
                                                   nullptr));
    MarkMethodRaw(count_++);
  }

  using grpc::Service::RequestAsyncBidiStreaming;

 private:
  int count_ = 0;
};

absl::Status CheckTls(const grpc::ServerContext& context, const ServerTls& tls) {
  const auto values = [facts = context.auth_context()](const char* name) {
    std::string text;
    if (facts == nullptr) return text;
    for (const grpc::string_ref& value : facts->FindPropertyValues(name))
      text.append(value.data(), value.size());
    return text;
  };
  if (values(GRPC_TRANSPORT_SECURITY_TYPE_PROPERTY_NAME) != GRPC_SSL_TRANSPORT_SECURITY_TYPE) {
    return absl::PermissionDeniedError(
        "the coordinator requires TLS; set MUSTER_TLS_CA to the authority that signed its "
        "certificate");
  }
  return CheckClientCertificate(tls, values(GRPC_X509_PEM_CERT_PROPERTY_NAME) +
                                         values(GRPC_X509_PEM_CERT_CHAIN_PROPERTY_NAME));
}

class OneAnswer final : public StreamHandler {
 public:
  OneAnswer(ServerStream& stream, const Responder& respond) : stream_(stream), respond_(respond) {}

  bool OnMessage(const std::string& request) override {
    const std::optional<SocketAddress> peer = stream_.peer();
    const absl::StatusOr<std::string> answer =
        peer ? respond_(request, *peer) : absl::UnavailableError("the connection has no address");
    if (answer.ok()) stream_.Send(absl::Cord(*answer));
    stream_.Close(answer.status());
    return false;
  }

 private:
  ServerStream& stream_;
  const Responder& respond_;
};

class GrpcStream;

struct Shared {
  std::string token;
  std::optional<ServerTls> tls;
  std::vector<StreamMethod> methods;
  RawService service;
  std::unique_ptr<grpc::ServerCompletionQueue> queue;
  std::optional<CompletionQueuePool> queues;

  std::mutex mutex;
  std::condition_variable changed;
  int streams = 0;
  std::unordered_map<StreamHandler*, const GrpcStream*> handlers;
  std::unordered_set<StreamHandler*> draining;
};

// It owns itself, from the request for it to its last completion.
class GrpcStream final : public ServerStream {
 public:
  static void Await(Shared& shared, std::size_t method) {
    auto* self = new GrpcStream(shared, method);
    shared.service.RequestAsyncBidiStreaming(static_cast<int>(method), &self->context_,
                                             &self->stream_, self->call_queue_, shared.queue.get(),
                                             &self->on_call_);
  }

  void Send(absl::Cord message) override {
    const std::lock_guard lock(mutex_);
    if (closing_) return;
    if (unsent_.size() == method().max_unsent_messages) {
      Cancel();
      return;
    }
    unsent_bytes_ += message.size();
    unsent_.push_back(std::move(message));
    Flush();
  }

  void Close(const absl::Status& status) override {
    const std::lock_guard lock(mutex_);
    if (closing_) return;
    closing_.emplace(static_cast<grpc::StatusCode>(status.code()), std::string(status.message()));
    Flush();
  }

  void Cancel() override { context_.TryCancel(); }

  std::optional<SocketAddress> peer() const override { return ParsePeer(context_.peer()); }

  std::size_t unsent_bytes() const override {
    const std::lock_guard lock(mutex_);
    return unsent_bytes_;
  }

  bool closing() const {
    const std::lock_guard lock(mutex_);
    return closing_.has_value();
  }

 private:
  GrpcStream(Shared& shared, std::size_t index) : shared_(shared), index_(index) {
    const std::lock_guard lock(shared_.mutex);
    ++shared_.streams;
  }

  const StreamMethod& method() const { return shared_.methods[index_]; }

  // Nothing may be used after this.
  void Delete() {
    Shared& shared = shared_;
    shared.queues->Leave(call_queue_);
    delete this;
    const std::lock_guard lock(shared.mutex);
    if (--shared.streams == 0) shared.changed.notify_all();
  }

  void OnCall(bool ok) {
    if (!ok) {
      Delete();
      return;
    }
    Await(shared_, index_);
    if (const absl::Status refusal = CheckClient(); !refusal.ok()) {
      Close(refusal);
      return;
    }
    handler_ = method().open(*this);
    if (!handler_) {
      Close(absl::OkStatus());
      return;
    }
    stream_.Read(&received_, &on_read_);
    const std::lock_guard lock(shared_.mutex);
    shared_.handlers.emplace(handler_.get(), this);
  }

  absl::Status CheckClient() const {
    if (shared_.tls && method().needs_tls) MUSTER_RETURN_IF_ERROR(CheckTls(context_, *shared_.tls));
    if (HasCredential()) return absl::OkStatus();
    return absl::UnauthenticatedError(
        "the token is wrong or missing; set MUSTER_TOKEN to the coordinator's");
  }

  bool HasCredential() const {
    const std::string& token = method().token ? *method().token : shared_.token;
    if (token.empty()) return true;
    const auto entry = context_.client_metadata().find(kCredentialKey);
    return entry != context_.client_metadata().end() &&
           CredentialsMatch({entry->second.data(), entry->second.size()}, CredentialFor(token));
  }

  void OnRead(bool ok) {
    if (ok && Deliver()) {
      stream_.Read(&received_, &on_read_);
      return;
    }
    {
      const std::lock_guard lock(shared_.mutex);
      shared_.handlers.erase(handler_.get());
      if (shared_.draining.erase(handler_.get()) > 0) shared_.changed.notify_all();
    }
    handler_.reset();
    Close(absl::OkStatus());
    if (finished_) Delete();
  }

  bool Deliver() {
    const absl::StatusOr<std::string> message = TakeMessage(received_, method().max_message_bytes);
    if (!message.ok()) Close(message.status());
    return message.ok() && handler_->OnMessage(*message);
  }

  void OnWrite(bool ok) {
    const std::lock_guard lock(mutex_);
    busy_ = false;
    unsent_bytes_ = ok ? unsent_bytes_ - unsent_.front().size() : 0;
    unsent_.pop_front();
    if (!ok) unsent_.clear();
    Flush();
  }

  void OnFinish() {
    finished_ = true;
    if (!handler_) Delete();
  }

  // gRPC allows one write or finish at a time. The caller holds the lock.
  void Flush() {
    if (busy_ || (unsent_.empty() && !closing_)) return;
    busy_ = true;
    if (unsent_.empty()) {
      stream_.Finish(*closing_, &on_finish_);
    } else {
      stream_.Write(ToByteBuffer(unsent_.front()), &on_write_);
    }
  }

  Shared& shared_;
  const std::size_t index_;
  grpc::CompletionQueue* const call_queue_ = shared_.queues->Enter();
  grpc::ServerContext context_;
  grpc::ServerAsyncReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer> stream_{&context_};
  Completion on_call_ = [this](bool ok) { OnCall(ok); };
  Completion on_read_ = [this](bool ok) { OnRead(ok); };
  Completion on_write_ = [this](bool ok) { OnWrite(ok); };
  Completion on_finish_ = [this](bool /*ok*/) { OnFinish(); };

  // The service's thread alone uses these.
  std::unique_ptr<StreamHandler> handler_;  // Set while the stream is being read.
  grpc::ByteBuffer received_;
  bool finished_ = false;

  mutable std::mutex mutex_;
  std::deque<absl::Cord> unsent_;
  std::size_t unsent_bytes_ = 0;
  std::optional<grpc::Status> closing_;
  bool busy_ = false;
};

class StreamService final : public Adapter {
 public:
  StreamService(grpc::ServerBuilder& builder, const std::string& token,
                std::optional<ServerTls> tls, std::vector<StreamMethod> methods)
      : shared_{token, std::move(tls), std::move(methods)} {
    for (const StreamMethod& method : shared_.methods) shared_.service.Add(method.name);
    builder.RegisterService(&shared_.service);
    shared_.queue = builder.AddCompletionQueue();
    shared_.queues.emplace(*shared_.queue);
  }

  void Start() override {
    for (std::size_t i = 0; i < shared_.methods.size(); ++i) GrpcStream::Await(shared_, i);
    thread_ = std::thread([this] { Run(); });
  }

  void Drain(absl::Time deadline) override {
    std::unique_lock lock(shared_.mutex);
    for (const auto& [handler, stream] : shared_.handlers) {
      // One that is closing may still hold its last word, such as the end of the job.
      if (handler->Drain() || stream->closing()) shared_.draining.insert(handler);
    }
    while (!shared_.draining.empty() && MonotonicNow() < deadline) {
      WaitUntil(shared_.changed, lock, deadline);
    }
  }

  void Stop() override {
    // No operation may start on a queue that has shut down, and a stream that ends starts one.
    {
      std::unique_lock lock(shared_.mutex);
      shared_.changed.wait(lock, [&] { return shared_.streams == 0; });
    }
    shared_.queue->Shutdown();
    thread_.join();
  }

 private:
  void Run() {
    while (true) {
      absl::Time due = absl::InfiniteFuture();
      for (const StreamMethod& method : shared_.methods) {
        if (method.tick) due = std::min(due, method.tick());
      }
      void* tag = nullptr;
      bool ok = false;
      const auto outcome = shared_.queues->Next(&tag, &ok, due);
      if (outcome == grpc::CompletionQueue::SHUTDOWN) return;
      if (outcome == grpc::CompletionQueue::TIMEOUT) continue;
      // A copy, because the call may delete the stream that holds the original.
      const Completion completion = *static_cast<Completion*>(tag);
      completion(ok);
    }
  }

  Shared shared_;
  std::thread thread_;
};

}  // namespace

std::function<std::unique_ptr<StreamHandler>(ServerStream&)> AnswerOnce(Responder respond) {
  return [respond = std::move(respond)](ServerStream& stream) {
    return std::make_unique<OneAnswer>(stream, respond);
  };
}

std::unique_ptr<Adapter> MakeStreamService(grpc::ServerBuilder& builder, const std::string& token,
                                           std::optional<ServerTls> tls,
                                           std::vector<StreamMethod> methods) {
  return std::make_unique<StreamService>(builder, token, std::move(tls), std::move(methods));
}

}  // namespace muster
