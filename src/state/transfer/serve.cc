// The source's end of a transfer.

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/ids.h"
#include "state/transfer/transfer.h"
#include "state/transfer/transfer_stream.h"

namespace muster {
namespace transfer {
namespace {

// What all of a source's connections share. However many heal, it hashes each block once.
class ChecksumCache {
 public:
  explicit ChecksumCache(const StateImage& state)
      : state_(state), layout_(state.layout()), checksums_(state.blocks().size()) {}

  const StateImage& state() const { return state_; }
  std::span<std::byte> layout() { return std::as_writable_bytes(std::span(layout_)); }

  std::uint64_t Checksum(std::size_t block) {
    if (!checksums_[block]) checksums_[block] = state_.Checksum(block);
    return *checksums_[block];
  }

 private:
  const StateImage& state_;
  std::string layout_;
  std::vector<std::optional<std::uint64_t>> checksums_;
};

class Serve final : public TransferStream {
 public:
  Serve(ChecksumCache& checksums, const TransferPeer& healer)
      : TransferStream(healer), cache_(checksums) {
    Receive(header_.bytes());
  }

 private:
  enum class Stage : std::uint8_t { kRequest, kLayout, kBlocks };

  // One system call sends so much. With a block for each, loopback loses a fifth of its rate.
  static constexpr std::size_t kBatchBytes = std::size_t{1} << 20U;
  static constexpr std::size_t kBatchBlocks = 32;

  absl::Status Advance() override {
    if (stage_ == Stage::kRequest) return OnRequest();
    if (std::exchange(stage_, Stage::kBlocks) == Stage::kLayout && format_ == Format::kSkipping) {
      prefix_hashes_.resize(wanted_.size());
      Receive(std::as_writable_bytes(std::span(prefix_hashes_)));
    } else if (index_ < wanted_.size()) {
      SendBatch();
    } else if (format_ == Format::kWhole || std::exchange(second_pass_, true)) {
      Finish();
    } else {
      index_ = 0;
      Receive(std::as_writable_bytes(std::span(wanted_)));
    }
    return absl::OkStatus();
  }

  absl::Status OnRequest() {
    format_ = Format{header_.tag()};
    if (format_ != Format::kWhole && format_ != Format::kSkipping) {
      return absl::DataLossError("it uses an unknown format");
    }
    stripe_ = {static_cast<std::uint32_t>(header_.value()),
               static_cast<std::uint32_t>(header_.value() >> 32U)};
    if (stripe_.first >= stripe_.count) {
      return absl::DataLossError("it asked for a stripe that cannot be");
    }
    wanted_.assign(stripe_.Size(cache_.state()), 1);
    header_ = Header(Raw(format_), cache_.layout().size());
    stage_ = Stage::kLayout;
    Send(header_.bytes());
    Send(cache_.layout());
    return absl::OkStatus();
  }

  void SendBatch() {
    std::size_t blocks = 0;
    for (std::size_t bytes = 0;
         index_ < wanted_.size() && blocks < kBatchBlocks && bytes < kBatchBytes; ++index_) {
      if (wanted_[index_] == 0) continue;
      const std::size_t block = stripe_.Block(index_);
      const bool skipping = format_ == Format::kSkipping;
      const bool follows =
          !skipping || second_pass_ || prefix_hashes_[index_] != cache_.state().PrefixHash(block);
      Header& mark = marks_[blocks++];
      mark =
          Header(Raw(follows ? Mark::kBlockFollows : Mark::kPrefixMatched), cache_.Checksum(block));
      bytes += cache_.state().blocks()[block].size();
      if (skipping) Send(mark.bytes());
      if (follows) Send(cache_.state().blocks()[block]);
      if (!skipping) Send(mark.value_bytes());
    }
  }

  ChecksumCache& cache_;
  Format format_ = Format::kWhole;
  Stripe stripe_;

  Stage stage_ = Stage::kRequest;
  Header header_;
  std::array<Header, kBatchBlocks> marks_;
  std::vector<std::uint64_t> prefix_hashes_;
  std::vector<std::uint8_t> wanted_;
  std::size_t index_ = 0;
  bool second_pass_ = false;
};

}  // namespace
}  // namespace transfer

absl::Status ServeState(const StateImage& state, std::span<const TransferPeer> healers,
                        const TransferOptions& options) {
  transfer::ChecksumCache checksums(state);
  std::deque<transfer::Serve> serves;
  std::vector<transfer::TransferStream*> open;
  open.reserve(healers.size());
  for (const TransferPeer& healer : healers)
    open.push_back(&serves.emplace_back(checksums, healer));
  return RunAll(std::move(open), "serving the state to", options, [] {});
}

}  // namespace muster
