#include "collective/shm_link.h"

#include <array>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <utility>

namespace muster {
namespace {

// Each direction is a ring of slots with one writer and one reader, and no lock. Both ends count
// frames for themselves and derive every address from their own counts: what the peer writes is
// only compared.
constexpr std::uint32_t kSlots = 4;

// Short enough that a ring stays in the cache, and the reader starts soon after the writer.
constexpr std::size_t kStride = std::size_t{64} << 10;

// Processors fetch cache lines in pairs.
constexpr std::size_t kApart = 128;

using Word = std::atomic<std::uint32_t>;
static_assert(Word::is_always_lock_free);

// One cache line holds all of a tiny frame, so that it costs a single transfer between cores.
struct alignas(kApart) SlotHead {
  Word frame;     // The number of the frame in the slot, from one. Written last.
  Word released;  // A copy of the writer's EndState::released, which saves fetching that.
  FrameHeader header;
  std::array<std::byte, 32> tiny_payload;
};

constexpr std::uint32_t kWakeOnFrame = 1;
constexpr std::uint32_t kWakeOnRoom = 2;

struct EndState {
  alignas(kApart) Word released;  // How many of the other end's frames this one is done with.
  alignas(kApart) Word wake_on;   // Not zero while this end sleeps.
};

// An EndState, followed by the slots that this end writes.
class End {
 public:
  static std::size_t Bytes(std::size_t capacity) {
    return sizeof(EndState) + (kSlots * (sizeof(SlotHead) + capacity));
  }

  End(std::byte* memory, std::size_t capacity)
      : memory_(memory), stride_(sizeof(SlotHead) + capacity) {}

  EndState& state() const { return *reinterpret_cast<EndState*>(memory_); }
  SlotHead& head(std::uint32_t frame) const { return *reinterpret_cast<SlotHead*>(Slot(frame)); }
  std::byte* payload(std::uint32_t frame, std::size_t bytes) const {
    auto& tiny = head(frame).tiny_payload;
    return bytes <= tiny.size() ? tiny.data() : Slot(frame) + sizeof(SlotHead);
  }

 private:
  std::byte* Slot(std::uint32_t frame) const {
    return memory_ + sizeof(EndState) + ((frame % kSlots) * stride_);
  }

  std::byte* memory_;
  std::size_t stride_;
};

// No wake-up is lost: a sleeper sets `wake_on` and then looks at the ring, a writer changes the
// ring and then looks at `wake_on`, and all four accesses are sequentially consistent.
class ShmLink final : public Link {
 public:
  ShmLink(Segment segment, std::size_t capacity, bool first, const ControlChannel& control)
      : segment_(std::move(segment)),
        own_(segment_.get() + (first ? 0 : End::Bytes(capacity)), capacity),
        peer_(segment_.get() + (first ? End::Bytes(capacity) : 0), capacity),
        control_(control) {}

  Transport transport() const override { return Transport::kSharedMemory; }
  std::size_t stride() const override { return kStride; }

  Io Send(const OutgoingFrame& frame) override {
    if (!HasRoom()) NoteReleased(peer_.state().released.load());
    if (!HasRoom()) return Stuck();
    ++sent_;
    if (const std::size_t bytes = frame.payload.size(); bytes != 0) {
      std::memcpy(own_.payload(sent_, bytes), frame.payload.data(), bytes);
    }
    SlotHead& head = own_.head(sent_);
    head.header = frame.header;
    head.released.store(released_, std::memory_order_release);
    head.frame.store(sent_);
    WakePeer(kWakeOnFrame);
    return Io::kDone;
  }

  Io Receive(IncomingFrame& frame) override {
    const std::uint32_t next = released_ + 1;
    const SlotHead& head = peer_.head(next);
    if (head.frame.load() != next) return Stuck();
    frame.arrived = head.header;
    if (frame.arrived != frame.due) return Io::kMismatch;
    NoteReleased(head.released.load(std::memory_order_acquire));
    frame.payload = peer_.payload(next, frame.bytes);
    if (!frame.lend) {
      if (frame.bytes != 0) std::memcpy(frame.destination, frame.payload, frame.bytes);
      frame.payload = frame.destination;
      Release();
    }
    return Io::kDone;
  }

  void Release() override {
    own_.state().released.store(++released_);
    WakePeer(kWakeOnRoom);
  }

  void Watch(bool sending, bool receiving, std::vector<pollfd>& /*fds*/) override {
    own_.state().wake_on.store((sending ? kWakeOnRoom : 0) | (receiving ? kWakeOnFrame : 0));
  }

  void StopWatching() override { own_.state().wake_on.store(0, std::memory_order_relaxed); }

 private:
  bool HasRoom() const { return sent_ - peer_released_ < kSlots; }
  Io Stuck() const { return control_.ended() ? Io::kClosed : Io::kBlocked; }

  // The counts wrap, so the newer of two is the one nearer to `sent_`.
  void NoteReleased(std::uint32_t count) {
    if (sent_ - count < sent_ - peer_released_) peer_released_ = count;
  }

  void WakePeer(std::uint32_t event) {
    Word& wake_on = peer_.state().wake_on;
    if ((wake_on.load() & event) != 0 && wake_on.exchange(0) != 0) control_.Wake();
  }

  Segment segment_;
  End own_;
  End peer_;
  const ControlChannel& control_;
  std::uint32_t sent_ = 0;
  std::uint32_t released_ = 0;
  std::uint32_t peer_released_ = 0;
};

}  // namespace

std::size_t ShmSegmentBytes(std::size_t capacity) { return 2 * End::Bytes(capacity); }

std::unique_ptr<Link> NewShmLink(Segment segment, std::size_t capacity, bool first,
                                 const ControlChannel& control) {
  return std::make_unique<ShmLink>(std::move(segment), capacity, first, control);
}

}  // namespace muster
