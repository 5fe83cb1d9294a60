#pragma once

#include <atomic>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <string>
#include <variant>
#include <vector>

#include "coordinator/core/quorum_service.h"
#include "coordinator/server/coordinator_server.h"
#include "muster/replica.h"
#include "support/process.h"
#include "worker/toy_training.h"

namespace muster::test {

inline constexpr std::int64_t kSteps = 20;

// A real coordinator on a free port of loopback. Unless a test says otherwise, every timeout is
// longer than its timeout.
class TestJob {
 public:
  static QuorumOptions WithLongTimeouts(int replicas);

  explicit TestJob(const QuorumOptions& options, std::string state_dir = "");

  void StopCoordinator();
  void RestartCoordinator();  // On the same port.

  QuorumService& quorum_service() { return coordinator_->quorum_service(); }
  std::uint16_t port() const { return address_.port; }
  Replica::Options OptionsFor(int rank) const;
  Process::Environment EnvironmentFor(int rank) const;

  template <typename Kind>
  std::vector<Kind> Events() const {
    const std::lock_guard lock(mutex_);
    std::vector<Kind> events;
    for (const Event& event : events_) {
      if (const Kind* kind = std::get_if<Kind>(&event)) events.push_back(*kind);
    }
    return events;
  }

  // Waits until the coordinator sees `rank` so engaged, in the words of ReplicaStatus.
  [[nodiscard]] bool AwaitActivity(int rank, const std::string& activity) const;

 private:
  const QuorumOptions options_;
  const std::string state_dir_;
  HostPort address_ = {.host = "127.0.0.1"};
  UniqueFd port_holder_;
  mutable std::mutex mutex_;
  std::vector<Event> events_;
  std::unique_ptr<CoordinatorServer> coordinator_;
};

// A replica that trains a ToyModel on a thread of its own.
class Trainer {
 public:
  using Body = std::function<absl::Status(Trainer&, Step&)>;

  // An ordinary step.
  static absl::Status Train(Trainer& trainer, Step& step);
  // The same, but the first attempt at step `number` waits until `open` is set.
  static Body PauseAt(std::int64_t number, const std::atomic<bool>& open);
  // The same, but it asks to leave during step `number`.
  static Body LeaveAfter(std::int64_t number);
  // The same, but its program fails in step `number`, once every member has begun that.
  static Body CrashAt(std::int64_t number);

  explicit Trainer(const Replica::Options& options, Body body = Train, std::size_t size = 1000);

  absl::Status Wait() const { return result_.get(); }
  ToyModel& model() { return model_; }
  Replica& replica() { return *replica_; }    // While it is in its loop.
  int attempts() const { return attempts_; }  // Including the one under way.
  [[nodiscard]] bool AwaitStep(std::int64_t number) const;

 private:
  ToyModel model_;
  std::atomic<Replica*> replica_ = nullptr;
  std::atomic<int> attempts_ = 0;
  std::atomic<std::int64_t> step_ = -1;
  std::shared_future<absl::Status> result_;
};

// Expects each to end normally, on the weights of an undisturbed run.
void ExpectUndisturbedResult(std::initializer_list<Trainer*> trainers);

}  // namespace muster::test
