#include "coordinator/compat/torchft/lighthouse_service.h"

#include <algorithm>
#include <utility>

#include <absl/strings/str_format.h>
#include <absl/time/clock.h>

#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "base/time.h"
#include "coordinator/compat/torchft/codec.h"

namespace muster::torchft {
namespace {

constexpr absl::Duration kQuietWait = absl::Seconds(10);

// A client that sees the id that it saw last keeps its process group, so a restarted Lighthouse
// must not repeat one. No quorum takes as little as a microsecond.
Quorum BeforeTheFirst() { return {.quorum_id = absl::ToUnixMicros(absl::Now())}; }

}  // namespace

LighthouseService::LighthouseService(const LighthouseRules& rules,
                                     std::function<bool(const SocketAddress&)> admits)
    : machine_(rules, BeforeTheFirst()), gate_("a torchft client", std::move(admits)) {
  const auto admit = [this](ServerCall& call) { return gate_.Check(call.peer()); };
  AddMethod({.path = kLighthouseQuorum,
             .admit = admit,
             .handle = std::bind_front(&LighthouseService::OnQuorum, this)});
  AddMethod({.path = kLighthouseHeartbeat,
             .admit = admit,
             .handle = std::bind_front(&LighthouseService::OnHeartbeat, this)});
  AddTick([this] { return Tick(); });
}

void LighthouseService::Start() {
  const absl::Status watching = watch_.Start(
      [this](CloseWatch::Id connection) { Post([this, connection] { OnClosed(connection); }); });
  if (!watching.ok())
    LogWarning(WithContext(watching, "only heartbeats will show a death").message());
  RpcService::Start();
}

void LighthouseService::Drain(absl::Time deadline) {
  watch_.Stop();
  Post([this] {
    const std::lock_guard lock(mutex_);
    for (const auto& [replica_id, calls] : std::exchange(calls_, {})) {
      machine_.Withdraw(replica_id);
      for (const ServerCallPtr& call : calls)
        call->Close(absl::UnavailableError("the Lighthouse is shutting down"));
    }
  });
  RpcService::Drain(deadline);
}

LighthouseService::View LighthouseService::view() {
  const std::lock_guard lock(mutex_);
  return {machine_.previous(), machine_.Reason(), machine_.Alive()};
}

absl::Status LighthouseService::Hear(const ServerCall& call, const std::string& replica_id) {
  const std::optional<CloseWatch::Id> connection = watch_.Watch(call.peer());
  if (!connection) return absl::UnavailableError("the connection has closed");
  return machine_.Hear(MonotonicNow(), replica_id, *connection);
}

absl::Status LighthouseService::OnHeartbeat(const ServerCallPtr& call, absl::string_view request) {
  MUSTER_ASSIGN_OR_RETURN(const std::string replica_id, DecodeText(request));
  const std::lock_guard lock(mutex_);
  MUSTER_RETURN_IF_ERROR(Hear(*call, replica_id));
  call->Finish({});
  return absl::OkStatus();
}

absl::Status LighthouseService::OnQuorum(const ServerCallPtr& call, absl::string_view request) {
  constexpr std::size_t kMaxCallsOfOneReplica = 64;
  MUSTER_ASSIGN_OR_RETURN(QuorumMember member, DecodeRequester(request));
  const std::string replica_id = member.replica_id;
  if (const auto known = calls_.find(replica_id);
      known != calls_.end() && known->second.size() == kMaxCallsOfOneReplica) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("replica %s has %d calls waiting; give each replica an id of its own",
                        Quoted(replica_id), kMaxCallsOfOneReplica));
  }
  const std::lock_guard lock(mutex_);
  MUSTER_RETURN_IF_ERROR(Hear(*call, replica_id));
  MUSTER_RETURN_IF_ERROR(machine_.Request(MonotonicNow(), std::move(member)));
  calls_[replica_id].push_back(call);
  call->OnAbandoned([this, replica_id, own = call.get()] { OnAbandoned(replica_id, own); });
  call->OnDeadline([this] {
    const std::lock_guard reading(mutex_);
    return TimeoutExpired(machine_.Reason());
  });
  return absl::OkStatus();
}

// Otherwise a quorum could have a replica that will not come.
void LighthouseService::OnAbandoned(const std::string& replica_id, const ServerCall* call) {
  std::vector<ServerCallPtr>& calls = calls_.at(replica_id);
  std::erase_if(calls, [&](const ServerCallPtr& each) { return each.get() == call; });
  if (!calls.empty()) return;
  calls_.erase(replica_id);
  const std::lock_guard lock(mutex_);
  machine_.Withdraw(replica_id);
}

void LighthouseService::OnClosed(CloseWatch::Id connection) {
  const std::lock_guard lock(mutex_);
  for (const std::string& replica_id : machine_.Close(connection)) {
    LogInfo(absl::StrFormat("replica %s has closed its connection", Quoted(replica_id)));
  }
}

absl::Time LighthouseService::Tick() {
  const absl::Time now = MonotonicNow();
  const std::lock_guard lock(mutex_);
  machine_.detector().NoteRunning(now);
  const std::shared_ptr<const Quorum> before = machine_.previous();
  if (const std::shared_ptr<const Quorum> quorum = machine_.Decide(now)) Announce(*quorum, *before);
  ReportWait(now);
  absl::Time due = machine_.wake_at();
  if (due != absl::InfiniteFuture())
    due = std::min(due, now + machine_.detector().check_interval());
  return std::min(due, next_report_);
}

void LighthouseService::Announce(const Quorum& quorum, const Quorum& before) {
  const absl::Cord reply(Encode(quorum));
  for (const QuorumMember& member : quorum.participants) {
    const auto calls = calls_.extract(member.replica_id);
    for (const ServerCallPtr& call : calls.mapped()) call->Finish(reply);
  }
  next_report_ = absl::InfiniteFuture();
  reported_.clear();
  if (quorum.quorum_id == before.quorum_id) return;
  LogInfo(absl::StrFormat("torchft quorum %d has %d replicas, at step %d", quorum.quorum_id,
                          quorum.participants.size(),
                          std::ranges::max(quorum.participants, {}, &QuorumMember::step).step));
}

void LighthouseService::ReportWait(absl::Time now) {
  if (calls_.empty()) {
    next_report_ = absl::InfiniteFuture();
  } else if (now >= next_report_) {
    next_report_ = now + kQuietWait;
    const std::string reason = machine_.Reason();
    if (std::exchange(reported_, reason) != reason) LogWarning("no torchft quorum yet: " + reason);
  } else {
    next_report_ = std::min(next_report_, now + kQuietWait);
  }
}

}  // namespace muster::torchft
