#include "rpc/grpc/client_stream.h"

#include <deque>
#include <mutex>
#include <optional>
#include <system_error>
#include <utility>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <grpcpp/channel.h>
#include <grpcpp/generic/generic_stub.h>

#include "base/limits.h"
#include "base/release.h"
#include "base/status.h"
#include "base/text.h"
#include "net/certificates.h"
#include "net/encryption.h"
#include "net/keys.h"
#include "net/local_jobs.h"
#include "rpc/grpc/channel.h"
#include "rpc/grpc/grpc_support.h"
#include "rpc/grpc/grpc_types.h"

namespace muster {
namespace {

constexpr std::size_t kSmallestToCompress = 1024;

// gRPC does not tell a certificate that is wrong from a handshake that the network has damaged.
constexpr int kMostHandshakes = 8;

// Making one takes as long as a handshake.
std::string CachedAuthorityOf(const std::string& token) {
  static std::mutex mutex;
  static auto* const last = new std::pair<std::string, std::string>;
  const std::lock_guard lock(mutex);
  if (last->first != token) *last = {token, AuthorityOf(token)};
  return last->second;
}

absl::StatusOr<std::optional<ClientTls>> ChooseTls(const SocketAddress& address,
                                                   const std::string& token) {
  MUSTER_ASSIGN_OR_RETURN(std::optional<ClientTls> tls, ClientTlsOfProcess());
  const Encryption encryption = EncryptionOfProcess();
  if (tls || token.empty() || encryption == Encryption::kOff) return tls;
  if (encryption != Encryption::kAlways && IsOwnCoordinator(address)) return std::nullopt;
  return ClientTls{
      .authority = CachedAuthorityOf(token), .server_name = kCoordinatorName, .by_token = true};
}

}  // namespace

class ClientStream::Impl {
 public:
  Impl(const SocketAddress& address, const Options& options)
      : address_(address),
        tls_(ChooseTls(address, options.credential.token)),
        stub_(ChannelTo(address, tls_.value_or(ClientTls()), options.handshake_timeout)) {
    if (!tls_.ok()) Cancel();
    context_.AddMetadata(kReleaseKey, Release());
    if (const auto& [token, job] = options.credential; tls_.ok() && !token.empty()) {
      context_.AddMetadata(kCredentialKey,
                           DeriveHexKey(token, *tls_ ? kTlsCallKey : kPlainCallKey));
      if (!job.empty()) context_.AddMetadata(kJobKey, job);
    }
    if (options.compression) context_.set_compression_algorithm(GRPC_COMPRESS_GZIP);
    call_ = stub_.PrepareCall(&context_, options.method, &queue_);
    call_->StartCall(&started_);
  }

  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;

  ~Impl() {
    Cancel();
    while (Next(absl::InfiniteFuture()) != Event::kEnded) {
    }
    queue_.Shutdown();
    void* tag = nullptr;
    for (bool ok = false; queue_.Next(&tag, &ok);) {
    }
  }

  Event Next(absl::Time deadline) {
    const gpr_timespec until = GrpcDeadline(deadline);
    while (!ended_) {
      // Only now, so that the caller has acted on the last message first.
      if (std::exchange(should_read_, false)) call_->Read(&received_, &read_);
      void* tag = nullptr;
      bool ok = false;
      if (queue_.AsyncNext(&tag, &ok, until) != grpc::CompletionQueue::GOT_EVENT) {
        return Event::kNone;
      }
      if (tag == &written_) OnWritten(ok);
      ended_ = tag == &finished_;
      if (tag != &started_ && tag != &read_) continue;
      if (tag == &started_ || !ok) SetOpen(ok);
      if (ok) {
        should_read_ = true;
        return tag == &started_ ? Event::kOpened : Event::kMessage;
      }
      call_->Finish(&status_, &finished_);
    }
    return Event::kEnded;
  }

  std::string TakeMessage() { return TakeBytes(received_); }

  absl::Status status() const {
    if (!tls_.ok()) return absl::PermissionDeniedError(tls_.status().message());
    MUSTER_RETURN_IF_ERROR(Distrust());
    if (status_.error_code() == grpc::StatusCode::FAILED_PRECONDITION &&
        !status_.error_details().empty()) {
      MUSTER_RETURN_IF_ERROR(
          CheckRelease("the coordinator", status_.error_details().substr(0, kMaxNameBytes)));
    }
    if (status_.error_code() == grpc::StatusCode::UNIMPLEMENTED) {
      return absl::UnimplementedError("what answers there is not a Muster coordinator");
    }
    if (status_.ok()) return absl::UnavailableError("it closed the connection");
    if (refused()) return absl::UnavailableError("the connection was refused");
    return {static_cast<absl::StatusCode>(status_.error_code()),
            Printable(status_.error_message().substr(0, kMaxReasonBytes))};
  }

  // gRPC gives the system's error as text alone.
  bool refused() const {
    return status_.error_code() == grpc::StatusCode::UNAVAILABLE &&
           absl::StrContains(status_.error_message(),
                             std::generic_category().message(ECONNREFUSED));
  }

  void Send(absl::Cord message) {
    const std::lock_guard lock(mutex_);
    if (!open_ || closing_) return;
    unsent_bytes_ += message.size();
    unsent_.push_back(std::move(message));
    Flush();
  }

  void CloseGently() {
    const std::lock_guard lock(mutex_);
    closing_ = true;
    if (!open_) Cancel();
    Flush();
  }

  void Cancel() { context_.TryCancel(); }

  std::size_t unsent_bytes() const {
    const std::lock_guard lock(mutex_);
    return unsent_bytes_;
  }

  bool by_token() const { return tls_.ok() && *tls_ && (*tls_)->by_token; }
  bool handshake_failed() const {
    return status_.error_code() == grpc::StatusCode::UNAVAILABLE &&
           absl::StrContains(absl::AsciiStrToLower(status_.error_message()),
                             "ssl handshake failed");
  }

 private:
  struct Tag {};

  // This too is in the text alone.
  absl::Status Distrust() const {
    const std::string& text = status_.error_message();
    if (!*tls_ || status_.error_code() != grpc::StatusCode::UNAVAILABLE) return absl::OkStatus();
    if (absl::StrContains(text, "is not in peer certificate")) {
      const std::string& name = (*tls_)->server_name;
      return absl::PermissionDeniedError(
          absl::StrCat("the coordinator's certificate is not for ",
                       Quoted(name.empty() ? address_.name() : name),
                       "; dial a name that it is for, or set MUSTER_TLS_SERVER_NAME to one"));
    }
    if (!handshake_failed()) return absl::OkStatus();
    return absl::PermissionDeniedError(
        "the TLS handshake failed: the coordinator was given no certificate, or its certificate "
        "has expired or was not signed by MUSTER_TLS_CA");
  }

  void SetOpen(bool open) {
    const std::lock_guard lock(mutex_);
    open_ = open;
  }

  void OnWritten(bool ok) {
    const std::lock_guard lock(mutex_);
    unsent_bytes_ -= unsent_.front().size();
    unsent_.pop_front();
    writing_ = !ok;
    Flush();
  }

  // gRPC allows one write at a time. The caller holds the lock.
  void Flush() {
    if (!open_ || writing_ || (unsent_.empty() && !closing_)) return;
    writing_ = true;
    if (unsent_.empty()) {
      call_->WritesDone(&writes_done_);
      return;
    }
    grpc::WriteOptions options;
    if (unsent_.front().size() < kSmallestToCompress) options.set_no_compression();
    call_->Write(ToByteBuffer(unsent_.front()), options, &written_);
  }

  const SocketAddress address_;
  const absl::StatusOr<std::optional<ClientTls>> tls_;
  grpc::GenericStub stub_;
  grpc::CompletionQueue queue_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> call_;
  Tag started_;
  Tag read_;
  Tag written_;
  Tag writes_done_;
  Tag finished_;

  // For the thread in Next().
  grpc::ByteBuffer received_;
  grpc::Status status_;
  bool should_read_ = false;
  bool ended_ = false;

  mutable std::mutex mutex_;
  std::deque<absl::Cord> unsent_;
  std::size_t unsent_bytes_ = 0;
  bool open_ = false;
  bool writing_ = false;
  bool closing_ = false;
};

ClientStream::ClientStream(const SocketAddress& address, const Options& options)
    : address_(address), options_(options), impl_(std::make_unique<Impl>(address, options)) {}

ClientStream::~ClientStream() = default;

ClientStream::Event ClientStream::Next(absl::Time deadline) {
  while (true) {
    const Event event = impl_->Next(deadline);
    if (asks_why_ && (event == Event::kOpened || event == Event::kMessage)) {
      if (event == Event::kMessage) impl_->Cancel();  // Only a refusal may be believed.
      continue;
    }
    if (event != Event::kEnded || !impl_->handshake_failed()) return event;
    // The coordinator's refusal tells another token from another release or a certificate.
    const bool last = handshakes_ >= kMostHandshakes;
    if (last && !impl_->by_token()) return event;
    ++handshakes_;
    auto next = std::make_unique<Impl>(address_, last ? Options{options_.method} : options_);
    const std::lock_guard lock(mutex_);
    asks_why_ = last;
    if (cancelled_) next->Cancel();
    impl_.swap(next);
  }
}

std::string ClientStream::TakeMessage() { return impl_->TakeMessage(); }
absl::Status ClientStream::status() const { return impl_->status(); }
bool ClientStream::refused() const { return impl_->refused(); }

void ClientStream::Send(absl::Cord message) {
  const std::lock_guard lock(mutex_);
  if (!asks_why_) impl_->Send(std::move(message));
}

void ClientStream::CloseGently() {
  const std::lock_guard lock(mutex_);
  cancelled_ = true;
  impl_->CloseGently();
}

void ClientStream::Cancel() {
  const std::lock_guard lock(mutex_);
  cancelled_ = true;
  impl_->Cancel();
}

std::size_t ClientStream::unsent_bytes() const {
  const std::lock_guard lock(mutex_);
  return impl_->unsent_bytes();
}

}  // namespace muster
