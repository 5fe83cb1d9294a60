#include "launch/policy/exit_summary.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "base/log.h"
#include "protocol/status/report.h"

namespace muster::launch {

void ExitSummary::Suspect(ReplicaId rank, const Exit& exit) {
  if (!error_names_suspect_) suspect_ = {.rank = rank, .exit = exit};
}

void ExitSummary::Clear(ReplicaId rank) {
  if (error_.ok() && suspect_ && suspect_->rank == rank) suspect_.reset();
}

void ExitSummary::FailBecauseOf(ReplicaId rank, const Exit& exit, const std::string& reason) {
  if (!error_.ok()) return;
  Suspect(rank, exit);
  error_names_suspect_ = true;
  error_ = absl::AbortedError(
      absl::StrFormat("rank %d %s %s", Raw(rank) + exit.shard, DescribeExit(exit), reason));
}

void ExitSummary::Interrupt(int signal) {
  if (signal_ == 0) signal_ = signal;
}

int ExitSummary::Report(const std::string& last_line, SupervisorEnv& env) const {
  if (!error_.ok()) ReportError(env);
  if (absl::IsInvalidArgument(error_)) return 2;
  env.Log(LogInfo, last_line);
  if (signal_ != 0) return 128 + signal_;
  return error_.ok() ? 0 : 1;
}

std::string ExitSummary::Outcome(const JobStatus& job, bool goes_on_elsewhere,
                                 const RunSummary& run) const {
  const std::string stage = job.stage > 0 ? absl::StrCat(" of stage ", job.stage + 1) : "";
  const std::string when = job.total_steps == 0 ? "after"
                                                : absl::StrFormat("at step %d%s%s after", job.step,
                                                                  status::OfTotal(job), stage);
  if (signal_ != 0) return absl::StrCat("was stopped by ", SignalName(signal_), " ", when);
  if (!error_.ok()) return "failed " + when;
  if (goes_on_elsewhere) return "goes on without this host, which left " + when;
  return job.finished ? run.Result(job) : "ended " + when;
}

void ExitSummary::ReportError(SupervisorEnv& env) const {
  std::string message(error_.message());
  if (suspect_ && !error_names_suspect_) {
    absl::StrAppend(&message, "; last failure: rank ", Raw(suspect_->rank) + suspect_->exit.shard,
                    " ", DescribeExit(suspect_->exit));
  }
  if (!suspect_ || suspect_->exit.last_output.empty()) {
    return env.Log(LogError, message);
  }
  env.Log(LogError, message + "; its last output:");
  for (const std::string& line : suspect_->exit.last_output) env.Log(LogError, "  | " + line);
}

}  // namespace muster::launch
