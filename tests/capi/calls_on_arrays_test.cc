#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <future>
#include <numeric>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include <gmock/gmock.h>

#include "helpers.h"
#include "muster.h"

namespace {

using testing::ElementsAre;
using testing::ElementsAreArray;
using testing::HasSubstr;
using Numbers = std::vector<std::int32_t>;

constexpr int kRanks = 3;

void OnEachRank(const std::function<void(int)>& body) {
  std::array<std::jthread, kRanks> threads;
  for (int rank = 0; rank < kRanks; ++rank) threads[rank] = std::jthread(body, rank);
}

muster_call_record LastCall(const muster_communicator* communicator) {
  muster_list* list = nullptr;
  muster_call_record record = {};
  EXPECT_EQ(muster_communicator_recent_calls(communicator, &list), MUSTER_OK);
  std::memcpy(&record, Take(list).back().data(), sizeof record);
  return record;
}

TEST(SharedMemoryTest, IsZerosAndCanBeFreedOnce) {
  void* memory = nullptr;
  ASSERT_EQ(muster_shared_allocate(8, &memory), MUSTER_OK);
  EXPECT_EQ(*static_cast<std::int64_t*>(memory), 0);
  EXPECT_EQ(muster_shared_free(memory), MUSTER_OK);
  EXPECT_EQ(muster_shared_free(memory), MUSTER_INVALID_ARGUMENT);
  EXPECT_EQ(muster_shared_allocate(SIZE_MAX, &memory), MUSTER_RESOURCE_EXHAUSTED);
  EXPECT_EQ(memory, nullptr);
  EXPECT_EQ(muster_shared_free(memory), MUSTER_OK);
}

class WorldTest : public testing::Test {
 protected:
  void SetUp() override {
    std::array<muster_listener*, kRanks> listeners = {};
    std::array<const char*, kRanks> addresses = {};
    for (int rank = 0; rank < kRanks; ++rank) {
      ASSERT_EQ(muster_listener_bind("127.0.0.1", 0, nullptr, 0, &listeners[rank]), MUSTER_OK);
      addresses[rank] = muster_listener_address(listeners[rank]);
    }
    OnEachRank([&](int rank) {
      muster_communicator_options options;
      muster_communicator_options_init(&options, sizeof options);
      options.rank = rank;
      options.addresses = addresses.data();
      options.world_size = kRanks;
      options.transport = MUSTER_TRANSPORT_TCP;
      options.connections = 2;
      options.algorithm = MUSTER_ALGORITHM_RING;
      ASSERT_EQ(muster_communicator_connect(listeners[rank], &options, &ranks_[rank]), MUSTER_OK);
    });
    for (muster_listener* listener : listeners) muster_listener_free(listener);
  }

  void TearDown() override {
    muster_set_interrupt_check(nullptr);
    for (muster_communicator* own : ranks_) muster_communicator_free(own);
    muster_work_free(work_);
  }

  // No peer sends what it waits for.
  void StartReceive() {
    ASSERT_EQ(muster_communicator_receive(ranks_[0], &received_, 1, MUSTER_INT32, 1, &work_),
              MUSTER_OK);
  }

  std::array<muster_communicator*, kRanks> ranks_ = {};
  muster_work* work_ = nullptr;
  std::int32_t received_ = 0;
};

// The parameter is whether the calls are made in the background.
class CallTest : public WorldTest, public testing::WithParamInterface<bool> {
 protected:
  template <typename Function, typename... Arguments>
  muster_code Call(Function function, int rank, Arguments... arguments) {
    if (!GetParam()) return function(ranks_[rank], arguments..., nullptr);
    muster_work* work = nullptr;
    muster_code code = function(ranks_[rank], arguments..., &work);
    if (code == MUSTER_OK) code = muster_work_wait(work);
    muster_work_free(work);
    return code;
  }

  // The output of a call on two arrays of int32, whose input is 10 * rank + 1 and so on.
  template <typename Function, typename... Arguments>
  Numbers Output(Function function, int rank, std::size_t inputs, std::size_t outputs,
                 Arguments... arguments) {
    Numbers input(inputs);
    Numbers output(outputs);
    std::iota(input.begin(), input.end(), (10 * rank) + 1);
    EXPECT_EQ(Call(function, rank, input.data(), inputs, output.data(), outputs, MUSTER_INT32,
                   arguments...),
              MUSTER_OK)
        << muster_error_message();
    return output;
  }

  template <typename T>
  std::vector<T> Reduced(int rank, std::vector<T> values, int type, int op, unsigned flags = 0) {
    EXPECT_EQ(Call(muster_communicator_allreduce_with, rank, values.data(), values.size(), type, op,
                   flags),
              MUSTER_OK);
    return values;
  }
};

INSTANTIATE_TEST_SUITE_P(InTheBackground, CallTest, testing::Bool());

TEST_P(CallTest, EachOperationReduces) {
  OnEachRank([&](int rank) {
    const std::vector<std::int8_t> own = {static_cast<std::int8_t>(-2 - rank)};
    for (const auto& [op, result] : {std::pair(MUSTER_SUM, -9),
                                     {MUSTER_MAX, -2},
                                     {MUSTER_MIN, -4},
                                     {MUSTER_PRODUCT, -24},
                                     {MUSTER_AVERAGE, -3}}) {
      EXPECT_THAT(Reduced(rank, own, MUSTER_INT8, op), ElementsAre(result));
    }
    std::int32_t value = rank + 2;
    EXPECT_EQ(Call(muster_communicator_reduce, rank, &value, 1, MUSTER_INT32, MUSTER_PRODUCT, 1),
              MUSTER_OK);
    EXPECT_EQ(value, rank == 1 ? 24 : rank + 2);

    std::size_t begin = 0;
    std::size_t end = 0;
    ASSERT_EQ(muster_chunk_of(4, kRanks, rank, &begin, &end), MUSTER_OK);
    const std::array<Numbers, kRanks> chunks = {{{33, 36}, {39}, {42}}};
    EXPECT_EQ(Output(muster_communicator_reduce_scatter, rank, 4, end - begin, MUSTER_SUM),
              chunks[rank]);
  });
}

TEST_P(CallTest, FloatsAreFoldedInTheFixedOrderAndRoundedOnce) {
  OnEachRank([&](int rank) {
    // Only the last chunk adds the two large values first.
    const std::vector<float> own(3, std::array{1e8F, 1.0F, -1e8F}[rank]);
    EXPECT_THAT(Reduced(rank, own, MUSTER_FLOAT32, MUSTER_SUM), ElementsAre(0, 0, 1));
    EXPECT_EQ(LastCall(ranks_[rank]).algorithm, MUSTER_ALGORITHM_RING);
    // 256 + 1 + 1, where 257 would be rounded to 256.
    const std::vector<std::uint16_t> bits(1, rank == 0 ? 0x4380 : 0x3f80);
    EXPECT_THAT(Reduced(rank, bits, MUSTER_BFLOAT16, MUSTER_SUM), ElementsAre(0x4381));
  });
}

TEST_P(CallTest, FlagsChooseTheOrderAndQuantization) {
  OnEachRank([&](int rank) {
    for (const auto& [flag, name] :
         {std::pair(MUSTER_FAST_ORDER, "any order"), {MUSTER_QUANTIZED, "quantized"}}) {
      EXPECT_NEAR(Reduced<float>(rank, {1}, MUSTER_FLOAT32, MUSTER_SUM, flag)[0], 3, 0.1);
      EXPECT_THAT(LastCall(ranks_[rank]).call, HasSubstr(name));
    }
  });
}

TEST_P(CallTest, PartsMoveToWhereTheyBelong) {
  OnEachRank([&](int rank) {
    const std::array<std::size_t, kRanks> rising = {0, 1, 2};
    const std::vector<std::size_t> equal(kRanks, rank);
    EXPECT_THAT(Output(muster_communicator_allgather, rank, 1, 3, nullptr), ElementsAre(1, 11, 21));
    EXPECT_THAT(Output(muster_communicator_allgather, rank, rank, 3, rising.data()),
                ElementsAre(11, 21, 22));
    EXPECT_EQ(Output(muster_communicator_gather, rank, 1, rank == 1 ? 3 : 0, 1),
              rank == 1 ? Numbers({1, 11, 21}) : Numbers());
    EXPECT_THAT(Output(muster_communicator_scatter, rank, rank == 2 ? 3 : 0, 1, 2),
                ElementsAre(21 + rank));
    EXPECT_THAT(Output(muster_communicator_all_to_all, rank, 3, 3, nullptr, nullptr),
                ElementsAre(1 + rank, 11 + rank, 21 + rank));
    const std::array<Numbers, kRanks> uneven = {{{}, {1, 11, 21}, {2, 3, 12, 13, 22, 23}}};
    EXPECT_THAT(Output(muster_communicator_all_to_all, rank, 3, uneven[rank].size(), rising.data(),
                       equal.data()),
                ElementsAreArray(uneven[rank]));
    bool flag = rank == 2;
    EXPECT_EQ(Call(muster_communicator_broadcast, rank, &flag, 1, MUSTER_BOOL, 2), MUSTER_OK);
    EXPECT_TRUE(flag);
  });
}

TEST_P(CallTest, MessagesReachTheirRank) {
  OnEachRank([&](int rank) {
    std::int32_t value = -1;
    const int before = (rank + 2) % kRanks;
    EXPECT_EQ(Call(muster_communicator_send_receive, rank, &rank, 1, MUSTER_INT32,
                   (rank + 1) % kRanks, &value, 1, MUSTER_INT32, before),
              MUSTER_OK);
    EXPECT_EQ(value, before);
    if (rank == 1) return;
    EXPECT_EQ(rank == 0 ? Call(muster_communicator_send, rank, &value, 1, MUSTER_INT32, 2)
                        : Call(muster_communicator_receive, rank, &value, 1, MUSTER_INT32, 0),
              MUSTER_OK);
    EXPECT_EQ(value, 2);
  });
}

TEST_P(CallTest, ARefusedArgumentHarmsNothingAndRanksThatAreOutOfStepFail) {
  OnEachRank([&](int rank) {
    std::size_t value = 0;
    EXPECT_FAILS(Call(muster_communicator_send, rank, nullptr, 1, MUSTER_INT8, 0),
                 MUSTER_INVALID_ARGUMENT, "input is NULL");
    EXPECT_FAILS(Call(muster_communicator_allreduce_with, rank, &value, 1, MUSTER_INT8, 0, 4),
                 MUSTER_INVALID_ARGUMENT, "flags cannot be 4");
    EXPECT_FAILS(muster_chunk_of(1, 0, 0, &value, &value), MUSTER_INVALID_ARGUMENT, "rank");
    EXPECT_NE(Call(muster_communicator_broadcast, rank, &value, 1, MUSTER_UINT64, rank), MUSTER_OK);
    EXPECT_THAT(muster_error_message(), HasSubstr("out of step"));
  });
}

TEST_F(WorldTest, ASplitOrdersItsRanksByKey) {
  OnEachRank([&](int rank) {
    muster_communicator* part = nullptr;
    muster_list* parts = nullptr;
    ASSERT_EQ(muster_communicator_split(ranks_[rank], rank % 2, -rank, &part), MUSTER_OK);
    ASSERT_EQ(muster_communicator_allgather_bytes(part, "xx", rank, &parts), MUSTER_OK);
    using Texts = std::vector<std::string>;
    EXPECT_EQ(Take(parts), rank == 1 ? Texts({"x"}) : Texts({std::string("xx"), ""}));
    muster_communicator_free(part);
  });
}

TEST_F(WorldTest, WorkGoesOnAfterATimeoutOrAnInterruptAndInSpiteOfAFork) {
  StartReceive();
  int done = 1;
  EXPECT_EQ(muster_work_wait_for(work_, 0.01, &done), MUSTER_OK);
  EXPECT_EQ(done + muster_work_done(work_), 0);
  muster_set_interrupt_check([] { return 1; });
  EXPECT_EQ(muster_work_wait_for(work_, INFINITY, &done), MUSTER_INTERRUPTED);
  muster_set_interrupt_check(nullptr);

  const pid_t child = fork();
  if (child == 0) {
    const muster_code code = muster_work_wait(work_);
    muster_work_free(work_);
    _exit(code);
  }
  int status = 0;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(WEXITSTATUS(status), MUSTER_FAILED_PRECONDITION);

  const std::int32_t sent = 7;
  EXPECT_EQ(muster_communicator_send(ranks_[1], &sent, 1, MUSTER_INT32, 0, nullptr), MUSTER_OK);
  EXPECT_EQ(muster_work_wait_for(work_, INFINITY, &done), MUSTER_OK);
  EXPECT_EQ(done * received_, sent);
}

TEST_F(WorldTest, CountsAreCopiedWhenACallStarts) {
  std::array<Numbers, kRanks> outputs;
  std::array<muster_work*, kRanks> started = {};
  const std::int32_t input = 5;
  for (int rank = 0; rank < kRanks; ++rank) {
    std::vector<std::size_t> counts = {1, 1, 1};
    outputs[rank].resize(kRanks);
    ASSERT_EQ(muster_communicator_allgather(ranks_[rank], &input, 1, outputs[rank].data(), kRanks,
                                            MUSTER_INT32, counts.data(), &started[rank]),
              MUSTER_OK);
    counts.assign(kRanks, 9);
  }
  for (muster_work* work : started) muster_work_free(work);
  EXPECT_THAT(outputs, testing::Each(ElementsAre(5, 5, 5)));
}

TEST_F(WorldTest, AnotherThreadSeesAndAbortsACallAndPeersBlameThatRank) {
  auto blocked = std::async(std::launch::async, muster_communicator_barrier, ranks_[1]);
  while (LastCall(ranks_[1]).state != MUSTER_CALL_RUNNING) std::this_thread::yield();
  EXPECT_THAT(LastCall(ranks_[1]).call, HasSubstr("barrier"));
  EXPECT_EQ(muster_communicator_abort(ranks_[1], "tired"), MUSTER_OK);
  EXPECT_EQ(blocked.get(), MUSTER_ABORTED);
  EXPECT_FAILS(muster_communicator_barrier(ranks_[0]), MUSTER_UNAVAILABLE, "tired");
  EXPECT_EQ(muster_error_rank(), 1);
}

TEST_F(WorldTest, WorkOutlivesTheCommunicatorThatAbortsIt) {
  StartReceive();
  muster_communicator_free(std::exchange(ranks_[0], nullptr));
  EXPECT_FAILS(muster_work_wait(work_), MUSTER_CANCELLED, "closed before");
}

}  // namespace
