// A coordination machine that is made again from what another has recorded.

#include <string>
#include <vector>

#include <gmock/gmock.h>

#include "protocol/store/store_machine.h"
#include "rpc/codec/record_codec.h"
#include "support/status.h"

namespace muster::coordination {
namespace {

class RestoreTest : public testing::TestWithParam<bool> {
 protected:
  RestoreTest() {
    for (const int node : {0, 1}) Call(node, Register{2, absl::Hours(1), false});
  }

  std::vector<Reply> Call(int node, const Request& request, std::uint64_t ticket = 0) {
    const Outbox outbox = machine_.Call(absl::UnixEpoch(), CallId{++calls_},
                                        {node, Incarnation(node + 1)}, request, {ticket, ticket});
    records_.push_back(outbox.record);
    std::vector<Reply> replies;
    replies.reserve(outbox.replies.size());
    for (const auto& [call, reply] : outbox.replies) replies.push_back(reply);
    return replies;
  }

  void Restart() {
    if (GetParam()) records_ = machine_.Snapshot();
    machine_ = CoordinationMachine::Create({}).value();
    for (const Record& record : records_) {
      machine_.Restore(absl::UnixEpoch(), ParseRecord(SerializeRecord(record)).value());
    }
  }

 private:
  CoordinationMachine machine_ = CoordinationMachine::Create({}).value();
  std::vector<Record> records_;
  std::uint64_t calls_ = 0;
};

TEST_P(RestoreTest, AWriteThatIsSentAgainCountsOnce) {
  EXPECT_EQ(Call(0, Add{"key", 5}, 1).at(0).number, 5);
  Restart();
  EXPECT_EQ(Call(0, Add{"key", 5}, 1).at(0).number, 5);
  EXPECT_EQ(Call(0, Add{"key", 5}, 2).at(0).number, 10);
}

TEST_P(RestoreTest, ANodeThatLostTheAnswerToLiveNodesGetsItWithoutTheOthers) {
  EXPECT_EQ(Call(0, LiveNodes{}, 1).size(), 0);
  EXPECT_EQ(Call(1, LiveNodes{}, 1).size(), 2);
  Restart();
  const std::vector<NodeInfo> live = *Call(1, LiveNodes{}, 1).at(0).nodes;
  ASSERT_EQ(live.size(), 2);
  EXPECT_EQ(std::pair(live[1].node, live[1].incarnation), std::pair(1, Incarnation{2}));
  EXPECT_EQ(Call(1, LiveNodes{}, 2).size(), 0);
}

TEST_P(RestoreTest, ANodeThatLostTheAnswerToABarrierIsNotTakenForARestartedOne) {
  const auto round = [](int counter) { return Barrier{"b", counter, absl::Hours(1), {}, true}; };
  for (const int counter : {0, 1}) {
    for (const int node : {0, 1}) Call(node, round(counter));
    Restart();
    EXPECT_OK(Call(1, round(counter)).at(0).status);
  }
}

INSTANTIATE_TEST_SUITE_P(FromChangesAndFromASnapshot, RestoreTest, testing::Bool());

}  // namespace
}  // namespace muster::coordination
