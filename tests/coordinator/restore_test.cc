// A coordination machine that is made again from what another has recorded.

#include <string>
#include <vector>

#include <gmock/gmock.h>

#include "protocol/store/store_machine.h"
#include "rpc/codec/record_codec.h"
#include "support/status.h"

namespace muster::store {
namespace {

class RestoreTest : public testing::TestWithParam<bool> {
 protected:
  RestoreTest() {
    for (const int rank : {0, 1}) Call(rank, Register{2, absl::Hours(1), false});
  }

  std::vector<Reply> Call(int rank, const Request& request, std::uint64_t request_id = 0) {
    const Outbox outbox =
        machine_.Call(absl::UnixEpoch(), CallId{++calls_}, {rank, Incarnation(rank + 1)}, request,
                      {request_id, request_id});
    records_.push_back(outbox.record);
    std::vector<Reply> replies;
    replies.reserve(outbox.replies.size());
    for (const auto& [call, reply] : outbox.replies) replies.push_back(reply);
    return replies;
  }

  void Restart() {
    if (GetParam()) records_ = machine_.Snapshot();
    machine_ = StoreMachine::Create({}).value();
    for (const Record& record : records_) {
      machine_.Restore(absl::UnixEpoch(), ParseRecord(SerializeRecord(record)).value());
    }
  }

 private:
  StoreMachine machine_ = StoreMachine::Create({}).value();
  std::vector<Record> records_;
  std::uint64_t calls_ = 0;
};

TEST_P(RestoreTest, AWriteThatIsSentAgainCountsOnce) {
  EXPECT_EQ(Call(0, Add{"key", 5}, 1).at(0).number, 5);
  Restart();
  EXPECT_EQ(Call(0, Add{"key", 5}, 1).at(0).number, 5);
  EXPECT_EQ(Call(0, Add{"key", 5}, 2).at(0).number, 10);
}

TEST_P(RestoreTest, ARankThatLostTheAnswerToLiveRanksGetsItWithoutTheOthers) {
  EXPECT_EQ(Call(0, LiveRanks{}, 1).size(), 0);
  EXPECT_EQ(Call(1, LiveRanks{}, 1).size(), 2);
  Restart();
  const std::vector<RankInfo> live = *Call(1, LiveRanks{}, 1).at(0).ranks;
  ASSERT_EQ(live.size(), 2);
  EXPECT_EQ(std::pair(live[1].rank, live[1].incarnation), std::pair(1, Incarnation{2}));
  EXPECT_EQ(Call(1, LiveRanks{}, 2).size(), 0);
}

TEST_P(RestoreTest, ARankThatLostTheAnswerToABarrierIsNotTakenForARestartedOne) {
  const auto round = [](int counter) { return Barrier{"b", counter, absl::Hours(1), {}, true}; };
  for (const int counter : {0, 1}) {
    for (const int rank : {0, 1}) Call(rank, round(counter));
    Restart();
    EXPECT_OK(Call(1, round(counter)).at(0).status);
  }
}

INSTANTIATE_TEST_SUITE_P(FromChangesAndFromASnapshot, RestoreTest, testing::Bool());

}  // namespace
}  // namespace muster::store
