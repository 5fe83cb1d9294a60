#include "streams.h"

#include <algorithm>
#include <cstdint>
#include <deque>
#include <list>
#include <optional>
#include <set>
#include <utility>

#include <absl/strings/str_cat.h>
#include <grpcpp/channel.h>
#include <grpcpp/generic/generic_stub.h>

#include "base/release.h"
#include "base/status.h"
#include "base/time.h"
#include "net/certificates.h"
#include "net/encryption.h"
#include "net/keys.h"
#include "net/token.h"
#include "rpc/grpc/channel.h"
#include "rpc/grpc/completion_queue_pool.h"
#include "rpc/grpc/grpc_support.h"
#include "rpc/grpc/grpc_types.h"

namespace muster {

class Streams::Impl {
 public:
  Impl(const SocketAddress& address, const char* method, int count, Handler& handler)
      : address_(address), method_(method), count_(count), handler_(handler) {}
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;

  ~Impl() {
    for (Stream& stream : streams_) stream.context.TryCancel();
    queue_.Shutdown();
    void* tag = nullptr;
    for (bool ok = false; queue_.Next(&tag, &ok);) {
    }
  }

  absl::Status Run(const std::function<bool()>& done) {
    const absl::Time deadline = MonotonicNow() + kWaitTimeout;
    while (!done()) {
      if (MonotonicNow() >= deadline)
        return absl::DeadlineExceededError("the coordinator is stuck");
      while (std::ssize(streams_) < count_ && opening_ < kMostOpening) Open();
      while (!timers_.empty() && timers_.begin()->first <= MonotonicNow()) {
        const int index = timers_.extract(timers_.begin()).value().second;
        streams_[index].timer = absl::InfiniteFuture();
        if (!streams_[index].cut) handler_.OnTime(index);
      }
      void* tag = nullptr;
      bool ok = false;
      const absl::Time due = timers_.empty() ? deadline : timers_.begin()->first;
      if (queues_.Next(&tag, &ok, due) == grpc::CompletionQueue::GOT_EVENT) {
        MUSTER_RETURN_IF_ERROR(Complete(*static_cast<Tag*>(tag), ok));
      }
    }
    return absl::OkStatus();
  }

  void Send(int index, absl::Cord message) {
    Stream& stream = streams_[index];
    stream.unsent.push_back(std::move(message));
    if (stream.unsent.size() == 1) Write(stream);
  }

  void WakeAt(int index, absl::Time time) {
    absl::Time& timer = streams_[index].timer;
    if (time >= timer) return;
    timers_.erase({std::exchange(timer, time), index});
    timers_.emplace(time, index);
  }

  void Cut(int index) {
    streams_[index].cut = true;
    streams_[index].context.TryCancel();
  }

 private:
  static constexpr absl::Duration kWaitTimeout = absl::Minutes(2);
  // One thread plays them all, and must find time for the heartbeats of those that are open.
  static constexpr int kMostOpening = 256;

  struct Tag {
    enum class Kind : std::uint8_t { kOpened, kRead, kWritten };
    Kind kind;
    int stream;
  };

  struct Stream {
    explicit Stream(int index)
        : opened{Tag::Kind::kOpened, index},
          read{Tag::Kind::kRead, index},
          written{Tag::Kind::kWritten, index} {}

    Tag opened;
    Tag read;
    Tag written;
    std::optional<grpc::GenericStub> stub;
    grpc::ClientContext context;
    std::unique_ptr<grpc::GenericClientAsyncReaderWriter> call;
    grpc::ByteBuffer received;
    std::list<absl::Cord> unsent;
    absl::Time timer = absl::InfiniteFuture();
    bool answered = false;
    bool cut = false;
  };

  void Open() {
    Stream& stream = streams_.emplace_back(static_cast<int>(streams_.size()));
    stream.context.AddMetadata(kReleaseKey, Release());
    static const std::string token = FindToken().value().secret;
    static const std::optional<ClientTls> tls =
        EncryptionOfProcess() == Encryption::kAlways
            ? std::optional(ClientTls{AuthorityOf(token), {}, kCoordinatorName})
            : std::nullopt;
    stream.context.AddMetadata(kCredentialKey,
                               DeriveHexKey(token, tls ? kTlsCallKey : kPlainCallKey));
    stream.call = stream.stub.emplace(ChannelTo(address_, tls))
                      .PrepareCall(&stream.context, method_, queues_.Enter());
    stream.call->StartCall(&stream.opened);
    ++opening_;
  }

  static void Write(Stream& stream) {
    stream.call->Write(ToByteBuffer(stream.unsent.front()), &stream.written);
  }

  absl::Status Complete(const Tag& tag, bool ok) {
    Stream& stream = streams_[tag.stream];
    if (stream.cut) return absl::OkStatus();
    if (!ok) return absl::UnavailableError(absl::StrCat("connection ", tag.stream, " has ended"));
    if (tag.kind == Tag::Kind::kWritten) {
      stream.unsent.pop_front();
      if (!stream.unsent.empty()) Write(stream);
      return absl::OkStatus();
    }
    if (tag.kind == Tag::Kind::kOpened) {
      handler_.OnOpened(tag.stream);
    } else {
      if (!std::exchange(stream.answered, true)) --opening_;
      MUSTER_RETURN_IF_ERROR(handler_.OnMessage(tag.stream, TakeBytes(stream.received)));
    }
    stream.call->Read(&stream.received, &stream.read);
    return absl::OkStatus();
  }

  const SocketAddress address_;
  const char* const method_;
  const int count_;
  Handler& handler_;
  grpc::CompletionQueue queue_;
  std::deque<Stream> streams_;
  CompletionQueuePool queues_{queue_};
  std::set<std::pair<absl::Time, int>> timers_;
  int opening_ = 0;
};

Streams::Streams(const SocketAddress& address, const char* method, int count, Handler& handler)
    : impl_(std::make_unique<Impl>(address, method, count, handler)) {}

Streams::~Streams() = default;

absl::Status Streams::Run(const std::function<bool()>& done) { return impl_->Run(done); }
void Streams::Send(int stream, absl::Cord message) { impl_->Send(stream, std::move(message)); }
void Streams::WakeAt(int stream, absl::Time time) { impl_->WakeAt(stream, time); }
void Streams::Cut(int stream) { impl_->Cut(stream); }

}  // namespace muster
