#include "collective/transport/shm_link.h"

#include <array>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <utility>

namespace muster {
namespace {

// Each direction is a ring of slots with one writer and one reader, and no lock. Both ends count
// frames for themselves. What the peer writes is only compared, or picks one of the eight buffers.
constexpr std::uint32_t kSlots = 4;
constexpr std::uint32_t kBuffers = 2 * kSlots;

// Short enough that a ring stays in the cache, and the reader starts soon after the writer.
constexpr std::size_t kStride = std::size_t{64} << 10;

// Processors fetch cache lines in pairs.
constexpr std::size_t kApart = 128;

using Word = std::atomic<std::uint32_t>;
static_assert(Word::is_always_lock_free);

// One cache line holds all of a tiny frame, so that it costs a single transfer between cores.
constexpr std::size_t kTiny = 32;
struct alignas(kApart) SlotHead {
  Word frame;     // The number of the frame in the slot, from one, and its buffer. Written last.
  Word released;  // A copy of the writer's EndState::released, which saves fetching that.
  FrameHeader header;
  std::array<std::byte, kTiny> tiny_payload;
};

constexpr std::uint32_t kWakeOnFrame = 1;
constexpr std::uint32_t kWakeOnRoom = 2;

struct alignas(kApart) ArrayOffer {
  // The call's number plus one, written last. Its complement declines, and zero withdraws.
  std::atomic<std::uint64_t> call;
  FrameHeader label;
  std::uint64_t offset;
  std::uint64_t whole;
};

struct EndState {
  // How many of the other end's frames this one is done with, and the buffer given back for each.
  alignas(kApart) Word released;
  alignas(kApart) Word wake_on;  // Not zero while this end sleeps.
  Word processor;                // Where it last waited, from one. Only a hint.
};

// The half of the segment that one end writes. Its buffers are only the four that it starts with.
struct End {
  struct Slot {
    SlotHead head;
    std::array<std::byte, kLinkCapacity> buffer;
  };

  SlotHead& head(std::uint64_t frame) { return slots[frame % kSlots].head; }

  EndState state;
  ArrayOffer offer;
  std::array<Slot, kSlots> slots;
};

// The buffers that an end may write, in four bits each. The warmest is in the lowest.
class FreeBuffers {
 public:
  explicit FreeBuffers(std::uint32_t first) : bits_(0x3210 + (0x1111 * first)) {}

  bool empty() const { return count_ == 0; }

  std::uint32_t TakeWarmest() {
    --count_;
    return std::exchange(bits_, bits_ >> 4) & 0xf;
  }
  std::uint32_t TakeColdest() {
    const std::uint32_t shift = 4 * --count_;
    return std::exchange(bits_, bits_ & ~(0xfU << shift)) >> shift;
  }
  void AddWarm(std::uint32_t buffer) {
    ++count_;
    bits_ = (bits_ << 4) | buffer;
  }
  void AddCold(std::uint32_t buffer) { bits_ |= buffer << (4 * count_++); }

 private:
  std::uint32_t bits_;
  std::uint32_t count_ = kSlots;
};

// Reading a payload brings its buffer into the reader's cache. So the reader keeps that buffer for
// its own next frame, and gives the writer another. That halves the lines that must move between
// cores. Counts have 16 bits, and buffers' numbers lie above them.
//
// No wake-up is lost: a sleeper sets `wake_on` and then looks at the ring, a writer changes the
// ring and then looks at `wake_on`, and all four accesses are sequentially consistent.
class ShmLink final : public Link {
 public:
  ShmLink(Segment segment, bool first, const ControlChannel& control)
      : segment_(std::move(segment)),
        own_(ends()[first ? 0 : 1]),
        peer_(ends()[first ? 1 : 0]),
        control_(control),
        free_(first ? 0 : kSlots) {
    for (std::uint32_t i = 0; i < kBuffers; ++i) {
      buffers_[i] = ends()[i / kSlots].slots[i % kSlots].buffer.data();
    }
  }

  Transport transport() const override { return Transport::kSharedMemory; }
  std::size_t stride() const override { return kStride; }

  Io Send(const FrameHeader& label, std::span<const std::byte> payload) override {
    if (!HasRoom()) NoteReleased(peer_.state.released.load());
    if (!HasRoom()) return Stuck();
    SlotHead& head = own_.head(++sent_);
    const std::size_t bytes = payload.size();
    const std::uint32_t buffer = bytes <= kTiny ? free_.TakeColdest() : free_.TakeWarmest();
    if (bytes > kTiny) {
      std::memcpy(buffers_[buffer], payload.data(), bytes);
    } else if (bytes != 0) {
      std::memcpy(head.tiny_payload.data(), payload.data(), bytes);
    }
    head.header = label.WithLength(bytes);
    head.released.store(ReleasedWord(), std::memory_order_release);
    head.frame.store(Count(sent_) | (buffer << kBufferShift));
    WakePeer(kWakeOnFrame);
    return Io::kDone;
  }

  Io Receive(IncomingFrame& frame) override {
    const std::uint64_t next = released_ + 1;
    const SlotHead& head = peer_.head(next);
    const std::uint32_t word = head.frame.load();
    if (Count(word) != Count(next)) return Stuck();
    held_ = (word >> kBufferShift) % kBuffers;
    held_is_warm_ = frame.bytes > kTiny;
    frame.payload = held_is_warm_ ? buffers_[held_] : head.tiny_payload.data();
    frame.arrived = head.header;
    if (frame.arrived != frame.due) return Io::kMismatch;
    // A frame may have waited for so long that the count in it has wrapped.
    if (sent_ - sent_when_freed_[next % kSlots] <= kCountMask / 2) {
      NoteReleased(head.released.load(std::memory_order_acquire));
    }
    if (!frame.lend) {
      if (frame.bytes != 0) std::memcpy(frame.destination, frame.payload, frame.bytes);
      frame.payload = frame.destination;
      Release();
    }
    return Io::kDone;
  }

  void Release() override {
    sent_when_freed_[++released_ % kSlots] = sent_;
    std::uint32_t given = held_;
    if (held_is_warm_ && !free_.empty()) {
      given = free_.TakeColdest();
      free_.AddWarm(held_);
    }
    given_ = (given_ & ~(0xfU << ShiftFor(released_))) | (given << ShiftFor(released_));
    own_.state.released.store(ReleasedWord());
    WakePeer(kWakeOnRoom);
  }

  void Watch(bool sending, bool receiving, std::vector<pollfd>& /*fds*/) override {
    own_.state.wake_on.store((sending ? kWakeOnRoom : 0) | (receiving ? kWakeOnFrame : 0));
  }

  void StopWatching() override { own_.state.wake_on.store(0, std::memory_order_relaxed); }

  bool RunsApartFrom(int processor) override {
    const auto here = static_cast<std::uint32_t>(processor + 1);
    if (std::exchange(processor_, here) != here) {
      own_.state.processor.store(here, std::memory_order_relaxed);
    }
    const std::uint32_t there = peer_.state.processor.load(std::memory_order_relaxed);
    return there != 0 && there != here;
  }

  void Offer(const FrameHeader& label, HeapPlace place) override {
    ArrayOffer& offer = own_.offer;
    offer.label = label;
    offer.offset = place.offset;
    offer.whole = place.whole ? 1 : 0;
    offer.call.store(label.number() + 1);
    WakePeer(kWakeOnFrame);
  }

  void Decline(const FrameHeader& label) override {
    own_.offer.call.store(~label.number());
    WakePeer(kWakeOnFrame);
  }

  void WithdrawOffer() override { own_.offer.call.store(0); }

  std::optional<HeapPlace> PeersOffer(const FrameHeader& label) const override {
    const ArrayOffer& offer = peer_.offer;
    if (offer.call.load() != label.number() + 1 || offer.label != label) return std::nullopt;
    return HeapPlace{offer.offset, offer.whole != 0};
  }

  bool PeerDeclines(const FrameHeader& label) const override {
    return peer_.offer.call.load() == ~label.number();
  }

 private:
  static constexpr std::uint32_t kBufferShift = 16;
  static constexpr std::uint32_t kCountMask = (1U << kBufferShift) - 1;

  static std::uint32_t Count(std::uint64_t frames) { return frames & kCountMask; }

  // Where the released word has the buffer that was given back for a frame.
  static std::uint32_t ShiftFor(std::uint64_t frame) {
    return kBufferShift + (4 * (frame % kSlots));
  }
  std::uint32_t ReleasedWord() const { return Count(released_) | given_; }

  End* ends() const { return reinterpret_cast<End*>(segment_.get()); }
  bool HasRoom() const { return sent_ - peer_released_ < kSlots; }
  Io Stuck() const { return control_.ended() ? Io::kClosed : Io::kBlocked; }

  // The counts wrap, so the newer of two is the one nearer to `sent_`.
  void NoteReleased(std::uint32_t word) {
    const std::uint32_t unreleased = Count(sent_ - word);
    while (sent_ - peer_released_ > unreleased) {
      ++peer_released_;
      free_.AddCold((word >> ShiftFor(peer_released_)) % kBuffers);
    }
  }

  void WakePeer(std::uint32_t event) {
    Word& wake_on = peer_.state.wake_on;
    if ((wake_on.load() & event) != 0 && wake_on.exchange(0) != 0) control_.Wake();
  }

  Segment segment_;
  End& own_;
  End& peer_;
  const ControlChannel& control_;
  std::uint64_t sent_ = 0;
  std::uint64_t released_ = 0;
  std::uint64_t peer_released_ = 0;
  std::array<std::uint64_t, kSlots> sent_when_freed_ = {};  // For each of the peer's slots.

  std::array<std::byte*, kBuffers> buffers_ = {};
  FreeBuffers free_;
  std::uint32_t held_ = 0;  // The buffer of the frame that was received last.
  bool held_is_warm_ = false;
  std::uint32_t given_ = 0;
  std::uint32_t processor_ = 0;
};

}  // namespace

std::size_t ShmSegmentBytes() { return 2 * sizeof(End); }

std::unique_ptr<Link> NewShmLink(Segment segment, bool first, const ControlChannel& control) {
  return std::make_unique<ShmLink>(std::move(segment), first, control);
}

}  // namespace muster
