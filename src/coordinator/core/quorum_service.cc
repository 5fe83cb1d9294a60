#include "coordinator/core/quorum_service.h"

#include <algorithm>
#include <cstddef>
#include <utility>

#include "base/limits.h"
#include "base/random.h"
#include "base/status.h"
#include "base/time.h"
#include "coordinator/storage/quorum_record.h"

namespace muster {
namespace {

// While a write lasts. A peer that sends more is hung up on, and dials again.
constexpr std::size_t kMaxQueuedInputs = std::size_t{1} << 18U;

template <typename Sinks, typename Messages>
void SendAll(const Sinks& sinks, const Messages& messages) {
  for (const auto& [id, message] : messages) {
    const auto found = sinks.find(id);
    if (found != sinks.end() && found->second != nullptr) found->second->Send(message);
  }
}

template <typename Sinks>
bool IsOpen(const Sinks& sinks, ConnectionId id) {
  const auto found = sinks.find(id);
  return found != sinks.end() && found->second != nullptr;
}

}  // namespace

absl::StatusOr<std::unique_ptr<QuorumService>> QuorumService::Start(Options options) {
  MUSTER_RETURN_IF_ERROR(options.quorum.Validate());
  std::optional<DurableState> stored;
  if (options.storage) {
    MUSTER_ASSIGN_OR_RETURN(stored, LoadQuorum(*options.storage));
  }
  MUSTER_ASSIGN_OR_RETURN(JobMachine machine,
                          JobMachine::Create(MonotonicNow(), options.quorum, RandomId(), stored));
  return std::unique_ptr<QuorumService>(new QuorumService(std::move(options), std::move(machine)));
}

QuorumService::QuorumService(Options options, JobMachine machine)
    : options_(std::move(options)),
      machine_(std::move(machine)),
      agents_(options_.quorum, machine_, options_.in_first_agent),
      timer_([this] { RunTimer(); }) {}

QuorumService::~QuorumService() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  timer_changed_.notify_one();
  timer_.join();
}

// Before every input, so that a leader that wakes from a freeze acts on none.
bool QuorumService::IsHealthy() {
  if (options_.storage && health_.ok()) StepDown(options_.storage->CheckLease());
  return health_.ok();
}

void QuorumService::StepDown(const absl::Status& why) {
  health_.Update(why);
  if (health_.ok()) return;
  inputs_.clear();
  written_.notify_all();
  while (!connections_.empty()) CloseConnection(connections_.begin()->first);
  while (!agent_connections_.empty()) CloseConnection(agent_connections_.begin()->first);
}

bool QuorumService::Accepts(ConnectionId from) {
  if (!IsHealthy()) return false;
  if (inputs_.size() < kMaxQueuedInputs)
    return IsOpen(connections_, from) || IsOpen(agent_connections_, from);
  if (IsOpen(connections_, from)) connections_[from]->Close();
  if (IsOpen(agent_connections_, from)) agent_connections_[from]->Close();
  Forget(from);
  return false;
}

void QuorumService::Submit(Input input) {
  inputs_.push_back(std::move(input));
  RunInputs();
}

void QuorumService::RunInputs() {
  while (!write_ && !inputs_.empty() && IsHealthy()) {
    const Input input = std::move(inputs_.front());
    inputs_.pop_front();
    input(MonotonicNow());
  }
  if (write_) timer_changed_.notify_one();
}

void QuorumService::ApplyEffects(absl::Time now, Effects effects) {
  if (effects.persist && options_.storage) {
    DurableState state = *std::exchange(effects.persist, std::nullopt);
    write_ = {
        .run = [this, state = std::move(state)] { return StoreQuorum(*options_.storage, state); },
        .then =
            [this, now, effects = std::move(effects)]() mutable {
              machine_.NoteStored(MonotonicNow());
              ApplyEffects(now, std::move(effects));
            }};
    return;
  }
  // The agents first: a supervisor must hear of an event before a worker can exit because of it.
  Publish(now, effects.events);
  tracker_.NoteStep(now, machine_.step());
  SendAll(connections_, effects.send);
  for (const ConnectionId id : effects.close) CloseConnection(id);
  if (effects.wake_at < std::exchange(wake_at_, effects.wake_at)) timer_changed_.notify_one();
}

void QuorumService::ApplyEffects(absl::Time now, agents::Effects effects) {
  if (std::exchange(effects.fresh_start, false) && options_.on_fresh_start) {
    if (options_.storage) {
      write_ = {.run =
                    [this] {
                      options_.on_fresh_start();
                      return absl::OkStatus();
                    },
                .then =
                    [this, now, effects = std::move(effects)]() mutable {
                      ApplyEffects(now, std::move(effects));
                    }};
      return;
    }
    options_.on_fresh_start();
  }
  if (effects.new_run) machine_.ForgetExits();
  SendAll(agent_connections_, effects.send);
  for (const ConnectionId id : effects.close) CloseConnection(id);
  Publish(now, effects.events);
  // Each may need a write of its own.
  std::ranges::reverse(effects.exits);
  for (const agents::ExitReport& exit : effects.exits) {
    inputs_.emplace_front([this, exit](absl::Time time) {
      if (exit.vacates) machine_.Vacate(exit.replica);
      ApplyEffects(time, machine_.ConfirmExit(time, exit.replica, exit.launch, exit.restarting));
    });
  }
}

void QuorumService::Publish(absl::Time now, const std::vector<Event>& events) {
  if (events.empty()) return;
  for (const Event& event : events) {
    if (options_.on_event) options_.on_event(now, event);
    if (std::optional<Recovery> recovery = tracker_.Note(now, event)) {
      Publish(now, {event::Recovered{*std::move(recovery)}});
    }
  }
  SendAll(agent_connections_, agents_.ForwardEvents(events).send);
}

void QuorumService::CloseConnection(ConnectionId id) {
  const auto member = connections_.extract(id);
  if (member && member.mapped() != nullptr) member.mapped()->Close();
  const auto agent = agent_connections_.extract(id);
  if (agent && agent.mapped() != nullptr) agent.mapped()->Close();
}

void QuorumService::WatchDelays(absl::Time now) {
  if (now < next_delay_watch_) return;
  const JobStatus job = machine_.status(ReplicaId{0}, kMaxRanks);
  // Its cost grows with the job.
  next_delay_watch_ = now + absl::Milliseconds(500) * (1 + job.replicas.size() / 1000);
  const status::Delay delay = delays_.Note(now, job);
  tracker_.NoteDelay(now, delay);
  Publish(now, delay.events);
}

// The quorum machine wakes it several times in each heartbeat timeout.
void QuorumService::RunTimer() {
  std::unique_lock lock(mutex_);
  while (IsHealthy()) {
    if (write_) {
      lock.unlock();
      const absl::Status written = write_->run();
      lock.lock();
      const Write write = *std::exchange(write_, std::nullopt);
      StepDown(written);
      if (health_.ok()) write.then();
      RunInputs();
      written_.notify_all();
      continue;
    }
    if (stopping_) break;
    inputs_.emplace_back([this](absl::Time now) { ApplyEffects(now, machine_.Tick(now)); });
    inputs_.emplace_back([this](absl::Time now) { WatchDelays(now); });
    Submit([this](absl::Time now) { ApplyEffects(now, agents_.Tick(now)); });
    if (!write_) WaitUntil(timer_changed_, lock, wake_at_);
  }
}

void QuorumService::Flush() {
  std::unique_lock lock(mutex_);
  const auto reached = std::make_shared<bool>(false);
  Submit([reached](absl::Time /*now*/) { *reached = true; });
  written_.wait(lock, [&] { return *reached || !health_.ok(); });
}

ConnectionId QuorumService::Attach(Connection& connection) {
  const std::lock_guard lock(mutex_);
  const ConnectionId id{++last_connection_};
  connections_[id] = &connection;
  load_.Note(connections_.size(), heartbeat_timeout());
  if (!IsHealthy() || inputs_.size() >= kMaxQueuedInputs) CloseConnection(id);
  return id;
}

ConnectionId QuorumService::Attach(AgentConnection& connection) {
  const std::lock_guard lock(mutex_);
  const ConnectionId id{++last_connection_};
  agent_connections_[id] = &connection;
  if (!IsHealthy() || inputs_.size() >= kMaxQueuedInputs) CloseConnection(id);
  return id;
}

void QuorumService::Receive(ConnectionId from, const MemberMessage& message) {
  const std::lock_guard lock(mutex_);
  if (!Accepts(from)) return;
  Submit([this, from, message](absl::Time now) {
    if (!connections_.contains(from)) return;
    ApplyEffects(now, machine_.Receive(now, from, message));
    // It may have been drained while it was starting.
    const auto* registration = std::get_if<RegisterRequest>(&message);
    if (registration == nullptr || !agents_.IsDrained(registration->replica)) return;
    inputs_.emplace_front([this, replica = registration->replica](absl::Time time) {
      ApplyEffects(time, machine_.Drain(time, {replica}));
    });
  });
}

void QuorumService::Receive(ConnectionId from, const agents::AgentMessage& message) {
  const std::lock_guard lock(mutex_);
  if (!Accepts(from)) return;
  Submit([this, from, message](absl::Time now) {
    if (agent_connections_.contains(from)) ApplyEffects(now, agents_.Receive(now, from, message));
  });
}

void QuorumService::Detach(ConnectionId connection) {
  const std::lock_guard lock(mutex_);
  Forget(connection);
}

void QuorumService::Forget(ConnectionId id) {
  if (IsOpen(agent_connections_, id)) {
    agent_connections_[id] = nullptr;
    Submit([this, id](absl::Time now) {
      if (agent_connections_.erase(id) > 0) agents_.Disconnected(now, id);
    });
  } else if (IsOpen(connections_, id)) {
    connections_[id] = nullptr;
    Submit([this, id](absl::Time now) {
      if (connections_.erase(id) > 0) ApplyEffects(now, machine_.Disconnected(now, id));
    });
  }
}

absl::StatusOr<std::vector<ReplicaId>> QuorumService::Operate(
    const agents::OperatorRequest& request) {
  using enum agents::OperatorRequest::Action;
  const std::lock_guard lock(mutex_);
  if (!IsHealthy()) return health_;
  if (agents_.restarts_all() && request.action != kStacks) {
    return absl::FailedPreconditionError("a job with --restart all cannot go on without a worker");
  }
  JobStatus job = machine_.status();
  // The agents know it before any worker has come.
  if (job.replicas.empty()) job.ranks_per_replica = std::max(agents_.ranks_per_replica(), 1);
  MUSTER_ASSIGN_OR_RETURN(
      const ChosenReplicas chosen,
      ChooseReplicas(request, job, agents_.status(), options_.quorum.min_replicas));
  const std::vector<ReplicaId>& replicas = chosen.replicas;
  if (request.action != kDrain) {
    const auto act = request.action == kRestart ? &JobMachine::Restart : &JobMachine::AskForStacks;
    Submit([this, act, replicas](absl::Time now) {
      ApplyEffects(now, (machine_.*act)(now, replicas));
    });
    return replicas;
  }
  // The agents first, so that none restarts a worker that has left.
  Submit([this, chosen](absl::Time now) {
    ApplyEffects(now, agents_.Drain(chosen.replicas, chosen.nodes));
  });
  Submit([this, replicas](absl::Time now) { ApplyEffects(now, machine_.Drain(now, replicas)); });
  return replicas;
}

JobStatus QuorumService::status() const {
  const std::lock_guard lock(mutex_);
  return machine_.status();
}

status::Report QuorumService::report() const {
  const std::lock_guard lock(mutex_);
  return {.job = machine_.status(),
          .hosts = agents_.status(),
          .hosts_waiting = agents_.waiting(),
          .progress = tracker_.Read(MonotonicNow()),
          .heartbeat_timeout = options_.quorum.heartbeat_timeout,
          .term = options_.storage ? options_.storage->term() : 0};
}

std::vector<int> QuorumService::Dependents(bool or_expected) const {
  const std::lock_guard lock(mutex_);
  return agents_.Dependents(or_expected);
}

absl::Status QuorumService::health() const {
  const std::lock_guard lock(mutex_);
  return health_.ok() && options_.storage ? options_.storage->CheckLease() : health_;
}

}  // namespace muster
