#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include <absl/time/time.h>

#include "protocol/quorum/events.h"

namespace muster::launch {

// What the job has trained while this `muster run` watched, for the last line of the log.
class RunSummary {
 public:
  // Returns a line for the log if the job has just resumed, and else nothing.
  std::string Note(const Event& event, const JobStatus& job);
  void NoteStatus(const JobStatus& job);
  void NoteStart(absl::Time now) { began_ = std::min(began_, now); }
  absl::Time began() const { return began_; }  // Before any restart of all.
  void AddRecoveries(int failures, int heals);

  // Of a job that has finished, up to its elapsed time: "finished 3000 steps in".
  std::string Result(const JobStatus& job) const;
  // From "with 1 failure and 1 heal" on.
  std::string Details() const;

 private:
  struct Stage {
    std::int64_t first = 0;
    std::int64_t last = 0;
    bool resumed = false;  // If `first` is above zero without that, this node joined there.
  };

  std::int64_t Trained() const;

  std::map<int, Stage> stages_;
  std::vector<std::int64_t> rollbacks_;  // The step that each went to.
  absl::Time began_ = absl::InfiniteFuture();
  int failures_ = 0;
  int heals_ = 0;
};

}  // namespace muster::launch
