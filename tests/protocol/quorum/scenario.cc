#include "protocol/quorum/scenario.h"

#include <algorithm>
#include <utility>
#include <variant>

#include <absl/strings/ascii.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <gtest/gtest.h>

#include "base/time.h"

namespace muster::test {
namespace {

// One origin for every run of the coordinator, so that scripts need not spell it.
constexpr std::uint64_t kOrigin = 1000;

std::string Join(const std::vector<ReplicaId>& ranks) {
  return absl::StrJoin(ranks, ",",
                       [](std::string* out, ReplicaId r) { absl::StrAppend(out, Raw(r)); });
}

std::string Show(const Version& version) {
  return absl::StrFormat("%d.%d", Raw(version.quorum), version.step);
}

// What the script records of a message: only what no event tells.
std::string Show(const CoordinatorMessage& message) {
  if (std::holds_alternative<ChangeWanted>(message)) return "change";
  if (std::holds_alternative<Abort>(message)) return "abort";
  if (std::holds_alternative<Released>(message)) return "release";
  if (const auto* announcement = std::get_if<Announcement>(&message)) {
    const Quorum& quorum = *announcement->quorum;
    return quorum.one_step && !quorum.transfer_only ? "one step" : "";
  }
  if (const auto* request = std::get_if<Request>(&message))
    return request->kind == Request::Kind::kDiscard ? "discard" : "request";
  if (const auto* finish = std::get_if<Finish>(&message))
    return "finish " + Show(finish->final_version);
  if (const auto* refusal = std::get_if<Refusal>(&message)) {
    return "refuse " + absl::StatusCodeToString(refusal->error.code());
  }
  return "";
}

}  // namespace

std::string Scenario::Run(const std::string& command) {
  const std::vector<std::string> parts = absl::StrSplit(command, ' ', absl::SkipEmpty());
  const std::string& verb = parts.at(0);
  const bool has_subject = verb != "start" && verb != "restart";
  Words words;
  for (std::size_t i = has_subject ? 2 : 1; i < parts.size(); ++i) {
    const bool is_version = absl::ascii_isdigit(parts[i][0]) || parts[i] == "none";
    words.insert(absl::StrSplit(is_version ? "version=" + parts[i] : parts[i], '='));
  }

  if (verb == "start") {
    Start(words);
  } else if (verb == "restart") {
    if (words.contains("forget")) disk_.reset();
    Boot();
  } else if (verb == "wait") {
    Wait(ParseDuration(parts.at(1)).value());
  } else {
    for (const auto rank : absl::StrSplit(parts.at(1), ','))
      RunFor(std::stoi(std::string(rank)), verb, words);
  }
  return std::exchange(transcript_, "");
}

void Scenario::Start(const Words& words) {
  for (const auto& [name, value] : words) {
    if (name == "replicas") options_.expected_replicas = std::stoi(value);
    if (name == "min") options_.min_replicas = std::stoi(value);
    if (name == "join_timeout") options_.join_timeout = ParseDuration(value).value();
    if (name == "step_timeout") options_.step_timeout = ParseDuration(value).value();
    if (name == "rollback_after") options_.rollback_after = ParseDuration(value).value();
  }
  supervised_ = !words.contains("unsupervised");
  Boot();
}

void Scenario::Boot() {
  for (auto& [rank, member] : members_) member.connection.reset();
  machine_.emplace(QuorumMachine::Create(now_, options_, kOrigin, disk_).value());
  Apply(machine_->Tick(now_));
}

void Scenario::RunFor(int rank, const std::string& verb, const Words& words) {
  if (verb == "connect" || !members_.contains(rank)) Connect(rank, words);
  Member& member = members_[rank];
  if (words.contains("version")) member.version = ParseVersion(words.at("version"));

  if (verb == "join") {
    SendJoin(member, words);
  } else if (verb == "drop") {
    Apply(machine_->Disconnected(now_, *std::exchange(member.connection, std::nullopt)));
  } else if (verb == "exit") {
    Apply(machine_->ConfirmExit(now_, ReplicaId{rank}, member.registration.launch,
                                !words.contains("for_good")));
  } else if (verb == "freeze" || verb == "wake" || verb == "hang" || verb == "stick" ||
             verb == "at") {
    member.stuck = verb == "stick";
    member.hung = verb == "hang" || member.stuck;
    Beat(member);
    member.frozen = verb == "freeze";
  } else if (verb != "connect") {
    ADD_FAILURE() << "unknown command " << verb;
  }
}

void Scenario::Connect(int rank, const Words& words) {
  Member& member = members_[rank];
  if (words.contains("old")) {
    std::swap(member.registration, *member.earlier);
  } else if (words.contains("new") || member.registration.incarnation == Incarnation{}) {
    const std::uint64_t id = ++last_id_;
    member = {
        .registration = {ReplicaId{rank}, Incarnation{id}, LaunchId{supervised_ ? id + 500 : 0},
                         std::max(rank + 1, options_.expected_replicas)},
        .earlier = member.registration,
        .version = Version{.origin = id}};
  }
  if (words.contains("world")) member.registration.world_size = std::stoi(words.at("world"));
  member.connection = ConnectionId{++last_id_};
  Apply(machine_->Receive(now_, *member.connection, member.registration));
}

void Scenario::SendJoin(Member& member, const Words& words) {
  const std::optional<QuorumHeader>& last = member.registration.last_quorum;
  muster::Join join = {.number = ++member.joins,
                       .version = member.version,
                       .total_steps = words.contains("steps") ? std::stoi(words.at("steps")) : 100,
                       .leaving = words.contains("leaving"),
                       .last_quorum = last && !words.contains("missed") ? last->id : QuorumId{}};
  for (const auto& [name, value] : words) {
    if (name == "prepared") join.prepared = ParseVersion(value);
    if (name == "closed") join.fault = {Fault::Kind::kLinkClosed, ReplicaId{std::stoi(value)}};
    if (name == "timeout") join.fault = {Fault::Kind::kLinkTimeout, ReplicaId{std::stoi(value)}};
    if (name == "hash") join.hash = std::stoi(value);
    if (name == "suspect") join.suspect = true;
    if (name == "mid_step") join.mid_step = true;
    if (name == "unhashed") join.can_hash = true;
    if (name == "stop") join.stop_step = std::stoi(value);
    if (name == "veto") join.fault = {.kind = Fault::Kind::kVeto};
  }
  Apply(machine_->Receive(now_, member.connection.value(), join));
}

void Scenario::Beat(Member& member) {
  if (!member.connection) return;
  member.calls += member.hung ? 0 : 1;
  Apply(machine_->Receive(now_, *member.connection,
                          Heartbeat{now_, member.version, !member.stuck, member.calls}));
}

void Scenario::Wait(absl::Duration duration) {
  const absl::Time end = now_ + duration;
  while (now_ < end) {
    now_ = std::min({wake_at_, now_ + absl::Milliseconds(500), end});
    for (auto& [rank, member] : members_) {
      if (!member.frozen) Beat(member);
    }
    Apply(machine_->Tick(now_));
  }
}

std::optional<Version> Scenario::ParseVersion(const std::string& text) const {
  if (text == "none") return std::nullopt;
  const std::pair<std::string, std::string> parts = absl::StrSplit(text, '.');
  return Version{QuorumId{std::stoull(parts.first)}, std::stoll(parts.second), kOrigin};
}

void Scenario::Apply(const Effects& effects) {
  wake_at_ = effects.wake_at;
  if (effects.persist) disk_ = effects.persist;
  for (const Event& event : effects.events) Record(event);

  std::map<std::string, std::vector<ReplicaId>> told;
  for (auto& [rank, member] : members_) {
    for (const auto& [connection, message] : effects.send) {
      if (member.connection != connection) continue;
      told[Show(message)].push_back(ReplicaId{rank});
      if (const auto* register_response = std::get_if<RegisterResponse>(&message)) {
        member.registration.admission = register_response->admission;
      } else if (const auto* announcement = std::get_if<Announcement>(&message)) {
        member.registration.last_quorum = announcement->quorum->header;
        member.version = announcement->quorum->header.base;
      }
    }
    if (std::ranges::count(effects.close, member.connection) > 0) member.connection.reset();
  }
  for (const auto& [what, ranks] : told) {
    if (!what.empty()) absl::StrAppendFormat(&transcript_, "%s to %s\n", what, Join(ranks));
  }
}

void Scenario::Record(const Event& event) {
  std::string line;
  if (const auto* formed = std::get_if<event::QuorumFormed>(&event)) {
    line = absl::StrFormat("quorum %d base=%s members=%s", Raw(formed->quorum),
                           Show(disk_->quorum->base), Join(formed->members));
    if (!formed->healing.empty()) line += " healing=" + Join(formed->healing);
  } else if (const auto* evicted = std::get_if<event::Evicted>(&event)) {
    line = absl::StrFormat("evict %d", Raw(evicted->replica));
  } else if (const auto* quarantined = std::get_if<event::Quarantined>(&event)) {
    line = absl::StrFormat("quarantine %d for %s", Raw(quarantined->replica),
                           HumanDuration(quarantined->duration));
  } else if (const auto* rollback = std::get_if<event::RolledBack>(&event)) {
    line = absl::StrFormat("rollback from %d to %d", rollback->from_step, rollback->to_step);
  } else if (std::holds_alternative<event::Waiting>(event) ||
             std::holds_alternative<event::Misconfigured>(event) ||
             std::holds_alternative<event::Failed>(event)) {
    line = Describe(event);
  }
  if (!line.empty()) transcript_ += line + "\n";
}

}  // namespace muster::test
