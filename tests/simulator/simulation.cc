#include "simulator/simulation.h"

#include <algorithm>
#include <deque>
#include <variant>
#include <vector>

#include <absl/strings/match.h>
#include <absl/strings/str_format.h>

#include "simulator/coordinator_process.h"
#include "simulator/worker.h"
#include "simulator/world.h"

namespace muster::sim {
namespace {

// Longer than the longest quarantine, which is the longest that a healthy job can be made to wait.
constexpr absl::Duration kTimeToEnd = absl::Minutes(12);

// Starts and restarts the workers, and throws faults at them.
class Simulation {
 public:
  Simulation(std::uint64_t seed, Coverage& coverage, std::ostream* trace)
      : world_(seed, trace),
        coordinator_(world_, checkers_, coverage, [this](const Event& event) { OnEvent(event); }),
        cluster_{world_, checkers_, coverage, coordinator_} {
    for (int stage = 0; stage < world_.plan().stages; ++stage)
      checkers_.emplace_back(world_, coverage);
  }

  std::optional<std::string> Run() {
    for (int index = 0; index < replicas(); ++index) StartLater(world_.Replica(index));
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
    cluster_.coverage.finished_jobs += checkers_.back().anyone_finished() ? 1 : 0;
    return world_.violation();
  }

 private:
  int replicas() const { return world_.plan().replicas; }

  void StartLater(ReplicaId replica, absl::Duration absence = absl::ZeroDuration()) {
    ++running_;
    absence += world_.UpTo(absl::Seconds(world_.Chance(10) ? 5 : 1)) / 2;
    world_.After(absence, [this, replica] {
      coordinator_.ReplaceHost(replica);
      Start(replica, nullptr);
    });
  }

  void Start(ReplicaId replica, const Worker* before) {
    workers_.emplace_back(cluster_, replica, before,
                          [this](Worker& worker, const auto& result) { OnExit(worker, result); });
  }

  void ConfirmExit(const Worker& worker, bool restarting) {
    if (!world_.plan().supervised) return;
    world_.After(world_.Latency(), [this, &worker, restarting] {
      coordinator_.ConfirmExit({worker.replica(), worker.launch(), restarting && worker.drained(),
                                restarting && !worker.drained()});
    });
  }

  // Returns whether the process lives through what its program does after the loop.
  bool PassStage(const Worker& worker) {
    // Without its record, a coordinator would take the restarted workers for another job.
    if (world_.Ambush() && !world_.plan().amnesia) return false;
    if (worker.stage() + 1 == world_.plan().stages) {
      if (!world_.plan().amnesia) ConfirmExit(worker, /*restarting=*/false);
      return true;
    }
    ++running_;
    ++cluster_.coverage.later_stages;
    Start(worker.replica(), &worker);
    return true;
  }

  void OnExit(Worker& worker, const std::optional<absl::Status>& result) {
    --running_;
    if (result && result->ok() && PassStage(worker)) return;
    if (result && IsJobFinishedError(*result)) {
      if (world_.plan().checkpoint_every > 0)
        world_.Violate("a worker did not get the final state");
      ++cluster_.coverage.latecomers;
      return;
    }
    if (result && absl::StrContains(result->message(), "the job failed")) return;
    if (result && absl::IsDeadlineExceeded(*result) && coordinator_.forgot_a_finish()) {
      ++cluster_.coverage.forgotten_finishes;
      return;
    }
    if (result && !result->ok() && !absl::IsDeadlineExceeded(*result) &&
        !absl::IsAborted(*result)) {
      world_.Violate("a worker got an error that nothing explains: " + result->ToString());
    }
    // The wait is longer than any storm, so only the protocol can have held it up.
    if (result && absl::IsDeadlineExceeded(*result) && !world_.stormy()) {
      world_.Violate("a worker gave up waiting: " + result->ToString());
    }
    ConfirmExit(worker, /*restarting=*/true);
    const bool has_twin = std::ranges::any_of(workers_, [&](const Worker& other) {
      return other.alive() && other.replica() == worker.replica();
    });
    cluster_.coverage.drains += worker.drained() ? 1 : 0;
    // A drained host is away for long enough that a job which will not wait for it fails.
    if (!has_twin) StartLater(worker.replica(), absl::Seconds(worker.drained() ? 3 : 0));
  }

  void OnEvent(const Event& event) {
    const auto* evicted = std::get_if<event::Evicted>(&event);
    if (evicted != nullptr && world_.plan().supervised) {
      world_.After(world_.Latency(), [this, launch = evicted->launch] {
        for (Worker* worker : Alive()) {
          if (worker->launch() == launch) worker->Crash();
        }
      });
    }
    rollbacks_ += std::holds_alternative<event::RolledBack>(event) ? 1 : 0;
    quarantines_ += std::holds_alternative<event::Quarantined>(event) ? 1 : 0;
    const auto* finished = std::get_if<event::Finished>(&event);
    over_ |= finished != nullptr && finished->stage + 1 == world_.plan().stages;
    if (const auto* failed = std::get_if<event::Failed>(&event)) CheckFailure(failed->error);
  }

  // A job may fail only for a cause that really happened.
  void CheckFailure(const absl::Status& error) {
    const auto says = [&](const char* part) { return absl::StrContains(error.message(), part); };
    const bool explained =
        (says("vetoed") && cluster_.vetoes >= LivelockGuard::kMaxVetoes) ||
        (says("lost every copy") && rollbacks_ >= LivelockGuard::kMaxRollbacks) ||
        ((says("differ") || says("a whole one")) && cluster_.damages > 0) ||
        (says("could not be saved") && cluster_.failed_saves > 0) ||
        (says("keeps failing") && quarantines_ >= LivelockGuard::kMaxQuarantines);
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

  std::vector<Worker*> Alive() {
    std::vector<Worker*> alive;
    for (Worker& worker : workers_) {
      if (worker.alive()) alive.push_back(&worker);
    }
    return alive;
  }

  void InjectFault() {
    const std::vector<Worker*> alive = Alive();
    if (alive.empty()) return;
    Worker& victim = *alive[world_.Between(0, static_cast<int>(alive.size()) - 1)];
    const absl::Duration duration = world_.UpTo(absl::Seconds(world_.Chance(50) ? 1 : 8));
    const std::vector<FaultKind>& mix = world_.plan().mix;
    switch (mix[world_.Between(0, static_cast<int>(mix.size()) - 1)]) {
      case FaultKind::kCrash:
        return victim.Crash();
      case FaultKind::kFreeze:
        return victim.Freeze(duration);
      case FaultKind::kHang:
        return victim.Hang(duration);
      case FaultKind::kSlowDown:
        return victim.SlowDown(world_.Between(2, 10), 2 * duration);
      case FaultKind::kStreamReset:
        return victim.ResetStream();
      case FaultKind::kLeave:
        return world_.Chance(30) ? victim.Leave() : victim.LeaveAfterStep();
      case FaultKind::kDrain:
        return coordinator_.Drain(victim.replica());
      case FaultKind::kCoordinatorCrash:
        return coordinator_.Crash();
      case FaultKind::kFailover:
        return coordinator_.FailOver();
      case FaultKind::kCutLink:
        return CutLink(victim.replica(), world_.AnyReplica(), AnyWays(), 2 * duration);
      case FaultKind::kCutOff:
        return CutOff(victim.replica(), AnyWays(), duration);
      case FaultKind::kSplit:
        return Split(AnyWays(), duration);
      case FaultKind::kReplaceAlive:
        return ReplaceAlive(victim, duration);
      case FaultKind::kDamage:
        return victim.Damage();
      case FaultKind::kError:
        return victim.Throw();
      case FaultKind::kTerminateAll:
        for (Worker* worker : alive) worker->Terminate();
        return;
      case FaultKind::kMassCrash:
        for (Worker* worker : alive) {
          if (world_.Chance(70)) worker->Crash();
        }
    }
  }

  // Which directions a partition blocks.
  struct Ways {
    bool outwards = true;
    bool inwards = true;

    const char* name() const { return !inwards ? "outwards" : outwards ? "both ways" : "inwards"; }
  };

  Ways AnyWays() {
    const int draw = world_.Between(0, 3);
    return {draw != 0, draw != 1};
  }

  void CutLink(ReplicaId a, ReplicaId b, Ways ways, absl::Duration duration) {
    world_.Trace([&] {
      return absl::StrFormat("rank %d loses its link to rank %d, %s", Raw(a), Raw(b), ways.name());
    });
    if (ways.outwards) cluster_.cuts[{a, b}] = world_.now() + duration;
    if (ways.inwards) cluster_.cuts[{b, a}] = world_.now() + duration;
  }

  void CutOff(ReplicaId replica, Ways ways, absl::Duration duration) {
    world_.Trace([&] {
      return absl::StrFormat("rank %d loses the coordinator, %s", Raw(replica), ways.name());
    });
    if (ways.outwards) coordinator_.Partition(replica, /*upwards=*/true, world_.now() + duration);
    if (ways.inwards) coordinator_.Partition(replica, /*upwards=*/false, world_.now() + duration);
  }

  // The ranks below some point can reach only each other.
  void Split(Ways ways, absl::Duration duration) {
    const int border = world_.Between(1, replicas());
    for (int a = 0; a < border; ++a) {
      CutOff(world_.Replica(a), ways, duration);
      for (int b = border; b < replicas(); ++b) {
        CutLink(world_.Replica(a), world_.Replica(b), ways, duration);
      }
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
  std::deque<Checker> checkers_;
  CoordinatorProcess coordinator_;
  Cluster cluster_;
  std::deque<Worker> workers_;  // The dead too, since events still refer to them.
  int running_ = 0;             // Or about to start.
  bool over_ = false;
  int rollbacks_ = 0;
  int quarantines_ = 0;
};

}  // namespace

std::optional<std::string> Simulate(std::uint64_t seed, Coverage& coverage, std::ostream* trace) {
  const std::optional<std::string> violation = Simulation(seed, coverage, trace).Run();
  if (!violation) return std::nullopt;
  return absl::StrFormat("seed %d: %s\nreplay it with: build/tests/simulator/simulate %d", seed,
                         *violation, seed);
}

}  // namespace muster::sim
