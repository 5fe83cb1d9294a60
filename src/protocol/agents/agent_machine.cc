#include "protocol/agents/agent_machine.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <utility>

#include <absl/strings/str_format.h>

#include "base/limits.h"
#include "base/text.h"
#include "base/variants.h"

namespace muster::fleet {
namespace {

using Change = event::HostChanged::Kind;

// For a host whose stream has dropped to dial again.
constexpr absl::Duration kTimeToReturn = absl::Seconds(2);

std::string FlagsOf(const Arrival& arrival) {
  return absl::StrFormat("-n %d --ranks-per-replica %d --restart %s", arrival.workers,
                         arrival.ranks_per_replica, arrival.restart_all ? "all" : "failed");
}

std::string WaitingFor(const std::vector<int>& nodes) {
  return absl::StrFormat("waiting for %s to start", HumanHosts(nodes));
}

// The one replica that an event is about, if no other host needs it.
std::optional<ReplicaId> SubjectOf(const Event& event) {
  if (IsOneOf<event::Benched>(event)) return std::nullopt;
  return std::visit(
      [](const auto& which) -> std::optional<ReplicaId> {
        if constexpr (requires { which.replica; }) return which.replica;
        return std::nullopt;
      },
      event);
}

}  // namespace

std::string HumanHosts(const std::vector<int>& nodes) {
  std::vector<ReplicaId> numbers;
  numbers.reserve(nodes.size());
  for (const int node : nodes) numbers.push_back(ReplicaId{node});
  return HumanRanks(numbers).replace(0, 4, "host");
}

Effects FleetMachine::Receive(absl::Time now, ConnectionId from, const HostMessage& message) {
  if (const auto known = connections_.find(from); known != connections_.end()) {
    const int node = known->second;
    Host& host = hosts_.at(node);
    host.lost_at = now + rules_.heartbeat_timeout;
    std::visit([&](const auto& content) { Handle(node, host, content); }, message);
  } else if (const auto* arrival = std::get_if<Arrival>(&message)) {
    Admit(now, from, *arrival);
  } else {
    effects_.close.push_back(from);
  }
  return End();
}

void FleetMachine::Disconnected(absl::Time now, ConnectionId connection) {
  const auto known = connections_.extract(connection);
  if (!known) return;
  Host& host = hosts_.at(known.mapped());
  host.connection.reset();
  host.lost_at = std::min(host.lost_at, now + kTimeToReturn);
}

Effects FleetMachine::Tick(absl::Time now) {
  // Silence while the coordinator itself did not run is nobody's fault.
  const bool paused = now - std::exchange(last_tick_, now) > rules_.heartbeat_timeout / 2;
  for (auto& [node, host] : hosts_) {
    if (host.state != State::kPresent || host.arrival.in_process) continue;
    if (paused) host.lost_at = now + rules_.heartbeat_timeout;
    if (now >= host.lost_at) Depart(node, host, State::kLost);
  }
  if (shape_ && !plan_.go) Replan();
  if (plan_.go && !restarts_all()) {
    const std::vector<int> absent = job_.started() ? std::vector<int>() : Absent();
    plan_.waiting = absent.empty() ? "" : WaitingFor(absent);
  }
  return End();
}

void FleetMachine::Admit(absl::Time now, ConnectionId from, Arrival arrival) {
  ForgetEndedRun(arrival);
  absl::Status error = CheckShape(arrival);
  const auto holder = hosts_.find(arrival.node);
  const bool replaces =
      holder != hosts_.end() && holder->second.arrival.incarnation != arrival.incarnation;
  if (error.ok() && replaces && holder->second.connection) {
    error = {arrival.returning ? absl::StatusCode::kAborted : absl::StatusCode::kAlreadyExists,
             absl::StrFormat("%s is host %d of this job; give each host its own --node-rank, and "
                             "each job its own --coordinator",
                             Quoted(holder->second.arrival.name), arrival.node)};
  }
  if (!error.ok()) {
    effects_.send.emplace_back(from, Refusal{error});
    effects_.close.push_back(from);
    return;
  }
  if (!shape_) shape_ = arrival;
  const bool is_news =
      holder == hosts_.end() || replaces || holder->second.state != State::kPresent;
  Host& host = hosts_[arrival.node];
  if (replaces) {
    if (host.state == State::kPresent) Depart(arrival.node, host, State::kLost);
    host = {};
  }
  Detach(host);
  host.arrival = arrival;
  host.connection = from;
  host.state = State::kPresent;
  host.lost_at = now + rules_.heartbeat_timeout;
  connections_[from] = arrival.node;
  effects_.send.emplace_back(from, Admission{arrival.node, shape_->nodes, rules_, job_.run()});
  if (is_news) {
    effects_.events.emplace_back(event::HostChanged{arrival.node, arrival.name, Change::kJoined});
  }
}

// Those that the job starts with, and that have not come.
std::vector<int> FleetMachine::Absent() const {
  std::vector<int> nodes;
  for (int node = 0; shape_ && node < shape_->nodes; ++node) {
    if (!hosts_.contains(node)) nodes.push_back(node);
  }
  return nodes;
}

bool FleetMachine::AllHaveLeft() const {
  return std::ranges::all_of(hosts_,
                             [](const auto& host) { return host.second.state == State::kLeft; });
}

// A run that has left nothing to go on with must not bind the next one to its flags or its outcome.
void FleetMachine::ForgetEndedRun(const Arrival& arrival) {
  if (!shape_ || (job_.started() && !restarts_all())) return;
  // The coordinator of a `muster run` has no next run, and only stays to tell latecomers.
  const bool failed =
      !plan_.failure.ok() && !arrival.returning && !in_first_host_ && Dependants(false).empty();
  const bool latecomer =
      FlagsOf(arrival) == FlagsOf(*shape_) && !Absent().empty() && !hosts_.contains(arrival.node);
  if (!failed && (latecomer || !AllHaveLeft())) return;
  effects_.new_run = !job_.started();
  hosts_.clear();
  shape_.reset();
  plan_ = announced_ = {};
}

// Also fills in what the host has left open.
absl::Status FleetMachine::CheckShape(Arrival& arrival) const {
  if (shape_ && !arrival.job_id.empty() && !shape_->job_id.empty() &&
      arrival.job_id != shape_->job_id) {
    return absl::FailedPreconditionError(
        "that coordinator is another job's; give this job another port with --coordinator :PORT");
  }
  if (shape_ && FlagsOf(arrival) != FlagsOf(*shape_)) {
    return absl::InvalidArgumentError(absl::StrFormat("this host has %s, but the job's have %s",
                                                      FlagsOf(arrival), FlagsOf(*shape_)));
  }
  const int world = rules_.expected_replicas > 0 || job_.started() ? job_.roster().world_size() : 0;
  const int known = shape_ ? shape_->nodes : world / arrival.workers;
  if (arrival.nodes == 0) arrival.nodes = known;
  if (arrival.nodes == 0) {
    return absl::InvalidArgumentError(
        "the coordinator does not know how many hosts the job starts with; give --nnodes");
  }
  if (arrival.node < 0) arrival.node = ChooseNode(arrival.workers);
  const std::int64_t processes = std::int64_t{arrival.nodes} * arrival.workers;
  // A host that is added may well count itself.
  const bool founder = !job_.started() && arrival.node < known;
  if (founder && (arrival.nodes != known || (world != 0 && processes != world))) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "--nnodes %d with -n %d makes %d workers, but the coordinator's job starts with %d",
        arrival.nodes, arrival.workers, processes, world != 0 ? world : known * arrival.workers));
  }
  if (std::max<std::int64_t>(arrival.node + 1, arrival.nodes) * arrival.workers > kMaxRanks) {
    return absl::InvalidArgumentError(absl::StrFormat("a job has at most %d ranks", kMaxRanks));
  }
  if (arrival.restart_all && arrival.node >= (shape_ ? shape_->nodes : arrival.nodes)) {
    return absl::InvalidArgumentError(
        "with --restart all, no host can be added: the job has all of its --nnodes");
  }
  return absl::OkStatus();
}

// The number of a host that is out of reach is not given away, since its workers may be running.
int FleetMachine::ChooseNode(int workers) const {
  // After a restart, one that sat out the last quorum is known only from the job's size.
  const auto& processes = job_.roster().processes();
  const int past_known =
      std::max(job_.roster().world_size() / workers,
               processes.empty() ? 0 : Raw(processes.rbegin()->first) / workers + 1);
  for (int node = in_first_host_ && !hosts_.contains(0) ? 1 : 0;; ++node) {
    const auto host = hosts_.find(node);
    if (host == hosts_.end() ? !job_.started() || restarts_all() || node >= past_known
        : restarts_all()     ? !host->second.connection
                             : host->second.state == State::kLeft) {
      return node;
    }
  }
}

void FleetMachine::Handle(int /*node*/, Host& host, const Arrival& /*arrival*/) { Detach(host); }

void FleetMachine::Handle(int node, Host& host, const Standing& standing) {
  const bool changed = !host.standing || host.standing->attempt != standing.attempt ||
                       host.standing->stage != standing.stage;
  host.standing = standing;
  host.done = standing.stage == Stage::kDone;
  if (node == 0 && !standing.master.empty()) plan_.master = standing.master;
  if (restarts_all() && standing.stage == Stage::kGaveUp) {
    plan_.failure.Update(absl::AbortedError(standing.reason));
  } else if (restarts_all() && standing.attempt > plan_.attempt) {
    // From any other stage, it is this coordinator that has forgotten.
    Restart(standing.attempt, standing.stage == Stage::kStopping ? standing.reason : "");
  }
  if (changed) Replan();
  Brief(node, host);
}

void FleetMachine::Handle(int node, Host& host, const ExitReport& report) {
  if (NodeOf(report.replica) != node) return;
  effects_.exits.emplace_back(report).vacates |= host.drained.contains(report.replica);
  if (!report.restarting) host.retired.insert(report.replica);
}

void FleetMachine::Handle(int node, Host& host, const Farewell& farewell) {
  // Or the job would wait for those that never started.
  if (!restarts_all()) ReportExits(node, host, /*restarting=*/false, farewell.vacates);
  Depart(node, host, State::kLeft);
  // The next run must not find this one's barriers passed.
  effects_.fresh_start = AllHaveLeft() && Absent().empty();
}

void FleetMachine::ReportExits(int node, const Host& host, bool restarting, bool vacates) {
  for (int rank = 0; rank < shape_->workers; rank += shape_->ranks_per_replica) {
    effects_.exits.push_back({ReplicaId{Raw(FirstRank(node)) + rank},
                              LaunchId{Raw(host.arrival.incarnation)}, restarting, vacates});
  }
}

void FleetMachine::Depart(int node, Host& host, State state) {
  Detach(host);
  host.state = state;
  host.standing.reset();
  const event::HostChanged change = {node, host.arrival.name,
                                     state == State::kLost ? Change::kLost : Change::kLeft};
  effects_.events.emplace_back(change);
  if (restarts_all() && plan_.go && !plan_.done && plan_.failure.ok()) {
    Restart(plan_.attempt + 1, Describe(change));
  }
  Replan();
}

void FleetMachine::Detach(Host& host) {
  if (const std::optional<ConnectionId> connection = std::exchange(host.connection, std::nullopt)) {
    connections_.erase(*connection);
    effects_.close.push_back(*connection);
  }
}

void FleetMachine::Restart(int attempt, const std::string& reason) {
  plan_ = {.attempt = attempt, .reason = reason, .master = plan_.master, .failure = plan_.failure};
  if (!reason.empty()) effects_.events.emplace_back(event::Restarting{attempt, reason});
}

void FleetMachine::Replan() {
  if (restarts_all()) return ReplanAttempt();
  if (plan_.go) return ReplanEnd();
  const auto first = hosts_.find(0);
  plan_.go = !plan_.master.empty() || job_.started() ||
             (first != hosts_.end() && first->second.state == State::kLeft);
  plan_.waiting = plan_.go ? "" : WaitingFor({0});
}

// The job's own checkpoint folder may go only when no worker can need it again.
void FleetMachine::ReplanEnd() {
  const auto runs = [](const auto& host) {
    return host.second.state == State::kPresent && !host.second.done;
  };
  const auto is_done = [](const auto& host) { return host.second.done; };
  plan_.done = std::ranges::any_of(hosts_, is_done) && std::ranges::none_of(hosts_, runs);
  plan_.clean = plan_.done && std::ranges::all_of(hosts_, is_done) && Absent().empty();
}

void FleetMachine::ReplanAttempt() {
  std::vector<int> awaited;
  std::array<int, Raw(Stage::kGaveUp) + 1> at = {};
  for (int node = 0; node < shape_->nodes; ++node) {
    const auto host = hosts_.find(node);
    const Standing* standing =
        host != hosts_.end() && host->second.standing ? &*host->second.standing : nullptr;
    if (standing == nullptr || standing->attempt != plan_.attempt ||
        standing->stage == Stage::kStopping) {
      awaited.push_back(node);
    } else {
      ++at[Raw(standing->stage)];
    }
  }
  const int ready = at[Raw(Stage::kReady)];
  if (!plan_.go && ready > 0 && at[Raw(Stage::kRunning)] + at[Raw(Stage::kDone)] > 0) {
    Restart(plan_.attempt + 1, "a host came back while the coordinator was away");
    return;
  }
  if (!plan_.go && awaited.empty()) {
    plan_.go = true;
    effects_.fresh_start = ready == shape_->nodes;
    if (effects_.fresh_start && job_.started()) {
      for (const auto& [node, host] : hosts_) ReportExits(node, host, /*restarting=*/true, false);
    }
  }
  plan_.done |= at[Raw(Stage::kDone)] == shape_->nodes;
  plan_.waiting = plan_.go ? "" : WaitingFor(awaited);
  plan_.clean = plan_.done;
}

void FleetMachine::Brief(int node, const Host& host) {
  if (!host.connection || !host.standing) return;
  effects_.send.emplace_back(*host.connection,
                             Briefing{host.standing->number,
                                      plan_,
                                      job_.status(FirstRank(node), shape_->workers),
                                      {host.drained.begin(), host.drained.end()}});
}

Effects FleetMachine::End() {
  announced_.waiting = plan_.waiting;  // That alone can wait for each host's next heartbeat.
  if (announced_ != plan_) {
    announced_ = plan_;
    for (const auto& [node, host] : hosts_) Brief(node, host);
  }
  return std::exchange(effects_, {});
}

Effects FleetMachine::Drain(const std::vector<ReplicaId>& replicas) {
  absl::btree_set<int> nodes;
  for (const ReplicaId replica : replicas) {
    const auto host = shape_ ? hosts_.find(NodeOf(replica)) : hosts_.end();
    if (host == hosts_.end() || host->second.state == State::kLeft) continue;
    host->second.drained.insert(replica);
    nodes.insert(host->first);
  }
  for (const int node : nodes) Brief(node, hosts_.at(node));
  return End();
}

bool FleetMachine::IsDrained(ReplicaId replica) const {
  const auto host = shape_ ? hosts_.find(NodeOf(replica)) : hosts_.end();
  return host != hosts_.end() && host->second.drained.contains(replica) &&
         !host->second.retired.contains(replica);
}

std::vector<HostStatus> FleetMachine::status() const {
  std::vector<HostStatus> all;
  for (const auto& [node, host] : hosts_) {
    constexpr std::array kStates = {"present", "out of reach", "left"};
    const bool draining = host.state == State::kPresent &&
                          std::ssize(host.drained) == shape_->workers / shape_->ranks_per_replica;
    all.push_back({node, host.arrival.name, draining ? "draining" : kStates[Raw(host.state)],
                   FirstRank(node), shape_->workers});
    if (host.state != State::kPresent) continue;
    std::ranges::set_difference(host.drained, host.retired, std::back_inserter(all.back().leaving));
  }
  return all;
}

std::vector<int> FleetMachine::Dependants(bool or_expected) const {
  std::vector<int> nodes = or_expected ? Absent() : std::vector<int>();
  for (const auto& [node, host] : hosts_) {
    if (host.state == State::kPresent) nodes.push_back(node);
  }
  std::ranges::sort(nodes);
  return nodes;
}

// Without the other hosts' ranks, so that a quorum costs each host no more in a larger job.
std::optional<Event> FleetMachine::ShareOf(const Event& event, int node) const {
  if (IsOneOf<event::Recovered, event::Draining, event::Restarting>(event)) return std::nullopt;
  const auto* formed = std::get_if<event::QuorumFormed>(&event);
  if (formed == nullptr) return event;
  const auto own = [&](const std::vector<ReplicaId>& ranks) {
    return std::vector(std::ranges::lower_bound(ranks, FirstRank(node)),
                       std::ranges::lower_bound(ranks, FirstRank(node + 1)));
  };
  return event::QuorumFormed{formed->quorum,       formed->step,        own(formed->members),
                             own(formed->healing), own(formed->spares), formed->stage,
                             formed->fresh};
}

Effects FleetMachine::Spread(const std::vector<Event>& events) {
  if (connections_.empty()) return {};
  absl::btree_map<int, std::vector<Event>> shares;
  for (const Event& event : events) {
    const auto* commit = std::get_if<event::Committed>(&event);
    const bool first_commit =
        commit != nullptr && std::exchange(committed_, commit->quorum) != commit->quorum;
    if (const std::optional<ReplicaId> subject = SubjectOf(event); subject && !first_commit) {
      shares[NodeOf(*subject)].push_back(event);
      continue;
    }
    // Only the first host logs these, or each would have a line for every other.
    if (IsOneOf<event::HostChanged>(event)) {
      shares[connections_.begin()->second].push_back(event);
      continue;
    }
    for (const auto& [connection, node] : connections_) {
      if (std::optional<Event> share = ShareOf(event, node))
        shares[node].push_back(*std::move(share));
    }
  }
  for (auto& [node, share] : shares) {
    const auto host = hosts_.find(node);
    if (host == hosts_.end() || !host->second.connection) continue;
    for (Event& event : share)
      effects_.send.emplace_back(*host->second.connection, std::move(event));
    Brief(node, host->second);
  }
  return End();
}

}  // namespace muster::fleet
