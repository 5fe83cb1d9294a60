// What the Supervisor does for a replica that spans several nodes.

#include <algorithm>
#include <utility>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "base/log.h"
#include "base/text.h"
#include "base/time.h"
#include "launch/policy/supervisor.h"
#include "protocol/agents/agent_machine.h"

namespace muster::launch {
namespace {

using Phase = SupervisedReplica::Phase;

// A wait that is shorter, as when all nodes start at once, is not worth a line.
constexpr absl::Duration kQuietWait = absl::Seconds(5);

}  // namespace

void Supervisor::OnPlan(const std::optional<agents::ReplicaPlan>& plan) {
  if (nodes_) nodes_->OnPlan(plan);
}

// On one node, the exit of the rank that has gone would end the others.
void Supervisor::OnShardLost(const std::string& reason) {
  if (!nodes_ || !nodes_->runs()) return;
  const JobStatus job = env_.Status();
  // After the loop, a rank may well exit without a word.
  if (job.finished) return;
  if (shard_lost_.empty()) shard_lost_ = reason;
  EndWithOtherNodes(job);
}

void Supervisor::EndWithOtherNodes(const JobStatus& job) {
  SupervisedReplica& replica = replicas_.front();
  if (!replica.drained) replica.shards.Fail(ExitTimeout(replica, job));
}

void Supervisor::OnPartExit(Exit exit, const JobStatus& job) {
  const SupervisedReplica& replica = replicas_.front();
  int blame = replica.shards.BlameScore(exit);
  const bool leaves = (last_signal_ != 0 || replica.drained) && !job.finished;
  if (leaves && exit.fatal_signal() == 0) {
    // The other nodes must not take the replica for done, as a successor may come.
    exit.symptom = kLeftWithHost;
    exit.shard = options_.first_shard();
    blame = kBlameForSymptom;
  } else if (!replica.symptom.empty()) {
    exit.symptom = replica.symptom;
    blame = kBlameForSymptom;
  } else if (blame == kNoBlame && !shard_lost_.empty()) {
    exit.symptom = absl::StrCat("lost touch with its replica (", shard_lost_, ")");
  }
  exit.drilled = replica.drilled;
  shard_lost_.clear();
  nodes_->OnExit(exit, blame);
}

absl::Time Supervisor::TickNodes() {
  SupervisedReplica& replica = replicas_.front();
  if (!replica.running()) return absl::InfiniteFuture();
  if (!nodes_->runs()) {
    // A node that starts no more workers has nothing to decide.
    const std::optional<Exit> exit =
        ending_ || replica.drained ? nodes_->own_exit() : nodes_->Outcome();
    if (!exit) return nodes_->outcome_due();
    replica.drilled |= exit->drilled;
    OnReplicaExit(replica, *exit, env_.Status());
    return env_.Now();
  }
  const bool lacks_node = env_.Now() >= nodes_->lost_at();
  if (!lacks_node && !nodes_->has_failed_elsewhere()) return nodes_->lost_at();
  // Ranks that train may well reach a node that the coordinator does not, and notice if they
  // cannot.
  const JobStatus job = env_.Status();
  if (nodes_->has_failed_elsewhere() || !replica.joined || job.finished) EndWithOtherNodes(job);
  return absl::InfiniteFuture();
}

// Returns when it is next due.
absl::Time Supervisor::AwaitNodes() {
  SupervisedReplica& replica = replicas_.front();
  replica.phase = Phase::kDue;
  const absl::Time now = env_.Now();
  const absl::Time since = nodes_->absent_since();
  if (since == absl::InfiniteFuture()) {
    awaited_.clear();
    return since;
  }
  const agents::ReplicaPlan& plan = nodes_->plan();
  const std::string wait = agents::WaitOfReplica(replica.rank, options_.ranks_per_replica, plan);
  if (now >= since + kQuietWait && std::exchange(awaited_, wait) != wait) env_.Log(LogInfo, wait);

  const JobStatus job = env_.Status();
  // Rank 0 saves the job's result, so only its replica is still missed once training has finished.
  const bool is_needed = !job.finished || Raw(replica.rank) == 0;
  const bool job_goes_on =
      plan.others_run && job.quorum != QuorumId{} && (!job.finished || !is_needed);
  if (job_goes_on) others_ran_at_ = now;
  const absl::Time deadline = std::max(since, others_ran_at_) + options_.start_timeout;
  if (job_goes_on || (is_needed && plan.gave_up.empty() && now < deadline))
    return now < since + kQuietWait ? std::min(deadline, since + kQuietWait) : deadline;

  recoveries_.Close(replica.rank,
                    "was not restarted, for lack of " + agents::HumanHosts(plan.absent));
  CancelRestart(replica);
  if (!is_needed) return now;
  exit_summary_.Fail(
      !plan.gave_up.empty()
          ? absl::AbortedError("another host of this replica has given up: " + plan.gave_up)
          : absl::DeadlineExceededError(absl::StrFormat("gave up after %s (--start-timeout) of %s",
                                                        HumanDuration(options_.start_timeout),
                                                        wait)));
  return now;
}

}  // namespace muster::launch
