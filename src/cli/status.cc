#include "base/status.h"

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <nlohmann/json.hpp>

#include "base/posix.h"
#include "base/text.h"
#include "cli/commands.h"
#include "client/probe.h"

namespace muster::cli {
namespace {

using Json = nlohmann::ordered_json;

constexpr const char* kFooter = R"(Examples:
  muster status 10.0.0.1:29510
  MUSTER_TOKEN=$(cat token) muster status --json head:29510

A coordinator that has a token needs the same MUSTER_TOKEN here.
)";

struct Arguments {
  HostPort address;
  bool json = false;
  absl::Duration timeout = absl::Seconds(5);
};

Json ErrorOrNull(const absl::Status& status) {
  return status.ok() ? Json() : Json(std::string(status.message()));
}

std::vector<std::string> Waits(const session::Report& report) {
  std::vector<std::string> waits = report.coordination.waits;
  // Until a replica comes, the job may be one that has none.
  const bool trains = !report.job.replicas.empty() && !report.job.finished;
  if (trains && !report.job.waiting.empty()) waits.push_back(report.job.waiting);
  return waits;
}

std::string AsJson(const session::Report& report) {
  Json members = Json::array();
  for (const ReplicaStatus& replica : report.job.replicas) {
    members.push_back({{"rank", Raw(replica.replica)},
                       {"activity", replica.activity},
                       {"step", replica.step},
                       {"connected", replica.connected},
                       {"in_quorum", replica.in_quorum},
                       {"holds_state", replica.holds_state},
                       {"spare", replica.spare}});
  }
  const coordination::Summary& nodes = report.coordination;
  Json failed = Json::array();
  for (const ReplicaId rank : nodes.failed) failed.push_back(Raw(rank));
  const Json object = {
      {"standalone", report.standalone},
      {"quorum", Raw(report.job.quorum)},
      {"step", report.job.step},
      {"total_steps", report.job.total_steps},
      {"finished", report.job.finished},
      {"failure", ErrorOrNull(report.job.failure.ok() ? nodes.failure : report.job.failure)},
      {"waiting", Waits(report)},
      {"ranks_per_replica", report.job.ranks_per_replica},
      {"members", members},
      {"nodes",
       {{"expected", nodes.nodes},
        {"connected", nodes.connected},
        {"started", nodes.started},
        {"failed", failed}}},
      {"store", {{"keys", nodes.keys}, {"bytes", nodes.store_bytes}}}};
  return object.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::string AsText(const session::Report& report) {
  std::string text;
  const auto row = [&](absl::string_view name, absl::string_view value) {
    absl::StrAppendFormat(&text, "%-11s %s\n", name, Printable(value));
  };
  const coordination::Summary& nodes = report.coordination;
  const JobStatus& job = report.job;
  if (nodes.started || nodes.connected > 0) {
    row("nodes", absl::StrCat(nodes.connected, " of ", nodes.nodes, " connected",
                              nodes.failed.empty() ? "" : "; failed: " + HumanRanks(nodes.failed)));
    row("store", absl::StrCat(nodes.keys, nodes.keys == 1 ? " key, " : " keys, ",
                              HumanBytes(nodes.store_bytes)));
  }
  if (!job.replicas.empty()) {
    row("quorum", job.quorum == QuorumId{} ? "none yet" : absl::StrCat(Raw(job.quorum)));
    row("step", absl::StrCat(job.step, " of ", job.total_steps, job.finished ? ", finished" : ""));
  }
  for (const ReplicaStatus& replica : job.replicas) {
    const std::int64_t first = Raw(replica.replica);
    row(job.ranks_per_replica == 1
            ? absl::StrCat("rank ", first)
            : absl::StrCat("ranks ", first, "-", first + job.ranks_per_replica - 1),
        absl::StrCat(replica.activity, ", at step ", replica.step));
  }
  for (const absl::Status& failure : {job.failure, nodes.failure}) {
    if (!failure.ok()) row("failed", failure.message());
  }
  for (const std::string& wait : Waits(report)) absl::StrAppend(&text, Printable(wait), "\n");
  return text.empty() ? "no process has connected yet\n" : text;
}

absl::Status ShowStatus(const Arguments& arguments) {
  MUSTER_ASSIGN_OR_RETURN(
      const session::Report report,
      FetchReport(arguments.address, GetEnv("MUSTER_TOKEN").value_or(""), arguments.timeout));
  return PrintResult(arguments.json ? AsJson(report) : AsText(report));
}

}  // namespace

Command StatusCommand() {
  const auto arguments = std::make_shared<Arguments>();
  return {.name = "status",
          .summary = "Show a job's members, quorum and step, and who is waited for",
          .footer = kFooter,
          .flags = {Required(ParsedFlag("coordinator", "HOST:PORT", "The job's coordinator",
                                        arguments->address, HostPort::Parse)),
                    SwitchFlag("--json", "Print one line of JSON", arguments->json),
                    DurationFlag("--timeout", "How long to wait for it", arguments->timeout)},
          .run = [arguments] { return ExitStatus(ShowStatus(*arguments)); }};
}

}  // namespace muster::cli
