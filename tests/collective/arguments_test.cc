#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include <gmock/gmock.h>

#include "muster/communicator.h"
#include "world.h"

namespace muster::test {
namespace {

using testing::HasSubstr;
using Counts = std::vector<std::size_t>;

class ArgumentsTest : public testing::Test {
 protected:
  // Rank 0 of two is refused at once, and its peer is told why.
  static void ExpectRefusal(const std::function<absl::Status(Communicator&)>& call,
                            const std::string& flaw) {
    World world = Connected(2, Links::kShm);
    EXPECT_THAT(call(world.communicator(0)),
                StatusIs(absl::StatusCode::kInvalidArgument, HasSubstr(flaw)));
    EXPECT_THAT(world.communicator(1).Barrier(),
                StatusIs(absl::StatusCode::kUnavailable, HasSubstr(flaw)));
  }

  std::span<float> Floats(std::size_t begin, std::size_t count) {
    return std::span(floats_).subspan(begin, count);
  }

  std::array<double, 4> doubles_ = {};

 private:
  std::array<float, 32> floats_ = {};
};

#define EXPECT_REFUSAL(call, flaw) \
  ExpectRefusal([&](Communicator& comm) { return comm.call; }, flaw)

TEST_F(ArgumentsTest, AnUnusableArrayIsRefusedWithItsFlaw) {
  char* const odd = reinterpret_cast<char*>(doubles_.data()) + 4;
  EXPECT_REFUSAL(Allreduce({nullptr, 1, DataType::kFloat32}), "the data is null");
  EXPECT_REFUSAL(Allreduce({odd, 1, DataType::kFloat64}), "not aligned");
  EXPECT_REFUSAL(Allreduce({odd, SIZE_MAX, DataType::kFloat32}), "too large");
  EXPECT_REFUSAL(Broadcast({odd, Communicator::kMaxCount + 1, DataType::kUint8}, 0), "too large");
  EXPECT_REFUSAL(Send({odd, 1, static_cast<DataType>(99)}, 1), "the input has an unknown type");
}

TEST_F(ArgumentsTest, AnOperationThatTheTypeLacksIsRefused) {
  EXPECT_REFUSAL(Reduce(std::array<bool, 2>(), 0), "the type must be a number's");
  EXPECT_REFUSAL(Allreduce(doubles_, static_cast<ReduceOp>(5)),
                 "not sum, average, product, min or max");
  EXPECT_REFUSAL(Allreduce(doubles_, {.quantized = true}), "only f32, f16 and bf16");
  EXPECT_REFUSAL(Allreduce(Floats(0, 1), {.op = ReduceOp::kMax, .quantized = true}), "only a sum");
}

TEST_F(ArgumentsTest, ARankThatIsNotThereIsRefused) {
  EXPECT_REFUSAL(Broadcast(doubles_, 2), "the root is 2, and must be a rank from 0 to 1");
  EXPECT_REFUSAL(Reduce(doubles_, -1), "the root is -1");
  EXPECT_REFUSAL(Gather(doubles_, {}, 5), "the root is 5");
  EXPECT_REFUSAL(Scatter({}, doubles_, -2), "the root is -2");
  EXPECT_REFUSAL(Send(doubles_, 2), "the receiver is 2");
  EXPECT_REFUSAL(Receive(doubles_, -1), "the sender is -1");
  EXPECT_REFUSAL(Send(doubles_, 0), "to itself only as it receives from itself");
}

TEST_F(ArgumentsTest, LengthsThatDoNotFitAreRefusedWithTheRightOne) {
  EXPECT_REFUSAL(Allgather(Floats(0, 2), Floats(8, 5)), "output has 5 elements, and must have 4");
  EXPECT_REFUSAL(Gather(Floats(0, 2), Floats(8, 2), 0), "output has 2 elements, and must have 4");
  EXPECT_REFUSAL(Scatter(Floats(0, 3), Floats(8, 2), 0), "input has 3 elements, and must have 4");
  EXPECT_REFUSAL(ReduceScatter(Floats(0, 5), Floats(8, 2)), "has 2 elements, and must have 3");
  EXPECT_REFUSAL(AllToAll(Floats(0, 3), Floats(8, 3)), "which 2 ranks cannot share equally");
  EXPECT_REFUSAL(AllToAll(Floats(0, 4), Floats(8, 2)), "output has 2 elements, and must have 4");
  EXPECT_REFUSAL(SendReceive(Floats(0, 4), 0, Floats(8, 2), 0), "and must have 4");
  EXPECT_REFUSAL(Allgather(Floats(0, 2), doubles_), "the input is f32, but the output is f64");
}

TEST_F(ArgumentsTest, CountsThatDoNotFitAreRefused) {
  EXPECT_REFUSAL(Allgather(Floats(0, 2), Floats(8, 2), Counts{2}), "one for each of 2 ranks");
  EXPECT_REFUSAL(Allgather(Floats(0, 2), Floats(8, 4), Counts{2, 3}), "the sum of its counts");
  EXPECT_REFUSAL(Allgather(Floats(0, 2), Floats(8, 4), Counts{1, 3}), "this rank's count");
  EXPECT_REFUSAL(Allgather(Floats(0, 2), Floats(8, 1), Counts{2, SIZE_MAX}),
                 "negative or too large");
  EXPECT_REFUSAL(AllToAll(Floats(0, 3), Counts{1, 2}, Floats(8, 3), Counts{2, 1}),
                 "for itself differ");
}

TEST_F(ArgumentsTest, ArraysThatOverlapAreRefusedUnlessInThisRanksPart) {
  EXPECT_REFUSAL(Allgather(Floats(2, 2), Floats(0, 4)), "not exactly in this rank's part");
  EXPECT_REFUSAL(ReduceScatter(Floats(0, 4), Floats(3, 2)), "not exactly in this rank's part");
  EXPECT_REFUSAL(AllToAll(Floats(0, 4), Floats(0, 4)), "overlap");
  EXPECT_REFUSAL(SendReceive(Floats(0, 4), 1, Floats(3, 4), 1), "overlap");
}

}  // namespace
}  // namespace muster::test
