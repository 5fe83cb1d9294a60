#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <future>
#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include <gmock/gmock.h>

#include "helpers.h"
#include "muster.h"
#include "support/temp_dir.h"

namespace {

using testing::ElementsAre;
using testing::HasSubstr;

// Programs that are already compiled depend on these.
static_assert(offsetof(muster_service_options, shutdown_timeout) == 56);
static_assert(offsetof(muster_client_options, on_failure_context) == 96);
static_assert(offsetof(muster_communicator_options, generation) == 48);
static_assert(offsetof(muster_communicator_options, algorithm) == 60);
static_assert(offsetof(muster_call_record, call) == 16 && sizeof(muster_call_record) == 256);
static_assert(offsetof(muster_job_options, recoverable) == 80);
static_assert(offsetof(muster_replica_options, shutdown_timeout) == 96);
static_assert(offsetof(muster_placement, coordinator) == 56);
static_assert(sizeof(muster_buffer) == 48 && sizeof(muster_entry) == 24 &&
              sizeof(muster_node) == 16);

template <typename Body>
void OnTwoThreads(const Body& body) {
  auto other = std::async(std::launch::async, body, 1);
  body(0);
  other.get();
}

class JobTest : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_EQ(muster_job_initialize(nullptr, &job_), MUSTER_OK);
    ASSERT_EQ(muster_job_store(job_, &store_), MUSTER_OK);
  }

  void TearDown() override {
    muster_set_interrupt_check(nullptr);
    muster_job_free(job_);
    EXPECT_FAILS(muster_store_delete(store_, "a"), MUSTER_FAILED_PRECONDITION, "shut down");
    muster_store_free(store_);
  }

  muster_job* job_ = nullptr;
  muster_store* store_ = nullptr;
  muster_list* list_ = nullptr;
};

TEST_F(JobTest, TheStoreCarriesBytes) {
  const std::array<muster_entry, 2> entries = {{{"d/a", "x\0y", 3}, {"d/b", nullptr, 0}}};
  ASSERT_EQ(muster_store_set_many(store_, entries.data(), 2, 0), MUSTER_OK);
  EXPECT_FAILS(muster_store_set(store_, "d/b", "", 0, 0), MUSTER_ALREADY_EXISTS, "d/b");
  ASSERT_EQ(muster_store_list(store_, "d", &list_), MUSTER_OK);
  EXPECT_THAT(Take(list_), ElementsAre("d/a", std::string("x\0y", 3), "d/b", ""));
  ASSERT_EQ(muster_store_try_get(store_, "d/c", &list_), MUSTER_OK);
  EXPECT_THAT(Take(list_), ElementsAre());

  muster_store* view = nullptr;
  int done = 0;
  std::int64_t sum = 0;
  ASSERT_EQ(muster_store_with_prefix(store_, "d", &view), MUSTER_OK);
  ASSERT_EQ(muster_store_compare_and_set(view, "b", "", 0, "4", 1, &done, &list_), MUSTER_OK);
  EXPECT_THAT(Take(list_), ElementsAre("4"));
  ASSERT_EQ(muster_store_add(view, "b", 3, &sum), MUSTER_OK);
  EXPECT_EQ(done * sum, 7);
  muster_store_free(view);
}

TEST_F(JobTest, ABadArgumentIsNamedAndNothingIsMade) {
  list_ = reinterpret_cast<muster_list*>(&list_);
  EXPECT_FAILS(muster_store_get(store_, "a", NAN, &list_), MUSTER_INVALID_ARGUMENT, "timeout");
  EXPECT_EQ(list_, nullptr);
  EXPECT_FAILS(muster_store_get(store_, nullptr, 1, &list_), MUSTER_INVALID_ARGUMENT, "NULL");
  EXPECT_FAILS(muster_store_get(nullptr, "a", 1, &list_), MUSTER_INVALID_ARGUMENT, "NULL");
  EXPECT_FAILS(muster_store_get(store_, "a", 1, nullptr), MUSTER_INVALID_ARGUMENT, "out");
  EXPECT_FAILS(muster_store_set(store_, "a", nullptr, 1, 1), MUSTER_INVALID_ARGUMENT, "value");

  muster_communicator* alone = nullptr;
  float value = 0;
  ASSERT_EQ(muster_job_communicator(job_, nullptr, &alone), MUSTER_OK);
  EXPECT_FAILS(muster_communicator_allreduce(alone, &value, 1, 257, MUSTER_SUM),
               MUSTER_INVALID_ARGUMENT, "type");
  EXPECT_FAILS(muster_communicator_allreduce(alone, &value, 1, MUSTER_FLOAT32, -1),
               MUSTER_INVALID_ARGUMENT, "op");
  muster_communicator_free(alone);
}

TEST_F(JobTest, AWaitCanBeInterruptedAndTheJobGoesOn) {
  muster_set_interrupt_check([] { return 1; });
  EXPECT_EQ(muster_store_get(store_, "never", INFINITY, &list_), MUSTER_INTERRUPTED);
  muster_set_interrupt_check(nullptr);
  EXPECT_EQ(muster_job_barrier(job_, "after", INFINITY, nullptr, 0), MUSTER_OK);
}

TEST_F(JobTest, AForkedChildCanNeitherUseNorEndTheJob) {
  const pid_t child = fork();
  if (child == 0) {
    const muster_code code = muster_store_delete(store_, "a");
    muster_job_free(job_);
    _exit(code);
  }
  int status = 0;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(WEXITSTATUS(status), MUSTER_FAILED_PRECONDITION);
  EXPECT_EQ(muster_store_delete(store_, "a"), MUSTER_OK);
}

TEST(OptionsTest, AStructOfAnotherSizeIsRefusedAndNotOverrun) {
  struct {
    muster_job_options known;
    std::int64_t later;
  } options = {};
  muster_placement placement = {.struct_size = sizeof placement};
  EXPECT_FAILS(muster_detect(&options.known, &placement), MUSTER_INVALID_ARGUMENT, "struct_size");

  for (const std::size_t size : {offsetof(muster_job_options, hosting), sizeof options}) {
    std::memset(&options, 0xff, sizeof options);
    muster_job_options_init(&options.known, size);
    EXPECT_TRUE(std::isnan(options.known.initialization_timeout));  // Neither written nor read.
    EXPECT_FAILS(muster_detect(&options.known, &placement), MUSTER_INVALID_ARGUMENT,
                 "struct_size is " + std::to_string(size));
  }

  muster_job_options_init(&options.known, sizeof options.known);
  options.known.coordinator = "head:7";
  options.known.rank = 1;
  options.known.world_size = 2;
  ASSERT_EQ(muster_detect(&options.known, &placement), MUSTER_OK);
  EXPECT_STREQ(placement.coordinator, "head:7");
  EXPECT_EQ(placement.rank, 1);

  placement.struct_size -= 8;
  EXPECT_FAILS(muster_detect(&options.known, &placement), MUSTER_INVALID_ARGUMENT,
               muster_version());
}

class ServiceTest : public testing::Test {
 protected:
  void SetUp() override {
    muster_service_options options;
    muster_service_options_init(&options, sizeof options);
    options.node_count = 2;
    options.heartbeat_timeout = 600;
    ASSERT_EQ(muster_service_start(&options, &service_), MUSTER_OK);
  }
  void TearDown() override { muster_service_free(service_); }

  muster_service* service_ = nullptr;
};

TEST_F(ServiceTest, AClientHearsOfAnothersFailure) {
  std::promise<std::string> failure;
  OnTwoThreads([&](int node) {
    muster_client_options options;
    muster_client_options_init(&options, sizeof options);
    options.address = muster_service_address(service_);
    options.node_id = node;
    options.shutdown_on_destruction = 0;
    options.on_failure_context = &failure;
    options.on_failure = [](void* context, muster_code /*code*/, const char* message) {
      static_cast<std::promise<std::string>*>(context)->set_value(message);
    };
    muster_client* client = nullptr;
    muster_list* live = nullptr;
    ASSERT_EQ(muster_client_create(&options, &client), MUSTER_OK);
    ASSERT_EQ(muster_client_connect(client), MUSTER_OK);
    ASSERT_EQ(muster_client_live_nodes(client, INFINITY, nullptr, 0, &live), MUSTER_OK);
    muster_node second = {};
    std::memcpy(&second, Take(live).at(1).data(), sizeof second);
    EXPECT_EQ(second.id, 1);
    if (node == 0) {
      EXPECT_THAT(failure.get_future().get(), HasSubstr("rank 1"));
      EXPECT_EQ(muster_client_health(client), MUSTER_UNAVAILABLE);
    }
    muster_client_free(client);
  });
}

TEST_F(ServiceTest, ReplicasAgreeOnWhatAStepChangesAndALatecomerIsTold) {
  const auto train = [&](int rank) {
    std::int32_t seen = 100 * rank;
    const muster_buffer state = {"seen", &seen, 1, MUSTER_INT32, /*changes_in_step=*/1};
    muster_replica_options options;
    muster_replica_options_init(&options, sizeof options);
    options.coordinator = muster_service_address(service_);
    options.rank = rank;
    options.world_size = rank == 2 ? 3 : 2;
    muster_replica* replica = nullptr;
    muster_code code = muster_replica_create(&state, 1, &options, &replica);
    const std::unique_ptr<muster_replica, void (*)(muster_replica*)> owner(replica,
                                                                           muster_replica_free);
    std::int64_t step = 0;
    while (code == MUSTER_OK && (code = muster_replica_next(replica, 3, &step)) == MUSTER_OK &&
           step >= 0) {
      int committed = 0;
      seen += 1 + rank;
      code = step == 1 ? muster_step_skip(replica) : muster_step_commit(replica, &committed);
      EXPECT_FAILS(muster_step_veto(replica, "late"), MUSTER_FAILED_PRECONDITION, "no step");
    }
    return std::pair(code, seen);
  };
  OnTwoThreads([&](int rank) { EXPECT_EQ(train(rank), std::pair(MUSTER_OK, 2)); });
  EXPECT_EQ(train(2).first, MUSTER_JOB_FINISHED);
}

TEST(ReplicaTest, OneThatLeavesIsResumedFromItsCheckpoint) {
  const muster::test::TempDir dir;
  const std::string folder = dir.path();
  const auto train = [&](std::int64_t leave_at) {
    std::int32_t sum = 0;
    const muster_buffer state = {"sum", &sum, 1, MUSTER_INT32};
    muster_replica_options options;
    muster_replica_options_init(&options, sizeof options);
    options.checkpoint_dir = folder.c_str();
    muster_replica* replica = nullptr;
    muster_code code = muster_replica_create(&state, 1, &options, &replica);
    EXPECT_EQ(muster_replica_ranks_per_replica(replica), 1);
    std::int64_t step = 0;
    int steps = 0;
    while (code == MUSTER_OK && (code = muster_replica_next(replica, 9, &step)) == MUSTER_OK &&
           step >= 0) {
      if (step == leave_at) muster_replica_leave_after_step(replica);
      int committed = 0;
      code = muster_step_commit(replica, &committed);
      sum += committed;
      ++steps;
    }
    muster_replica_free(replica);
    return std::tuple(code, sum, steps);
  };
  EXPECT_EQ(train(3), std::tuple(MUSTER_LEFT, 4, 4));
  EXPECT_EQ(train(-1), std::tuple(MUSTER_OK, 9, 5));
}

}  // namespace
