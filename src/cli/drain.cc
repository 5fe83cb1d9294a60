
#include <algorithm>
#include <iterator>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include <absl/strings/str_format.h>
#include <absl/time/clock.h>

#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"
#include "base/time.h"
#include "cli/command.h"
#include "cli/job_choice.h"
#include "rpc/client/probe.h"

namespace muster::cli {
namespace {

constexpr const char* kFooter = R"(Examples:
  muster drain head:29510 --host gpu-07
  muster drain --rank 12,13

Each replica leaves after its next step, so no step is redone, and `muster run` does not restart it.
A host whose replicas have all left exits with 0; start `muster run` there again to bring it back.
One that runs the job's only coordinator stays until the other hosts have ended.
)";

constexpr absl::Duration kAnswerTimeout = absl::Seconds(5);

struct Arguments {
  std::vector<HostPort> addresses;
  agents::OperatorRequest request;
  absl::Duration timeout = absl::Minutes(10);
};

// Those of `drained` that are not known to have left.
std::vector<ReplicaId> Remaining(const std::vector<ReplicaId>& drained,
                                 const status::Report& report) {
  std::set<ReplicaId> present;
  for (const ReplicaStatus& replica : report.job.replicas) {
    // A later coordinator knows of no drain. One that was evicted may never answer.
    if ((replica.draining && !replica.evicted) || replica.in_quorum)
      present.insert(replica.replica);
  }
  for (const agents::NodeStatus& host : report.hosts) {
    present.insert(host.leaving.begin(), host.leaving.end());
  }
  std::vector<ReplicaId> remaining;
  std::ranges::set_intersection(drained, present, std::back_inserter(remaining));
  return remaining;
}

absl::Status Drain(const Arguments& arguments) {
  const agents::OperatorRequest& request = arguments.request;
  if (request.ranks.empty() && request.nodes.empty() && request.hosts.empty() &&
      request.names.empty()) {
    return absl::InvalidArgumentError("say what to drain, with --rank, --name, --host or --node");
  }
  MUSTER_ASSIGN_OR_RETURN(const ChosenJob job, ChooseJob(arguments.addresses));
  MUSTER_ASSIGN_OR_RETURN(const Reading before,
                          FetchReport(job.addresses, job.token, kAnswerTimeout));
  MUSTER_ASSIGN_OR_RETURN(const std::vector<ReplicaId> drained,
                          Operate(before.source, job.token, request, kAnswerTimeout));
  if (arguments.timeout == absl::ZeroDuration())
    return PrintResult("draining " + HumanRanks(drained) + "\n");

  const absl::Time deadline = MonotonicNow() + arguments.timeout;
  for (absl::Time last_heard = MonotonicNow();; absl::SleepFor(absl::Milliseconds(200))) {
    const absl::StatusOr<Reading> now = FetchReport(job.addresses, job.token, kAnswerTimeout);
    const std::vector<ReplicaId> remaining = now.ok() ? Remaining(drained, now->report) : drained;
    if (remaining.empty()) return PrintResult("drained " + HumanRanks(drained) + "\n");
    if (now.ok()) last_heard = MonotonicNow();
    if (MonotonicNow() - last_heard > 3 * kAnswerTimeout) {
      return WithContext(now.status(), "the drain has begun, but its end is not known");
    }
    if (MonotonicNow() >= deadline) {
      return absl::DeadlineExceededError(
          absl::StrFormat("%s did not leave within %s, and may yet; `muster status` shows why",
                          HumanRanks(remaining), HumanDuration(arguments.timeout)));
    }
  }
}

}  // namespace

Command DrainCommand() {
  const auto arguments = std::make_shared<Arguments>();
  agents::OperatorRequest& request = arguments->request;
  const auto number = [](absl::string_view text) { return ParseInteger(text, 0, kMaxRanks - 1); };
  const auto host = [](absl::string_view text) { return ParseText(Trim(text)); };
  const auto name = [&request](absl::string_view text) {
    request.names.emplace_back(text);
    return absl::OkStatus();
  };
  return {
      .name = "drain",
      .summary = "Have replicas or a host leave a running job, without losing a step",
      .footer = kFooter,
      .flags = {CoordinatorOperand(arguments->addresses),
                ListFlag("--rank,--replica", "R", "The replica that has this rank", request.ranks,
                         number),
                {"--name", "NAME", "The replica with this MUSTER_REPLICA_NAME; may be repeated",
                 name, /*required=*/false, /*repeatable=*/true},
                ListFlag("--host", "NAME", "All replicas on the host with this name", request.hosts,
                         host),
                ListFlag("--node", "I", "All replicas on the host with this --node-rank",
                         request.nodes, number),
                SwitchFlag("--force", "Even if fewer than --min-replicas would be left",
                           request.force),
                DurationFlag("--timeout", "How long to wait until they have left; 0 for not at all",
                             arguments->timeout)},
      .run = [arguments] { return ExitStatus(Drain(*arguments)); }};
}

}  // namespace muster::cli
