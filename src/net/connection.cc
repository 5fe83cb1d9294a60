#include "net/connection.h"

#include <sys/socket.h>

#include <algorithm>
#include <climits>
#include <mutex>
#include <string>
#include <utility>

#include <openssl/err.h>
#include <openssl/ssl.h>

#include "net/keys.h"
#include "net/socket.h"

namespace muster {
namespace {

using Moved = Connection::Moved;

// One system call takes so much. With one for each record of 16 KiB, the rate halves.
constexpr std::size_t kSendBatchBytes = std::size_t{256} << 10U;
constexpr std::size_t kReadAheadBytes = std::size_t{120} << 10U;  // malloc maps 128 KiB afresh.

// So that a fast sender cannot keep this end from its other connections.
constexpr std::size_t kLongestReceive = std::size_t{512} << 10U;

// RFC 8446 allows AES-GCM some 24 million records for each key, and OpenSSL does not count them.
constexpr std::uint64_t kRecordsPerKey = 1U << 16U;

Moved Outcome(ssize_t count) {
  if (count > 0) return static_cast<std::size_t>(count);
  return count < 0 && ShouldRetry(errno) ? Moved(0) : std::nullopt;
}

Moved Count(Moved moved, std::uint64_t& total) {
  total += moved.value_or(0);
  return moved;
}

msghdr MessageOf(std::span<const iovec> parts) {
  // NOLINTNEXTLINE(*-const-cast): the kernel does not write to the list.
  return {.msg_iov = const_cast<iovec*>(parts.data()), .msg_iovlen = parts.size()};
}

iovec PartOf(std::span<const std::byte> bytes) {
  // NOLINTNEXTLINE(*-const-cast): iovec serves both directions.
  return {const_cast<std::byte*>(bytes.data()), bytes.size()};
}

// Those that another user of OpenSSL has left on this thread would pass for this connection's.
void ForgetErrors() {
  if (ERR_peek_error() != 0) ERR_clear_error();
}

// Stands in for a socket whose bytes have left the kernel already. No descriptor has this number,
// so poll(2) reports it at once.
constexpr pollfd kAlwaysReady = {.fd = INT_MAX, .events = POLLIN};

}  // namespace

class Connection::Tls {
 public:
  Tls(int socket, Owned<SSL> ssl) : socket_(socket), ssl_(std::move(ssl)) {
    BIO* const bio = BIO_new(Method());
    RequireOpenSsl(bio != nullptr, "allocate");
    BIO_set_data(bio, this);
    BIO_set_init(bio, 1);
    SSL_set_bio(ssl_.get(), bio, bio);
    SSL_set_default_read_buffer_len(ssl_.get(), kReadAheadBytes);
  }

  SSL* ssl() const { return ssl_.get(); }

  std::optional<bool> Handshake() {
    const std::lock_guard lock(mutex_);
    ForgetErrors();
    const bool done = SSL_do_handshake(ssl_.get()) == 1;
    if (!done) NoteStop();
    if (!Flush() || (ended_ && !done)) return std::nullopt;
    return done && unsent_.empty();
  }

  void TuneForBulk() {
    const std::lock_guard lock(mutex_);
    bulk_ = true;
    SSL_set_read_ahead(ssl_.get(), 1);
    unsent_.reserve(kSendBatchBytes + (kSendBatchBytes / 16));
  }

  pollfd Watch(std::int16_t events) {
    const std::lock_guard lock(mutex_);
    if ((events & POLLIN) != 0 && (buffered_ || ended_)) return kAlwaysReady;
    const bool greets = !unsent_.empty() && encrypted_ == 0;
    return {socket_, static_cast<std::int16_t>(greets ? events | POLLOUT : events), 0};
  }

  // Bytes count as sent once all their records are the kernel's, so none is ever left behind here.
  Moved Send(std::span<const iovec> parts) {
    const std::lock_guard lock(mutex_);
    if ((encrypted_ == 0 && !EncryptBatch(parts)) || !Flush()) {
      encrypted_ = 0;  // Or the next call would report them as sent.
      return std::nullopt;
    }
    if (!unsent_.empty()) return 0;
    // A server's thousands of connections must not each keep a batch's memory.
    if (!bulk_ && encrypted_ < kSendBatchBytes) unsent_.shrink_to_fit();
    return std::exchange(encrypted_, 0);
  }

  bool SendWhole(std::span<const std::byte> message) {
    const std::lock_guard lock(mutex_);
    return Encrypt(message.data(), message.size()) && Flush() && unsent_.empty();
  }

  Moved Receive(std::span<const iovec> parts) {
    const std::lock_guard lock(mutex_);
    ForgetErrors();
    std::size_t total = 0;
    bool stopped = ended_;
    for (const iovec& part : parts) {
      for (std::size_t done = 0; done < part.iov_len && total < kLongestReceive && !stopped;) {
        std::size_t count = 0;
        stopped = SSL_read_ex(ssl_.get(), static_cast<char*>(part.iov_base) + done,
                              part.iov_len - done, &count) != 1;
        if (stopped) NoteStop();
        done += count;
        total += count;
      }
    }
    buffered_ = !stopped && SSL_has_pending(ssl_.get()) == 1;
    if (encrypted_ == 0) Flush();  // An alert, or the end of a SendWhole().
    return total == 0 && ended_ ? std::nullopt : Moved(total);
  }

  std::size_t half_sent() {
    const std::lock_guard lock(mutex_);
    return encrypted_;
  }

  bool damaged() {
    const std::lock_guard lock(mutex_);
    return damaged_;
  }

 private:
  // OpenSSL's own would raise SIGPIPE, and make a system call for each record that it sends.
  static const BIO_METHOD* Method() {
    static const BIO_METHOD* const method = [] {
      BIO_METHOD* const made = BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "muster");
      RequireOpenSsl(made != nullptr, "allocate");
      BIO_meth_set_write(made, [](BIO* bio, const char* bytes, int size) {
        static_cast<Tls*>(BIO_get_data(bio))->unsent_.append(bytes, size);
        return size;
      });
      BIO_meth_set_read(made, [](BIO* bio, char* bytes, int size) {
        Tls& tls = *static_cast<Tls*>(BIO_get_data(bio));
        const Moved moved = Outcome(recv(tls.socket_, bytes, size, 0));
        tls.ended_ |= !moved;
        BIO_set_retry_read(bio);  // At its end too, for OpenSSL would then refuse to send.
        return moved > 0 ? static_cast<int>(*moved) : -1;
      });
      BIO_meth_set_ctrl(made, [](BIO* /*bio*/, int command, long /*number*/, void* /*data*/) {
        return command == BIO_CTRL_FLUSH ? 1L : 0L;
      });
      return made;
    }();
    return method;
  }

  // After a call that did not succeed, which only has to wait unless OpenSSL has found fault.
  void NoteStop() {
    if (ERR_peek_error() == 0 && (SSL_get_shutdown(ssl_.get()) & SSL_RECEIVED_SHUTDOWN) == 0)
      return;
    damaged_ = ERR_peek_error() != 0;
    ended_ = true;
    ERR_clear_error();
  }

  bool EncryptBatch(std::span<const iovec> parts) {
    return std::ranges::all_of(parts, [this](const iovec& part) {
      const std::size_t bytes = std::min(part.iov_len, kSendBatchBytes - encrypted_);
      encrypted_ += bytes;
      return Encrypt(part.iov_base, bytes);
    });
  }

  bool Encrypt(const void* bytes, std::size_t size) {
    if (size == 0) return true;
    records_ += 1 + (size / SSL3_RT_MAX_PLAIN_LENGTH);
    if (records_ > kRecordsPerKey && SSL_version(ssl_.get()) == TLS1_3_VERSION) {
      SSL_key_update(ssl_.get(), SSL_KEY_UPDATE_NOT_REQUESTED);
      records_ = 0;
    }
    if (!damaged_ && SSL_write_ex(ssl_.get(), bytes, size, &size) == 1) return true;
    ERR_clear_error();
    return false;
  }

  // False if the connection has ended.
  bool Flush() {
    if (unsent_.empty()) return true;
    const Moved moved =
        Outcome(send(socket_, &unsent_[flushed_], unsent_.size() - flushed_, MSG_NOSIGNAL));
    flushed_ += moved.value_or(0);
    if (!moved || flushed_ == unsent_.size()) {
      unsent_.clear();
      flushed_ = 0;
    }
    return moved.has_value();
  }

  const int socket_;
  std::mutex mutex_;
  const Owned<SSL> ssl_;

  std::string unsent_;         // Records.
  std::size_t flushed_ = 0;    // How many of their bytes have gone.
  std::size_t encrypted_ = 0;  // How many of the caller's bytes they hold.
  std::uint64_t records_ = 0;  // Under the current key.

  bool bulk_ = false;
  bool buffered_ = false;  // OpenSSL holds bytes that may be all that the next Receive() needs.
  bool ended_ = false;     // Nothing more can be received.
  bool damaged_ = false;
};

Connection::Connection() = default;
Connection::Connection(UniqueFd socket) : socket_(std::move(socket)) {}
Connection::Connection(Connection&&) noexcept = default;
Connection& Connection::operator=(Connection&&) noexcept = default;
Connection::~Connection() = default;

void Connection::StartTls(Owned<SSL> ssl) { tls_ = std::make_unique<Tls>(fd(), std::move(ssl)); }
std::optional<bool> Connection::Handshake() { return tls_->Handshake(); }
void Connection::StopTls() { tls_.reset(); }
SSL* Connection::ssl() const { return tls_ ? tls_->ssl() : nullptr; }
std::size_t Connection::half_sent() const { return tls_ ? tls_->half_sent() : 0; }
bool Connection::damaged() const { return tls_ && tls_->damaged(); }

void Connection::TuneForBulk() {
  sent_ = received_ = 0;
  muster::TuneForBulk(fd());
  if (tls_) tls_->TuneForBulk();
}

pollfd Connection::Watch(std::int16_t events) const {
  return tls_ ? tls_->Watch(events) : pollfd{fd(), events, 0};
}

Moved Connection::Send(std::span<const iovec> parts) {
  const msghdr message = MessageOf(parts);
  return Count(tls_ ? tls_->Send(parts) : Outcome(sendmsg(fd(), &message, MSG_NOSIGNAL)), sent_);
}

Moved Connection::Send(std::span<const std::byte> bytes) {
  const iovec part = PartOf(bytes);
  return Count(
      tls_ ? tls_->Send({&part, 1}) : Outcome(send(fd(), bytes.data(), bytes.size(), MSG_NOSIGNAL)),
      sent_);
}

Moved Connection::Receive(std::span<const iovec> parts) {
  msghdr message = MessageOf(parts);
  return Count(tls_ ? tls_->Receive(parts) : Outcome(recvmsg(fd(), &message, 0)), received_);
}

Moved Connection::Receive(std::span<std::byte> bytes) {
  const iovec part = PartOf(bytes);
  return Count(
      tls_ ? tls_->Receive({&part, 1}) : Outcome(recv(fd(), bytes.data(), bytes.size(), 0)),
      received_);
}

// It counts nothing, so several threads may call it.
bool Connection::SendWhole(std::span<const std::byte> message) {
  if (tls_) return tls_->SendWhole(message);
  return Outcome(send(fd(), message.data(), message.size(), MSG_NOSIGNAL)) == message.size();
}

bool Connection::ReceiveSome(std::span<std::byte> message, std::size_t& filled) {
  const Moved moved = Receive(message.subspan(filled));
  filled += moved.value_or(0);
  return moved.has_value();
}

void Connection::StopSending() const { shutdown(fd(), SHUT_WR); }

}  // namespace muster
