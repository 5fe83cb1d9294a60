#include "state/transfer/transfer_stream.h"

#include <absl/strings/str_format.h>

#include "base/status.h"
#include "base/text.h"
#include "base/time.h"
#include "base/wait.h"
#include "net/rendezvous.h"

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
  return peer_.connection.Watch(sending_ ? POLLOUT : POLLIN);
}

absl::Status TransferStream::Move() {
  Connection& connection = peer_.connection;
  for (int calls = 0; calls < kCallsPerTurn && !done_; ++calls) {
    const Connection::Moved moved =
        sending_ ? connection.Send(windows_) : connection.Receive(windows_);
    if (!moved) {
      return absl::UnavailableError(connection.damaged() ? "the network has damaged the traffic"
                                                         : "the connection closed");
    }
    Consume(*moved);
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
