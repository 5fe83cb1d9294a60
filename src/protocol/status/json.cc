#include "protocol/status/json.h"

#include <array>
#include <optional>
#include <variant>
#include <vector>

#include <nlohmann/json.hpp>

namespace muster::status {
namespace {

using Json = nlohmann::ordered_json;

// Escaped, since a terminal may take some characters beyond ASCII for commands.
std::string Line(const Json& object) {
  return object.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + "\n";
}

double Seconds(absl::Duration duration) {
  return static_cast<double>(absl::ToInt64Microseconds(duration)) / 1e6;
}

double Seconds(absl::Time time) { return Seconds(time - absl::UnixEpoch()); }

Json Seconds(const std::optional<absl::Duration>& duration) {
  return duration ? Json(Seconds(*duration)) : Json();
}

template <typename Items, typename Convert>
Json ArrayOf(const Items& items, const Convert& convert) {
  Json array = Json::array();
  for (const auto& item : items) array.push_back(convert(item));
  return array;
}

Json Ranks(const std::vector<ReplicaId>& ranks) { return ArrayOf(ranks, Raw<ReplicaId>); }

Json MemberJson(const ReplicaStatus& replica) {
  return {{"rank", Raw(replica.replica)},
          {"activity", NameOf(replica.activity)},
          {"step", replica.step},
          {"connected", replica.connected},
          {"in_quorum", replica.in_quorum},
          {"holds_state", replica.holds_state},
          {"spare", replica.spare},
          {"name", replica.name},
          {"host", replica.host},
          {"draining", replica.draining},
          {"own_seconds", Seconds(replica.own_time)},
          {"slowdown", static_cast<double>(replica.cost) / Shares::kUsualCost},
          {"stack", replica.stack.empty() ? Json() : Json(replica.stack)}};
}

Json RecoveryJson(const Recovery& recovery) {
  Json phases = Json::object();
  for (std::size_t i = 0; i < recovery.phases.size(); ++i) {
    phases[Recovery::kPhaseNames[i]] = Seconds(recovery.phases[i]);
  }
  return {{"rank", Raw(recovery.replica)},
          {"cause", recovery.cause},
          {"began", Seconds(recovery.began)},
          {"done", recovery.done()},
          {"phases", phases},
          {"survivors_resumed", Seconds(recovery.survivors_resumed)},
          {"bytes", recovery.bytes},
          {"sources", Ranks(recovery.sources)}};
}

void AddProgress(const Progress& progress, Json& object) {
  const std::optional<double> goodput = progress.goodput();
  object["time"] = Seconds(progress.now);
  object["steps_per_second"] = progress.steps_per_second;
  object["goodput"] = goodput ? Json(*goodput) : Json();
  object["lost_seconds"] = Seconds(progress.lost);
  object["failures"] = progress.totals.failures;
  object["recoveries"] = ArrayOf(progress.recoveries, RecoveryJson);
  object["timeline"] = ArrayOf(progress.timeline, [](const Progress::Entry& entry) {
    return Json{{"time", Seconds(entry.time)},
                {"event", entry.kind},
                {"message", entry.text},
                {"trouble", entry.trouble}};
  });
  object["steps"] = ArrayOf(progress.samples, [](const Progress::Sample& sample) {
    return Json::array({Seconds(sample.time), sample.step});
  });
}

Json FieldsOf(const event::QuorumFormed& e) {
  return {
      {"members", Ranks(e.members)}, {"healing", Ranks(e.healing)}, {"spares", Ranks(e.spares)}};
}

Json FieldsOf(const event::Healed& e) {
  return {{"bytes", e.bytes},
          {"skipped_bytes", e.skipped_bytes},
          {"sources", Ranks(e.sources)},
          {"seconds", Seconds(e.duration)}};
}

Json FieldsOf(const event::Connected& e) { return {{"name", e.name}, {"host", e.host}}; }

Json FieldsOf(const event::Quarantined& e) {
  return {{"peer", Raw(e.peer)}, {"seconds", Seconds(e.duration)}};
}

Json FieldsOf(const event::RolledBack& e) {
  return {{"from_step", e.from_step}, {"step", e.to_step}};
}

Json FieldsOf(const event::Diverged& e) { return {{"ranks", Ranks(e.replicas)}, {"tie", e.tie}}; }

Json FieldsOf(const event::Draining& e) { return {{"ranks", Ranks(e.replicas)}}; }

Json FieldsOf(const event::NodeChanged& e) {
  constexpr std::array kChanges = {"joined", "left", "lost"};
  return {{"node", e.node}, {"host", e.name}, {"change", kChanges[Raw(e.kind)]}};
}

Json FieldsOf(const event::Straggling& e) {
  return {{"slowdown", static_cast<double>(e.percent) / 100}};
}

Json FieldsOf(const event::Restarting& e) { return {{"attempt", e.attempt}}; }
Json FieldsOf(const event::Recovered& e) { return RecoveryJson(e.recovery); }
Json FieldsOf(const auto& /*event*/) { return Json::object(); }

}  // namespace

std::string JsonOf(const Report& report) {
  const store::Summary& summary = report.store;
  const absl::Status& failure = report.failure();
  Json object = {{"standalone", report.standalone},
                 {"quorum", Raw(report.job.quorum)},
                 {"step", report.job.step},
                 {"total_steps", report.job.total_steps},
                 {"stage", report.job.stage + 1},
                 {"finished", report.job.finished},
                 {"failure", failure.ok() ? Json() : Json(std::string(failure.message()))},
                 {"waiting", Waits(report)},
                 {"ranks_per_replica", report.job.ranks_per_replica},
                 {"members", ArrayOf(report.job.replicas, MemberJson)},
                 {"nodes",
                  {{"expected", summary.ranks},
                   {"connected", summary.connected},
                   {"started", summary.started},
                   {"failed", Ranks(summary.failed)}}},
                 {"store", {{"keys", summary.keys}, {"bytes", summary.store_bytes}}},
                 {"term", report.term}};
  object["checkpoint"] = Json();
  if (const std::optional<std::int64_t>& step = report.job.checkpoint_step)
    object["checkpoint"] = {{"step", *step}, {"age_seconds", Seconds(report.job.checkpoint_age)}};
  object["hosts"] = ArrayOf(report.hosts, [](const agents::NodeStatus& host) {
    return Json{{"node", host.node},
                {"name", host.name},
                {"state", NameOf(host.state)},
                {"first_rank", Raw(host.first_rank)},
                {"workers", host.workers}};
  });
  object["stragglers"] = ArrayOf(Stragglers(report.job), [](const Straggler& straggler) {
    return Json{{"rank", Raw(straggler.replica)}, {"slowdown", straggler.slowdown}};
  });
  object["torchft"] = ArrayOf(report.torchft, [](const TorchftReplica& replica) {
    return Json{{"name", replica.name}, {"step", replica.step}, {"in_quorum", replica.in_quorum}};
  });
  AddProgress(report.progress, object);
  return Line(object);
}

std::string JsonOf(absl::Time time, const Event& event) {
  Json object = {{"time", Seconds(time)}, {"event", NameOf(event)}};
  std::visit(
      [&](const auto& which) {
        if constexpr (requires { which.replica; }) object["rank"] = Raw(which.replica);
        if constexpr (requires { which.quorum; }) object["quorum"] = Raw(which.quorum);
        if constexpr (requires { which.step; }) object["step"] = which.step;
        if constexpr (requires { which.stage; }) object["stage"] = which.stage + 1;
        object.update(FieldsOf(which));
      },
      event);
  object["message"] = Describe(event);
  return Line(object);
}

}  // namespace muster::status
