#include <algorithm>
#include <map>
#include <memory>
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
  muster restart --rank 3
  muster restart head:29510 --rank 12,13

The worker gets SIGTERM, so it leaves after its step. If it is still there after --grace-period, it
prints its stack and is killed. Its `muster run` then starts it again, and it heals.
)";

constexpr absl::Duration kAnswerTimeout = absl::Seconds(5);

struct Arguments {
  std::vector<HostPort> addresses;
  agents::OperatorRequest request = {.action = agents::OperatorRequest::Action::kRestart};
  absl::Duration timeout = absl::Minutes(10);
};

absl::Status Restart(const Arguments& arguments) {
  MUSTER_ASSIGN_OR_RETURN(const ChosenJob job, ChooseJob(arguments.addresses));
  MUSTER_ASSIGN_OR_RETURN(const Reading before,
                          FetchReport(job.addresses, job.token, kAnswerTimeout));
  MUSTER_ASSIGN_OR_RETURN(const std::vector<ReplicaId> ranks,
                          Operate(before.source, job.token, arguments.request, kAnswerTimeout));
  if (arguments.timeout == absl::ZeroDuration())
    return PrintResult("restarting " + HumanRanks(ranks) + "\n");

  std::map<ReplicaId, LaunchId> launches;
  for (const ReplicaStatus& replica : before.report.job.replicas)
    launches[replica.replica] = replica.launch;
  const absl::Time deadline = MonotonicNow() + arguments.timeout;
  for (;; absl::SleepFor(absl::Milliseconds(100))) {
    const absl::StatusOr<Reading> now = FetchReport(job.addresses, job.token, kAnswerTimeout);
    if (!now.ok())
      return WithContext(now.status(), "the restart has begun, but its end is not known");
    std::vector<ReplicaId> remaining = ranks;
    for (const ReplicaStatus& replica : now->report.job.replicas) {
      if (replica.launch != launches[replica.replica] &&
          (replica.committed || replica.ended_normally))
        std::erase(remaining, replica.replica);
    }
    if (remaining.empty()) return PrintResult("restarted " + HumanRanks(ranks) + "\n");
    if (MonotonicNow() >= deadline) {
      return absl::DeadlineExceededError(
          absl::StrFormat("%s took no step within %s, and may yet; `muster status` shows why",
                          HumanRanks(remaining), HumanDuration(arguments.timeout)));
    }
  }
}

}  // namespace

Command RestartCommand() {
  const auto arguments = std::make_shared<Arguments>();
  const auto number = [](absl::string_view text) { return ParseInteger(text, 0, kMaxRanks - 1); };
  return {.name = "restart",
          .summary = "Start a worker of a running job anew, while the others go on",
          .footer = kFooter,
          .flags = {CoordinatorOperand(arguments->addresses),
                    Required(ListFlag("--rank", "R", "The replica that has this rank",
                                      arguments->request.ranks, number)),
                    DurationFlag("--timeout",
                                 "How long to wait until it trains again; 0 for not at all",
                                 arguments->timeout)},
          .run = [arguments] { return ExitStatus(Restart(*arguments)); }};
}

}  // namespace muster::cli
