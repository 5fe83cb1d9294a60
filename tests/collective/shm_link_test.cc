// Both ends of a ring on one thread, so that the test decides each interleaving.

#include "collective/transport/shm_link.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <random>
#include <vector>

#include <gmock/gmock.h>

namespace muster::test {
namespace {

class ShmLinkTest : public testing::Test {
 protected:
  ShmLinkTest() {
    const std::size_t bytes = ShmSegmentBytes();
    const UniqueFd file = CreateSegmentFile(bytes).value();
    for (const int end : {0, 1}) {
      links_[end] = NewShmLink(MapSegment(file, bytes).value(), end == 0, control_);
    }
  }

  // These two return whether the ring let them.
  bool Send(int end, std::size_t bytes) {
    std::vector<std::byte> payload(bytes, static_cast<std::byte>(++serial_));
    if (links_[end]->Send(Label(), payload) != Io::kDone) return false;
    due_[1 - end].push_back(std::move(payload));
    return true;
  }

  bool Borrow(int end) {
    const std::size_t bytes = due_[end].empty() ? 0 : due_[end].front().size();
    lent_[end] = {.due = Label().WithLength(bytes), .bytes = bytes, .lend = true};
    return links_[end]->Receive(lent_[end]) == Io::kDone;
  }

  // Returns whether the payload was still as it was sent.
  bool Release(int end) {
    const std::vector<std::byte>& due = due_[end].front();
    const bool whole = std::equal(due.begin(), due.end(), lent_[end].payload);
    due_[end].pop_front();
    links_[end]->Release();
    return whole;
  }

  std::size_t InFlightTo(int end) const { return due_[end].size(); }
  Link& link(int end) { return *links_[end]; }

 private:
  static FrameHeader Label() { return {Call(), 0}; }

  ControlChannel control_{UniqueFd()};
  std::array<std::unique_ptr<Link>, 2> links_;
  std::array<std::deque<std::vector<std::byte>>, 2> due_;
  std::array<IncomingFrame, 2> lent_;
  std::uint32_t serial_ = 0;
};

constexpr std::size_t kSlots = 4;
constexpr std::size_t kCounts = 1 << 16;

TEST_F(ShmLinkTest, AnEndKnowsWhetherTheOtherLastWaitedOnAnotherProcessor) {
  EXPECT_FALSE(link(0).RunsApartFrom(0)) << "the other has not said";
  EXPECT_FALSE(link(1).RunsApartFrom(0));
  EXPECT_TRUE(link(1).RunsApartFrom(5));
  EXPECT_TRUE(link(0).RunsApartFrom(0));
  EXPECT_FALSE(link(0).RunsApartFrom(5));
}

TEST_F(ShmLinkTest, NoInterleavingLetsAnEndWriteABufferThatIsInUse) {
  std::mt19937 random(1);
  std::array<bool, 2> holds = {};
  for (std::size_t step = 0; step < 12 * kCounts; ++step) {
    const auto end = static_cast<int>(random() % 2);
    if (random() % 3 == 0) {
      const bool has_room = InFlightTo(1 - end) < kSlots;
      ASSERT_EQ(Send(end, random() % 80), has_room) << step;
    } else if (std::exchange(holds[end], false)) {
      ASSERT_TRUE(Release(end)) << step;
    } else {
      holds[end] = Borrow(end);
      ASSERT_EQ(holds[end], InFlightTo(end) != 0) << step;
    }
  }
}

TEST_F(ShmLinkTest, AFrameThatWaitedWhileTheCountsWrappedFreesNoSlot) {
  ASSERT_TRUE(Send(1, 64));
  ASSERT_TRUE(Send(1, 64));
  for (std::size_t sent = 1; sent <= kCounts; ++sent) {
    ASSERT_TRUE(Send(0, 64));
    if (sent <= kCounts - kSlots) {
      ASSERT_TRUE(Borrow(1) && Release(1));
    }
  }

  while (InFlightTo(0) != 0) {
    ASSERT_TRUE(Borrow(0) && Release(0));
    EXPECT_FALSE(Send(0, 64));
  }
}

}  // namespace
}  // namespace muster::test
