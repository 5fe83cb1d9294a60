#include "rpc/grpc/unary_client.h"

#include <algorithm>
#include <vector>

#include <grpcpp/channel.h>
#include <grpcpp/generic/generic_stub.h>

#include "base/interrupt.h"
#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"
#include "base/time.h"
#include "rpc/grpc/grpc_support.h"
#include "rpc/grpc/grpc_types.h"
#include "rpc/stream/client_stream.h"

namespace muster {
namespace {

constexpr absl::Duration kLookInterval = absl::Milliseconds(20);

absl::Status CheckWanted(const UnaryClient::Wanted& wanted) {
  if (wanted && !wanted()) return absl::CancelledError("the call is no longer wanted");
  return CheckInterrupt();
}

absl::Status AwaitReady(grpc::Channel& channel, absl::Time deadline,
                        const UnaryClient::Wanted& wanted) {
  while (true) {
    const grpc_connectivity_state state = channel.GetState(/*try_to_connect=*/true);
    if (state == GRPC_CHANNEL_READY) return absl::OkStatus();
    if (state == GRPC_CHANNEL_TRANSIENT_FAILURE) {
      return absl::UnavailableError("no gRPC server accepts connections there");
    }
    if (MonotonicNow() >= deadline) return absl::UnavailableError("it does not answer");
    MUSTER_RETURN_IF_ERROR(CheckWanted(wanted));
    channel.WaitForStateChange(state,
                               GrpcDeadline(std::min(deadline, MonotonicNow() + kLookInterval)));
  }
}

}  // namespace

absl::Status UnaryClient::Connect(absl::Duration timeout) {
  MUSTER_RETURN_IF_ERROR(CheckGrpcIsUsable());
  const absl::Time deadline = MonotonicNow() + timeout;
  for (Backoff backoff = DialBackoff();;) {
    absl::Status status = Dial(std::max(deadline, MonotonicNow() + absl::Seconds(1)), {}).status();
    if (!absl::IsUnavailable(status)) return status;
    if (MonotonicNow() >= deadline)
      return WithContext(status, "failed to connect within " + HumanDuration(timeout));
    MUSTER_RETURN_IF_ERROR(
        SleepInterruptibly(std::min(backoff.NextWithJitter(), deadline - MonotonicNow())));
  }
}

void UnaryClient::Disconnect() {
  const std::lock_guard lock(mutex_);
  channel_.reset();
}

std::shared_ptr<grpc::Channel> UnaryClient::ReadyChannel() {
  const std::lock_guard lock(mutex_);
  if (channel_ && channel_->GetState(/*try_to_connect=*/false) != GRPC_CHANNEL_READY)
    channel_.reset();
  return channel_;
}

absl::StatusOr<std::shared_ptr<grpc::Channel>> UnaryClient::Dial(absl::Time deadline,
                                                                 const Wanted& wanted) {
  if (auto channel = ReadyChannel()) return channel;
  const absl::StatusOr<std::vector<SocketAddress>> numbers = Resolve(address_);
  absl::Status status = absl::UnavailableError(numbers.status().message());
  for (std::size_t i = 0; numbers.ok() && i < numbers->size(); ++i) {
    const std::shared_ptr<grpc::Channel> channel = ChannelTo((*numbers)[i], tls_);
    const absl::Duration share =
        (deadline - MonotonicNow()) / static_cast<int>(numbers->size() - i);
    status = AwaitReady(*channel, MonotonicNow() + share, wanted);
    if (absl::IsUnavailable(status)) continue;
    MUSTER_RETURN_IF_ERROR(status);
    const std::lock_guard lock(mutex_);
    if (!channel_) channel_ = channel;  // Unless another thread was quicker.
    return channel_;
  }
  return WithContext(status, Printable(address_.ToString()));
}

absl::StatusOr<std::string> UnaryClient::Call(const char* method, std::string request,
                                              absl::Duration timeout, const Wanted& wanted) {
  const absl::Time deadline = MonotonicNow() + timeout;
  const absl::StatusOr<std::shared_ptr<grpc::Channel>> channel = Dial(deadline, wanted);
  if (absl::IsUnavailable(channel.status()) && MonotonicNow() >= deadline) {
    return absl::DeadlineExceededError(channel.status().message());
  }
  MUSTER_RETURN_IF_ERROR(channel.status());

  grpc::ClientContext context;
  context.set_deadline(GrpcDeadline(deadline));
  grpc::CompletionQueue queue;
  grpc::ByteBuffer reply;
  grpc::Status result;
  const auto call = grpc::GenericStub(*channel).PrepareUnaryCall(
      &context, method, ToByteBuffer(absl::Cord(std::move(request))), &queue);
  call->StartCall();
  call->Finish(&reply, &result, &context);

  absl::Status withdrawn;
  void* tag = nullptr;
  bool ok = false;
  const auto next_look = [&] {
    return GrpcDeadline(wanted ? MonotonicNow() + kLookInterval : WakeBy(absl::InfiniteFuture()));
  };
  while (queue.AsyncNext(&tag, &ok, next_look()) == grpc::CompletionQueue::TIMEOUT) {
    withdrawn.Update(CheckWanted(wanted));
    if (!withdrawn.ok()) context.TryCancel();
  }
  if (result.ok()) return TakeBytes(reply);
  MUSTER_RETURN_IF_ERROR(withdrawn);
  return absl::Status(static_cast<absl::StatusCode>(result.error_code()),
                      Printable(result.error_message().substr(0, kMaxReasonBytes)));
}

}  // namespace muster
