#include "state/checkpoint/resharding.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <numeric>
#include <random>
#include <vector>

#include "state/checkpoint/export.h"
#include "state/checkpoint/folder_fixture.h"
#include "state/checkpoint/reader.h"

namespace muster::test {
namespace {

using absl::StatusCode;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using Numbers = std::vector<std::int64_t>;

// A part of the tensor whose elements count up from zero.
struct Box {
  Numbers whole;
  Numbers offset;
  Numbers shape;
  std::vector<std::int32_t> values;

  void Fill() {
    values = {0};
    for (std::size_t axis = 0; axis < whole.size(); ++axis) {
      std::vector<std::int32_t> longer;
      for (const std::int32_t outer : values) {
        for (std::int64_t i = 0; i < shape[axis]; ++i)
          longer.push_back(static_cast<std::int32_t>((outer * whole[axis]) + offset[axis] + i));
      }
      values = longer;
    }
  }
  StateBuffer buffer() {
    return {.name = "w", .array = values, .shape = shape, .global_shape = whole, .offset = offset};
  }
};

// Each axis is cut at random places, so some parts are empty. Some ranks have the same part.
std::vector<Box> Cut(const Numbers& whole, std::mt19937& random) {
  std::vector<Box> boxes(1 + (random() % 2), Box{whole});
  for (const std::int64_t extent : whole) {
    Numbers cuts = {0, extent};
    for (auto more = random() % (whole.size() > 2 ? 2 : 3); more > 0; --more)
      cuts.push_back(static_cast<std::int64_t>(random() % (extent + 1)));
    std::ranges::sort(cuts);
    std::vector<Box> finer;
    for (const Box& box : boxes) {
      for (std::size_t i = 1; i < cuts.size(); ++i) {
        finer.push_back(box);
        finer.back().offset.push_back(cuts[i - 1]);
        finer.back().shape.push_back(cuts[i] - cuts[i - 1]);
      }
    }
    boxes = finer;
  }
  std::ranges::for_each(boxes, &Box::Fill);
  return boxes;
}

class ReshardingTest : public FolderFixture {
 protected:
  void Write(const std::vector<State>& shards, std::int64_t step = 1) const {
    for (int index = 0; const State& state : shards)
      ASSERT_OK(Open({index++, static_cast<int>(shards.size())}).Write({step, 1}, state, 1));
  }

  absl::Status Read(Shard shard, const State& state, std::int64_t step = 1) const {
    return Open(shard).Read({step, 1}, [&](const State& /*layout*/) { return state; });
  }

  void ExpectAnyCutOpens(const Numbers& whole, std::int64_t step, std::mt19937& random) const {
    std::vector<Box> before = Cut(whole, random);
    std::vector<State> states;
    states.reserve(before.size());
    for (Box& box : before) states.push_back({box.buffer()});
    Write(states, step);
    const std::vector<Box> after = Cut(whole, random);
    for (int index = 0; const Box& wanted : after) {
      Box box = wanted;
      std::ranges::fill(box.values, -1);
      ASSERT_OK(Read({index++, static_cast<int>(after.size())}, {box.buffer()}, step));
      ASSERT_TRUE(box.values == wanted.values)
          << testing::PrintToString(whole) << ", step " << step;
    }
  }

  std::array<std::int32_t, 2> low_ = {1, 2};
  std::array<std::int32_t, 2> high_ = {3, 4};
  std::array<std::int32_t, 4> all_ = {};
  StateBuffer first_ = {.name = "w", .array = low_, .global_shape = {4}, .offset = {0}};
  StateBuffer second_ = {.name = "w", .array = high_, .global_shape = {4}, .offset = {2}};
};

TEST_F(ReshardingTest, AnyCutOfATensorOpensAsAnyOther) {
  std::mt19937 random(11);  // NOLINT(*-random-generator-seed, cert-msc*)
  for (std::int64_t step = 1; step <= 25; ++step) {
    Numbers whole(1 + (random() % 3));
    for (std::int64_t& extent : whole) extent = 1 + static_cast<std::int64_t>(random() % 7);
    ExpectAnyCutOpens(whole, step, random);
  }
  // Its rows run across the ends of chunks.
  ExpectAnyCutOpens({1999, 1501}, 26, random);
}

TEST_F(ReshardingTest, ABufferWithNoGlobalShapeMustBeTheSameInAllShards) {
  Write({{{"count", low_}, first_}, {{"count", low_}, second_}});
  std::array<std::int32_t, 2> count = {};
  ASSERT_OK(Read({}, {{"count", count}, {"w", all_}}));
  EXPECT_THAT(count, ElementsAre(1, 2));
  EXPECT_THAT(all_, ElementsAre(1, 2, 3, 4));

  Write({{{"count", low_}, first_}, {{"count", high_}, second_}}, 2);
  EXPECT_THAT(Read({}, {{"count", count}, {"w", all_}}, 2),
              StatusIs(StatusCode::kFailedPrecondition,
                       AllOf(HasSubstr("2 ranks per replica"), HasSubstr("differ in \"count\""))));
}

TEST_F(ReshardingTest, StatesThatOnlyLookAlikeAreNotSpreadOverMoreRanks) {
  Write({{{"w", low_}}});
  EXPECT_THAT(Read({1, 2}, {{"w", high_}}),
              StatusIs(StatusCode::kFailedPrecondition, HasSubstr("no buffer has a global shape")));
  EXPECT_THAT(high_, ElementsAre(3, 4));
}

TEST_F(ReshardingTest, AProgramThatHasComeToGiveOffsetsOpensItsEarlierCheckpoint) {
  Write({{{"w", low_}}, {{"w", high_}}});
  high_ = {};
  ASSERT_OK(Read({1, 2}, {second_}));
  EXPECT_THAT(high_, ElementsAre(3, 4));
}

TEST_F(ReshardingTest, PartsThatOverlapOrLeaveAGapAreRefused) {
  for (const std::int64_t offset : {0, 1}) {
    second_.offset = {offset};
    Write({{first_}, {second_}}, offset);
    EXPECT_THAT(Read({}, {{"w", all_}}, offset),
                StatusIs(StatusCode::kFailedPrecondition, HasSubstr("overlap or leave a gap")));
  }
}

TEST_F(ReshardingTest, AnExportHasWholeTensorsAndKeepsThoseThatDifferApart) {
  Write({{{"own", low_}, first_}, {{"own", high_}, second_}});
  const std::string file = dir_ / "out/whole.safetensors";
  const auto run = [&](const std::string& only) {
    return UseNewest(Open().path(), [&](StoredCheckpoint& stored) {
      return ExportCheckpoint(stored, file, only).status();
    });
  };
  EXPECT_THAT(run("model"), StatusIs(StatusCode::kInvalidArgument, HasSubstr("no tensor below")));
  ASSERT_OK(run(""));
  const std::string bytes = ReadFile(file);
  EXPECT_THAT(bytes,
              AllOf(HasSubstr(R"("own.shard-1":{"dtype":"I32","shape":[2],"data_offsets":[8)"),
                    HasSubstr(R"("w":{"dtype":"I32","shape":[4],"data_offsets":[16,32])")));
  std::array<std::int32_t, 8> data = {};
  std::memcpy(data.data(), &bytes[bytes.size() - sizeof data], sizeof data);
  EXPECT_THAT(data, ElementsAre(1, 2, 3, 4, 1, 2, 3, 4));
  EXPECT_THAT(run(""), StatusIs(StatusCode::kInvalidArgument, HasSubstr("is there already")));
}

}  // namespace
}  // namespace muster::test
