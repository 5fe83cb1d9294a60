#include "state/transfer/transfer_stream.h"

#include <sys/socket.h>

#include <absl/strings/str_format.h>

#include "base/status.h"
#include "base/text.h"
#include "base/time.h"
#include "base/wait.h"
#include "net/rendezvous.h"
#include "net/socket.h"

namespace muster::transfer {
namespace {

constexpr int kCallsPerTurn = 8;

absl::Status Failure(const TransferStream& stream, absl::string_view role,
                     const absl::Status& error) {
  if (absl::IsFailedPrecondition(error)) return error;
  return Blame(WithContext(error, absl::StrFormat("%s rank %d, after %s", role, stream.peer_rank(),
                                                  HumanBytes(stream.moved()))),
               stream.peer_rank());
}

}  // namespace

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

void TransferStream::Send(std::span<const std::byte> window) {
  // NOLINTNEXTLINE(*-const-cast): iovec serves both directions.
  Receive({const_cast<std::byte*>(window.data()), window.size()});
  sending_ = true;
}

absl::Status RunAll(std::vector<TransferStream*> open, absl::string_view role,
                    const TransferOptions& options, const std::function<void()>& on_turn) {
  std::vector<pollfd> fds;
  while (!open.empty()) {
    fds.clear();
    for (const TransferStream* stream : open) fds.push_back(stream->Interest());
    MUSTER_ASSIGN_OR_RETURN(const bool ready,
                            WaitReady(fds, MonotonicNow() + options.timeout, options.cancellation));
    if (!ready) {
      return Failure(
          *open.front(), role,
          absl::DeadlineExceededError("nothing moved for " + HumanDuration(options.timeout)));
    }

    for (std::size_t i = 0; i < open.size(); ++i) {
      if (fds[i].revents == 0) continue;
      if (const absl::Status error = open[i]->Move(); !error.ok()) {
        return Failure(*open[i], role, error);
      }
    }
    on_turn();
    std::erase_if(open, [](const TransferStream* stream) { return stream->done(); });
  }
  return absl::OkStatus();
}

}  // namespace muster::transfer
