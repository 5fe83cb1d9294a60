// The healer's end of a transfer.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <string>
#include <utility>
#include <vector>

#include <absl/strings/str_format.h>

#include "base/ids.h"
#include "base/status.h"
#include "base/time.h"
#include "state/transfer/transfer.h"
#include "state/transfer/transfer_stream.h"

namespace muster {
namespace transfer {
namespace {

std::size_t LayoutLimit(const StateImage* known) {
  // A little past the end of a known layout is enough to show how a longer one differs.
  constexpr std::size_t kExcess = 1024;
  return kExcess + (known != nullptr ? known->layout().size() : StateImage::kMaxLayoutBytes);
}

// Bytes of the state that are known to be right.
struct Tally {
  std::uint64_t received = 0;
  std::uint64_t skipped = 0;
  std::function<void()> before_block;
};

class Fetch final : public TransferStream {
 public:
  Fetch(Destination& destination, Tally& tally, const TransferPeer& source, Stripe stripe,
        Format format)
      : TransferStream(source),
        destination_(destination),
        tally_(tally),
        stripe_(stripe),
        format_(format),
        header_(Raw(format), std::uint64_t{stripe.count} << 32U | stripe.first) {
    Send(header_.bytes());
  }

 private:
  enum class Stage : std::uint8_t {
    kRequest,
    kLength,
    kLayout,
    kPrefixHashes,
    kMark,
    kBlock,
    kChecksum,
    kWanted
  };

  const StateImage& state() const { return *destination_.image; }
  std::size_t block() const { return stripe_.Block(index_); }

  void Await(Stage stage, std::span<std::byte> window) {
    stage_ = stage;
    if (stage == Stage::kBlock && tally_.before_block) tally_.before_block();
    Receive(window);
  }

  absl::Status Advance() override {
    switch (stage_) {
      case Stage::kRequest:
        Await(Stage::kLength, header_.bytes());
        break;
      case Stage::kLength:
        if (header_.tag() != Raw(format_)) return absl::DataLossError("it uses another format");
        layout_.resize(std::min<std::uint64_t>(header_.value(), LayoutLimit(destination_.image)));
        Await(Stage::kLayout, std::as_writable_bytes(std::span(layout_)));
        break;
      case Stage::kLayout:
        return OnLayout();
      case Stage::kPrefixHashes:
      case Stage::kWanted:
        OpenBlock(0);
        break;
      case Stage::kMark:
        return OnMark();
      case Stage::kBlock:
        if (format_ == Format::kSkipping) return OnBlock();
        Await(Stage::kChecksum, header_.value_bytes());
        break;
      case Stage::kChecksum:
        return OnBlock();
    }
    return absl::OkStatus();
  }

  absl::Status OnLayout() {
    MUSTER_RETURN_IF_ERROR(destination_.Accept(std::exchange(layout_, {}), peer_rank()));
    wanted_.assign(stripe_.Size(state()), 1);
    if (format_ == Format::kWhole) {
      OpenBlock(0);
      return absl::OkStatus();
    }
    for (std::size_t i = 0; i < wanted_.size(); ++i)
      prefix_hashes_.push_back(state().PrefixHash(stripe_.Block(i)));
    stage_ = Stage::kPrefixHashes;
    Send(std::as_writable_bytes(std::span(prefix_hashes_)));
    return absl::OkStatus();
  }

  absl::Status OnMark() {
    if (header_.tag() == Raw(Mark::kBlockFollows)) {
      Await(Stage::kBlock, state().blocks()[block()]);
      return absl::OkStatus();
    }
    if (header_.tag() != Raw(Mark::kPrefixMatched) || second_pass_) {
      return absl::DataLossError(absl::StrFormat("it did not send block %d", block()));
    }
    if (header_.value() == state().Checksum(block())) Settle(tally_.skipped);
    OpenBlock(index_ + 1);
    return absl::OkStatus();
  }

  absl::Status OnBlock() {
    if (header_.value() != state().Checksum(block())) {
      return absl::DataLossError(absl::StrFormat("block %d arrived damaged", block()));
    }
    Settle(tally_.received);
    OpenBlock(index_ + 1);
    return absl::OkStatus();
  }

  void Settle(std::uint64_t& bytes) {
    wanted_[index_] = 0;
    bytes += state().blocks()[block()].size();
  }

  // The first that is wanted, from that one on.
  void OpenBlock(std::size_t index) {
    for (index_ = index; index_ < wanted_.size() && wanted_[index_] == 0;) ++index_;
    if (index_ < wanted_.size() && format_ == Format::kWhole) {
      Await(Stage::kBlock, state().blocks()[block()]);
    } else if (index_ < wanted_.size()) {
      Await(Stage::kMark, header_.bytes());
    } else if (format_ == Format::kWhole || std::exchange(second_pass_, true)) {
      Finish();
    } else {
      stage_ = Stage::kWanted;
      Send(std::as_writable_bytes(std::span(wanted_)));
    }
  }

  Destination& destination_;
  Tally& tally_;
  const Stripe stripe_;
  const Format format_;

  Stage stage_ = Stage::kRequest;
  Header header_;
  std::string layout_;
  std::vector<std::uint64_t> prefix_hashes_;
  std::vector<std::uint8_t> wanted_;
  std::size_t index_ = 0;
  bool second_pass_ = false;
};

}  // namespace
}  // namespace transfer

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
  using transfer::Format;
  if (sources.empty()) return absl::InvalidArgumentError("there is no source to heal from");
  transfer::Tally tally = {.before_block = options.before_block};
  std::deque<transfer::Fetch> fetches;
  std::vector<transfer::TransferStream*> open;
  open.reserve(sources.size());
  for (const TransferPeer& source : sources) {
    const transfer::Stripe stripe = {static_cast<std::uint32_t>(open.size()),
                                     static_cast<std::uint32_t>(sources.size())};
    open.push_back(
        &fetches.emplace_back(destination, tally, source, stripe,
                              options.skip_matching ? Format::kSkipping : Format::kWhole));
  }

  absl::Time reported = MonotonicNow();
  MUSTER_RETURN_IF_ERROR(RunAll(std::move(open), "healing from", options, [&] {
    if (!options.progress || destination.image == nullptr) return;
    if (MonotonicNow() - reported < options.progress_interval) return;
    reported = MonotonicNow();
    options.progress(tally.received + tally.skipped, destination.image->bytes());
  }));
  return tally.skipped;
}

}  // namespace muster
