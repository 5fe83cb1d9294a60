#include "worker/test_job.h"

#include <sys/socket.h>

#include <algorithm>
#include <utility>

#include "coordinator/storage/state_directory.h"
#include "net/socket.h"
#include "support/status.h"
#include "support/wait.h"

namespace muster::test {
namespace {

constexpr const char* kToken = "the job's token";

}  // namespace

QuorumOptions TestJob::WithLongTimeouts(int replicas) {
  return {.expected_replicas = replicas,
          .join_timeout = absl::Minutes(10),
          .heartbeat_timeout = absl::Minutes(10)};
}

TestJob::TestJob(const QuorumOptions& options, std::string state_dir)
    : options_(options), state_dir_(std::move(state_dir)) {
  RestartCoordinator();
}

void TestJob::StopCoordinator() {
  coordinator_.reset();
  if (address_.port == 0 || port_holder_.valid()) return;
  // Bound but not listening, this keeps the port from being handed out, and lets the server have
  // it.
  port_holder_.Reset(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int on = 1;
  setsockopt(port_holder_.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  const SocketAddress address = Resolve(address_)->front();
  EXPECT_EQ(bind(port_holder_.get(), address.get(), address.size()), 0);
}

void TestJob::RestartCoordinator() {
  StopCoordinator();
  const auto record = [this](absl::Time /*time*/, const Event& event) {
    const std::lock_guard lock(mutex_);
    events_.push_back(event);
  };
  const auto storage = state_dir_.empty() ? nullptr : OpenStateDirectory(state_dir_).value();
  coordinator_ = CoordinatorServer::Start({.quorum_service = {options_, storage, record},
                                           .server = {.bind = address_, .token = kToken}})
                     .value();
  address_.port = coordinator_->address().port;
}

Replica::Options TestJob::OptionsFor(int rank) const {
  return {.coordinator = address_.ToString(),
          .rank = rank,
          .world_size = std::max(rank + 1, options_.expected_replicas),
          .token = kToken,
          .connect_timeout = kWaitTimeout,
          .collective_timeout = absl::Minutes(10),
          .quorum_timeout = kWaitTimeout};
}

Process::Environment TestJob::EnvironmentFor(int rank) const {
  return {{"MUSTER_COORDINATOR", address_.ToString()},
          {"MUSTER_RANK", std::to_string(rank)},
          {"MUSTER_WORLD_SIZE", std::to_string(options_.expected_replicas)},
          {"MUSTER_TOKEN", kToken}};
}

bool TestJob::AwaitActivity(int rank, const std::string& activity) const {
  return Eventually([&] {
    return std::ranges::any_of(
        coordinator_->quorum_service().status().replicas, [&](const ReplicaStatus& status) {
          return status.replica == ReplicaId{rank} && NameOf(status.activity) == activity;
        });
  });
}

absl::Status Trainer::Train(Trainer& trainer, Step& step) {
  trainer.model_.Reduce(step);
  trainer.model_.CommitAndApply(step);
  return absl::OkStatus();
}

Trainer::Body Trainer::PauseAt(std::int64_t number, const std::atomic<bool>& open) {
  return [number, &open](Trainer& trainer, Step& step) {
    if (step.number() == number) {
      EXPECT_TRUE(Eventually([&] { return open.load(); }));
    }
    return Train(trainer, step);
  };
}

Trainer::Body Trainer::LeaveAfter(std::int64_t number) {
  return [number](Trainer& trainer, Step& step) {
    if (step.number() == number) trainer.replica().LeaveAfterStep();
    return Train(trainer, step);
  };
}

Trainer::Body Trainer::CrashAt(std::int64_t number) {
  return [number](Trainer& trainer, Step& step) {
    if (step.number() != number) return Train(trainer, step);
    trainer.model_.Reduce(step);
    return absl::InternalError("a crash");
  };
}

Trainer::Trainer(const Replica::Options& options, Body body, std::size_t size)
    : model_(options.rank.value_or(0), size),
      result_(
          std::async(std::launch::async, [this, options, body = std::move(body)]() -> absl::Status {
            MUSTER_ASSIGN_OR_RETURN(Replica replica, Replica::Create(model_.state(), options));
            replica_ = &replica;
            return replica.Run(kSteps, [&](Step& step) {
              ++attempts_;
              step_ = step.number();
              return body(*this, step);
            });
          })) {}

bool Trainer::AwaitStep(std::int64_t number) const {
  return Eventually([&] { return step_ >= number; });
}

void ExpectUndisturbedResult(std::initializer_list<Trainer*> trainers) {
  for (Trainer* trainer : trainers) {
    EXPECT_OK(trainer->Wait());
    EXPECT_EQ(trainer->model().Digest(), ToyModel::DigestAfter(kSteps));
  }
}

}  // namespace muster::test
