#include "rpc/grpc/unary_service.h"

#include <algorithm>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>
#include <set>
#include <thread>
#include <utility>

#include <grpcpp/alarm.h>
#include <grpcpp/impl/rpc_service_method.h>
#include <grpcpp/impl/service_type.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/async_stream.h>

#include "base/time.h"
#include "rpc/grpc/completion_queue_pool.h"
#include "rpc/grpc/compression.h"
#include "rpc/grpc/grpc_support.h"
#include "rpc/grpc/grpc_types.h"

// This uses a completion queue: the threads behind gRPC 1.51's callback API sleep for 100 ms when
// idle.
namespace muster {
namespace {

// Early enough for an answer to come before the client gives up by itself.
absl::Time DeadlineOf(const grpc::ServerContext& context) {
  const absl::Time wall = absl::FromChrono(context.deadline());
  const absl::Duration left = wall - absl::Now();
  if (left > absl::Hours(24 * 365 * 100)) return absl::InfiniteFuture();
  const absl::Duration margin =
      std::clamp(left / 50, absl::Milliseconds(3), absl::Milliseconds(20));
  return MonotonicNow() + left - std::min(left / 3, margin);
}

// A unary method looks the same on the wire when it is served as a stream. That way gRPC takes in
// no request, of whatever size, before its sender has been admitted.
class RawService final : public grpc::Service {
 public:
  void Add(const std::string& path) {
    AddMethod(new grpc::internal::RpcServiceMethod(
        path.c_str(), grpc::internal::RpcMethod::CLIENT_STREAMING, nullptr));
    MarkMethodRaw(count_++);
  }

  using grpc::Service::RequestAsyncClientStreaming;

 private:
  int count_ = 0;
};

class Service;

// It holds itself until it has both ended, as gRPC sees it, and has no operation under way.
class Call final : public UnaryCall {
 public:
  struct Event {
    enum class Kind : std::uint8_t { kArrived, kRead, kSent, kEnded };
    Call* call;
    Kind kind;
  };

  Call(Service& service, int method) : service_(service), method_(method) {}

  const SocketAddress& peer() const override { return *peer_; }
  absl::Time deadline() const override { return deadline_; }
  void Finish(const absl::Cord& reply) override;
  void Fail(const absl::Status& error, const std::string& details) override;
  void OnAbandoned(std::function<void()> on_abandoned) override {
    on_abandoned_ = std::move(on_abandoned);
  }
  void OnDeadline(std::function<absl::Status()> explain) override;

 private:
  friend class Service;

  bool BeginAnswer();

  Service& service_;
  const int method_;
  grpc::CompletionQueue* call_queue_ = nullptr;
  std::shared_ptr<Call> self_;
  grpc::ServerContext context_;
  grpc::ServerAsyncReader<grpc::ByteBuffer, grpc::ByteBuffer> stream_{&context_};
  grpc::ByteBuffer request_;
  Event progress_ = {this, Event::Kind::kArrived};
  Event end_ = {this, Event::Kind::kEnded};
  bool busy_ = true;  // gRPC has `progress_`.
  bool ended_ = false;
  bool answered_ = false;

  std::optional<SocketAddress> peer_;
  absl::Time deadline_;
  std::function<void()> on_abandoned_;
  std::function<absl::Status()> explain_;
};

class Service final : public UnaryService {
 public:
  Service(grpc::ServerBuilder& builder, Options options)
      : options_(std::move(options)), queue_(builder.AddCompletionQueue()) {
    for (const Method& method : options_.methods) service_.Add(method.path);
    builder.RegisterService(&service_);
    LeaveMessagesPacked(builder);
  }

  void Start() override {
    for (int method = 0; method < std::ssize(options_.methods); ++method) Await(method);
    thread_ = std::thread([this] { Run(); });
  }

  void Drain(absl::Time deadline) override {
    std::unique_lock lock(mutex_);
    while (under_way_ > 0 && MonotonicNow() < deadline) WaitUntil(changed_, lock, deadline);
  }

  void Stop() override {
    {
      // No operation may start on a queue that has shut down, and any call might start one.
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return calls_ == 0; });
      stopped_ = true;
    }
    queue_->Shutdown();
    thread_.join();
  }

  void Post(std::function<void()> task) override {
    const std::lock_guard lock(mutex_);
    if (stopped_) return;
    ++under_way_;
    tasks_.push_back(std::move(task));
    // Our own thread looks for tasks after each event.
    if (std::this_thread::get_id() == own_thread_ || std::exchange(alarm_set_, true)) return;
    alarm_.Set(queue_.get(), gpr_inf_past(GPR_CLOCK_MONOTONIC), &alarm_);
  }

 private:
  friend class Call;
  using Kind = Call::Event::Kind;

  void Run() {
    {
      const std::lock_guard lock(mutex_);
      own_thread_ = std::this_thread::get_id();
    }
    while (true) {
      const absl::Time due = RunDueTasks();
      void* tag = nullptr;
      bool ok = false;
      const auto outcome = queues_.Next(&tag, &ok, due);
      if (outcome == grpc::CompletionQueue::SHUTDOWN) return;
      if (outcome == grpc::CompletionQueue::TIMEOUT) continue;
      if (tag != &alarm_) {
        Handle(*static_cast<Call::Event*>(tag), ok);
        continue;
      }
      const std::lock_guard lock(mutex_);
      alarm_set_ = false;
    }
  }

  // Returns when there are more.
  absl::Time RunDueTasks() {
    while (!deadlines_.empty() && deadlines_.begin()->first <= MonotonicNow()) {
      Call& call = *deadlines_.begin()->second;
      const std::function<void()> on_abandoned = std::exchange(call.on_abandoned_, nullptr);
      call.Fail(call.explain_(), "");
      if (on_abandoned) on_abandoned();
    }
    while (RunTasks()) {
    }
    const absl::Time due = options_.tick ? options_.tick() : absl::InfiniteFuture();
    return deadlines_.empty() ? due : std::min(due, deadlines_.begin()->first);
  }

  bool RunTasks() {
    std::unique_lock lock(mutex_);
    if (tasks_.empty()) return false;
    const std::vector<std::function<void()>> tasks = std::exchange(tasks_, {});
    lock.unlock();
    for (const std::function<void()>& task : tasks) task();
    Count(under_way_, -static_cast<int>(tasks.size()));
    return true;
  }

  void Await(int method) {
    const auto call = std::make_shared<Call>(*this, method);
    call->self_ = call;
    call->call_queue_ = queues_.Enter();
    Count(calls_, 1);
    call->context_.AsyncNotifyWhenDone(&call->end_);
    service_.RequestAsyncClientStreaming(method, &call->context_, &call->stream_, call->call_queue_,
                                         queue_.get(), &call->progress_);
  }

  void Handle(Call::Event event, bool ok) {
    Call& call = *event.call;
    if (event.kind != Kind::kEnded) call.busy_ = false;
    if (event.kind == Kind::kArrived && ok) {
      OnArrived(call);
    } else if (event.kind == Kind::kRead) {
      OnRead(call, ok);
    } else if (event.kind == Kind::kSent) {
      Count(under_way_, -1);
    } else {
      OnEnded(call);  // gRPC reports no other end of a call that never began.
    }
    if (!call.ended_ || call.busy_) return;
    queues_.Leave(call.call_queue_);
    std::exchange(call.self_, nullptr).reset();
    Count(calls_, -1);
  }

  void OnArrived(Call& call) {
    Await(call.method_);
    call.peer_ = ParsePeer(call.context_.peer());
    if (!call.peer_) return call.Fail(absl::UnavailableError("the connection has no address"), "");
    if (options_.admit && !options_.admit(call)) return;
    call.deadline_ = DeadlineOf(call.context_);
    call.progress_.kind = Kind::kRead;
    call.busy_ = true;
    call.stream_.Read(&call.request_, &call.progress_);
  }

  void OnRead(Call& call, bool ok) const {
    if (call.ended_) return;
    const Method& method = options_.methods[call.method_];
    if (!ok) return call.Fail(absl::InvalidArgumentError("the call came without a request"), "");
    const absl::StatusOr<std::string> request =
        TakeMessage(call.request_, method.max_request_bytes, method.screen);
    if (!request.ok()) return call.Fail(request.status(), "");
    method.handle(call.self_, *request);
  }

  void OnEnded(Call& call) {
    call.ended_ = true;
    deadlines_.erase({call.deadline_, &call});
    if (const auto on_abandoned = std::exchange(call.on_abandoned_, nullptr)) on_abandoned();
  }

  void Count(int& counter, int change) {
    const std::lock_guard lock(mutex_);
    counter += change;
    if (counter == 0) changed_.notify_all();
  }

  const Options options_;
  RawService service_;
  const std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  CompletionQueuePool queues_{*queue_};
  std::set<std::pair<absl::Time, Call*>> deadlines_;  // For the service's thread alone.
  std::thread thread_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::thread::id own_thread_;
  std::vector<std::function<void()>> tasks_;
  grpc::Alarm alarm_;
  bool alarm_set_ = false;
  bool stopped_ = false;
  int calls_ = 0;
  int under_way_ = 0;  // Tasks, and answers that have not been sent.
};

bool Call::BeginAnswer() {
  if (ended_ || std::exchange(answered_, true)) return false;
  on_abandoned_ = nullptr;
  service_.deadlines_.erase({deadline_, this});
  service_.Count(service_.under_way_, 1);
  progress_.kind = Event::Kind::kSent;
  busy_ = true;
  return true;
}

void Call::Finish(const absl::Cord& reply) {
  if (BeginAnswer()) stream_.Finish(ToByteBuffer(reply), grpc::Status::OK, &progress_);
}

void Call::Fail(const absl::Status& error, const std::string& details) {
  if (!BeginAnswer()) return;
  // A client drops the code of a trailer that is too long.
  constexpr std::size_t kLongest = 2048;
  const absl::string_view text = error.message();
  std::size_t length = std::min(text.size(), kLongest);
  // torchft's also drops that of one which ends in the middle of a character.
  while (length > 0 && length < text.size() && (text[length] & 0xC0) == 0x80) --length;
  const auto code = static_cast<grpc::StatusCode>(error.code());
  stream_.FinishWithError({code, std::string(text.substr(0, length)), details}, &progress_);
}

void Call::OnDeadline(std::function<absl::Status()> explain) {
  if (ended_ || answered_ || deadline_ == absl::InfiniteFuture()) return;
  explain_ = std::move(explain);
  service_.deadlines_.emplace(deadline_, this);
}

}  // namespace

std::unique_ptr<UnaryService> UnaryService::Create(grpc::ServerBuilder& builder, Options options) {
  return std::make_unique<Service>(builder, std::move(options));
}

}  // namespace muster
