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

constexpr int kPulsesPerTimeout = 5;
constexpr std::size_t kExitsKept = 16;
constexpr absl::Duration kTimeToCatchUp = absl::Milliseconds(500);
constexpr absl::Duration kTimeToBeAdmitted = absl::Seconds(20);

}  // namespace

Liaison::Liaison(fleet::Arrival arrival, absl::Duration heartbeat_timeout, int wake)
    : wake_(wake),
      arrival_(std::move(arrival)),
      state_{.outage = absl::UnavailableError("it has not answered yet"),
             .lost_at = MonotonicNow()},
      heartbeat_timeout_(heartbeat_timeout) {}

void Liaison::Attach(Coordinator& coordinator) {
  own_ = &coordinator;
  connection_ = coordinator.Attach(*this);
  Lock lock(mutex_);
  arrival_.in_process = true;
  Introduce(lock);
}

void Liaison::Dial(std::vector<HostPort> coordinators, const std::string& token) {
  StreamLink::Handler& handler = *this;
  link_ = std::make_unique<StreamLink>(std::move(coordinators),
                                       ClientStream::Options{kSuperviseMethod, token}, handler);
  link_->Start();
}

void Liaison::Leave(const fleet::Farewell& farewell) {
  Lock lock(mutex_);
  Post(lock, farewell);
  open_ = false;
  lock.unlock();
  if (link_) link_->Stop();
  if (own_ != nullptr) std::exchange(own_, nullptr)->Detach(connection_);
}

Liaison::State Liaison::state() const {
  const Lock lock(mutex_);
  return state_;
}

JobStatus Liaison::job() {
  if (own_ != nullptr) CatchUp();
  const Lock lock(mutex_);
  return state_.briefing.job;
}

Liaison::Mail Liaison::TakeMail() {
  const Lock lock(mutex_);
  return std::exchange(mail_, {});
}

void Liaison::Report(fleet::Standing standing) {
  Lock lock(mutex_);
  standing.number = standing_.number;
  standing_ = std::move(standing);
  Pulse(lock);
}

void Liaison::ConfirmExit(const fleet::ExitReport& report) {
  Lock lock(mutex_);
  std::deque<fleet::ExitReport>& exits = exits_[report.replica];
  if (exits.size() == kExitsKept) exits.pop_front();
  exits.push_back(report);
  Post(lock, report);
}

void Liaison::CatchUp() {
  Lock lock(mutex_);
  if (!admitted_ || late_) return;
  // A coordinator in this process answers within the call, which is no reason to wake its caller.
  polling_ = own_ != nullptr;
  Pulse(lock);
  polling_ = false;
  const std::uint64_t number = standing_.number;
  late_ = !changed_.wait_for(lock, absl::ToChronoMilliseconds(kTimeToCatchUp),
                             [&] { return !admitted_ || state_.briefing.number >= number; });
}

void Liaison::Introduce(Lock& lock) {
  open_ = true;
  last_heard_ = MonotonicNow();
  Post(lock, arrival_);
  for (const auto& [replica, exits] : exits_) {
    for (const fleet::ExitReport& report : exits) Post(lock, report);
  }
  Pulse(lock);
}

void Liaison::Pulse(Lock& lock) {
  ++standing_.number;
  next_pulse_ = MonotonicNow() + heartbeat_timeout_ / kPulsesPerTimeout;
  Post(lock, standing_);
}

void Liaison::Post(Lock& lock, const fleet::HostMessage& message) {
  if (!open_) return;
  if (own_ == nullptr) return link_->Send(fleet::Encode(message));
  lock.unlock();
  own_->Receive(connection_, message);
  lock.lock();
}

void Liaison::Send(const fleet::News& news) {
  const Lock lock(mutex_);
  last_heard_ = MonotonicNow();
  late_ = false;
  std::visit([this](const auto& content) { Take(content); }, news);
  changed_.notify_all();
  if (!polling_ || !mail_.events.empty()) eventfd_write(wake_, 1);
}

void Liaison::Take(const fleet::Admission& admission) {
  mail_.returned = state_.admission.has_value();
  if (!state_.admission) state_.admission = admission;
  state_.outage = absl::OkStatus();
  admitted_ = true;
  displaced_since_ = absl::InfiniteFuture();
  heartbeat_timeout_ = admission.rules.heartbeat_timeout;
  next_pulse_ = std::min(next_pulse_, last_heard_ + heartbeat_timeout_ / kPulsesPerTimeout);
  arrival_.node = admission.node;
  arrival_.nodes = admission.nodes;
  arrival_.returning = true;
}

void Liaison::Take(const fleet::Briefing& briefing) {
  // One that was not asked for may come during a poll.
  if (briefing.plan != state_.briefing.plan || briefing.drained != state_.briefing.drained)
    eventfd_write(wake_, 1);
  state_.briefing = briefing;
  mail_.job = briefing.job;
}

void Liaison::Take(const Event& event) { mail_.events.emplace_back(last_heard_, event); }

void Liaison::Take(const Refusal& refusal) {
  objection_ = refusal.error;
  // The host that has this number may have died, which takes a heartbeat timeout to show.
  displaced_since_ = std::min(displaced_since_, last_heard_);
  if (!absl::IsAlreadyExists(refusal.error) ||
      last_heard_ - displaced_since_ > 2 * heartbeat_timeout_) {
    state_.refusal = refusal.error;
  }
}

void Liaison::Close() { OnDisconnected(absl::UnavailableError("it has stopped")); }

void Liaison::OnConnected(const SocketAddress& coordinator) {
  Lock lock(mutex_);
  state_.coordinator = coordinator;
  Introduce(lock);
}

absl::StatusOr<bool> Liaison::OnBytes(const std::string& bytes) {
  MUSTER_ASSIGN_OR_RETURN(const std::optional<fleet::News> news, fleet::DecodeNews(bytes));
  if (news) Send(*news);
  return news && std::holds_alternative<fleet::Admission>(*news);
}

bool Liaison::OnDisconnected(const absl::Status& why) {
  const Lock lock(mutex_);
  open_ = false;
  if (std::exchange(admitted_, false)) state_.lost_at = MonotonicNow();
  objection_.Update(why);
  state_.outage = std::exchange(objection_, absl::OkStatus());
  // Later on, a stranger on the coordinator's port is no reason to stop.
  if (!state_.admission && IsRefusal(why)) state_.refusal.Update(why);
  if (!state_.admission && absl::IsUnimplemented(why)) {
    state_.refusal.Update(
        absl::UnimplementedError("it is not a Muster coordinator, or is too old a one"));
  }
  changed_.notify_all();
  eventfd_write(wake_, 1);
  return state_.refusal.ok();
}

absl::Time Liaison::OnTick() {
  Lock lock(mutex_);
  if (!open_) return absl::InfiniteFuture();
  const absl::Time now = MonotonicNow();
  const absl::Duration patience = state_.admission ? heartbeat_timeout_ : kTimeToBeAdmitted;
  if (now >= last_heard_ + patience) {
    objection_ = absl::UnavailableError("it did not answer for " + HumanDuration(patience));
    open_ = false;
    link_->Redial();
    return absl::InfiniteFuture();
  }
  if (now >= next_pulse_) Pulse(lock);
  return std::min(next_pulse_, last_heard_ + patience);
}

}  // namespace muster::launch
