#include "launch/policy/run_summary.h"

#include <algorithm>
#include <span>
#include <variant>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include "protocol/status/report.h"

namespace muster::launch {
namespace {

// A long list is cut, as each of its entries has had a line of its own.
constexpr std::size_t kMostListed = 10;

std::string Count(std::int64_t count, const char* noun) {
  return absl::StrCat(count, " ", noun, count == 1 ? "" : "s");
}

std::string List(std::span<const std::int64_t> steps) {
  const std::size_t shown = std::min(steps.size(), kMostListed);
  return absl::StrJoin(steps.first(shown), ", ") + (shown < steps.size() ? ", ..." : "");
}

}  // namespace

std::string RunSummary::Note(const Event& event, const JobStatus& job) {
  if (const auto* rollback = std::get_if<event::RolledBack>(&event))
    rollbacks_.push_back(rollback->to_step);
  if (const auto* end = std::get_if<event::Finished>(&event)) {
    stages_.try_emplace(end->stage, Stage{end->step, end->step, true}).first->second.last =
        end->step;
  }
  const auto* formed = std::get_if<event::QuorumFormed>(&event);
  if (formed == nullptr) return "";
  const bool first =
      stages_.try_emplace(formed->stage, Stage{formed->step, formed->step, formed->fresh}).second;
  if (!first || !formed->fresh || formed->step == 0) return "";
  return absl::StrFormat("resuming%s from step %d%s",
                         formed->stage > 0 ? absl::StrCat(" stage ", formed->stage + 1) : "",
                         formed->step, job.stage == formed->stage ? status::OfTotal(job) : "");
}

void RunSummary::NoteStatus(const JobStatus& job) {
  if (job.finished) stages_.try_emplace(job.stage, Stage{job.step, job.step, true});
  if (const auto stage = stages_.find(job.stage); stage != stages_.end())
    stage->second.last = job.step;
}

void RunSummary::AddRecoveries(int failures, int heals) {
  failures_ += failures;
  heals_ += heals;
}

std::int64_t RunSummary::Trained() const {
  std::int64_t steps = 0;
  for (const auto& [number, stage] : stages_)
    steps += std::max<std::int64_t>(stage.last - stage.first, 0);
  return steps;
}

std::string RunSummary::Result(const JobStatus& job) const {
  if (Trained() == 0 && job.step > 0) {
    return absl::StrFormat(
        "had nothing left to train, as it was at step %d%s already, and ended after", job.step,
        status::OfTotal(job));
  }
  if (stages_.size() > 1) {
    std::vector<std::int64_t> steps;
    steps.reserve(stages_.size());
    for (const auto& [number, stage] : stages_) steps.push_back(stage.last);
    return absl::StrFormat("finished %d stages, of %s steps, in", stages_.size(), List(steps));
  }
  if (job.step >= job.total_steps || status::OfTotal(job).empty()) {
    return absl::StrCat("finished ", Count(job.step, "step"), " in");
  }
  return absl::StrFormat("finished early, as its program stopped at step %d of %d, in", job.step,
                         job.total_steps);
}

std::string RunSummary::Details() const {
  std::string text =
      absl::StrFormat("with %s and %s", Count(failures_, "failure"), Count(heals_, "heal"));
  if (!rollbacks_.empty()) {
    std::vector<std::int64_t> steps = rollbacks_;
    steps.erase(std::ranges::unique(steps).begin(), steps.end());
    absl::StrAppend(&text, ", and ", Count(std::ssize(rollbacks_), "rollback"), " (to step ",
                    List(steps), ")");
  }
  if (stages_.empty()) return text;
  absl::StrAppend(&text, "; this run trained ", Count(Trained(), "step"));
  // The stages before that one were whole when the run began.
  const auto begun = std::ranges::find_if(stages_.rbegin(), stages_.rend(),
                                          [](const auto& stage) { return stage.second.first > 0; });
  if (begun == stages_.rend()) return text;
  return absl::StrCat(text, begun->second.resumed ? ", having resumed from" : ", having joined at",
                      " step ", begun->second.first,
                      stages_.size() > 1 ? absl::StrCat(" of stage ", begun->first + 1) : "");
}

}  // namespace muster::launch
