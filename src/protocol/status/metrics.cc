#include "protocol/status/metrics.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <map>
#include <span>
#include <vector>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>

#include "base/text.h"

namespace muster::status {
namespace {

struct Label {
  absl::string_view name;
  std::string value;
};

// The shortest text that reads back as the same number.
std::string NumberText(double value) {
  if (std::isnan(value)) return "NaN";
  if (std::isinf(value)) return value < 0 ? "-Inf" : "+Inf";
  std::array<char, 32> text = {};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr};
}

// A label's value must be UTF-8 without a line break, and may well be shown on a terminal.
void AppendLabel(std::string* out, const Label& label) {
  absl::StrAppend(out, label.name, "=\"",
                  absl::StrReplaceAll(Printable(label.value), {{"\\", "\\\\"}, {"\"", "\\\""}}),
                  "\"");
}

class Exposition {
 public:
  // A name that ends in "_total" is a counter's.
  Exposition& Family(absl::string_view name, absl::string_view help) {
    family_ = absl::StrCat("muster_", name);
    absl::StrAppend(&text_, "# HELP ", family_, " ", help, "\n# TYPE ", family_,
                    family_.ends_with("_total") ? " counter\n" : " gauge\n");
    return *this;
  }

  template <typename Number>
  void Add(Number value, const std::vector<Label>& labels = {}) {
    text_ += family_;
    if (!labels.empty()) absl::StrAppend(&text_, "{", absl::StrJoin(labels, ",", AppendLabel), "}");
    absl::StrAppend(&text_, " ", NumberText(static_cast<double>(value)), "\n");
  }

  void Add(absl::Duration value, const std::vector<Label>& labels = {}) {
    Add(absl::ToDoubleSeconds(value), labels);
  }

  const std::string& Text() const { return text_; }

 private:
  std::string family_;
  std::string text_;
};

void AddLeader(bool leads, Exposition& out) {
  out.Family("leader", "Whether this coordinator leads, and does not stand by.").Add(leads);
}

template <typename Item, typename Kind>
void AddCounts(const std::vector<Item>& items, Kind Item::* kind, const char* label,
               Exposition& out) {
  std::map<std::string, int> counts;
  for (const Item& item : items) ++counts[NameOf(item.*kind)];
  for (const auto& [name, count] : counts) out.Add(count, {{label, name}});
}

void AddJob(const Report& report, Exposition& out) {
  const JobStatus& job = report.job;
  out.Family("step", "Steps committed.").Add(job.step);
  out.Family("final_step", "The step at which the job ends.").Add(job.total_steps);
  out.Family("quorum_id", "The number of the latest quorum.").Add(Raw(job.quorum));
  out.Family("quorum_members", "Replicas in that quorum.")
      .Add(std::ranges::count_if(job.replicas, &ReplicaStatus::in_quorum));
  out.Family("finished", "Whether the job has finished.").Add(job.finished);
  out.Family("failed", "Whether the job has failed.").Add(!report.failure().ok());
  out.Family("waiting", "Whether something holds the job up.").Add(!Waits(report).empty());
  out.Family("stragglers", "Members that are much slower than the median.")
      .Add(Stragglers(job).size());
  AddCounts(job.replicas, &ReplicaStatus::activity, "activity",
            out.Family("replicas", "Replicas, by what they are doing."));
  AddCounts(report.hosts, &agents::NodeStatus::state, "state",
            out.Family("hosts", "Hosts with a muster run, by their state."));
  const store::Summary& summary = report.store;
  out.Family("nodes_connected", "Ranks that are connected to the store.").Add(summary.connected);
  out.Family("store_keys", "Keys in the store.").Add(summary.keys);
  out.Family("store_bytes", "The store's size.").Add(summary.store_bytes);
  out.Family("pending_calls", "Calls that wait in the store or at a barrier.")
      .Add(summary.pending_calls);
}

void AddProgress(const Progress& progress, Exposition& out) {
  const Progress::Totals& totals = progress.totals;
  out.Family("steps_per_second", "The rate over the last ten seconds.")
      .Add(progress.steps_per_second);
  out.Family("goodput_ratio", "The share of the time since the first commit that was not lost.");
  if (const std::optional<double> goodput = progress.goodput()) out.Add(*goodput);
  out.Family("lost_seconds", "Time between quorums, healing, waiting, and on lost steps.")
      .Add(progress.lost);
  out.Family("quorums_total", "Quorums formed.").Add(totals.quorums);
  out.Family("failures_total", "Members that failed.").Add(totals.failures);
  out.Family("recoveries_total", "Failed members that have committed again.")
      .Add(totals.recoveries);
  out.Family("rollbacks_total", "Losses of the newest state.").Add(totals.rollbacks);
  out.Family("healed_bytes_total", "State that members were healed with.").Add(totals.healed_bytes);
  out.Family("recovery_seconds_total", "The time that those recoveries took, by phase.");
  for (std::size_t i = 0; i < totals.phases.size(); ++i) {
    out.Add(totals.phases[i], {{"phase", Recovery::kPhaseNames[i]}});
  }

  const auto last = std::find_if(progress.recoveries.rbegin(), progress.recoveries.rend(),
                                 [](const Recovery& recovery) { return recovery.done(); });
  if (last == progress.recoveries.rend()) return;
  out.Family("last_recovery_seconds", "The latest recovery, by phase.");
  for (std::size_t i = 0; i < last->phases.size(); ++i) {
    out.Add(last->phases[i].value_or(absl::ZeroDuration()), {{"phase", Recovery::kPhaseNames[i]}});
  }
  out.Family("last_recovery_bytes", "The state that it transferred.").Add(last->bytes);
  out.Family("last_recovery_sources", "How many members sent that.").Add(last->sources.size());
}

template <typename Item>
std::span<const Item> Foremost(const std::vector<Item>& items) {
  return {items.data(), std::min(items.size(), kMostReplicaSeries)};
}

void AddCheckpoint(const JobStatus& job, Exposition& out) {
  if (!job.checkpoint_step) return;
  out.Family("checkpoint_step", "The step of the newest checkpoint.").Add(*job.checkpoint_step);
  out.Family("checkpoint_age_seconds", "How long ago that was written.").Add(job.checkpoint_age);
}

void AddReplicas(const Report& report, Exposition& out) {
  const auto add_each = [&](const auto ReplicaStatus::* field) {
    for (const ReplicaStatus& replica : Foremost(report.job.replicas)) {
      out.Add(replica.*field, {{"rank", absl::StrCat(Raw(replica.replica))},
                               {"name", replica.name},
                               {"host", replica.host}});
    }
  };
  out.Family("replica_step", "The step that a replica last reported.");
  add_each(&ReplicaStatus::step);
  out.Family("replica_own_seconds", "What a step takes in a replica's own code.");
  add_each(&ReplicaStatus::own_time);
  out.Family("torchft_replica_step", "The step of a torchft replica in its last quorum.");
  std::map<std::string, std::int64_t> steps;  // Two names may be printed alike.
  for (const TorchftReplica& replica : Foremost(report.torchft)) {
    steps[Printable(replica.name)] = replica.step;
  }
  for (const auto& [name, step] : steps) out.Add(step, {{"name", name}});
}

}  // namespace

std::string MetricsOf(const Report& report) {
  Exposition out;
  AddLeader(true, out);
  AddJob(report, out);
  AddProgress(report.progress, out);
  AddCheckpoint(report.job, out);
  AddReplicas(report, out);
  return out.Text();
}

std::string MetricsOfStandby() {
  Exposition out;
  AddLeader(false, out);
  return out.Text();
}

}  // namespace muster::status
