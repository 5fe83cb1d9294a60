#include "state/transfer.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include <absl/strings/str_format.h>

#include "base/interrupt.h"
#include "base/status.h"
#include "base/text.h"
#include "base/time.h"
#include "net/rendezvous.h"

namespace muster {
namespace {

static_assert(std::endian::native == std::endian::little, "buffers travel as they lie in memory");

constexpr std::byte kFormat{1};

// The format's byte, and eight more.
class Preamble {
 public:
  Preamble() = default;
  explicit Preamble(std::uint64_t value) : bytes_{kFormat} {
    std::memcpy(&bytes_[1], &value, sizeof value);
  }

  std::span<std::byte> bytes() { return bytes_; }

  absl::StatusOr<std::uint64_t> Read() const {
    if (bytes_[0] != kFormat) return absl::DataLossError("it uses an unknown format");
    std::uint64_t value = 0;
    std::memcpy(&value, &bytes_[1], sizeof value);
    return value;
  }

 private:
  std::array<std::byte, 1 + sizeof(std::uint64_t)> bytes_ = {};
};

// One end of one stripe's connection: a series of windows of memory to fill or to empty.
class Exchange {
 public:
  explicit Exchange(const TransferPeer& peer) : peer_(peer) {}
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;
  virtual ~Exchange() = default;

  bool done() const { return stage_ == Stage::kDone; }
  int peer_rank() const { return peer_.rank; }
  std::uint64_t moved() const { return moved_; }
  pollfd Interest() const {
    return {peer_.socket.get(), static_cast<std::int16_t>(sending_ ? POLLOUT : POLLIN), 0};
  }

  // One system call, so that no peer holds up the others.
  absl::Status Move() {
    const int fd = peer_.socket.get();
    const ssize_t size = sending_ ? send(fd, window_.data(), window_.size(), MSG_NOSIGNAL)
                                  : recv(fd, window_.data(), window_.size(), 0);
    if (size < 0 && (errno == EAGAIN || errno == EINTR)) return absl::OkStatus();
    if (size <= 0) return absl::UnavailableError("the connection closed");
    moved_ += static_cast<std::size_t>(size);
    window_ = window_.subspan(static_cast<std::size_t>(size));
    while (window_.empty() && !done()) MUSTER_RETURN_IF_ERROR(Advance());
    return absl::OkStatus();
  }

 protected:
  enum class Stage : std::uint8_t { kRequest, kLength, kLayout, kBlock, kChecksum, kDone };

  // Called when the window of `stage_` is through, to open the next.
  virtual absl::Status Advance() = 0;

  void Open(Stage stage, std::span<std::byte> window) {
    stage_ = stage;
    window_ = window;
  }

  void OpenBlock(std::size_t block) {
    block_ = block;
    if (block < state_->blocks().size()) {
      Open(Stage::kBlock, state_->blocks()[block]);
    } else {
      Open(Stage::kDone, {});
    }
  }

  void OpenChecksum() { Open(Stage::kChecksum, std::as_writable_bytes(std::span(&checksum_, 1))); }

  // NOLINTBEGIN(misc-non-private-member-variables-in-classes)
  const StateImage* state_ = nullptr;
  Stage stage_ = Stage::kRequest;
  bool sending_ = false;
  Preamble preamble_;
  std::uint32_t stripe_ = 0;
  std::uint32_t stripes_ = 1;
  std::size_t block_ = 0;
  std::uint64_t checksum_ = 0;
  // NOLINTEND(misc-non-private-member-variables-in-classes)

 private:
  const TransferPeer& peer_;
  std::span<std::byte> window_;
  std::uint64_t moved_ = 0;
};

std::size_t LayoutLimit(const StateImage* known) {
  // A little past the end of a known layout is enough to show how a longer one differs.
  constexpr std::size_t kExcess = 1024;
  return kExcess + (known != nullptr ? known->layout().size() : StateImage::kMaxLayoutBytes);
}

class Fetch final : public Exchange {
 public:
  Fetch(Destination& destination, const TransferPeer& source, std::size_t stripe,
        std::size_t stripes)
      : Exchange(source), destination_(destination) {
    stripe_ = static_cast<std::uint32_t>(stripe);
    stripes_ = static_cast<std::uint32_t>(stripes);
    preamble_ = Preamble(std::uint64_t{stripes_} << 32U | stripe_);
    sending_ = true;
    Open(Stage::kRequest, preamble_.bytes());
  }

 private:
  absl::Status Advance() override {
    switch (stage_) {
      case Stage::kRequest:
        sending_ = false;
        Open(Stage::kLength, preamble_.bytes());
        break;
      case Stage::kLength: {
        MUSTER_ASSIGN_OR_RETURN(const std::uint64_t length, preamble_.Read());
        layout_.resize(std::min<std::uint64_t>(length, LayoutLimit(destination_.image)));
        Open(Stage::kLayout, std::as_writable_bytes(std::span(layout_)));
        break;
      }
      case Stage::kLayout:
        MUSTER_RETURN_IF_ERROR(destination_.Accept(layout_, peer_rank()));
        state_ = destination_.image;
        OpenBlock(stripe_);
        break;
      case Stage::kBlock:
        OpenChecksum();
        break;
      case Stage::kChecksum:
        if (checksum_ != state_->Checksum(block_)) {
          return absl::DataLossError(absl::StrFormat("block %d arrived damaged", block_));
        }
        OpenBlock(block_ + stripes_);
        break;
      case Stage::kDone:
        break;
    }
    return absl::OkStatus();
  }

  Destination& destination_;
  std::string layout_;
};

class Serve final : public Exchange {
 public:
  Serve(const StateImage& state, const TransferPeer& healer, std::span<std::byte> layout)
      : Exchange(healer), layout_(layout) {
    state_ = &state;
    Open(Stage::kRequest, preamble_.bytes());
  }

 private:
  absl::Status Advance() override {
    switch (stage_) {
      case Stage::kRequest: {
        MUSTER_ASSIGN_OR_RETURN(const std::uint64_t request, preamble_.Read());
        stripe_ = static_cast<std::uint32_t>(request);
        stripes_ = static_cast<std::uint32_t>(request >> 32U);
        if (stripe_ >= stripes_) return absl::DataLossError("it asked for a stripe that cannot be");
        preamble_ = Preamble(layout_.size());
        sending_ = true;
        Open(Stage::kLength, preamble_.bytes());
        break;
      }
      case Stage::kLength:
        Open(Stage::kLayout, layout_);
        break;
      case Stage::kLayout:
        OpenBlock(stripe_);
        break;
      case Stage::kBlock:
        checksum_ = state_->Checksum(block_);
        OpenChecksum();
        break;
      case Stage::kChecksum:
        OpenBlock(block_ + stripes_);
        break;
      case Stage::kDone:
        break;
    }
    return absl::OkStatus();
  }

  std::span<std::byte> layout_;
};

absl::Status Failure(const Exchange& exchange, absl::string_view role, const absl::Status& error) {
  if (absl::IsFailedPrecondition(error)) return error;
  return Blame(
      WithContext(error, absl::StrFormat("%s rank %d, after %s", role, exchange.peer_rank(),
                                         HumanBytes(exchange.moved()))),
      exchange.peer_rank());
}

absl::Status RunAll(std::vector<Exchange*> open, absl::string_view role,
                    const TransferOptions& options) {
  std::vector<pollfd> fds;
  absl::Time deadline = MonotonicNow() + options.timeout;
  while (!open.empty()) {
    fds.clear();
    for (const Exchange* exchange : open) fds.push_back(exchange->Interest());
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

    for (std::size_t i = 0; i < open.size(); ++i) {
      if (fds[i].revents == 0) continue;
      if (const absl::Status error = open[i]->Move(); !error.ok()) {
        return Failure(*open[i], role, error);
      }
    }
    if (ready > 0) deadline = MonotonicNow() + options.timeout;
    std::erase_if(open, [](const Exchange* exchange) { return exchange->done(); });
  }
  return absl::OkStatus();
}

absl::Status FetchInto(Destination& destination, std::span<const TransferPeer> sources,
                       const TransferOptions& options) {
  if (sources.empty()) return absl::InvalidArgumentError("there is no source to heal from");
  std::deque<Fetch> fetches;
  std::vector<Exchange*> open;
  open.reserve(sources.size());
  for (const TransferPeer& source : sources) {
    open.push_back(&fetches.emplace_back(destination, source, open.size(), sources.size()));
  }
  return RunAll(std::move(open), "healing from", options);
}

}  // namespace

absl::Status Destination::Accept(absl::string_view layout, int rank) {
  const std::string source = absl::StrFormat("rank %d", rank);
  if (image == nullptr) {
    MUSTER_ASSIGN_OR_RETURN(const State buffers, StateImage::ParseLayout(layout));
    MUSTER_ASSIGN_OR_RETURN(image, make_room(buffers, source));
  }
  return image->CheckLayout(layout, source);
}

absl::StatusOr<std::uint64_t> FetchState(Destination destination,
                                         std::span<const TransferPeer> sources,
                                         const TransferOptions& options) {
  MUSTER_RETURN_IF_ERROR(FetchInto(destination, sources, options));
  return 0;
}

absl::Status ServeState(const StateImage& state, std::span<const TransferPeer> healers,
                        const TransferOptions& options) {
  std::string layout = state.layout();
  std::deque<Serve> serves;
  std::vector<Exchange*> open;
  open.reserve(healers.size());
  for (const TransferPeer& healer : healers) {
    open.push_back(&serves.emplace_back(state, healer, std::as_writable_bytes(std::span(layout))));
  }
  return RunAll(std::move(open), "serving the state to", options);
}

}  // namespace muster
