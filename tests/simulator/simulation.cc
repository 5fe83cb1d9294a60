#include "simulator/simulation.h"

#include <algorithm>
#include <deque>
#include <variant>
#include <vector>

#include <absl/strings/match.h>
#include <absl/strings/str_format.h>

#include "simulator/coordinator_host.h"
#include "simulator/worker.h"
#include "simulator/world.h"

namespace muster::sim {
namespace {

// Longer than the longest bench, which is the longest that a healthy job can be made to wait.
constexpr absl::Duration kTimeToEnd = absl::Minutes(12);

// Starts and restarts the workers, and throws faults at them.
class Simulation {
 public:
  Simulation(std::uint64_t seed, Coverage& coverage, std::ostream* trace)
      : world_(seed, trace),
        checker_(world_, coverage),
        coordinator_(world_, checker_, coverage, [this](const Event& event) { OnEvent(event); }),
        cluster_{world_, checker_, coverage, coordinator_} {}

  std::optional<std::string> Run() {
    for (int rank = 0; rank < replicas(); ++rank) StartLater(ReplicaId{rank});
    InjectFaultsUntilCalm();
    while (running_ > 0 && !world_.violation()) {
      world_.RunNext();
      if (world_.now() > world_.plan().calm_from + kTimeToEnd) {
        world_.Violate("the job did not end once the faults had stopped");
      }
    }
    if (running_ == 0 && !over_) {
      world_.Violate("every worker has exited, and the job neither finished nor failed");
    }
    cluster_.coverage.finished_jobs += checker_.anyone_finished() ? 1 : 0;
    return world_.violation();
  }

 private:
  int replicas() const { return world_.plan().quorum.expected_replicas; }
  ReplicaId AnyReplica() { return ReplicaId{world_.Between(0, replicas() - 1)}; }

  void StartLater(ReplicaId replica) {
    ++running_;
    world_.After(world_.UpTo(absl::Seconds(world_.Chance(10) ? 5 : 1)) / 2, [this, replica] {
      workers_.emplace_back(cluster_, replica,
                            [this](Worker& worker, const auto& result) { OnExit(worker, result); });
    });
  }

  void OnExit(Worker& worker, const std::optional<absl::Status>& result) {
    --running_;
    if (result && result->ok()) return;
    if (result && IsJobFinishedError(*result)) {
      ++cluster_.coverage.latecomers;
      return;
    }
    if (result && absl::StrContains(result->message(), "the job failed")) return;
    if (result && absl::IsDeadlineExceeded(*result) && coordinator_.forgot_a_finish()) {
      ++cluster_.coverage.forgotten_finishes;
      return;
    }
    if (result && !absl::IsDeadlineExceeded(*result) && !absl::IsAborted(*result)) {
      world_.Violate("a worker got an error that nothing explains: " + result->ToString());
    }
    if (world_.plan().supervised) {
      world_.After(world_.Latency(), [this, &worker] {
        coordinator_.ConfirmExit(worker.replica(), worker.launch());
      });
    }
    const bool has_twin = std::ranges::any_of(workers_, [&](const Worker& other) {
      return other.alive() && other.replica() == worker.replica();
    });
    if (!has_twin) StartLater(worker.replica());
  }

  void OnEvent(const Event& event) {
    const auto* evicted = std::get_if<event::Evicted>(&event);
    if (evicted != nullptr && world_.plan().supervised) {
      world_.After(world_.Latency(), [this, launch = evicted->launch] {
        std::ranges::find(workers_, launch, &Worker::launch)->Crash();
      });
    }
    rollbacks_ += std::holds_alternative<event::RolledBack>(event) ? 1 : 0;
    benchings_ += std::holds_alternative<event::Benched>(event) ? 1 : 0;
    over_ |= std::holds_alternative<event::Finished>(event);
    if (const auto* failed = std::get_if<event::Failed>(&event)) CheckFailure(failed->error);
  }

  // A job may fail only for a cause that really happened.
  void CheckFailure(const absl::Status& error) {
    const auto says = [&](const char* part) { return absl::StrContains(error.message(), part); };
    const bool explained =
        (says("vetoed") && cluster_.vetoes >= LivelockGuard::kMaxVetoes) ||
        (says("lost every copy") && rollbacks_ >= LivelockGuard::kMaxRollbacks) ||
        (says("keeps failing") && benchings_ >= LivelockGuard::kMaxBenchings);
    if (!explained) world_.Violate("the job failed without cause: " + error.ToString());
    over_ = true;
    ++cluster_.coverage.failed_jobs;
  }

  void InjectFaultsUntilCalm() {
    world_.After(world_.UpTo(2 * world_.plan().between_faults), [this] {
      if (!world_.stormy()) return;
      InjectFault();
      InjectFaultsUntilCalm();
    });
  }

  void InjectFault() {
    std::vector<Worker*> alive;
    for (Worker& worker : workers_) {
      if (worker.alive()) alive.push_back(&worker);
    }
    if (alive.empty()) return;
    Worker& victim = *alive[world_.Between(0, static_cast<int>(alive.size()) - 1)];
    const absl::Duration duration = world_.UpTo(absl::Seconds(world_.Chance(50) ? 1 : 8));
    switch (world_.Between(0, 11)) {
      case 0:
      case 1:
        return victim.Crash();
      case 2:
        return victim.Freeze(duration);
      case 3:
        return victim.Hang(duration);
      case 4:
        return victim.ResetStream();
      case 5:
        return world_.Chance(30) ? victim.Leave() : victim.LeaveAfterStep();
      case 6:
        return coordinator_.Crash();
      case 7:
        return CutLink(victim.replica(), AnyReplica(), 2 * duration);
      case 8:
        return CutOff(victim.replica(), duration);
      case 9:
        return Split(duration);
      case 10:
        return ReplaceAlive(victim, duration);
      default:
        for (Worker* worker : alive) {
          if (world_.Chance(70)) worker->Crash();
        }
    }
  }

  void CutLink(ReplicaId a, ReplicaId b, absl::Duration duration) {
    world_.Trace(
        [&] { return absl::StrFormat("ranks %d and %d lose their link", Raw(a), Raw(b)); });
    cluster_.cuts[std::minmax(a, b)] = world_.now() + duration;
  }

  void CutOff(ReplicaId replica, absl::Duration duration) {
    world_.Trace([&] { return absl::StrFormat("rank %d loses the coordinator", Raw(replica)); });
    coordinator_.Partition(replica, world_.now() + duration);
  }

  // The ranks below some point can reach only each other.
  void Split(absl::Duration duration) {
    const int border = world_.Between(1, replicas());
    for (int a = 0; a < border; ++a) {
      CutOff(ReplicaId{a}, duration);
      for (int b = border; b < replicas(); ++b) CutLink(ReplicaId{a}, ReplicaId{b}, duration);
    }
  }

  // A scheduler gives up on a host and starts its rank again, and then the host comes back. Only
  // the coordinator's record tells the two apart, so this is not mixed with the loss of that.
  void ReplaceAlive(Worker& victim, absl::Duration duration) {
    if (world_.plan().supervised || world_.plan().amnesia) return;
    victim.Freeze(duration);
    StartLater(victim.replica());
  }

  World world_;
  Checker checker_;
  CoordinatorHost coordinator_;
  Cluster cluster_;
  std::deque<Worker> workers_;  // The dead too, since events still refer to them.
  int running_ = 0;             // Or about to start.
  bool over_ = false;
  int rollbacks_ = 0;
  int benchings_ = 0;
};

}  // namespace

std::optional<std::string> Simulate(std::uint64_t seed, Coverage& coverage, std::ostream* trace) {
  const std::optional<std::string> violation = Simulation(seed, coverage, trace).Run();
  if (!violation) return std::nullopt;
  return absl::StrFormat("seed %d: %s\nreplay it with: build/tests/simulator/simulate %d", seed,
                         *violation, seed);
}

}  // namespace muster::sim
