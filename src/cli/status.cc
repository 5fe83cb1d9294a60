#include "base/status.h"

#include <unistd.h>

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_split.h>
#include <absl/time/clock.h>

#include "base/checks.h"
#include "base/log.h"
#include "base/posix.h"
#include "base/text.h"
#include "base/time.h"
#include "cli/command.h"
#include "cli/job_choice.h"
#include "protocol/status/json.h"
#include "rpc/client/probe.h"
#include "rpc/stream/client_stream.h"

namespace muster::cli {
namespace {

constexpr const char* kFooter = R"(Examples:
  muster status
  muster status --stacks
  muster status --watch a:29510,b:29510,c:29510
  MUSTER_TOKEN_FILE=token muster status --json head:29510

With no address, it shows your jobs on this host. One on another host needs its token here.
)";

// In a larger job, only those that are not simply at work get a row.
constexpr std::size_t kMostRows = 32;

struct Arguments {
  std::vector<HostPort> addresses;
  bool json = false;
  bool watch = false;
  bool all = false;
  bool stacks = false;
  absl::Duration interval = absl::Seconds(1);
  std::optional<absl::Duration> timeout;
};

class Table {
 public:
  void Row(absl::string_view name, absl::string_view value) {
    absl::StrAppendFormat(&text_, "%-11s %s\n", Printable(name), Printable(value));
  }
  void Line(absl::string_view line) { absl::StrAppend(&text_, Printable(line), "\n"); }
  const std::string& text() const { return text_; }

 private:
  std::string text_;
};

void AddJob(const status::Report& report, Table& table) {
  const JobStatus& job = report.job;
  const status::Progress& progress = report.progress;
  table.Row("quorum", job.quorum == QuorumId{} ? "none yet" : absl::StrCat(Raw(job.quorum)));
  table.Row("step", absl::StrCat(job.step, status::OfTotal(job), job.finished ? ", finished" : ""));
  if (const std::optional<double> goodput = progress.goodput()) {
    table.Row("rate", absl::StrFormat("%.4g steps/s", progress.steps_per_second));
    table.Row("goodput",
              absl::StrFormat("%.1f%%, with %d %s", 100 * *goodput, progress.totals.failures,
                              progress.totals.failures == 1 ? "failure" : "failures"));
  }
  if (job.checkpoint_step) {
    table.Row(
        "checkpoint",
        absl::StrCat("step ", *job.checkpoint_step, ", ",
                     HumanDuration(absl::Trunc(job.checkpoint_age, absl::Seconds(1))), " ago"));
  }
}

void AddReplicas(const JobStatus& job, bool all, Table& table) {
  std::size_t left_out = 0;
  for (const ReplicaStatus& replica : job.replicas) {
    const bool is_slow = replica.in_quorum && replica.cost > Shares::kUsualCost;
    const bool at_work = replica.activity == Activity::kTraining && !replica.draining && !is_slow;
    if (at_work && !all && job.replicas.size() > kMostRows) {
      ++left_out;
      continue;
    }
    const std::int64_t first = Raw(replica.replica);
    table.Row(job.ranks_per_replica == 1
                  ? absl::StrCat("rank ", first)
                  : absl::StrCat("ranks ", first, "-", first + job.ranks_per_replica - 1),
              absl::StrCat(
                  NameOf(replica.activity), ", at step ", replica.step,
                  replica.draining ? ", draining" : "",
                  is_slow ? absl::StrFormat(", %.1f times as slow, with a smaller share",
                                            static_cast<double>(replica.cost) / Shares::kUsualCost)
                          : "",
                  replica.name.empty() ? "" : ", as " + Quoted(replica.name),
                  replica.host.empty() ? "" : ", on " + replica.host));
  }
  if (left_out > 0)
    table.Row("", absl::StrCat(left_out, " replicas are training; --all lists them"));
  for (const auto& [replica, slowdown] : status::Stragglers(job)) {
    table.Row("straggler", absl::StrFormat("rank %d takes %.1f times as long as the median",
                                           Raw(replica), slowdown));
  }
}

// Workers that are at the same place are shown together.
void AddStacks(const JobStatus& job, const std::vector<ReplicaId>& asked, Table& table) {
  std::vector<std::pair<std::string, std::vector<ReplicaId>>> places;
  for (const ReplicaStatus& replica : job.replicas) {
    if (!std::ranges::binary_search(asked, replica.replica)) continue;
    const std::string stack = replica.stack.empty()
                                  ? "No answer: the process may be stopped, or cut off."
                                  : replica.stack;
    auto place =
        std::ranges::find_if(places, [&](const auto& each) { return each.first == stack; });
    if (place == places.end()) place = places.insert(place, {stack, {}});
    place->second.push_back(replica.replica);
  }
  for (const auto& [stack, ranks] : places) {
    table.Line("");
    table.Line(HumanRanks(ranks) + ":");
    for (const absl::string_view line : absl::StrSplit(stack, '\n', absl::SkipEmpty()))
      table.Line(absl::StrCat("  ", line));
  }
}

// `asked` gets those whose stacks are wanted.
absl::StatusOr<Reading> Read(const Arguments& arguments, const ChosenJob& job,
                             std::vector<ReplicaId>& asked) {
  const absl::Duration timeout = arguments.timeout.value_or(absl::Seconds(5));
  MUSTER_ASSIGN_OR_RETURN(Reading reading, FetchReport(job.addresses, job.token, timeout));
  if (!arguments.stacks) return reading;
  MUSTER_ASSIGN_OR_RETURN(asked,
                          Operate(reading.source, job.token,
                                  {.action = agents::OperatorRequest::Action::kStacks}, timeout));
  // A replica's other ranks answer with their next heartbeat.
  const bool is_sharded = reading.report.job.ranks_per_replica > 1;
  const absl::Time deadline = MonotonicNow() + absl::Seconds(2);
  const auto has_answered = [&](const ReplicaStatus& replica) {
    return !replica.stack.empty() || !std::ranges::binary_search(asked, replica.replica);
  };
  do {
    absl::SleepFor(absl::Milliseconds(50));
    MUSTER_ASSIGN_OR_RETURN(reading, FetchReport(job.addresses, job.token, timeout));
  } while (MonotonicNow() < deadline &&
           (is_sharded || !std::ranges::all_of(reading.report.job.replicas, has_answered)));
  return reading;
}

std::string AsText(const status::Report& report, bool all, const std::vector<ReplicaId>& asked) {
  Table table;
  const store::Summary& summary = report.store;
  if (summary.started || summary.connected > 0) {
    table.Row(
        "nodes",
        absl::StrCat(summary.connected, " of ", summary.ranks, " connected",
                     summary.failed.empty() ? "" : "; failed: " + HumanRanks(summary.failed)));
    table.Row("store", absl::StrCat(summary.keys, summary.keys == 1 ? " key, " : " keys, ",
                                    HumanBytes(summary.store_bytes)));
  }
  if (!report.job.replicas.empty()) AddJob(report, table);
  for (const agents::NodeStatus& host : report.hosts) {
    if (host.state == agents::NodeState::kPresent && !all && report.hosts.size() > kMostRows)
      continue;
    table.Row(absl::StrCat("host ", host.node), absl::StrCat(host.name, ", ", NameOf(host.state)));
  }
  AddReplicas(report.job, all, table);
  for (const status::TorchftReplica& replica : report.torchft) {
    table.Row("torchft", absl::StrCat(Quoted(replica.name),
                                      replica.in_quorum ? absl::StrCat(", at step ", replica.step)
                                                        : ", not in the quorum"));
  }
  for (const absl::Status& failure : {report.job.failure, summary.failure}) {
    if (!failure.ok()) table.Row("failed", failure.message());
  }
  for (const std::string& wait : status::Waits(report)) table.Line(wait);
  AddStacks(report.job, asked, table);
  return table.text().empty() ? "no process has connected yet\n" : table.text();
}

absl::Status ShowJob(const Arguments& arguments, const ChosenJob& job) {
  MUSTER_RETURN_IF_ERROR(CheckTimeouts({{"--interval", arguments.interval}}));
  const bool redraws = arguments.watch && !arguments.json && isatty(STDOUT_FILENO) != 0;
  const std::string before = redraws ? "\x1b[H\x1b[2J" : "";
  const std::string after = arguments.watch && !arguments.json && !redraws ? "\n" : "";
  absl::Time last_heard = MonotonicNow();
  for (bool first = true;; first = false, absl::SleepFor(arguments.interval)) {
    std::vector<ReplicaId> asked;
    const absl::StatusOr<Reading> reading = Read(arguments, job, asked);
    // Once it has been seen, it may be on its way back.
    if (!reading.ok() && (first || IsRefusal(reading.status()))) return reading.status();
    if (!reading.ok()) {
      if (MonotonicNow() - last_heard > arguments.timeout.value_or(absl::Minutes(1))) {
        return WithContext(reading.status(), "the job may have ended with its coordinator");
      }
      MUSTER_RETURN_IF_ERROR(PrintResult(before));
      LogWarning(reading.status().message());
      continue;
    }
    last_heard = MonotonicNow();
    const status::Report& report = reading->report;
    MUSTER_RETURN_IF_ERROR(PrintResult(absl::StrCat(
        before, arguments.json ? status::JsonOf(report) : AsText(report, arguments.all, asked),
        after)));
    if (!arguments.watch || report.job.finished || !report.failure().ok()) return absl::OkStatus();
  }
}

absl::Status ShowStatus(const Arguments& arguments) {
  if (arguments.watch) {
    MUSTER_ASSIGN_OR_RETURN(const ChosenJob job, ChooseJob(arguments.addresses));
    return ShowJob(arguments, job);
  }
  MUSTER_ASSIGN_OR_RETURN(const std::vector<ChosenJob> jobs, ChooseJobs(arguments.addresses));
  absl::Status status;
  for (const ChosenJob& job : jobs) {
    if (jobs.size() > 1 && !arguments.json) {
      status.Update(PrintResult(absl::StrCat(&job == jobs.data() ? "" : "\n", job.label, ":\n")));
    }
    status.Update(ShowJob(arguments, job));
  }
  return status;
}

}  // namespace

Command StatusCommand() {
  const auto arguments = std::make_shared<Arguments>();
  return {
      .name = "status",
      .summary = "Show a job's members, quorum and step, and who is waited for",
      .footer = kFooter,
      .flags =
          {CoordinatorOperand(arguments->addresses),
           SwitchFlag("--json", "Print one line of JSON", arguments->json),
           SwitchFlag("--all", "List every replica and host of a large job", arguments->all),
           SwitchFlag("--stacks", "Also show where each worker's program is", arguments->stacks),
           SwitchFlag("--watch", "Show it again and again, until the job ends", arguments->watch),
           DurationFlag("--interval", "How often", arguments->interval),
           ParsedFlag("--timeout", "D", "How long to wait for it (default 5s; 1m once it was seen)",
                      arguments->timeout, ParseDuration)},
      .run = [arguments] { return ExitStatus(ShowStatus(*arguments)); }};
}

}  // namespace muster::cli
