#include "state/transfer/step_log.h"

#include <algorithm>
#include <string>
#include <type_traits>
#include <utility>

#include <absl/numeric/int128.h>
#include <absl/strings/str_format.h>

#include "base/interrupt.h"
#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"
#include "base/time.h"
#include "state/transfer/transfer_stream.h"

namespace muster::step_log {
namespace {

using transfer::Header;
using transfer::TransferStream;

static_assert(std::has_unique_object_representations_v<Entry>);

constexpr std::uint8_t kLogFrame = 0;
constexpr std::uint8_t kLastFrame = 1;
constexpr std::size_t kFrameBytes = std::size_t{1} << 20U;
constexpr std::size_t kMostResults = std::size_t{1} << 20U;  // In one step.

std::uint64_t StripeStart(std::uint64_t bytes, std::size_t stripe, std::size_t stripes) {
  return static_cast<std::uint64_t>(absl::uint128(bytes) * stripe / stripes);
}

template <typename Byte>
std::span<Byte> StripeOf(std::span<Byte> whole, std::size_t stripe, std::size_t stripes) {
  return whole.first(StripeStart(whole.size(), stripe + 1, stripes))
      .subspan(StripeStart(whole.size(), stripe, stripes));
}

class SendFrame final : public TransferStream {
 public:
  SendFrame(const TransferPeer& peer, std::uint8_t tag, std::int64_t committed,
            std::span<const std::byte> payload)
      : TransferStream(peer), header_(tag, payload.size()), committed_(committed) {
    Send(header_.bytes());
    Send(std::as_bytes(std::span(&committed_, 1)));
    Send(payload);
  }

 private:
  absl::Status Advance() override {
    Finish();
    return absl::OkStatus();
  }

  Header header_;
  std::int64_t committed_;
};

absl::Status TooFarBehind(std::uint64_t bytes) {
  return absl::ResourceExhaustedError(
      absl::StrFormat("it fell %s of results behind", HumanBytes(bytes)));
}

absl::Status OtherCalls() {
  return absl::FailedPreconditionError("with an empty share it makes other calls than the members");
}

}  // namespace

Writer::Writer(int stripe, int stripes, std::uint64_t most_bytes,
               std::shared_ptr<MemoryBudget> budget)
    : stripe_(stripe), stripes_(stripes), most_bytes_(most_bytes), unsent_(std::move(budget)) {}

void Writer::Add(const Entry& entry, std::span<const std::byte> result) {
  const std::lock_guard lock(mutex_);
  if (!end_.ok()) return;
  if (unsent_.size() > most_bytes_) end_ = TooFarBehind(unsent_.size() * stripes_);
  if (end_.ok()) end_ = unsent_.Append(std::as_bytes(std::span(&entry, 1)));
  if (end_.ok()) end_ = unsent_.Append(StripeOf(result, stripe_, stripes_));
  if (entry.kind == Entry::Kind::kBegin) committed_ = step_ = entry.attempt.step;
  if (entry.kind > Entry::Kind::kResult) committed_ = step_ + 1;
  // Results wait for the end of their attempt, or they would share the link with its reductions.
  if (entry.kind == Entry::Kind::kResult && end_.ok()) return;
  due_ = unsent_.end();
  changed_.notify_one();
}

void Writer::End(absl::Status why) {
  const std::lock_guard lock(mutex_);
  end_.Update(std::move(why));
  changed_.notify_one();
}

void Writer::Send(const TransferPeer& learner, const TransferOptions& options) {
  // An empty frame shows each end that the other is there, however long a step takes.
  const absl::Duration pause = std::min(options.timeout / 4, absl::Milliseconds(250));
  std::vector<std::byte> payload;
  for (bool last = false; !last;) {
    std::unique_lock lock(mutex_);
    const std::uint64_t offset = unsent_.end() - unsent_.size();
    if (end_.ok() && offset == due_) WaitUntil(changed_, lock, MonotonicNow() + pause);
    const std::int64_t committed = committed_;
    const std::string why(end_.message().substr(0, kMaxReasonBytes));
    last = !end_.ok();
    payload.resize(last ? 0 : std::min<std::uint64_t>(due_ - offset, kFrameBytes));
    lock.unlock();

    absl::Status error = unsent_.Read(offset, payload);
    unsent_.DropBefore(offset + payload.size());
    SendFrame frame(learner, last ? kLastFrame : kLogFrame, committed,
                    last ? std::as_bytes(std::span(why)) : std::span(payload));
    if (error.ok()) error = transfer::RunAll({&frame}, "feeding", options, [] {});
    if (!error.ok()) return End(error);
  }
}

class Reader::Stream final : public TransferStream {
 public:
  Stream(Reader& reader, std::size_t index)
      : TransferStream(reader.peers_[index]), reader_(reader), log_(reader.sources_[index].log) {
    TransferStream::Receive(head_);
  }

  const absl::Status& end() const { return end_; }

 private:
  absl::Status Advance() override {
    if (!std::exchange(has_head_, true)) {
      const auto length = LoadLittleEndian<std::uint64_t>(&head_[1]);
      if (length > kFrameBytes) return absl::DataLossError("it sent too long a frame");
      payload_.resize(length);
      TransferStream::Receive(payload_);
      return absl::OkStatus();
    }
    if (head_[0] != std::byte{kLogFrame}) {
      const absl::string_view why(reinterpret_cast<const char*>(payload_.data()), payload_.size());
      return end_ = absl::ResourceExhaustedError(absl::StrFormat(
                 "rank %d stopped feeding it: %s", peer_rank(), Printable(why.substr(0, 512))));
    }
    end_ = log_.Append(payload_);
    if (const std::uint64_t bytes = log_.size() * reader_.peers_.size();
        bytes > reader_.most_bytes_) {
      end_.Update(TooFarBehind(bytes));
    }
    reader_.committed_ = std::max<std::int64_t>(
        reader_.committed_, static_cast<std::int64_t>(std::min<std::uint64_t>(
                                LoadLittleEndian<std::uint64_t>(&head_[9]), kMaxSteps)));
    has_head_ = false;
    TransferStream::Receive(head_);
    return end_;
  }

  Reader& reader_;
  SpillBuffer& log_;
  std::array<std::byte, 17> head_ = {};
  bool has_head_ = false;
  std::vector<std::byte> payload_;
  absl::Status end_;
};

Reader::Reader(std::vector<TransferPeer> sources, const std::shared_ptr<MemoryBudget>& budget)
    : peers_(std::move(sources)) {
  for (std::size_t i = 0; i < peers_.size(); ++i) sources_.emplace_back(budget);
}

void Reader::Receive(const TransferOptions& options) {
  std::deque<Stream> streams;
  std::vector<TransferStream*> open;
  open.reserve(peers_.size());
  for (std::size_t i = 0; i < peers_.size(); ++i) open.push_back(&streams.emplace_back(*this, i));
  const auto wake = [this](const absl::Status& end) {
    const std::lock_guard lock(mutex_);
    ++turns_;
    end_ = end;
    changed_.notify_one();
  };
  absl::Status end = RunAll(std::move(open), "following", options, [&] { wake({}); });
  for (const Stream& stream : streams) {
    if (!stream.end().ok()) end = stream.end();
  }
  wake(end);
  // So that the sources stop too.
  for (const TransferPeer& peer : peers_) peer.connection = {};
}

absl::Status Reader::Parse(Source& source, int stripe) {
  while (!source.is_whole && source.parsed + sizeof(Entry) <= source.log.end()) {
    Entry entry;
    MUSTER_RETURN_IF_ERROR(
        source.log.Read(source.parsed, std::as_writable_bytes(std::span(&entry, 1))));
    source.parsed += sizeof entry;
    const Attempt& attempt = entry.attempt;
    if (entry.kind == Entry::Kind::kBegin && attempt.step >= 0 && attempt.step < kMaxSteps &&
        attempt.active > 0 && attempt.active <= attempt.members) {
      source.step = {attempt};
      source.first = source.first.value_or(attempt);
      source.results.clear();
      usual_bytes_ = std::max(usual_bytes_, entry.bytes);
      source.log.DropBefore(source.parsed);
    } else if (source.step && entry.kind == Entry::Kind::kResult && entry.bytes <= kMaxStateBytes &&
               source.results.size() < kMostResults) {
      source.results.push_back({entry, source.parsed});
      source.parsed += StripeStart(entry.bytes, stripe + 1, sources_.size()) -
                       StripeStart(entry.bytes, stripe, sources_.size());
    } else if (source.step &&
               (entry.kind == Entry::Kind::kApplied || entry.kind == Entry::Kind::kSkipped)) {
      source.step->skipped = entry.kind == Entry::Kind::kSkipped;
      source.is_whole = true;
    } else {
      return absl::DataLossError(
          absl::StrFormat("rank %d sent a malformed log", peers_[stripe].rank));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> Reader::Await(absl::Time deadline, bool (*has)(const Source&)) {
  std::unique_lock lock(mutex_);
  while (true) {
    const std::uint64_t turns = turns_;
    const absl::Status end = end_;
    lock.unlock();
    for (int stripe = 0; Source & source : sources_)
      MUSTER_RETURN_IF_ERROR(Parse(source, stripe++));
    if (std::ranges::all_of(sources_, has)) return true;
    MUSTER_RETURN_IF_ERROR(end);
    if (MonotonicNow() >= deadline) return false;
    lock.lock();
    if (turns == turns_) MUSTER_RETURN_IF_ERROR(WaitInterruptibly(changed_, lock, deadline));
  }
}

absl::StatusOr<std::optional<Attempt>> Reader::AwaitFirstAttempt(absl::Time deadline) {
  MUSTER_ASSIGN_OR_RETURN(const bool has_come,
                          Await(deadline, [](const Source& one) { return one.first.has_value(); }));
  if (!has_come) return std::nullopt;
  for (const Source& source : sources_) {
    if (source.first != sources_[0].first)
      return absl::UnavailableError("its sources began at different steps");
  }
  return sources_[0].first;
}

absl::StatusOr<std::optional<Reader::Step>> Reader::AwaitStep(absl::Time deadline) {
  MUSTER_ASSIGN_OR_RETURN(const bool has_come,
                          Await(deadline, [](const Source& one) { return one.is_whole; }));
  if (!has_come) return std::nullopt;
  const Source& first = sources_[0];
  for (const Source& source : sources_) {
    if (source.step->attempt != first.step->attempt ||
        !std::ranges::equal(source.results, first.results, {}, &Result::entry, &Result::entry)) {
      return absl::UnavailableError("its sources have committed different steps");
    }
  }
  return first.step;
}

absl::Status Reader::AwaitEnd(absl::Time deadline) {
  return Await(deadline, [](const Source& /*one*/) { return false; }).status();
}

absl::Status Reader::Take(std::uint64_t call, std::span<std::byte> result) {
  const std::vector<Result>& results = sources_[0].results;
  if (taken_ == results.size() || results[taken_].entry.call != call ||
      results[taken_].entry.bytes != result.size()) {
    return OtherCalls();
  }
  for (std::size_t stripe = 0; const Source& source : sources_) {
    MUSTER_RETURN_IF_ERROR(source.log.Read(source.results[taken_].offset,
                                           StripeOf(result, stripe++, sources_.size())));
  }
  ++taken_;
  return absl::OkStatus();
}

// The step is whole, so that many bytes have really come.
absl::StatusOr<std::vector<std::byte>> Reader::Take(std::uint64_t call) {
  const std::vector<Result>& results = sources_[0].results;
  std::vector<std::byte> result(taken_ < results.size() ? results[taken_].entry.bytes : 0);
  MUSTER_RETURN_IF_ERROR(Take(call, result));
  return result;
}

void Reader::DropStep() {
  taken_ = 0;
  for (Source& source : sources_) {
    source.log.DropBefore(source.parsed);
    source.step.reset();
    source.is_whole = false;
  }
}

}  // namespace muster::step_log
