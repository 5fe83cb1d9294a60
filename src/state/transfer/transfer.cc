#include "state/transfer/transfer.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <absl/strings/str_format.h>

#include "base/status.h"
#include "base/time.h"
#include "state/transfer/transfer_stream.h"

namespace muster {
namespace {

using transfer::Header;
using transfer::TransferStream;

// The byte before a block's checksum.
constexpr std::uint8_t kPrefixMatched = 0;
constexpr std::uint8_t kBlockFollows = 1;

// Every `count`th block, from `first` on.
struct Stripe {
  std::uint32_t first = 0;
  std::uint32_t count = 1;

  std::size_t Block(std::size_t index) const { return first + (index * count); }
  std::size_t Size(const StateImage& state) const {
    return (state.blocks().size() + (count - 1 - first)) / count;
  }
};

// One end of a stripe's connection. Both ends keep the same record of the two passes.
class StripeStream : public TransferStream {
 protected:
  using TransferStream::TransferStream;

  std::size_t block() const { return stripe_.Block(index_); }

  // Moves `index_` on to a block that is wanted. False at the end of a pass.
  bool FindWanted() {
    while (index_ < wanted_.size() && wanted_[index_] == 0) ++index_;
    return index_ < wanted_.size();
  }

  Stripe stripe_;
  std::uint64_t layout_bytes_ = 0;
  std::vector<std::uint64_t> prefix_hashes_;  // The healer's.
  std::vector<std::uint8_t> wanted_;
  std::size_t index_ = 0;
  bool second_pass_ = false;
};

// What all of a healer's connections share. It counts the bytes that are known to be right.
struct Healer {
  Destination destination;
  const TransferOptions& options;
  std::uint64_t received = 0;
  std::uint64_t skipped = 0;
};

class Fetch final : public StripeStream {
 public:
  Fetch(Healer& healer, const TransferPeer& source, Stripe stripe)
      : StripeStream(source), healer_(healer) {
    stripe_ = stripe;
    Send(std::as_bytes(std::span(&stripe_, 1)));
  }

 private:
  // Each names what has just been sent or received.
  enum class Stage : std::uint8_t { kRequest, kLength, kLayout, kPassBegun, kMark, kBlock };

  const StateImage& state() const { return *healer_.destination.image; }

  void Await(Stage stage, std::span<std::byte> window) {
    stage_ = stage;
    Receive(window);
  }

  absl::Status Advance() override {
    switch (stage_) {
      case Stage::kRequest:
        Await(Stage::kLength, std::as_writable_bytes(std::span(&layout_bytes_, 1)));
        break;
      case Stage::kLength:
        layout_.resize(std::min<std::uint64_t>(layout_bytes_, LayoutLimit()));
        Await(Stage::kLayout, std::as_writable_bytes(std::span(layout_)));
        break;
      case Stage::kLayout:
        return OnLayout(std::exchange(layout_, {}));
      case Stage::kPassBegun:
        AwaitBlockFrom(0);
        break;
      case Stage::kMark:
        return OnMark();
      case Stage::kBlock:
        return OnBlock();
    }
    return absl::OkStatus();
  }

  // A little past the end of a known layout is enough to show how a longer one differs.
  std::size_t LayoutLimit() const {
    constexpr std::size_t kExcess = 1024;
    const bool known = healer_.destination.image != nullptr;
    return kExcess + (known ? state().layout().size() : StateImage::kMaxLayoutBytes);
  }

  absl::Status OnLayout(const std::string& layout) {
    const std::string source = absl::StrFormat("rank %d", peer_rank());
    if (Destination& destination = healer_.destination; destination.image == nullptr) {
      MUSTER_ASSIGN_OR_RETURN(const State buffers, StateImage::ParseLayout(layout));
      MUSTER_ASSIGN_OR_RETURN(destination.image, destination.make_room(buffers, source));
    }
    MUSTER_RETURN_IF_ERROR(state().CheckLayout(layout, source));
    wanted_.assign(stripe_.Size(state()), 1);
    for (; index_ < wanted_.size(); ++index_) {
      MUSTER_ASSIGN_OR_RETURN(prefix_hashes_.emplace_back(), state().PrefixHash(block()));
    }
    stage_ = Stage::kPassBegun;
    Send(std::as_bytes(std::span(prefix_hashes_)));
    return absl::OkStatus();
  }

  absl::Status OnMark() {
    if (mark_.tag() == kBlockFollows) {
      if (healer_.options.before_block) healer_.options.before_block();
      arriving_ = state().blocks()[block()];
      if (state().OnDevice(block())) {
        scratch_.resize(arriving_.size());
        arriving_ = scratch_;
      }
      Await(Stage::kBlock, arriving_);
      return absl::OkStatus();
    }
    if (mark_.tag() != kPrefixMatched || second_pass_) {
      return absl::DataLossError(absl::StrFormat("it did not send block %d", block()));
    }
    MUSTER_ASSIGN_OR_RETURN(const auto own, state().Read(block(), scratch_));
    TakeIfRight(own, healer_.skipped);
    AwaitBlockFrom(index_ + 1);
    return absl::OkStatus();
  }

  absl::Status OnBlock() {
    if (!TakeIfRight(arriving_, healer_.received))
      return absl::DataLossError(absl::StrFormat("block %d arrived damaged", block()));
    if (state().OnDevice(block())) MUSTER_RETURN_IF_ERROR(state().Write(block(), arriving_));
    AwaitBlockFrom(index_ + 1);
    return absl::OkStatus();
  }

  // If `content` has the source's checksum, the block is no longer wanted, and counts in `bytes`.
  bool TakeIfRight(std::span<const std::byte> content, std::uint64_t& bytes) {
    if (mark_.value() != StateImage::Checksum(block(), content)) return false;
    wanted_[index_] = 0;
    bytes += content.size();
    return true;
  }

  void AwaitBlockFrom(std::size_t index) {
    index_ = index;
    if (FindWanted()) return Await(Stage::kMark, mark_.bytes());
    if (std::exchange(second_pass_, true)) return Finish();
    stage_ = Stage::kPassBegun;
    Send(std::as_bytes(std::span(wanted_)));
  }

  Healer& healer_;
  Stage stage_ = Stage::kRequest;
  std::string layout_;
  Header mark_;
  std::span<std::byte> arriving_;
  StateImage::Scratch scratch_;
};

// By block, and shared by all of a source's connections: however many heal, each is hashed once.
using Checksums = std::vector<std::optional<std::uint64_t>>;

class Serve final : public StripeStream {
 public:
  Serve(ServedState& served, Checksums& checksums, const TransferPeer& healer)
      : StripeStream(healer), served_(served), state_(served.image()), checksums_(checksums) {
    Receive(std::as_writable_bytes(std::span(&stripe_, 1)));
  }

 private:
  enum class Stage : std::uint8_t { kRequest, kLayout, kBlocks };

  // One system call sends so much. With a block for each, loopback loses a fifth of its rate.
  static constexpr std::size_t kBatchBytes = std::size_t{1} << 20U;
  static constexpr std::size_t kBatchBlocks = 32;

  absl::Status Advance() override {
    if (stage_ == Stage::kRequest) return OnRequest();
    if (std::exchange(stage_, Stage::kBlocks) == Stage::kLayout) {
      prefix_hashes_.resize(wanted_.size());
      Receive(std::as_writable_bytes(std::span(prefix_hashes_)));
    } else if (FindWanted()) {
      return SendBatch();
    } else if (std::exchange(second_pass_, true)) {
      Finish();
    } else {
      index_ = 0;
      Receive(std::as_writable_bytes(std::span(wanted_)));
    }
    return absl::OkStatus();
  }

  absl::Status OnRequest() {
    if (stripe_.first >= stripe_.count) {
      return absl::DataLossError("it asked for a stripe that cannot be");
    }
    wanted_.assign(stripe_.Size(state_), 1);
    layout_bytes_ = state_.layout().size();
    stage_ = Stage::kLayout;
    Send(std::as_bytes(std::span(&layout_bytes_, 1)));
    Send(std::as_bytes(std::span(state_.layout())));
    return absl::OkStatus();
  }

  absl::Status SendBatch() {
    std::size_t blocks = 0;
    for (std::size_t bytes = 0; blocks < kBatchBlocks && bytes < kBatchBytes && FindWanted();
         ++index_) {
      MUSTER_ASSIGN_OR_RETURN(const auto content, served_.Read(block(), scratch_[blocks]));
      std::optional<std::uint64_t>& checksum = checksums_[block()];
      if (!checksum) checksum = StateImage::Checksum(block(), content);
      const bool follows =
          second_pass_ || prefix_hashes_[index_] != StateImage::PrefixHash(block(), content);
      Header& mark = marks_[blocks++];
      mark = Header(follows ? kBlockFollows : kPrefixMatched, *checksum);
      bytes += content.size();
      Send(mark.bytes());
      if (!follows) continue;
      Send(content);
      served_.NoteSent(block());
    }
    return absl::OkStatus();
  }

  ServedState& served_;
  const StateImage& state_;
  Checksums& checksums_;
  Stage stage_ = Stage::kRequest;
  std::array<Header, kBatchBlocks> marks_;
  std::array<ServedState::Scratch, kBatchBlocks> scratch_;
};

// While the program waits.
class StateInPlace final : public ServedState {
 public:
  explicit StateInPlace(const StateImage& image) : image_(image) {}

  const StateImage& image() const override { return image_; }
  absl::StatusOr<std::span<const std::byte>> Read(std::size_t block, Scratch& scratch) override {
    return image_.Read(block, scratch);
  }

 private:
  const StateImage& image_;
};

}  // namespace

absl::StatusOr<std::uint64_t> FetchState(Destination destination,
                                         std::span<const TransferPeer> sources,
                                         const TransferOptions& options) {
  if (sources.empty()) return absl::InvalidArgumentError("there is no source to heal from");
  Healer healer = {std::move(destination), options};
  std::deque<Fetch> fetches;
  std::vector<TransferStream*> open;
  open.reserve(sources.size());
  for (const TransferPeer& source : sources) {
    const Stripe stripe = {static_cast<std::uint32_t>(open.size()),
                           static_cast<std::uint32_t>(sources.size())};
    open.push_back(&fetches.emplace_back(healer, source, stripe));
  }

  absl::Time reported = MonotonicNow();
  MUSTER_RETURN_IF_ERROR(RunAll(std::move(open), "healing from", options, [&] {
    if (!options.progress || healer.destination.image == nullptr) return;
    if (MonotonicNow() - reported < options.progress_interval) return;
    reported = MonotonicNow();
    options.progress(healer.received + healer.skipped, healer.destination.image->bytes());
  }));
  return healer.skipped;
}

absl::Status ServeState(const StateImage& state, std::span<const TransferPeer> healers,
                        const TransferOptions& options) {
  StateInPlace in_place(state);
  return ServeState(in_place, healers, options);
}

absl::Status ServeState(ServedState& state, std::span<const TransferPeer> healers,
                        const TransferOptions& options) {
  Checksums checksums(state.image().blocks().size());
  std::deque<Serve> serves;
  std::vector<TransferStream*> open;
  open.reserve(healers.size());
  for (const TransferPeer& healer : healers)
    open.push_back(&serves.emplace_back(state, checksums, healer));
  return RunAll(std::move(open), "serving the state to", options, [] {});
}

}  // namespace muster
