#include "launch/agent_client.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <variant>

#include "base/status.h"
#include "base/time.h"
#include "rpc/codec/agent_codec.h"
#include "rpc/codec/methods.h"

namespace muster::launch {
namespace {

constexpr int kHeartbeatsPerTimeout = 5;
constexpr std::size_t kExitsKept = 16;
constexpr absl::Duration kTimeToCatchUp = absl::Milliseconds(500);
constexpr absl::Duration kTimeToBeAdmitted = absl::Seconds(20);

}  // namespace

AgentClient::AgentClient(agents::AgentRegistration registration, absl::Duration heartbeat_timeout,
                         int wake)
    : wake_(wake),
      registration_(std::move(registration)),
      state_{.outage = absl::UnavailableError("it has not answered yet"),
             .lost_at = MonotonicNow()},
      heartbeat_timeout_(heartbeat_timeout) {}

void AgentClient::Attach(QuorumService& service) {
  own_ = &service;
  connection_ = service.Attach(*this);
  Lock lock(mutex_);
  registration_.in_process = true;
  Register(lock);
}

void AgentClient::Dial(const std::vector<HostPort>& coordinators, const Credential& credential) {
  StreamLink::Handler& handler = *this;
  link_ = std::make_unique<StreamLink>(
      coordinators, ClientStream::Options{kSuperviseMethod, credential}, handler);
  link_->Start();
}

void AgentClient::Leave(const agents::AgentLeave& leave) {
  Lock lock(mutex_);
  Post(lock, leave);
  open_ = false;
  lock.unlock();
  if (link_) link_->Stop();
  if (own_ != nullptr) std::exchange(own_, nullptr)->Detach(connection_);
}

AgentClient::State AgentClient::state() const {
  const Lock lock(mutex_);
  return state_;
}

JobStatus AgentClient::job() {
  if (own_ != nullptr) CatchUp();
  const Lock lock(mutex_);
  return state_.response.job;
}

AgentClient::Updates AgentClient::TakeUpdates() {
  const Lock lock(mutex_);
  return std::exchange(updates_, {});
}

void AgentClient::Report(agents::AgentHeartbeat heartbeat) {
  Lock lock(mutex_);
  heartbeat.number = heartbeat_.number;
  heartbeat_ = std::move(heartbeat);
  SendHeartbeat(lock);
}

void AgentClient::ConfirmExit(const agents::ExitReport& report) {
  Lock lock(mutex_);
  std::deque<agents::ExitReport>& exits = exits_[report.replica];
  if (exits.size() == kExitsKept) exits.pop_front();
  exits.push_back(report);
  Post(lock, report);
}

void AgentClient::CatchUp() {
  Lock lock(mutex_);
  if (!admitted_ || late_) return;
  // A coordinator in this process answers within the call, which is no reason to wake its caller.
  polling_ = own_ != nullptr;
  SendHeartbeat(lock);
  polling_ = false;
  const std::uint64_t number = heartbeat_.number;
  late_ = !changed_.wait_for(lock, absl::ToChronoMilliseconds(kTimeToCatchUp),
                             [&] { return !admitted_ || state_.response.number >= number; });
}

void AgentClient::Register(Lock& lock) {
  open_ = true;
  last_heard_ = MonotonicNow();
  Post(lock, registration_);
  for (const auto& [replica, exits] : exits_) {
    for (const agents::ExitReport& report : exits) Post(lock, report);
  }
  SendHeartbeat(lock);
}

void AgentClient::SendHeartbeat(Lock& lock) {
  ++heartbeat_.number;
  next_heartbeat_ = MonotonicNow() + heartbeat_timeout_ / kHeartbeatsPerTimeout;
  Post(lock, heartbeat_);
}

void AgentClient::Post(Lock& lock, const agents::AgentMessage& message) {
  if (!open_) return;
  if (own_ == nullptr) return link_->Send(agents::Encode(message));
  lock.unlock();
  own_->Receive(connection_, message);
  lock.lock();
}

void AgentClient::Send(const agents::AgentUpdate& update) {
  const Lock lock(mutex_);
  last_heard_ = MonotonicNow();
  late_ = false;
  std::visit([this](const auto& content) { Take(content); }, update);
  changed_.notify_all();
  if (!polling_ || !updates_.events.empty()) eventfd_write(wake_, 1);
}

void AgentClient::Take(const agents::Admission& admission) {
  updates_.returned = state_.admission.has_value();
  if (!state_.admission) state_.admission = admission;
  state_.outage = absl::OkStatus();
  admitted_ = true;
  displaced_since_ = absl::InfiniteFuture();
  heartbeat_timeout_ = admission.rules.heartbeat_timeout;
  next_heartbeat_ =
      std::min(next_heartbeat_, last_heard_ + heartbeat_timeout_ / kHeartbeatsPerTimeout);
  registration_.node = admission.node;
  registration_.nodes = admission.nodes;
  registration_.returning = true;
}

void AgentClient::Take(const agents::HeartbeatResponse& response) {
  // One that was not asked for may come during a poll.
  if (response.plan != state_.response.plan || response.drained != state_.response.drained ||
      response.replica != state_.response.replica) {
    eventfd_write(wake_, 1);
  }
  state_.response = response;
  updates_.job = response.job;
}

void AgentClient::Take(const Event& event) { updates_.events.emplace_back(last_heard_, event); }

void AgentClient::Take(const Refusal& refusal) {
  close_reason_ = refusal.error;
  // The node that has this number may have died, which takes a heartbeat timeout to show.
  displaced_since_ = std::min(displaced_since_, last_heard_);
  if (!absl::IsAlreadyExists(refusal.error) ||
      last_heard_ - displaced_since_ > 2 * heartbeat_timeout_) {
    state_.refusal = refusal.error;
  }
}

void AgentClient::Close() { OnDisconnected(absl::UnavailableError("it has stopped")); }

void AgentClient::OnConnected(const SocketAddress& coordinator) {
  Lock lock(mutex_);
  state_.coordinator = coordinator;
  Register(lock);
}

absl::StatusOr<bool> AgentClient::OnBytes(const std::string& bytes) {
  MUSTER_ASSIGN_OR_RETURN(const agents::AgentUpdate update, agents::DecodeAgentUpdate(bytes));
  Send(update);
  return std::holds_alternative<agents::Admission>(update);
}

bool AgentClient::OnDisconnected(const absl::Status& why) {
  const Lock lock(mutex_);
  open_ = false;
  if (std::exchange(admitted_, false)) state_.lost_at = MonotonicNow();
  close_reason_.Update(why);
  state_.outage = std::exchange(close_reason_, absl::OkStatus());
  // Later on, a stranger on the coordinator's port is no reason to stop, but another release is.
  if (state_.admission ? absl::IsFailedPrecondition(why) : IsRefusal(why))
    state_.refusal.Update(why);
  if (!state_.admission && absl::IsUnimplemented(why)) {
    state_.refusal.Update(absl::UnimplementedError("it is not a Muster coordinator"));
  }
  changed_.notify_all();
  eventfd_write(wake_, 1);
  return state_.refusal.ok();
}

absl::Time AgentClient::OnTick() {
  Lock lock(mutex_);
  if (!open_) return absl::InfiniteFuture();
  const absl::Time now = MonotonicNow();
  const absl::Duration timeout = state_.admission ? heartbeat_timeout_ : kTimeToBeAdmitted;
  if (now >= last_heard_ + timeout) {
    close_reason_ = absl::UnavailableError("it did not answer for " + HumanDuration(timeout));
    open_ = false;
    link_->Redial();
    return absl::InfiniteFuture();
  }
  if (now >= next_heartbeat_) SendHeartbeat(lock);
  return std::min(next_heartbeat_, last_heard_ + timeout);
}

}  // namespace muster::launch
