#include "coordinator/coordinator.h"

#include <algorithm>
#include <utility>

#include "base/random.h"
#include "base/status.h"
#include "base/time.h"
#include "storage/quorum_record.h"

namespace muster {
namespace {

template <typename Lines, typename Messages>
void SendAll(const Lines& lines, const Messages& messages) {
  for (const auto& [id, message] : messages) {
    if (const auto found = lines.find(id); found != lines.end()) found->second->Send(message);
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<Coordinator>> Coordinator::Start(Options options) {
  MUSTER_RETURN_IF_ERROR(options.quorum.Validate());
  std::optional<DurableState> stored;
  if (options.storage) {
    MUSTER_ASSIGN_OR_RETURN(stored, LoadQuorum(*options.storage));
  }
  MUSTER_ASSIGN_OR_RETURN(
      JobMachine machine,
      JobMachine::Create(MonotonicNow(), options.quorum, RandomId(), stored));
  return std::unique_ptr<Coordinator>(new Coordinator(std::move(options), std::move(machine)));
}

Coordinator::Coordinator(Options options, JobMachine machine)
    : options_(std::move(options)),
      machine_(std::move(machine)),
      fleet_(options_.quorum, machine_, options_.in_first_host),
      timer_([this] { RunTimer(); }) {}

Coordinator::~Coordinator() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  timer_changed_.notify_one();
  timer_.join();
}

// Before every input, so that a leader that wakes from a freeze acts on none.
bool Coordinator::IsFit() {
  if (options_.storage && health_.ok()) Retire(options_.storage->CheckTenure());
  return health_.ok();
}

void Coordinator::Retire(const absl::Status& why) {
  health_.Update(why);
  if (health_.ok()) return;
  while (!connections_.empty()) CloseConnection(connections_.begin()->first);
  while (!hosts_.empty()) CloseConnection(hosts_.begin()->first);
}

void Coordinator::Carry(absl::Time now, const Effects& effects) {
  if (effects.persist && options_.storage) {
    Retire(StoreQuorum(*options_.storage, *effects.persist));
    machine_.NoteStored(MonotonicNow());
  }
  if (!health_.ok()) return;
  // The hosts first: a supervisor must hear of an event before a worker can exit because of it.
  Publish(now, effects.events);
  chronicle_.NoteStep(now, machine_.step());
  SendAll(connections_, effects.send);
  for (const ConnectionId id : effects.close) CloseConnection(id);
  if (effects.wake_at < std::exchange(wake_at_, effects.wake_at)) timer_changed_.notify_one();
}

void Coordinator::Carry(absl::Time now, const fleet::Effects& effects) {
  if (effects.fresh_start && options_.on_fresh_start) options_.on_fresh_start();
  if (effects.new_run) machine_.ForgetExits();
  SendAll(hosts_, effects.send);
  for (const ConnectionId id : effects.close) CloseConnection(id);
  Publish(now, effects.events);
  for (const fleet::ExitReport& exit : effects.exits) {
    if (exit.vacates) machine_.Vacate(exit.replica);
    if (health_.ok())
      Carry(now, machine_.ConfirmExit(now, exit.replica, exit.launch, exit.restarting));
  }
}

void Coordinator::Publish(absl::Time now, const std::vector<Event>& events) {
  if (events.empty()) return;
  for (const Event& event : events) {
    if (options_.on_event) options_.on_event(now, event);
    if (std::optional<Recovery> recovery = chronicle_.Note(now, event)) {
      Publish(now, {event::Recovered{*std::move(recovery)}});
    }
  }
  SendAll(hosts_, fleet_.Spread(events).send);
}

void Coordinator::CloseConnection(ConnectionId id) {
  if (const auto member = connections_.extract(id)) member.mapped()->Close();
  if (const auto host = hosts_.extract(id)) host.mapped()->Close();
}

// The quorum machine wakes it several times in each heartbeat timeout.
void Coordinator::RunTimer() {
  std::unique_lock lock(mutex_);
  while (!stopping_ && IsFit()) {
    const absl::Time now = MonotonicNow();
    Carry(now, machine_.Tick(now));
    if (health_.ok()) Carry(now, fleet_.Tick(now));
    WaitUntil(timer_changed_, lock, wake_at_);
  }
}

ConnectionId Coordinator::Attach(Connection& connection) {
  const std::lock_guard lock(mutex_);
  const ConnectionId id{++last_connection_};
  connections_[id] = &connection;
  load_.Note(connections_.size(), heartbeat_timeout());
  if (!IsFit()) CloseConnection(id);
  return id;
}

ConnectionId Coordinator::Attach(HostConnection& connection) {
  const std::lock_guard lock(mutex_);
  const ConnectionId id{++last_connection_};
  hosts_[id] = &connection;
  if (!IsFit()) CloseConnection(id);
  return id;
}

void Coordinator::Receive(ConnectionId from, const MemberMessage& message) {
  const std::lock_guard lock(mutex_);
  if (!IsFit() || !connections_.contains(from)) return;
  const absl::Time now = MonotonicNow();
  Carry(now, machine_.Receive(now, from, message));
  // It may have been drained while it was starting.
  const auto* greeting = std::get_if<Greeting>(&message);
  if (greeting != nullptr && fleet_.IsDrained(greeting->replica)) {
    Carry(now, machine_.Drain(now, {greeting->replica}));
  }
}

void Coordinator::Receive(ConnectionId from, const fleet::HostMessage& message) {
  const std::lock_guard lock(mutex_);
  if (!IsFit() || !hosts_.contains(from)) return;
  const absl::Time now = MonotonicNow();
  Carry(now, fleet_.Receive(now, from, message));
}

void Coordinator::Detach(ConnectionId connection) {
  const std::lock_guard lock(mutex_);
  const absl::Time now = MonotonicNow();
  if (hosts_.erase(connection) > 0) fleet_.Disconnected(now, connection);
  if (connections_.erase(connection) > 0 && IsFit())
    Carry(now, machine_.Disconnected(now, connection));
}

void Coordinator::ConfirmExit(ReplicaId replica, LaunchId launch, bool restarting) {
  const std::lock_guard lock(mutex_);
  if (IsFit()) Carry(MonotonicNow(), fleet::Effects{.exits = {{replica, launch, restarting}}});
}

absl::StatusOr<std::vector<ReplicaId>> Coordinator::Drain(const DrainRequest& request) {
  const std::lock_guard lock(mutex_);
  if (!IsFit()) return health_;
  if (fleet_.restarts_all()) {
    return absl::FailedPreconditionError("a job with --restart all cannot go on without a worker");
  }
  MUSTER_ASSIGN_OR_RETURN(
      std::vector<ReplicaId> replicas,
      ChooseToDrain(request, machine_.status(), fleet_.status(), options_.quorum.min_replicas));
  const absl::Time now = MonotonicNow();
  // The hosts first, so that none restarts a worker that has left.
  Carry(now, fleet_.Drain(replicas));
  Carry(now, machine_.Drain(now, replicas));
  return replicas;
}

JobStatus Coordinator::status() const {
  const std::lock_guard lock(mutex_);
  return machine_.status();
}

monitor::Report Coordinator::report() const {
  const std::lock_guard lock(mutex_);
  return {.job = machine_.status(),
          .hosts = fleet_.status(),
          .hosts_waiting = fleet_.waiting(),
          .progress = chronicle_.Read(MonotonicNow()),
          .heartbeat_timeout = options_.quorum.heartbeat_timeout,
          .term = options_.storage ? options_.storage->term() : 0};
}

std::vector<int> Coordinator::Dependants(bool or_expected) const {
  const std::lock_guard lock(mutex_);
  return fleet_.Dependants(or_expected);
}

absl::Status Coordinator::health() const {
  const std::lock_guard lock(mutex_);
  return health_.ok() && options_.storage ? options_.storage->CheckTenure() : health_;
}

}  // namespace muster
