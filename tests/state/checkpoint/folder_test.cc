#include "state/checkpoint/folder.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <future>
#include <numeric>
#include <string>
#include <vector>

#include "state/checkpoint/folder_fixture.h"
#include "support/status.h"
#include "support/temp_dir.h"

namespace muster::test {
namespace {

namespace fs = std::filesystem;
using absl::StatusCode;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

class CheckpointFolderTest : public FolderFixture {
 protected:
  State state() { return {{"weights", weights_}}; }

  std::array<float, 3> weights_ = {1, 2, 3};
};

TEST_F(CheckpointFolderTest, EveryTypeShapeAndNameComesBack) {
  std::vector<std::uint8_t> bytes((std::size_t{3} << 20U) + 5);
  std::iota(bytes.begin(), bytes.end(), 0);
  State state = {{"long", bytes, {std::ssize(bytes)}}, {"empty", {}, {4, 0}}};
  for (std::size_t type = 0; type < kDataTypes.size(); ++type) {
    state.push_back(
        {std::string(kDataTypes[type].name), {&bytes[8 * type], 6, DataType(type)}, {2, 3}});
  }
  for (const char* name : {"__metadata__", "a \"b\"\\\n", "\xff\xfe", "\\xff\\xfe", "é/.."}) {
    state.push_back({name, {bytes.data(), 1, DataType::kUint8}, {1}});
  }

  ASSERT_OK(Open().Write({7, 9}, state));

  EXPECT_TRUE(ReadAll(Open(), {7, 9}).value() == ContentsOf(state));
}

TEST_F(CheckpointFolderTest, NoChangedOrMissingByteGoesUnnoticed) {
  const CheckpointFolder folder = Open();
  ASSERT_OK(folder.Write({1, 1}, state()));
  for (const char* name : {"manifest.txt", "state.safetensors"}) {
    const std::string path = folder.PathOf({1, 1}) + "/" + name;
    const std::string good = ReadFile(path);
    const auto refused = StatusIs(StatusCode::kDataLoss, HasSubstr(name));
    for (std::size_t i = 0; i < good.size(); ++i) {
      std::string damaged = good;
      damaged[i] = static_cast<char>(damaged[i] ^ 1);
      WriteFile(path, damaged);
      EXPECT_THAT(ReadAll(folder, {1, 1}), refused) << "byte " << i;
      WriteFile(path, good.substr(0, i));
      EXPECT_THAT(ReadAll(folder, {1, 1}), refused) << "length " << i;
    }
    fs::remove(path);
    EXPECT_THAT(ReadAll(folder, {1, 1}), refused);
    WriteFile(path, good);
    EXPECT_OK(ReadAll(folder, {1, 1}));
  }
}

TEST_F(CheckpointFolderTest, KeepsTheLastFewAndNothingOfTheUsersIsTouched) {
  const CheckpointFolder folder = Open();
  ASSERT_OK(folder.Write({1, 1}, state()));
  WriteFile(folder.PathOf({1, 1}) + "/notes.txt", "the best so far");
  WriteFile(dir_ / "new/folder/step-notes", "mine");
  for (const std::int64_t step : {2, 3, 10, 11}) ASSERT_OK(folder.Write({step, 1}, state()));
  EXPECT_THAT(Steps(folder), ElementsAre(11, 10, 1));
  EXPECT_EQ(Entries(), 4);
}

TEST_F(CheckpointFolderTest, ADamagedOneDoesNotCountAmongThoseKept) {
  const CheckpointFolder folder = Open();
  for (const std::int64_t step : {1, 2}) ASSERT_OK(folder.Write({step, 1}, state()));
  WriteFile(folder.PathOf({2, 1}) + "/manifest.txt", "");
  ASSERT_OK(folder.Write({3, 1}, state()));
  EXPECT_OK(ReadAll(folder, {1, 1}));
}

TEST_F(CheckpointFolderTest, WritingOverADamagedOneRepairsIt) {
  const CheckpointFolder folder = Open();
  ASSERT_OK(folder.Write({1, 1}, state()));
  WriteFile(folder.PathOf({1, 1}) + "/state.safetensors", "short");
  ASSERT_OK(folder.Write({1, 1}, state()));
  EXPECT_OK(ReadAll(folder, {1, 1}));
}

TEST_F(CheckpointFolderTest, OnlyOneOfAnotherStateIsDiscarded) {
  const CheckpointFolder folder = Open();
  ASSERT_OK(folder.Write({1, 1}, state()));
  EXPECT_FALSE(folder.DiscardIfOther({1, 1}, state()));
  weights_[2] = 4;
  EXPECT_FALSE(folder.DiscardIfOther({2, 1}, state()));
  EXPECT_THAT(Steps(folder), ElementsAre(1));
  EXPECT_TRUE(folder.DiscardIfOther({1, 1}, state()));
  EXPECT_THAT(Steps(folder), IsEmpty());
}

TEST_F(CheckpointFolderTest, OneThatLacksAShardIsNotListedAndPrunesNothing) {
  const CheckpointFolder first = Open({0, 2}, /*kept=*/1);
  const CheckpointFolder second = Open({1, 2}, /*kept=*/1);
  ASSERT_OK(first.Write({1, 1}, state(), /*attempt=*/5));
  EXPECT_THAT(Steps(first), IsEmpty());
  ASSERT_OK(second.Write({1, 1}, state(), /*attempt=*/5));
  // The same step of two histories makes no whole.
  ASSERT_OK(first.Write({2, 1}, state(), /*attempt=*/6));
  ASSERT_OK(second.Write({2, 2}, state(), /*attempt=*/6));
  EXPECT_THAT(Steps(first), ElementsAre(1));

  for (const CheckpointFolder* each : {&first, &second}) ASSERT_OK(each->Write({3, 2}, state(), 7));
  EXPECT_THAT(Steps(second), ElementsAre(3));
  EXPECT_EQ(Entries(), 1);
}

TEST_F(CheckpointFolderTest, SeveralWritersOfTheSameStepsAllSucceed) {
  std::vector<std::future<absl::Status>> writers;
  writers.reserve(4);
  for (int writer = 0; writer < 4; ++writer) {
    writers.push_back(
        std::async(std::launch::async, [&] { return Open().Write({5, 1}, state()); }));
  }
  for (auto& writer : writers) EXPECT_OK(writer.get());
  EXPECT_OK(ReadAll(Open(), {5, 1}));
  EXPECT_EQ(Entries(), 1);
}

TEST_F(CheckpointFolderTest, APathThatIsNoFolderIsRefusedByName) {
  WriteFile(dir_ / "file", "");
  EXPECT_THAT(
      CheckpointFolder::Open(dir_ / "file", {}, 1),
      StatusIs(StatusCode::kInvalidArgument, AllOf(HasSubstr("/file"), HasSubstr("no use"))));
  EXPECT_THAT(CheckpointFolder::Open("", {}, 1),
              StatusIs(StatusCode::kInvalidArgument, HasSubstr("the path is empty")));
  EXPECT_THAT(CheckpointFolder::Open(dir_.path(), {}, 0),
              StatusIs(StatusCode::kInvalidArgument, HasSubstr("must be kept")));
}

// Its files must never change: users have checkpoints like it. It has two writers, a file of an
// earlier checkpoint's, and the name that it gets where directories cannot be renamed.
TEST_F(CheckpointFolderTest, OneOfFormat2Opens) {
  const CheckpointFolder folder = Open();
  fs::copy("tests/state/checkpoint/checkpoints/format-2", folder.path(),
           fs::copy_options::recursive);
  std::vector<std::int64_t> base(40);
  std::iota(base.begin(), base.end(), 0);
  std::array<std::int64_t, 3> head = {4, 5, 6};
  std::array<float, 1> rate = {0.25};
  EXPECT_EQ(ReadAll(folder, {2, 0x51d7}).value(),
            ContentsOf({{"base", base, {5, 8}}, {"head", head}, {"rate", rate}}));
}

}  // namespace
}  // namespace muster::test
