#include "rpc/stream/client_stream.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <system_error>
#include <utility>

#include <absl/strings/str_cat.h>

#include "base/limits.h"
#include "base/release.h"
#include "base/status.h"
#include "base/text.h"
#include "base/time.h"
#include "net/certificates.h"
#include "net/encryption.h"
#include "net/keys.h"
#include "net/local_jobs.h"
#include "net/socket.h"

namespace muster {
namespace {

constexpr std::size_t kSmallestToCompress = 1024;

// Above an announcement of kMaxRanks members, and the store's largest answer.
constexpr std::size_t kMaxMessageBytes = std::size_t{512} << 20U;

// A server that speaks no TLS looks like a handshake that the network has damaged.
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
  if (tls && tls->server_name.empty()) tls->server_name = address.name();
  const Encryption encryption = EncryptionOfProcess();
  if (tls || token.empty() || encryption == Encryption::kOff) return tls;
  if (encryption != Encryption::kAlways && IsOwnCoordinator(address)) return std::nullopt;
  return ClientTls{
      .authority = CachedAuthorityOf(token), .server_name = kCoordinatorName, .by_token = true};
}

absl::Status Closed() { return absl::UnavailableError("it closed the connection"); }

// What the server means by a frame that is no message.
absl::Status LastWord(FrameKind kind, absl::string_view body) {
  if (kind == FrameKind::kOtherRelease) {
    MUSTER_RETURN_IF_ERROR(CheckRelease("the coordinator", body.substr(0, kMaxNameBytes)));
    return absl::FailedPreconditionError(
        "the coordinator refuses this process; all processes of a job must run the same release");
  }
  const auto code = static_cast<absl::StatusCode>(body.empty() ? 0 : body.front());
  if (kind != FrameKind::kEnd || code <= absl::StatusCode::kOk ||
      code > absl::StatusCode::kUnauthenticated) {
    return Closed();
  }
  return {code, Printable(body.substr(1, kMaxReasonBytes))};
}

}  // namespace

ClientStream::ClientStream(SocketAddress address, Options options)
    : address_(std::move(address)),
      options_(std::move(options)),
      compresses_(options_.compression && !IsOwnCoordinator(address_)),
      wake_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (!wake_.valid()) {
    End(absl::UnavailableError(ErrnoError("cannot create an eventfd").message()));
  } else if (auto tls = ChooseTls(address_, options_.credential.token); !tls.ok()) {
    End(absl::PermissionDeniedError(tls.status().message()));
  } else {
    tls_ = *std::move(tls);
    Dial();
  }
}

ClientStream::Event ClientStream::Next(absl::Time deadline, SpinWait* spin) {
  if (spin != nullptr) spin->Reset();
  while (stage_ != Stage::kEnded) {
    if (cancelled_) return End(absl::CancelledError("this process gave up the connection"));
    if (has_unsent_) {
      const std::lock_guard lock(mutex_);
      Flush();
    }
    bool looks = stage_ == Stage::kOpen && reader_.has_more(connection_);
    if (!looks && spin != nullptr) {
      looks = stage_ == Stage::kOpen && spin->Pause(/*awaits_other_cores=*/false);
      if (!looks || spin->core_is_shared()) spin = nullptr;  // Others have more use for it.
    }
    if (looks || Await(std::min(deadline, open_by_))) {
      const Event event = stage_ == Stage::kConnecting    ? Connect()
                          : stage_ == Stage::kHandshaking ? Handshake()
                                                          : Receive();
      if (event != Event::kNone) return event;
    }
    const absl::Time now = MonotonicNow();
    if (now >= open_by_) return End(absl::UnavailableError("it does not answer"));
    if (now >= deadline && !cancelled_) return Event::kNone;
  }
  return Event::kEnded;
}

void ClientStream::AwaitWork(absl::Time deadline) {
  std::unique_lock lock(mutex_);
  if (!open_) return;
  std::array<pollfd, 2> entries = {connection_.Watch(has_unsent_ ? POLLIN | POLLOUT : POLLIN),
                                   {wake_.get(), POLLIN, 0}};
  lock.unlock();
  WaitReadyUninterruptibly(entries, deadline);
}

void ClientStream::Dial() {
  absl::StatusOr<UniqueFd> socket = StartConnect(address_);
  if (!socket.ok()) {
    End(socket.status());
    return;
  }
  connection_ = Connection(*std::move(socket));
  stage_ = Stage::kConnecting;
  open_by_ = MonotonicNow() + (tls_ ? options_.handshake_timeout : kLongestHandshake);
}

// Whether the socket is ready.
bool ClientStream::Await(absl::Time deadline) {
  const bool writes = stage_ == Stage::kConnecting || has_unsent_;
  std::array<pollfd, 2> entries = {connection_.Watch(writes ? POLLIN | POLLOUT : POLLIN),
                                   {wake_.get(), POLLIN, 0}};
  WaitReadyUninterruptibly(entries, deadline);
  if (eventfd_t count = 0; entries[1].revents != 0) eventfd_read(wake_.get(), &count);
  return entries[0].revents != 0;
}

ClientStream::Event ClientStream::Connect() {
  if (absl::Status error = ConnectError(connection_.fd()); !error.ok()) return End(error);
  if (!tls_) return Open();
  connection_.StartTls(TlsClient(*tls_).Connect(kStreamAlpn));
  stage_ = Stage::kHandshaking;
  return Handshake();
}

ClientStream::Event ClientStream::Handshake() {
  const std::optional<bool> done = connection_.Handshake();
  if (done) return *done ? Open() : Event::kNone;
  if (!connection_.damaged()) return End(Closed());

  const TlsClient::Verdict verdict = TlsClient::VerdictOf(connection_.ssl());
  if (verdict == TlsClient::Verdict::kOtherName) {
    return Distrust(absl::PermissionDeniedError(
        absl::StrCat("the coordinator's certificate is not for ", Quoted(tls_->server_name),
                     "; dial a name that it is for, or set MUSTER_TLS_SERVER_NAME to one")));
  }
  if (verdict == TlsClient::Verdict::kUntrusted || ++handshakes_ == kMostHandshakes) {
    return Distrust(absl::PermissionDeniedError(
        "the TLS handshake failed: the coordinator was given no certificate, or its certificate "
        "has expired or was not signed by MUSTER_TLS_CA"));
  }
  Dial();
  return Event::kNone;
}

// The coordinator's refusal tells another token from another release or a certificate of its own.
ClientStream::Event ClientStream::Distrust(const absl::Status& why) {
  if (!tls_->by_token) return End(why);
  tls_.reset();
  asks_why_ = true;
  Dial();
  return Event::kNone;
}

ClientStream::Event ClientStream::Open() {
  Opening opening = {.release = Release(), .method = options_.method};
  if (const auto& [token, job] = options_.credential; !token.empty() && !asks_why_) {
    opening.key = DeriveHexKey(token, tls_ ? kTlsCallKey : kPlainCallKey);
    opening.job = job;
  }
  stage_ = Stage::kOpen;
  open_by_ = absl::InfiniteFuture();
  const std::lock_guard lock(mutex_);
  writer_.Add(FrameKind::kOpen, opening.Serialize());
  Flush();
  open_ = !asks_why_;
  return open_ ? Event::kOpened : Event::kNone;
}

ClientStream::Event ClientStream::Receive() {
  using Progress = FrameReader::Progress;
  const absl::StatusOr<Progress> progress =
      reader_.Read(connection_, asks_why_ ? Opening::kMaxBytes : kMaxMessageBytes);
  if (absl::IsUnimplemented(progress.status())) {
    return End(absl::UnimplementedError(
        "what answers there is not a Muster coordinator, or is one of an earlier release"));
  }
  if (!progress.ok()) return End(absl::UnavailableError(progress.status().message()));
  if (*progress == Progress::kNone) return Event::kNone;
  if (*progress == Progress::kClosed) return End(Closed());
  if (*progress == Progress::kPartial) return asks_why_ ? Event::kNone : Event::kPartial;
  std::string body = reader_.TakeBody();
  // Only a refusal may be believed of a server that has not proved itself.
  if (reader_.kind() != FrameKind::kMessage || asks_why_)
    return End(LastWord(reader_.kind(), body));
  message_ = std::move(body);
  return Event::kMessage;
}

ClientStream::Event ClientStream::End(absl::Status why) {
  refused_ = stage_ == Stage::kConnecting &&
             why.message() == std::generic_category().message(ECONNREFUSED);
  status_ = refused_ ? absl::UnavailableError("the connection was refused") : std::move(why);
  stage_ = Stage::kEnded;
  const std::lock_guard lock(mutex_);
  open_ = false;
  connection_ = {};
  return Event::kEnded;
}

void ClientStream::Send(absl::Cord message) {
  const std::lock_guard lock(mutex_);
  if (!open_ || closing_) return;
  const bool packs = compresses_ && message.size() >= kSmallestToCompress;
  writer_.Add(packs ? FrameKind::kPacked : FrameKind::kMessage, std::move(message));
  if (has_unsent_) return;  // Next() knows.
  Flush();
  if (has_unsent_) Wake();
}

void ClientStream::CloseGently() {
  const std::lock_guard lock(mutex_);
  closing_ = true;
  if (!open_) return Cancel();
  if (!has_unsent_) Flush();
}

void ClientStream::Cancel() {
  cancelled_ = true;
  Wake();
}

void ClientStream::Wake() { eventfd_write(wake_.get(), 1); }

void ClientStream::Flush() {
  writer_.Flush(connection_);
  has_unsent_ = writer_.frames() > 0;
  if (closing_ && !has_unsent_) connection_.StopSending();
}

}  // namespace muster
