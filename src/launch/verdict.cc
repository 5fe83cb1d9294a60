#include "launch/verdict.h"

#include <csignal>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "base/log.h"
#include "base/time.h"

namespace muster::launch {
namespace {

std::string Count(std::int64_t count, const char* noun) {
  return absl::StrCat(count, " ", noun, count == 1 ? "" : "s");
}

}  // namespace

void Verdict::Suspect(ReplicaId rank, const Exit& exit) {
  if (!error_names_suspect_) suspect_ = {.rank = rank, .exit = exit};
}

void Verdict::Clear(ReplicaId rank) {
  if (error_.ok() && suspect_ && suspect_->rank == rank) suspect_.reset();
}

void Verdict::Fail(const absl::Status& error) { error_.Update(error); }

void Verdict::FailBecauseOf(ReplicaId rank, const Exit& exit, const std::string& reason) {
  if (!error_.ok()) return;
  Suspect(rank, exit);
  error_names_suspect_ = true;
  error_ = absl::AbortedError(
      absl::StrFormat("rank %d %s %s", Raw(rank) + exit.shard, DescribeExit(exit), reason));
}

void Verdict::Interrupt(int signal) {
  if (signal_ == 0) signal_ = signal;
}

void Verdict::OnFinisherExit(ReplicaId rank, const Exit& exit) {
  if (exit.clean()) {
    result_is_safe_ = true;
  } else if (exit.signal == SIGKILL || exit.fatal_signal() == SIGTERM) {
    killed_finisher_ = {.rank = rank, .exit = exit};
  } else {
    FailBecauseOf(rank, exit, "after its last step");
  }
}

int Verdict::Report(const Totals& totals, Host& host) {
  const bool held_elsewhere = totals.job.held_below || totals.job.held_above;
  if (killed_finisher_ && !result_is_safe_ && !held_elsewhere && signal_ == 0) {
    FailBecauseOf(killed_finisher_->rank, killed_finisher_->exit,
                  "after its last step, and no other worker with the final state exited cleanly");
  }
  if (!error_.ok()) ReportError(host);
  if (absl::IsInvalidArgument(error_)) return 2;

  host.Log(LogInfo,
           absl::StrFormat("the job %s %s, with %s and %s", Outcome(totals.job),
                           HumanDuration(totals.elapsed), Count(totals.failures, "failure"),
                           Count(totals.heals, "heal")));
  if (signal_ != 0) return 128 + signal_;
  return error_.ok() ? 0 : 1;
}

std::string Verdict::Outcome(const JobStatus& job) const {
  const std::string when =
      job.total_steps == 0 ? "after"
                           : absl::StrFormat("at step %d of %d after", job.step, job.total_steps);
  if (signal_ != 0) return absl::StrCat("was stopped by ", SignalName(signal_), " ", when);
  if (!error_.ok()) return "failed " + when;
  if (!job.finished && (job.held_below || job.held_above))
    return "goes on without this host, which left " + when;
  return job.finished ? absl::StrCat("finished ", Count(job.step, "step"), " in") : "ended " + when;
}

void Verdict::ReportError(Host& host) const {
  std::string message(error_.message());
  if (suspect_ && !error_names_suspect_) {
    absl::StrAppend(&message, "; last failure: rank ", Raw(suspect_->rank) + suspect_->exit.shard,
                    " ", DescribeExit(suspect_->exit));
  }
  if (!suspect_ || suspect_->exit.last_output.empty()) {
    host.Log(LogError, message);
    return;
  }
  host.Log(LogError, message + "; its last output:");
  for (const std::string& line : suspect_->exit.last_output) host.Log(LogError, "  | " + line);
}

}  // namespace muster::launch
