#include "state/transfer/spill_buffer.h"

#include <algorithm>
#include <random>
#include <vector>

#include <gtest/gtest.h>

#include "state/transfer/snapshot.h"

namespace muster {
namespace {

constexpr std::int64_t kChunk = SpillBuffer::kChunkBytes;

std::vector<std::byte> Noise(std::size_t size) {
  std::mt19937 random(size);
  std::vector<std::byte> bytes(size);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random());
  return bytes;
}

class SpillTest : public testing::TestWithParam<std::int64_t> {
 protected:
  std::shared_ptr<MemoryBudget> budget_ = std::make_shared<MemoryBudget>(GetParam());
};

TEST_P(SpillTest, BytesComeBackWhereverTheyLayAndTheBudgetHolds) {
  const std::vector<std::byte> all = Noise((3 * kChunk) + 17);
  {
    SpillBuffer buffer(budget_);
    constexpr std::size_t kPiece = 1'000'003;
    for (std::size_t at = 0; at < all.size(); at += kPiece) {
      ASSERT_TRUE(
          buffer.Append(std::span(all).subspan(at, std::min(kPiece, all.size() - at))).ok());
      EXPECT_GE(*budget_, 0);
    }
    buffer.DropBefore(kChunk + 5);
    std::vector<std::byte> rest(buffer.size());
    ASSERT_TRUE(buffer.Read(kChunk + 5, rest).ok());
    EXPECT_TRUE(std::ranges::equal(rest, std::span(all).subspan(kChunk + 5)));
  }
  EXPECT_EQ(*budget_, GetParam());
}

TEST_P(SpillTest, ASnapshotStaysAsItWasWhileTheProgramChangesItsMemory) {
  const std::vector<std::byte> before = Noise((2 * kChunk) + 1000);
  std::vector<std::byte> memory = before;
  const std::span all(reinterpret_cast<std::uint8_t*>(memory.data()), memory.size());
  const auto image = StateImage::Create(
      {{.name = "count", .array = all.first(10), .changes_in_step = true}, {"w", all.subspan(10)}});
  ASSERT_TRUE(image.ok());
  Snapshot snapshot(*image, budget_);
  snapshot.Expect(0, 1);
  snapshot.CopyAhead(absl::ZeroDuration());
  snapshot.CopyThoseThatChangeInStep();
  std::ranges::fill(std::span(memory).first(10), std::byte{});

  std::vector<std::byte> sent;
  ServedState::Scratch scratch;
  for (std::size_t block = 0; sent.size() < before.size(); ++block) {
    const auto bytes = snapshot.Read(block, scratch);
    ASSERT_TRUE(bytes.ok());
    sent.insert(sent.end(), bytes->begin(), bytes->end());
    snapshot.NoteSent(block);
    if (block != 3) continue;
    snapshot.Detach();
    std::ranges::fill(memory, std::byte{});
  }
  EXPECT_TRUE(sent == before);
}

INSTANTIATE_TEST_SUITE_P(Budgets, SpillTest, testing::Values(0, kChunk, 100 * kChunk));

}  // namespace
}  // namespace muster
