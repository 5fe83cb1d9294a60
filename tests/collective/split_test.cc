#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include <gmock/gmock.h>

#include "base/status.h"
#include "muster/communicator.h"
#include "trial.h"
#include "world.h"

namespace muster::test {
namespace {

using testing::ElementsAre;

class SplitTest : public testing::TestWithParam<Links> {};
INSTANTIATE_TEST_SUITE_P(, SplitTest, AllLinks(), LinksName);

absl::StatusOr<std::vector<std::int32_t>> Members(Communicator& part, std::int32_t own) {
  std::vector<std::int32_t> members(part.world_size());
  MUSTER_RETURN_IF_ERROR(part.Allgather(std::array{own}, members));
  return members;
}

TEST_P(SplitTest, GroupsRanksByColorInTheOrderOfKeyAndThenRank) {
  constexpr std::array kColors = {-7, 3, -7, 3, -7, 9};
  constexpr std::array kKeys = {5, 0, -1, 0, 5, 0};
  std::vector<std::vector<std::int32_t>> members(6);
  World world = Connected(6, GetParam());
  EXPECT_ALL_OK(world.Run([&](Communicator& comm) {
    MUSTER_ASSIGN_OR_RETURN(Communicator part,
                            comm.Split(kColors[comm.rank()], kKeys[comm.rank()]));
    MUSTER_ASSIGN_OR_RETURN(members[comm.rank()], Members(part, comm.rank()));
    EXPECT_EQ(members[comm.rank()][part.rank()], comm.rank());
    return SumOnes(comm, 10);
  }));
  EXPECT_THAT(members[0], ElementsAre(2, 0, 4));
  EXPECT_THAT(members[3], ElementsAre(1, 3));
  EXPECT_THAT(members[5], ElementsAre(5));
}

TEST_P(SplitTest, ALargePartMakesEveryCallAndOutlivesItsParent) {
  World world = Connected(12, GetParam());
  EXPECT_ALL_OK(OnThreads(12, [&world](int rank) {
    MUSTER_ASSIGN_OR_RETURN(Communicator part, world.communicator(rank).Split(rank / 10, -rank));
    const int neighbour = part.rank() ^ 1;
    EXPECT_EQ(part.transport_to(neighbour), world.communicator(rank).transport_to(rank ^ 1));
    world.Destroy(rank);
    for (const Operation operation : kOperations) {
      MUSTER_RETURN_IF_ERROR(
          Prepare({.operation = operation, .count = 500, .root = 2}, part.world_size())(part));
    }
    return absl::OkStatus();
  }));
}

TEST_P(SplitTest, RowsAndColumnsRunAtTheSameTime) {
  World world = Connected(6, GetParam());
  EXPECT_ALL_OK(world.Run([](Communicator& comm) {
    MUSTER_ASSIGN_OR_RETURN(Communicator row, comm.Split(comm.rank() / 3));
    MUSTER_ASSIGN_OR_RETURN(Communicator column, comm.Split(comm.rank() % 3));
    const Work work = row.Async([](Communicator& self) { return SumOnes(self, 200'000); });
    MUSTER_RETURN_IF_ERROR(SumOnes(column, 200'000));
    return work.Wait();
  }));
}

TEST_P(SplitTest, APartFailsOnItsOwnAndNamesRanksAsItsParentDoes) {
  World world = Connected(4, GetParam());
  EXPECT_ALL_OK(world.Run([](Communicator& comm) {
    MUSTER_ASSIGN_OR_RETURN(Communicator part, comm.Split(comm.rank() % 2));
    if (comm.rank() == 3) part.Abort(absl::AbortedError("enough"));
    const absl::Status status = part.Barrier();
    EXPECT_EQ(status.ok(), comm.rank() % 2 == 0);
    EXPECT_EQ(BlamedRank(status), comm.rank() == 1 ? std::optional(3) : std::nullopt);
    return comm.Barrier();
  }));
}

}  // namespace
}  // namespace muster::test
