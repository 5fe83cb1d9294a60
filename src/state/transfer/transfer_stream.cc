#include "state/transfer/transfer_stream.h"

#include <sys/socket.h>

#include <bit>
#include <cstring>

#include <absl/strings/str_format.h>

#include "base/interrupt.h"
#include "base/status.h"
#include "base/text.h"
#include "base/time.h"
#include "net/rendezvous.h"
#include "net/socket.h"

namespace muster::transfer {
namespace {

static_assert(std::endian::native == std::endian::little, "buffers travel as they lie in memory");

constexpr int kCallsPerTurn = 8;

absl::Status Failure(const TransferStream& exchange, absl::string_view role,
                     const absl::Status& error) {
  if (absl::IsFailedPrecondition(error)) return error;
  return Blame(
      WithContext(error, absl::StrFormat("%s rank %d, after %s", role, exchange.peer_rank(),
                                         HumanBytes(exchange.moved()))),
      exchange.peer_rank());
}

}  // namespace

Header::Header(std::uint8_t tag, std::uint64_t value) : bytes_{std::byte{tag}} {
  std::memcpy(&bytes_[1], &value, sizeof value);
}

std::uint64_t Header::value() const {
  std::uint64_t value = 0;
  std::memcpy(&value, &bytes_[1], sizeof value);
  return value;
}

pollfd TransferStream::Interest() const {
  return {peer_.socket.get(), static_cast<std::int16_t>(sending_ ? POLLOUT : POLLIN), 0};
}

absl::Status TransferStream::Move() {
  const int fd = peer_.socket.get();
  for (int calls = 0; calls < kCallsPerTurn && !done_; ++calls) {
    msghdr message = {.msg_iov = windows_.data(), .msg_iovlen = windows_.size()};
    const ssize_t size = sending_ ? sendmsg(fd, &message, MSG_NOSIGNAL) : recvmsg(fd, &message, 0);
    if (size < 0 && ShouldRetry(errno)) break;
    if (size <= 0) return absl::UnavailableError("the connection closed");
    Consume(static_cast<std::size_t>(size));
    if (!windows_.empty()) break;
    while (windows_.empty() && !done_) MUSTER_RETURN_IF_ERROR(Advance());
  }
  return absl::OkStatus();
}

void TransferStream::Consume(std::size_t bytes) {
  moved_ += bytes;
  auto window = windows_.begin();
  for (; window != windows_.end() && window->iov_len <= bytes; ++window) bytes -= window->iov_len;
  if (bytes > 0)
    *window = {static_cast<std::byte*>(window->iov_base) + bytes, window->iov_len - bytes};
  windows_.erase(windows_.begin(), window);
}

void TransferStream::Receive(std::span<std::byte> window) {
  if (!window.empty()) windows_.push_back({window.data(), window.size()});
  sending_ = false;
}

void TransferStream::Send(std::span<std::byte> window) {
  if (!window.empty()) windows_.push_back({window.data(), window.size()});
  sending_ = true;
}

absl::Status RunAll(std::vector<TransferStream*> open, absl::string_view role,
                    const TransferOptions& options, const std::function<void()>& on_turn) {
  std::vector<pollfd> fds;
  absl::Time deadline = MonotonicNow() + options.timeout;
  while (!open.empty()) {
    fds.clear();
    for (const TransferStream* exchange : open) fds.push_back(exchange->Interest());
    if (options.cancellation != nullptr) fds.push_back({options.cancellation->fd(), POLLIN, 0});
    const int ready = poll(fds.data(), fds.size(), PollTimeout(WakeBy(deadline)));
    if (ready < 0 && errno != EINTR) return ErrnoError("cannot wait for the state's transfer");
    if (options.cancellation != nullptr) MUSTER_RETURN_IF_ERROR(options.cancellation->reason());
    MUSTER_RETURN_IF_ERROR(CheckInterrupt());
    if (ready == 0 && MonotonicNow() >= deadline) {
      return Failure(
          *open.front(), role,
          absl::DeadlineExceededError("nothing moved for " + HumanDuration(options.timeout)));
    }
    if (ready <= 0) continue;

    for (std::size_t i = 0; i < open.size(); ++i) {
      if (fds[i].revents == 0) continue;
      if (const absl::Status error = open[i]->Move(); !error.ok()) {
        return Failure(*open[i], role, error);
      }
    }
    on_turn();
    deadline = MonotonicNow() + options.timeout;
    std::erase_if(open, [](const TransferStream* exchange) { return exchange->done(); });
  }
  return absl::OkStatus();
}

}  // namespace muster::transfer
