// The source's end of a transfer.

#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/ids.h"
#include "state/exchange.h"
#include "state/transfer.h"

namespace muster {
namespace transfer {
namespace {

// What all of a source's connections share. However many heal, it hashes each block once.
class Offer {
 public:
  explicit Offer(const StateImage& state)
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

class Serve final : public Exchange {
 public:
  Serve(Offer& offer, const TransferPeer& healer) : Exchange(healer), offer_(offer) {
    Receive(header_.bytes());
  }

 private:
  enum class Stage : std::uint8_t {
    kRequest,
    kLength,
    kLayout,
    kProbes,
    kMark,
    kBlock,
    kChecksum,
    kWanted
  };

  std::size_t block() const { return stripe_.Block(index_); }

  void Post(Stage stage, std::span<std::byte> window, bool more_follows = false) {
    stage_ = stage;
    Send(window, more_follows);
  }

  absl::Status Advance() override {
    switch (stage_) {
      case Stage::kRequest:
        return OnRequest();
      case Stage::kLength:
        Post(Stage::kLayout, offer_.layout());
        break;
      case Stage::kLayout:
        if (format_ == Format::kSkipping) probes_.resize(wanted_.size());
        stage_ = Stage::kProbes;
        Receive(std::as_writable_bytes(std::span(probes_)));
        break;
      case Stage::kProbes:
      case Stage::kWanted:
        OpenBlock(0);
        break;
      case Stage::kMark:
        if (header_.tag() == Raw(Mark::kBlockFollows)) {
          Post(Stage::kBlock, offer_.state().blocks()[block()]);
        } else {
          OpenBlock(index_ + 1);
        }
        break;
      case Stage::kBlock:
        if (format_ == Format::kWhole) {
          header_ = Header(0, offer_.Checksum(block()));
          Post(Stage::kChecksum, header_.value_bytes());
        } else {
          OpenBlock(index_ + 1);
        }
        break;
      case Stage::kChecksum:
        OpenBlock(index_ + 1);
        break;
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
    wanted_.assign(stripe_.Size(offer_.state()), 1);
    header_ = Header(Raw(format_), offer_.layout().size());
    Post(Stage::kLength, header_.bytes());
    return absl::OkStatus();
  }

  // The first that is wanted, from that one on.
  void OpenBlock(std::size_t index) {
    for (index_ = index; index_ < wanted_.size() && wanted_[index_] == 0;) ++index_;
    if (index_ < wanted_.size() && format_ == Format::kWhole) {
      Post(Stage::kBlock, offer_.state().blocks()[block()]);
    } else if (index_ < wanted_.size()) {
      const bool follows = second_pass_ || probes_[index_] != offer_.state().Probe(block());
      header_ = Header(Raw(follows ? Mark::kBlockFollows : Mark::kProbeMatched),
                       offer_.Checksum(block()));
      Post(Stage::kMark, header_.bytes(), follows);
    } else if (format_ == Format::kWhole || std::exchange(second_pass_, true)) {
      Finish();
    } else {
      stage_ = Stage::kWanted;
      Receive(std::as_writable_bytes(std::span(wanted_)));
    }
  }

  Offer& offer_;
  Format format_ = Format::kWhole;
  Stripe stripe_;

  Stage stage_ = Stage::kRequest;
  Header header_;
  std::vector<std::uint64_t> probes_;
  std::vector<std::uint8_t> wanted_;
  std::size_t index_ = 0;
  bool second_pass_ = false;
};

}  // namespace
}  // namespace transfer

absl::Status ServeState(const StateImage& state, std::span<const TransferPeer> healers,
                        const TransferOptions& options) {
  transfer::Offer offer(state);
  std::deque<transfer::Serve> serves;
  std::vector<transfer::Exchange*> open;
  open.reserve(healers.size());
  for (const TransferPeer& healer : healers) open.push_back(&serves.emplace_back(offer, healer));
  return RunAll(std::move(open), "serving the state to", options, [] {});
}

}  // namespace muster
