#pragma once

#include <optional>
#include <string>

#include <absl/status/status.h>
#include <absl/time/time.h>

#include "launch/exit.h"
#include "launch/host.h"

namespace muster::launch {

// Collects what decides the exit status, and writes the last lines of the log. It takes a
// replica by its leader's rank, and names the rank that the `Exit` is of.
class Verdict {
 public:
  // A worker's failure explains a later error of the job, unless that worker recovers first.
  void Suspect(ReplicaId rank, const Exit& exit);
  void Clear(ReplicaId rank);
  bool has_suspect() const { return suspect_.has_value(); }

  // The first error stays. InvalidArgument means wrong usage.
  void Fail(const absl::Status& error);
  void FailBecauseOf(ReplicaId rank, const Exit& exit, const std::string& reason);
  void Interrupt(int signal);

  // The exit of a worker that had ended its loop with the job's final state.
  void OnFinisherExit(ReplicaId rank, const Exit& exit);
  const absl::Status& error() const { return error_; }
  bool result_is_safe() const { return result_is_safe_; }

  struct Totals {
    JobStatus job;
    absl::Duration elapsed;
    int failures = 0;
    int heals = 0;
  };
  // Logs the error, if any, and the summary. Returns the exit status.
  int Report(const Totals& totals, Host& host);

 private:
  struct Culprit {
    ReplicaId rank;
    Exit exit;
  };
  std::string Outcome(const JobStatus& job) const;  // Up to the elapsed time.
  void ReportError(Host& host) const;

  absl::Status error_;
  std::optional<Culprit> suspect_;
  bool error_names_suspect_ = false;
  std::optional<Culprit> killed_finisher_;
  bool result_is_safe_ = false;  // A finisher has exited with status 0.
  int signal_ = 0;
};

}  // namespace muster::launch
