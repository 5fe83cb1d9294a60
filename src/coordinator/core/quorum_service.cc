#include "coordinator/core/quorum_service.h"

#include <algorithm>
#include <cstddef>
#include <utility>

#include "base/random.h"
#include "base/status.h"
#include "base/time.h"
#include "coordinator/storage/quorum_record.h"

namespace muster {
namespace {

// While a write lasts. A peer that sends more is hung up on, and dials again.
constexpr std::size_t kMaxQueuedInputs = std::size_t{1} << 18U;

template <typename Lines, typename Messages>
void SendAll(const Lines& lines, const Messages& messages) {
  for (const auto& [id, message] : messages) {
    const auto found = lines.find(id);
    if (found != lines.end() && found->second != nullptr) found->second->Send(message);
  }
}

template <typename Lines>
bool IsOpen(const Lines& lines, ConnectionId id) {
  const auto found = lines.find(id);
  return found != lines.end() && found->second != nullptr;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Coordinator>> Coordinator::Start(Options options) {
  MUSTER_RETURN_IF_ERROR(options.quorum.Validate());
  std::optional<DurableState> stored;
  if (options.storage) {
    MUSTER_ASSIGN_OR_RETURN(stored, LoadQuorum(*options.storage));
  }
  MUSTER_ASSIGN_OR_RETURN(JobMachine machine,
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
  inputs_.clear();
  written_.notify_all();
  while (!connections_.empty()) CloseConnection(connections_.begin()->first);
  while (!hosts_.empty()) CloseConnection(hosts_.begin()->first);
}

bool Coordinator::Accepts(ConnectionId from) {
  if (!IsFit()) return false;
  if (inputs_.size() < kMaxQueuedInputs) return IsOpen(connections_, from) || IsOpen(hosts_, from);
  if (IsOpen(connections_, from)) connections_[from]->Close();
  if (IsOpen(hosts_, from)) hosts_[from]->Close();
  Forget(from);
  return false;
}

void Coordinator::Submit(Input input) {
  inputs_.push_back(std::move(input));
  RunInputs();
}

void Coordinator::RunInputs() {
  while (!write_ && !inputs_.empty() && IsFit()) {
    const Input input = std::move(inputs_.front());
    inputs_.pop_front();
    input(MonotonicNow());
  }
  if (write_) timer_changed_.notify_one();
}

void Coordinator::Carry(absl::Time now, Effects effects) {
  if (effects.persist && options_.storage) {
    DurableState state = *std::exchange(effects.persist, std::nullopt);
    write_ = {
        .run = [this, state = std::move(state)] { return StoreQuorum(*options_.storage, state); },
        .then =
            [this, now, effects = std::move(effects)]() mutable {
              machine_.NoteStored(MonotonicNow());
              Carry(now, std::move(effects));
            }};
    return;
  }
  // The hosts first: a supervisor must hear of an event before a worker can exit because of it.
  Publish(now, effects.events);
  chronicle_.NoteStep(now, machine_.step());
  SendAll(connections_, effects.send);
  for (const ConnectionId id : effects.close) CloseConnection(id);
  if (effects.wake_at < std::exchange(wake_at_, effects.wake_at)) timer_changed_.notify_one();
}

void Coordinator::Carry(absl::Time now, fleet::Effects effects) {
  if (std::exchange(effects.fresh_start, false) && options_.on_fresh_start) {
    if (options_.storage) {
      write_ = {
          .run =
              [this] {
                options_.on_fresh_start();
                return absl::OkStatus();
              },
          .then = [this, now,
                   effects = std::move(effects)]() mutable { Carry(now, std::move(effects)); }};
      return;
    }
    options_.on_fresh_start();
  }
  if (effects.new_run) machine_.ForgetExits();
  SendAll(hosts_, effects.send);
  for (const ConnectionId id : effects.close) CloseConnection(id);
  Publish(now, effects.events);
  // Each may need a write of its own.
  std::ranges::reverse(effects.exits);
  for (const fleet::ExitReport& exit : effects.exits) {
    inputs_.emplace_front([this, exit](absl::Time time) {
      if (exit.vacates) machine_.Vacate(exit.replica);
      Carry(time, machine_.ConfirmExit(time, exit.replica, exit.launch, exit.restarting));
    });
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
  const auto member = connections_.extract(id);
  if (member && member.mapped() != nullptr) member.mapped()->Close();
  const auto host = hosts_.extract(id);
  if (host && host.mapped() != nullptr) host.mapped()->Close();
}

// The quorum machine wakes it several times in each heartbeat timeout.
void Coordinator::RunTimer() {
  std::unique_lock lock(mutex_);
  while (IsFit()) {
    if (write_) {
      lock.unlock();
      const absl::Status written = write_->run();
      lock.lock();
      const Write write = *std::exchange(write_, std::nullopt);
      Retire(written);
      if (health_.ok()) write.then();
      RunInputs();
      written_.notify_all();
      continue;
    }
    if (stopping_) break;
    inputs_.emplace_back([this](absl::Time now) { Carry(now, machine_.Tick(now)); });
    Submit([this](absl::Time now) { Carry(now, fleet_.Tick(now)); });
    if (!write_) WaitUntil(timer_changed_, lock, wake_at_);
  }
}

void Coordinator::Flush() {
  std::unique_lock lock(mutex_);
  const auto reached = std::make_shared<bool>(false);
  Submit([reached](absl::Time /*now*/) { *reached = true; });
  written_.wait(lock, [&] { return *reached || !health_.ok(); });
}

ConnectionId Coordinator::Attach(Connection& connection) {
  const std::lock_guard lock(mutex_);
  const ConnectionId id{++last_connection_};
  connections_[id] = &connection;
  load_.Note(connections_.size(), heartbeat_timeout());
  if (!IsFit() || inputs_.size() >= kMaxQueuedInputs) CloseConnection(id);
  return id;
}

ConnectionId Coordinator::Attach(HostConnection& connection) {
  const std::lock_guard lock(mutex_);
  const ConnectionId id{++last_connection_};
  hosts_[id] = &connection;
  if (!IsFit() || inputs_.size() >= kMaxQueuedInputs) CloseConnection(id);
  return id;
}

void Coordinator::Receive(ConnectionId from, const MemberMessage& message) {
  const std::lock_guard lock(mutex_);
  if (!Accepts(from)) return;
  Submit([this, from, message](absl::Time now) {
    if (!connections_.contains(from)) return;
    Carry(now, machine_.Receive(now, from, message));
    // It may have been drained while it was starting.
    const auto* greeting = std::get_if<Greeting>(&message);
    if (greeting == nullptr || !fleet_.IsDrained(greeting->replica)) return;
    inputs_.emplace_front([this, replica = greeting->replica](absl::Time time) {
      Carry(time, machine_.Drain(time, {replica}));
    });
  });
}

void Coordinator::Receive(ConnectionId from, const fleet::HostMessage& message) {
  const std::lock_guard lock(mutex_);
  if (!Accepts(from)) return;
  Submit([this, from, message](absl::Time now) {
    if (hosts_.contains(from)) Carry(now, fleet_.Receive(now, from, message));
  });
}

void Coordinator::Detach(ConnectionId connection) {
  const std::lock_guard lock(mutex_);
  Forget(connection);
}

void Coordinator::Forget(ConnectionId id) {
  if (IsOpen(hosts_, id)) {
    hosts_[id] = nullptr;
    Submit([this, id](absl::Time now) {
      if (hosts_.erase(id) > 0) fleet_.Disconnected(now, id);
    });
  } else if (IsOpen(connections_, id)) {
    connections_[id] = nullptr;
    Submit([this, id](absl::Time now) {
      if (connections_.erase(id) > 0) Carry(now, machine_.Disconnected(now, id));
    });
  }
}

void Coordinator::ConfirmExit(ReplicaId replica, LaunchId launch, bool restarting) {
  const std::lock_guard lock(mutex_);
  if (!IsFit()) return;
  Submit([=, this](absl::Time now) {
    Carry(now, fleet::Effects{.exits = {{replica, launch, restarting}}});
  });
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
  // The hosts first, so that none restarts a worker that has left.
  Submit([this, replicas](absl::Time now) { Carry(now, fleet_.Drain(replicas)); });
  Submit([this, replicas](absl::Time now) { Carry(now, machine_.Drain(now, replicas)); });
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
