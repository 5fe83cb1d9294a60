#include "rpc/grpc/service.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <set>
#include <thread>
#include <unordered_set>
#include <utility>

#include <grpcpp/alarm.h>
#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/impl/rpc_service_method.h>
#include <grpcpp/impl/service_type.h>
#include <grpcpp/server_builder.h>

#include "base/status.h"
#include "base/time.h"
#include "rpc/grpc/completion_queue_pool.h"
#include "rpc/grpc/grpc_support.h"
#include "rpc/grpc/grpc_types.h"

// This uses a completion queue, because the threads behind gRPC 1.51's callback API sleep for 100
// ms whenever they have been idle for a second, and a healthy job leaves the coordinator idle.
namespace muster {
namespace {

// What gRPC's generated code would declare, for methods whose messages are left as bytes.
// A unary method looks the same on the wire when it is served as a stream. That way gRPC takes in
// no request, of whatever size, before its sender has been admitted.
class RawService final : public grpc::Service {
 public:
  int Add(const std::string& path) {
    AddMethod(new grpc::internal::RpcServiceMethod(
        path.c_str(), grpc::internal::RpcMethod::BIDI_STREAMING, nullptr));
    MarkMethodRaw(count_);
    return count_++;
  }

  using grpc::Service::RequestAsyncBidiStreaming;

 private:
  int count_ = 0;
};

// Early enough for an answer to come before the client gives up by itself.
absl::Time DeadlineOf(const grpc::ServerContext& context) {
  const absl::Duration left = absl::FromChrono(context.deadline()) - absl::Now();
  if (left > absl::Hours(24 * 365 * 100)) return absl::InfiniteFuture();
  const absl::Duration margin =
      std::clamp(left / 50, absl::Milliseconds(3), absl::Milliseconds(20));
  return MonotonicNow() + left - std::min(left / 3, margin);
}

grpc::Status ToGrpcStatus(const absl::Status& status, const std::string& details) {
  // A client drops the code of a trailer that is too long.
  constexpr std::size_t kLongest = 2048;
  const absl::string_view text = status.message();
  std::size_t length = std::min(text.size(), kLongest);
  // torchft's also drops that of one which ends in the middle of a character.
  while (length > 0 && length < text.size() && (text[length] & 0xC0) == 0x80) --length;
  return {static_cast<grpc::StatusCode>(status.code()), std::string(text.substr(0, length)),
          details};
}

}  // namespace

// The completion queues, and the thread that empties them.
class RpcService::Loop {
 public:
  Loop(const RpcService& service, grpc::ServerBuilder& builder)
      : service_(service), queue_(builder.AddCompletionQueue()) {
    for (const RpcMethod& method : service_.methods_) {
      routes_.push_back({method, method.path.empty() ? kAnyOther : named_.Add(method.path)});
      if (method.path.empty()) builder.RegisterAsyncGenericService(&others_);
    }
    builder.RegisterService(&named_);
    LeaveMessagesPacked(builder);
  }

  void Start();
  void Drain(absl::Time deadline);
  void Stop();
  void Post(std::function<void()> task);

 private:
  friend class Call;

  static constexpr int kAnyOther = -1;

  struct Route {
    const RpcMethod& method;
    int index;  // In `named_`.
  };

  void Run();
  absl::Time RunWhatIsDue();
  bool RunTasks();
  void NoteDone(int count);

  const RpcService& service_;
  std::vector<Route> routes_;
  RawService named_;
  grpc::AsyncGenericService others_;
  const std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::thread thread_;

  // For the service's thread alone.
  CompletionQueuePool queues_{*queue_};
  std::unordered_set<Call*> calls_;
  std::set<std::pair<absl::Time, Call*>> deadlines_;
  bool stopping_ = false;

  std::mutex mutex_;
  std::condition_variable idle_;
  std::thread::id own_thread_;
  std::vector<std::function<void()>> tasks_;
  grpc::Alarm alarm_;
  bool alarm_set_ = false;
  bool stopped_ = false;
  std::atomic<int> under_way_ = 0;  // The tasks and the calls that Drain() waits for.
};

// It holds itself, from the request for it until gRPC has given back its last tag.
class RpcService::Call final : public ServerCall {
 public:
  struct Tag {
    Call* call;
    void (Call::*on_complete)(bool ok);
  };

  Call(Loop& loop, const Loop::Route& route) : loop_(loop), route_(route) {}

  // Asks gRPC for the route's next call.
  static void Await(Loop& loop, const Loop::Route& route) {
    const auto call = std::make_shared<Call>(loop, route);
    call->self_ = call;
    loop.calls_.insert(call.get());
    if (route.method.handle) {
      call->context_.AsyncNotifyWhenDone(&call->ended_tag_);
      ++call->tags_due_;
    }
    if (route.index == Loop::kAnyOther) {
      loop.others_.RequestCall(&call->context_, &call->stream_, call->queue_, loop.queue_.get(),
                               &call->arrived_tag_);
    } else {
      loop.named_.RequestAsyncBidiStreaming(route.index, &call->context_, &call->stream_,
                                            call->queue_, loop.queue_.get(), &call->arrived_tag_);
    }
  }

  // The call may be gone after this.
  void Complete(const Tag& tag, bool ok) {
    --tags_due_;
    if (tag.on_complete != nullptr) (this->*tag.on_complete)(ok);
    if (tags_due_ > 0) return;
    loop_.queues_.Leave(queue_);
    loop_.calls_.erase(this);
    if (closing_) loop_.NoteDone(1);
    std::exchange(self_, nullptr).reset();
  }

  // The client has gone, or its deadline has come.
  void Abandon(bool expired) {
    loop_.deadlines_.erase({deadline_, this});
    const std::function<void()> on_abandoned = std::exchange(on_abandoned_, nullptr);
    if (closing_) return;
    Close(expired ? explain_() : absl::CancelledError(), "");
    if (on_abandoned) on_abandoned();
  }

  const SocketAddress& peer() const override { return *peer_; }

  void Finish(absl::Cord answer) override {
    if (!BeginClosing()) return;
    stream_.WriteAndFinish(ToByteBuffer(answer), {}, grpc::Status::OK, &finished_tag_);
  }

  void Close(const absl::Status& error, const std::string& details) override {
    if (BeginClosing()) stream_.Finish(ToGrpcStatus(error, details), &finished_tag_);
  }

  absl::Time deadline() const override { return deadline_; }

  void OnAbandoned(std::function<void()> on_abandoned) override {
    if (!closing_) on_abandoned_ = std::move(on_abandoned);
  }

  void OnDeadline(std::function<absl::Status()> explain) override {
    if (closing_ || deadline_ == absl::InfiniteFuture()) return;
    explain_ = std::move(explain);
    loop_.deadlines_.emplace(deadline_, this);
  }

 private:
  const RpcMethod& method() const { return route_.method; }

  // Whether this is the first to end the call, for which Drain() then waits.
  bool BeginClosing() {
    if (closing_.exchange(true)) return false;
    ++loop_.under_way_;
    return true;
  }

  void OnArrived(bool ok) {
    if (!ok) {
      tags_due_ = 0;  // gRPC reports no other end of a call that never began.
      return;
    }
    Await(loop_, route_);
    arrived_ = true;
    const absl::Status refusal = Admit();
    if (!refusal.ok() || !method().handle) return Close(refusal, "");
    deadline_ = DeadlineOf(context_);
    ++tags_due_;
    stream_.Read(&received_, &read_tag_);
  }

  absl::Status Admit() {
    peer_ = ParsePeer(context_.peer());
    if (!peer_ || ended_) return absl::UnavailableError("the connection has closed");
    return method().admit ? method().admit(*this) : absl::OkStatus();
  }

  void OnRead(bool ok) {
    const absl::Status error =
        ok ? HandleRequest() : absl::InvalidArgumentError("the call came without a request");
    if (!error.ok()) Close(error, "");
  }

  absl::Status HandleRequest() {
    if (ended_) return absl::OkStatus();
    MUSTER_ASSIGN_OR_RETURN(const std::string request,
                            TakeMessage(received_, method().max_message_bytes, method().screen));
    return method().handle(self_, request);
  }

  // It comes on another queue than the arrival, and so may overtake that.
  void OnEnded(bool /*ok*/) {
    ended_ = true;
    if (arrived_) Abandon(/*expired=*/false);
  }

  Loop& loop_;
  const Loop::Route& route_;
  grpc::CompletionQueue* const queue_ = loop_.queues_.Enter();
  grpc::GenericServerContext context_;
  grpc::GenericServerAsyncReaderWriter stream_{&context_};
  Tag arrived_tag_ = {this, &Call::OnArrived};
  Tag read_tag_ = {this, &Call::OnRead};
  Tag finished_tag_ = {this, nullptr};
  Tag ended_tag_ = {this, &Call::OnEnded};

  // For the service's thread alone.
  ServerCallPtr self_;
  int tags_due_ = 2;  // The arrival and the finish, at first.
  bool arrived_ = false;
  bool ended_ = false;
  std::optional<SocketAddress> peer_;
  grpc::ByteBuffer received_;
  absl::Time deadline_;
  std::function<void()> on_abandoned_;
  std::function<absl::Status()> explain_;

  std::atomic<bool> closing_ = false;
};

void RpcService::Loop::Start() {
  for (const Route& route : routes_) Call::Await(*this, route);
  const std::lock_guard lock(mutex_);
  thread_ = std::thread([this] { Run(); });
  own_thread_ = thread_.get_id();
}

void RpcService::Loop::Drain(absl::Time deadline) {
  std::unique_lock lock(mutex_);
  while (under_way_ > 0 && MonotonicNow() < deadline) WaitUntil(idle_, lock, deadline);
}

void RpcService::Loop::Stop() {
  Post([this] { stopping_ = true; });
  thread_.join();
  const std::lock_guard lock(mutex_);
  stopped_ = true;
  tasks_.clear();
  queue_->Shutdown();
  void* tag = nullptr;
  for (bool ok = false; queue_->Next(&tag, &ok);) {
  }
}

void RpcService::Loop::Post(std::function<void()> task) {
  const std::lock_guard lock(mutex_);
  if (stopped_) return;
  ++under_way_;
  tasks_.push_back(std::move(task));
  // Our own thread looks for tasks after each event.
  if (std::this_thread::get_id() == own_thread_ || std::exchange(alarm_set_, true)) return;
  alarm_.Set(queue_.get(), gpr_inf_past(GPR_CLOCK_MONOTONIC), &alarm_);
}

void RpcService::Loop::Run() {
  // No operation may start on a queue that has shut down, and any call might start one.
  for (absl::Time due = RunWhatIsDue(); !stopping_ || !calls_.empty(); due = RunWhatIsDue()) {
    void* tag = nullptr;
    bool ok = false;
    if (queues_.Next(&tag, &ok, due) != grpc::CompletionQueue::GOT_EVENT) continue;
    if (tag == &alarm_) {
      const std::lock_guard lock(mutex_);
      alarm_set_ = false;
    } else {
      const auto& completed = *static_cast<Call::Tag*>(tag);
      completed.call->Complete(completed, ok);
    }
  }
}

// Returns when more is.
absl::Time RpcService::Loop::RunWhatIsDue() {
  absl::Time due;
  do {
    while (!deadlines_.empty() && deadlines_.begin()->first <= MonotonicNow()) {
      deadlines_.begin()->second->Abandon(/*expired=*/true);
    }
    due = deadlines_.empty() ? absl::InfiniteFuture() : deadlines_.begin()->first;
    for (const auto& tick : service_.ticks_) due = std::min(due, tick());
  } while (RunTasks());
  return due;
}

bool RpcService::Loop::RunTasks() {
  std::unique_lock lock(mutex_);
  if (tasks_.empty()) return false;
  const std::vector<std::function<void()>> tasks = std::exchange(tasks_, {});
  lock.unlock();
  for (const std::function<void()>& task : tasks) task();
  NoteDone(static_cast<int>(tasks.size()));
  return true;
}

void RpcService::Loop::NoteDone(int count) {
  const std::lock_guard lock(mutex_);
  under_way_ -= count;
  if (under_way_ == 0) idle_.notify_all();
}

RpcService::RpcService() = default;
RpcService::~RpcService() = default;

void RpcService::Register(grpc::ServerBuilder& builder) {
  loop_ = std::make_unique<Loop>(*this, builder);
}

void RpcService::Start() { loop_->Start(); }
void RpcService::Drain(absl::Time deadline) { loop_->Drain(deadline); }
void RpcService::Stop() { loop_->Stop(); }
void RpcService::Post(std::function<void()> task) { loop_->Post(std::move(task)); }

}  // namespace muster
