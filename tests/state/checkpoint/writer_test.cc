// Large states: shared among writers, in part unchanged, and written while the program runs.

#include "state/checkpoint/writer.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <future>
#include <vector>

#include "state/checkpoint/folder_fixture.h"
#include "state/checkpoint/part_writer.h"

namespace muster::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::IsEmpty;

constexpr std::size_t kMiB = std::size_t{1} << 20U;

class CheckpointWriterTest : public FolderFixture {
 protected:
  CheckpointWriterTest() {
    for (std::size_t at = 0; at < base_.size(); at += 4099) base_[at] = at % 251;
  }

  State state() { return {{"base", base_}, {"count", count_}, {"head", head_}, {"none", {}}}; }
  void Train() { std::memset(head_.data(), static_cast<int>(++count_[0]), head_.size()); }
  void ExpectStored(std::int64_t step) {
    EXPECT_TRUE(ReadAll(Open(), {step, 1}).value() == ContentsOf(state()));
  }

  // Gives the bytes that each has written.
  std::vector<std::uint64_t> WriteShared(std::int64_t step, int writers) {
    std::vector<std::future<std::uint64_t>> writes;
    writes.reserve(writers);
    for (int index = 0; index < writers; ++index) {
      writes.push_back(std::async(std::launch::async, [=, this] {
        return WritePart(Open(), {{step, 1}, {}, {index, writers}, 9}, state()).value();
      }));
    }
    std::vector<std::uint64_t> bytes;
    bytes.reserve(writers);
    for (auto& write : writes) bytes.push_back(write.get());
    return bytes;
  }

  std::vector<std::uint8_t> base_ = std::vector<std::uint8_t>(kLargeState - (16 * kMiB));
  std::vector<std::uint8_t> head_ = std::vector<std::uint8_t>(16 * kMiB);
  std::array<std::int64_t, 1> count_ = {};
};

TEST_F(CheckpointWriterTest, FourWritersWriteAQuarterEachOfWhatHasChanged) {
  const auto about = [](std::uint64_t bytes) {
    return testing::Each(testing::AllOf(testing::Ge(bytes), testing::Le(bytes + 8)));
  };
  EXPECT_THAT(WriteShared(1, 4), about(16 * kMiB));
  ExpectStored(1);
  Train();
  EXPECT_THAT(WriteShared(2, 4), about(4 * kMiB));
  Train();
  EXPECT_THAT(WriteShared(3, 2), about(8 * kMiB));
  ExpectStored(3);
  EXPECT_THAT(Steps(Open()), ElementsAre(3, 2));
  EXPECT_EQ(Entries(), 2);
}

TEST_F(CheckpointWriterTest, OneThatReusesFilesOpensByItselfAndHasNoFileOfTheUsualName) {
  WriteShared(1, 1);
  EXPECT_TRUE(fs::exists(Open().PathOf({1, 1}) + "/state.safetensors"));
  Train();
  EXPECT_THAT(WriteShared(2, 1), ElementsAre(head_.size() + 8));
  fs::remove_all(Open().PathOf({1, 1}));
  ExpectStored(2);
  EXPECT_FALSE(fs::exists(Open().PathOf({2, 1}) + "/state.safetensors"));
}

TEST_F(CheckpointWriterTest, AFileThatIsKnownToBeDamagedIsNotReused) {
  const CheckpointFolder folder = Open();
  WriteShared(1, 1);
  std::fstream(folder.PathOf({1, 1}) + "/state.safetensors").seekp(kMiB).put('!');
  EXPECT_THAT(ReadAll(folder, {1, 1}), StatusIs(absl::StatusCode::kDataLoss, testing::_));
  ASSERT_OK(folder.Write({2, 1}, state()));
  ExpectStored(2);
}

TEST_F(CheckpointWriterTest, WritersWhoseStatesDifferAnywhereMakeNoCheckpoint) {
  ASSERT_OK(WritePart(Open(), {{1, 1}, {}, {0, 2}, 9}, state()));
  base_[0] ^= 1;  // In the first writer's share.
  ASSERT_OK(WritePart(Open(), {{1, 1}, {}, {1, 2}, 9}, state()));
  EXPECT_EQ(Open().Find({1, 1}), CheckpointFolder::Presence::kAbsent);

  WriteShared(2, 1);
  EXPECT_EQ(Entries(), 1);
}

TEST_F(CheckpointWriterTest, ItStoresTheStateAsItWasAtTheStart) {
  State early = state();
  early[1].changes_in_step = true;
  const Contents before = ContentsOf(early);
  CheckpointWriter writer(Open());
  writer.Start({{1, 1}}, StateImage::Create(early).value(), absl::Milliseconds(20));
  ++count_[0];
  writer.Detach();
  EXPECT_FALSE(writer.reads_state());
  Train();
  EXPECT_OK(writer.Wait());
  EXPECT_TRUE(ReadAll(Open(), {1, 1}).value() == before);
}

TEST_F(CheckpointWriterTest, AStateThatChangesUnannouncedIsNeverStored) {
  using Phase = CheckpointFolder::Phase;
  for (const Phase when : {Phase::kHashing, Phase::kWriting}) {
    Snapshot snapshot(StateImage::Create(state()).value(), nullptr);
    ASSERT_OK(snapshot.Sample());
    const auto written = Open().Write({{1, 1}}, snapshot, [&](Phase phase) {
      if (phase == when) ++head_[when == Phase::kHashing ? 0 : 12345];
    });
    EXPECT_TRUE(IsStateChanged(written.status())) << written.status();
    EXPECT_THAT(Steps(Open()), IsEmpty());
    EXPECT_EQ(Entries(), 0);
  }
}

}  // namespace
}  // namespace muster::test
