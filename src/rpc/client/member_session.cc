#include "rpc/client/member_session.h"

#include <algorithm>
#include <utility>
#include <variant>

#include <absl/strings/str_cat.h>

#include "base/interrupt.h"
#include "base/log.h"
#include "base/status.h"
#include "base/time.h"
#include "rpc/codec/methods.h"
#include "rpc/codec/quorum_codec.h"

namespace muster {
namespace {

// A restart of the coordinator, or a start in any order, is no cause for a warning.
constexpr absl::Duration kQuietOutage = absl::Seconds(5);

}  // namespace

void MemberSession::Access::Wait(absl::Time deadline) {
  session_.Flush();
  const absl::Status interrupt =
      WaitInterruptibly(session_.changed_, lock_, std::min(deadline, session_.machine_.wake_at()));
  if (!interrupt.ok()) session_.machine_.Abandon(interrupt);
  // The link's thread does not tick between its attempts, and knows nothing of a new deadline.
  session_.machine_.Tick(MonotonicNow());
}

MemberSession::MemberSession(const std::vector<HostPort>& coordinators,
                             const Credential& credential, const MemberMachine::Options& options,
                             std::function<void(absl::Time)> on_members_busy,
                             std::function<void()> on_stack_request)
    : replica_(options.replica),
      supervised_(options.launch != LaunchId{}),
      coordinator_name_(JoinAddresses(coordinators)),
      on_members_busy_(std::move(on_members_busy)),
      on_stack_request_(std::move(on_stack_request)),
      machine_(MonotonicNow(), options),
      link_(coordinators, {kParticipateMethod, credential}, *this) {}

MemberSession::~MemberSession() { link_.Stop(); }

absl::StatusOr<SocketAddress> MemberSession::Connect() {
  link_.Start();
  Access access = machine();
  while (!machine_.registered() && !machine_.ended()) access.Wait();
  if (machine_.ended()) return machine_.end_status();
  return *coordinator_;
}

void MemberSession::LimitOutages(absl::Duration limit, std::string advice) {
  const std::lock_guard lock(mutex_);
  outage_limit_ = limit;
  outage_advice_ = std::move(advice);
}

void MemberSession::Abandon(const absl::Status& error) {
  machine()->Abandon(error);
  changed_.notify_all();
}

void MemberSession::OnConnected(const SocketAddress& coordinator) {
  const Access access = machine();
  coordinator_ = coordinator;
  machine_.Connected(MonotonicNow());
}

absl::StatusOr<bool> MemberSession::OnBytes(const std::string& bytes) {
  MUSTER_ASSIGN_OR_RETURN(const CoordinatorMessage message, ParseCoordinatorMessage(bytes));
  {
    const Access access = machine();
    machine_.Receive(MonotonicNow(), message);
    if (on_members_busy_) on_members_busy_(machine_.members_busy_at());
  }
  changed_.notify_all();
  const bool admitted = std::holds_alternative<RegisterResponse>(message);
  if (admitted) warn_at_ = lost_at_ = std::nullopt;
  if (const auto* notice = std::get_if<WaitNotice>(&message)) Warn(notice->reason);
  if (std::holds_alternative<StackRequest>(message) && on_stack_request_) on_stack_request_();
  return admitted;
}

bool MemberSession::OnDisconnected(const absl::Status& why) {
  const Access access = machine();
  machine_.Disconnected(why);
  if (!lost_at_) lost_at_ = MonotonicNow();
  if (MonotonicNow() - *lost_at_ >= outage_limit_) {
    machine_.Abandon(absl::UnavailableError(
        absl::StrCat("the coordinator at ", coordinator_name_, " has been out of reach for ",
                     HumanDuration(outage_limit_), ": ", machine_.disconnection().message(), ". ",
                     outage_advice_)));
  }
  changed_.notify_all();
  if (machine_.ended()) return false;
  if (!warn_at_) warn_at_ = MonotonicNow() + kQuietOutage;
  if (MonotonicNow() >= *warn_at_) {
    warn_at_ = absl::InfiniteFuture();
    Warn(absl::StrCat("still trying to reach the coordinator at ", coordinator_name_, ": ",
                      machine_.disconnection().message()));
  }
  return true;
}

void MemberSession::Warn(absl::string_view text) const {
  // A supervisor's log has the coordinator's own account, which needs no echo from each worker.
  (supervised_ ? LogDebug : LogWarning)(absl::StrCat("rank ", Raw(replica_), ": ", text));
}

absl::Time MemberSession::OnTick() {
  const Access access = machine();
  machine_.Tick(MonotonicNow());
  if (machine_.ended()) changed_.notify_all();
  return machine_.wake_at();
}

void MemberSession::Flush() {
  const MemberMachine::Outbox outbox = machine_.TakeOutbox();
  for (const MemberMessage& message : outbox.send) link_.Send(Serialize(message));
  if (outbox.reconnect) link_.Redial();
  if (links_ && machine_.interruption()) {
    links_->Cancel(absl::CancelledError(*machine_.interruption()));
  }
  if (feeds_ && !machine_.may_follow()) feeds_->Cancel(absl::CancelledError("the job has changed"));
  if (waits_ && !machine_.end_status().ok()) waits_->Cancel(machine_.end_status());
}

}  // namespace muster
