#pragma once

#include <optional>
#include <string>

#include <absl/status/status.h>

#include "launch/policy/exit.h"
#include "launch/policy/run_summary.h"
#include "launch/policy/supervisor_env.h"

namespace muster::launch {

// Collects what decides the exit status, and writes the last lines of the log. It takes a
// replica by its first rank, and names the rank that the `Exit` is of.
class ExitSummary {
 public:
  // A worker's failure explains a later error of the job, unless that worker recovers first.
  void Suspect(ReplicaId rank, const Exit& exit);
  void Clear(ReplicaId rank);
  bool has_suspect() const { return suspect_.has_value(); }

  // The first error stays. InvalidArgument means wrong usage.
  void Fail(const absl::Status& error) { error_.Update(error); }
  void FailBecauseOf(ReplicaId rank, const Exit& exit, const std::string& reason);
  void Interrupt(int signal);

  const absl::Status& error() const { return error_; }
  bool is_success() const { return error_.ok() && signal_ == 0; }

  // How the job ended, as the last line of the log has it before the elapsed time.
  std::string Outcome(const JobStatus& job, bool goes_on_elsewhere, const RunSummary& run) const;
  // Logs the error, if any, and then `last_line`. Returns the exit status.
  int Report(const std::string& last_line, SupervisorEnv& env) const;

 private:
  struct RootCause {
    ReplicaId rank;
    Exit exit;
  };
  void ReportError(SupervisorEnv& env) const;

  absl::Status error_;
  std::optional<RootCause> suspect_;
  bool error_names_suspect_ = false;
  int signal_ = 0;
};

}  // namespace muster::launch
