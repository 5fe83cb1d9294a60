#include "protocol/store/membership.h"

#include <algorithm>
#include <cstddef>
#include <utility>

#include <absl/strings/str_format.h>

#include "base/limits.h"
#include "base/status.h"
#include "base/time.h"
#include "protocol/store/rank_set.h"

namespace muster::coordination {
namespace {

constexpr absl::Duration kReminderInterval = absl::Seconds(5);

std::string ReplacedText(int node) {
  const std::string rank = node < 0 ? "this one's rank" : absl::StrFormat("rank %d", node);
  return absl::StrFormat(
      "a later process has taken over %s; if that was not meant, give each process its own", rank);
}

// A protocol that does not name the incarnation is taken to mean the current one.
bool Matches(const Caller& caller, const NodeInfo& node) {
  return caller.incarnation == Incarnation{} || caller.incarnation == node.incarnation;
}

}  // namespace

Membership::Membership(const Options& options) : options_(options) { Resize(options.nodes); }

void Membership::Resize(int count) {
  nodes_.resize(count);
  for (int id = 0; id < count; ++id) nodes_[id].info.node = id;
  ++version_;
  snapshot_.reset();
}

absl::Status Membership::CheckId(int node) const {
  if (node >= 0 && node < count()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("there is no rank %d in a job of %d", node, count()));
}

absl::Status Membership::CheckNotReplaced(const Caller& caller) const {
  if (!replaced_.contains(caller.incarnation)) return absl::OkStatus();
  return absl::AbortedError(ReplacedText(caller.node));
}

absl::Status Membership::CheckNotFailed(const Caller& caller) const {
  if (!failed_.contains(caller.node) || node(caller.node).incarnation != caller.incarnation)
    return absl::OkStatus();
  return CheckConnected(caller);
}

std::optional<std::string> Membership::WhyNotAll(const NodeSet& nodes) const {
  for (const int id : failed_) {
    if (nodes.contains(id)) return std::string(node(id).error.message());
  }
  for (const int id : leaving_) {
    if (nodes.contains(id)) return absl::StrFormat("rank %d is shutting down", id);
  }
  return std::nullopt;
}

absl::Status Membership::CheckConnected(const Caller& caller) const {
  MUSTER_RETURN_IF_ERROR(CheckId(caller.node));
  const NodeInfo& info = node(caller.node);
  if (info.state == NodeState::kFailed) return absl::AbortedError(info.error.message());
  if (info.state == NodeState::kConnected && Matches(caller, info)) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrFormat("this process is not connected as rank %d", caller.node));
}

absl::Status Membership::CheckCount(const Caller& caller, const Register& request) {
  if (nodes_.empty() && request.nodes == 0) {
    return absl::FailedPreconditionError(
        "the coordinator does not know how many processes to expect; start it with --nodes");
  }
  if (nodes_.empty() && caller.node >= 0 && caller.node < request.nodes &&
      request.nodes <= kMaxRanks) {
    Resize(request.nodes);
  }
  if (request.nodes != 0 && request.nodes != count()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("this process is rank %d of %d, but the coordinator's job has %d",
                        caller.node, request.nodes, count()));
  }
  return CheckId(caller.node);
}

void Membership::Apply(absl::Time now, CallId call, const Caller& caller, const Register& request,
                       Outbox& outbox) {
  if (absl::Status error = CheckCount(caller, request); !error.ok())
    return outbox.Answer(call, error);
  // Not Aborted, which would have the caller try again.
  if (replaced_.contains(caller.incarnation)) {
    return outbox.Answer(call, absl::AlreadyExistsError(ReplacedText(caller.node)));
  }

  Node& node = nodes_[caller.node];
  const bool is_new = node.info.incarnation != caller.incarnation;
  if (!options_.recoverable) {
    if (is_new && started_ && node.info.state == NodeState::kDisconnected) {
      return outbox.Answer(
          call, absl::FailedPreconditionError(
                    "this coordinator's job has shut down; start a new coordinator for each job"));
    }
    if (is_new && node.info.state == NodeState::kConnected && !request.proves_death) {
      return outbox.Answer(
          call, absl::AbortedError(absl::StrFormat(
                    "this coordinator's job has a rank %d already; give another job a coordinator "
                    "of its own, or make this one recoverable if the rank was restarted",
                    caller.node)));
    }
    if (is_new && node.info.state == NodeState::kConnected) {
      Fail(node,
           absl::AbortedError(absl::StrFormat("rank %d was started a second time", caller.node)),
           outbox);
    }
    if (node.info.state == NodeState::kFailed) {
      return outbox.Answer(
          call, absl::AbortedError(
                    absl::StrCat(node.info.error.message(), ", and the job is not recoverable")));
    }
  }
  if (is_new) Replace(node, caller.incarnation, outbox);
  node.heartbeat_timeout = request.heartbeat_timeout;
  if (!started_) return AwaitStart(now, call, node, outbox);
  Connect(now, node);
  outbox.Answer(call, absl::OkStatus());
}

void Membership::AwaitStart(absl::Time now, CallId call, Node& node, Outbox& outbox) {
  Answer(node, &Node::registration, absl::AlreadyExistsError("a later call has replaced this one"),
         outbox);
  Park(call, node, &Node::registration);
  if (registration_deadline_ == absl::InfiniteFuture()) {
    registration_deadline_ = now + options_.registration_timeout;
  }
  next_reminder_ = std::min(next_reminder_, now + kReminderInterval);
  if (registering_ < count()) return;

  started_ = true;
  registration_deadline_ = next_reminder_ = absl::InfiniteFuture();
  for (Node& each : nodes_) Connect(now, each);
  AnswerAll(&Node::registration, absl::OkStatus(), outbox);
}

void Membership::Replace(Node& node, Incarnation incarnation, Outbox& outbox) {
  const int id = node.info.node;
  Answer(node, &Node::registration, absl::AlreadyExistsError(ReplacedText(id)), outbox);
  Answer(node, &Node::poll, absl::AbortedError(ReplacedText(id)), outbox);
  if (node.info.state == NodeState::kConnected) {
    departures_.push_back({id, absl::StrFormat("rank %d was restarted", id)});
  }
  SetState(node, NodeState::kDisconnected);
  if (started_) node.generation = ++generation_;
  node.stages_begun = 0;

  Fence(std::exchange(node.info.incarnation, incarnation));
}

void Membership::Apply(absl::Time now, CallId call, const Caller& caller, const Heartbeat& request,
                       Outbox& outbox) {
  if (absl::Status error = CheckId(caller.node); !error.ok()) return outbox.Answer(call, error);
  Node& node = nodes_[caller.node];
  if (node.info.state == NodeState::kFailed) return outbox.Answer(call, CheckConnected(caller));
  if (!Matches(caller, node.info)) {
    const absl::Status error = absl::AbortedError(absl::StrFormat(
        "a heartbeat for rank %d came from a process that is not registered as it", caller.node));
    if (!options_.recoverable && node.info.state == NodeState::kConnected)
      Fail(node, error, outbox);
    return outbox.Answer(call, error);
  }
  // One may be on its way while its node shuts down.
  if (node.info.state == NodeState::kConnected) {
    Connect(now, node);
    if (!request.error.empty()) {
      const std::string text = absl::StrFormat("rank %d gave up: %s", caller.node, request.error);
      Fail(node, absl::UnavailableError(text), outbox);
    }
  }
  outbox.Answer(call, absl::OkStatus());
}

void Membership::Apply(absl::Time /*now*/, CallId call, const Caller& caller,
                       const PollForError& /*request*/, Outbox& outbox) {
  if (absl::Status error = CheckId(caller.node); !error.ok()) return outbox.Answer(call, error);
  Node& node = nodes_[caller.node];
  if (node.info.state == NodeState::kFailed) {
    return outbox.Answer(call, absl::FailedPreconditionError(node.info.error.message()));
  }
  if (!failure_.ok()) return outbox.Answer(call, failure_);
  if (absl::Status error = CheckConnected(caller); !error.ok()) {
    const bool shut_down = started_ && Matches(caller, node.info);
    return outbox.Answer(call, shut_down ? absl::CancelledError("the node has shut down") : error);
  }
  Answer(node, &Node::poll, absl::CancelledError("a later poll has replaced this one"), outbox);
  Park(call, node, &Node::poll);
}

void Membership::Apply(absl::Time now, CallId call, const Caller& caller, const Shutdown& request,
                       Outbox& outbox) {
  if (absl::Status error = CheckId(caller.node); !error.ok()) return outbox.Answer(call, error);
  Node& node = nodes_[caller.node];
  if (!started_ || !Matches(caller, node.info)) return outbox.Answer(call, CheckConnected(caller));
  if (options_.recoverable || node.info.state == NodeState::kDisconnected) {
    Disconnect(node, outbox);
    return outbox.Answer(call, absl::OkStatus());
  }
  if (!failure_.ok()) {
    return outbox.Answer(
        call, absl::InternalError(absl::StrCat("cannot shut down together: ", failure_.message())));
  }

  Answer(node, &Node::shutdown, absl::CancelledError("a later call has replaced this one"), outbox);
  Park(call, node, &Node::shutdown);
  shutdown_deadline_ = std::min(shutdown_deadline_, now + options_.shutdown_timeout);
  if (shutting_down_ < connected_) {
    if (!request.last_call) return;
    leaving_.insert(caller.node);
    departures_.push_back({caller.node, absl::StrFormat("rank %d is shutting down", caller.node)});
    return;
  }
  shutdown_deadline_ = absl::InfiniteFuture();
  for (Node& each : nodes_) Disconnect(each, outbox);
  AnswerAll(&Node::shutdown, absl::OkStatus(), outbox);
}

void Membership::Apply(absl::Time /*now*/, CallId call, const Caller& /*caller*/,
                       const Watch& request, Outbox& outbox) {
  if (request.version != version_) return outbox.Answer(call, NodeList());
  watchers_[call] = version_;
}

bool Membership::Abandon(CallId call) {
  if (watchers_.erase(call) > 0) return true;
  const auto parked = parked_.find(call);
  if (parked == parked_.end()) return false;
  Outbox unsent;
  Answer(nodes_[parked->second.node], parked->second.slot, absl::CancelledError(), unsent);
  return true;
}

std::optional<MissingNodes> Membership::MissingFrom(CallId call) {
  const auto parked = parked_.find(call);
  if (parked == parked_.end()) return std::nullopt;
  const auto slot = parked->second.slot;
  std::optional<MissingTracker>* tracker = TrackerOf(slot);
  if (tracker == nullptr) return std::nullopt;
  if (!*tracker)
    tracker->emplace(NodeSet::All(count()), [&](int id) { return !(nodes_[id].*slot); });
  return (*tracker)->missing();
}

std::optional<MissingTracker>* Membership::TrackerOf(Slot Node::* slot) {
  if (slot == &Node::registration) return &not_registering_;
  return slot == &Node::shutdown ? &not_shutting_down_ : nullptr;
}

void Membership::Lost(absl::Time now, const Caller& caller, absl::Duration grace) {
  if (!CheckConnected(caller).ok()) return;
  Node& node = nodes_[caller.node];
  node.lost = true;
  SetDeadline(node, std::min(node.deadline, now + grace));
}

void Membership::NotePhase(int first, int ranks, Phase phase) {
  const Phase before = phase_;
  phase_ = {std::max(before.begun, phase.begun), std::max(before.finished, phase.finished)};
  for (int id = first; CheckId(id).ok() && id - first < ranks; ++id) {
    int& begun = nodes_[id].stages_begun;
    if (begun < phase.begun || phase_ != before) changed_.insert(id);
    begun = std::max(begun, phase.begun);
  }
}

void Membership::Expire(absl::Time now, Outbox& outbox) {
  while (!deadlines_.empty() && deadlines_.begin()->first <= now) {
    Node& node = nodes_[deadlines_.begin()->second];
    const std::string why =
        node.lost ? "its connection closed"
                  : "it sent no heartbeat for " + HumanDuration(node.heartbeat_timeout);
    Fail(node, absl::UnavailableError(absl::StrFormat("rank %d failed: %s", node.info.node, why)),
         outbox);
  }

  if (now >= registration_deadline_) {
    const std::string problem =
        absl::StrFormat("%s did not connect within %s", Missing(&Node::registration),
                        HumanDuration(options_.registration_timeout));
    outbox.trouble.push_back(problem);
    AnswerAll(&Node::registration, absl::DeadlineExceededError(problem), outbox);
  } else if (now >= next_reminder_) {
    next_reminder_ = now + kReminderInterval;
    const std::string reminder =
        absl::StrFormat("waiting for %s to connect", Missing(&Node::registration));
    if (std::exchange(last_reminder_, reminder) != reminder) outbox.trouble.push_back(reminder);
  }

  if (now >= shutdown_deadline_) {
    const absl::Status error = absl::InternalError(
        absl::StrFormat("%s did not shut down within %s of the first", Missing(&Node::shutdown),
                        HumanDuration(options_.shutdown_timeout)));
    outbox.trouble.emplace_back(error.message());
    Broadcast(error, outbox);
  }
}

absl::Time Membership::next_deadline() const {
  return std::min({deadlines_.empty() ? absl::InfiniteFuture() : deadlines_.begin()->first,
                   registration_deadline_, next_reminder_, shutdown_deadline_});
}

void Membership::PostponeHeartbeats(absl::Duration by) {
  for (Node& node : nodes_) SetDeadline(node, node.deadline + by);
}

void Membership::Connect(absl::Time now, Node& node) {
  node.lost = false;
  SetState(node, NodeState::kConnected);
  SetDeadline(node, now + node.heartbeat_timeout);
}

void Membership::Disconnect(Node& node, Outbox& outbox) {
  if (node.info.state == NodeState::kConnected) {
    departures_.push_back({node.info.node, absl::StrFormat("rank %d shut down", node.info.node)});
  }
  SetState(node, NodeState::kDisconnected);
  Answer(node, &Node::poll, absl::CancelledError("the node has shut down"), outbox);
}

void Membership::Fail(Node& node, const absl::Status& error, Outbox& outbox) {
  SetState(node, NodeState::kFailed);
  node.info.error = error;
  departures_.push_back({node.info.node, std::string(error.message())});
  // Once the job has failed, the others follow as a matter of course.
  if (failure_.ok()) outbox.trouble.emplace_back(error.message());
  if (!options_.recoverable) Broadcast(error, outbox);
}

void Membership::Broadcast(const absl::Status& error, Outbox& outbox) {
  if (!failure_.ok()) return;
  failure_ = error;
  AnswerAll(&Node::poll, error, outbox);
  AnswerAll(&Node::shutdown,
            absl::InternalError(absl::StrCat("cannot shut down together: ", error.message())),
            outbox);
}

void Membership::SetState(Node& node, NodeState state) {
  const NodeState before = std::exchange(node.info.state, state);
  if (before == state) return;
  connected_ +=
      (state == NodeState::kConnected ? 1 : 0) - (before == NodeState::kConnected ? 1 : 0);
  if (state == NodeState::kFailed) {
    failed_.insert(node.info.node);
  } else {
    failed_.erase(node.info.node);
    node.info.error = absl::OkStatus();
  }
  SetDeadline(node, absl::InfiniteFuture());
  changed_.insert(node.info.node);
  ++version_;
  snapshot_.reset();
}

void Membership::SetDeadline(Node& node, absl::Time deadline) {
  deadlines_.erase({std::exchange(node.deadline, deadline), node.info.node});
  if (deadline != absl::InfiniteFuture()) deadlines_.emplace(deadline, node.info.node);
}

void Membership::Park(CallId call, Node& node, Slot Node::* slot) {
  node.*slot = call;
  parked_[call] = {node.info.node, slot};
  if (slot == &Node::registration) ++registering_;
  if (slot == &Node::shutdown) ++shutting_down_;
  if (auto* tracker = TrackerOf(slot); tracker != nullptr && *tracker)
    (*tracker)->Arrive(node.info.node);
}

void Membership::Answer(Node& node, Slot Node::* slot, const absl::Status& status, Outbox& outbox) {
  const Slot call = std::exchange(node.*slot, std::nullopt);
  if (!call) return;
  parked_.erase(*call);
  outbox.Answer(*call, status);
  if (auto* tracker = TrackerOf(slot); tracker != nullptr && *tracker)
    (*tracker)->Withdraw(node.info.node);
  // A wait that nobody is in any more has no deadline.
  if (slot == &Node::registration && --registering_ == 0) {
    not_registering_.reset();
    registration_deadline_ = next_reminder_ = absl::InfiniteFuture();
  }
  if (slot == &Node::shutdown) leaving_.erase(node.info.node);
  if (slot == &Node::shutdown && --shutting_down_ == 0) {
    not_shutting_down_.reset();
    shutdown_deadline_ = absl::InfiniteFuture();
  }
}

void Membership::AnswerAll(Slot Node::* slot, const absl::Status& status, Outbox& outbox) {
  for (Node& node : nodes_) Answer(node, slot, status, outbox);
}

std::string Membership::Missing(Slot Node::* slot) const {
  return NodeSet::All(count()).Describe([&](int id) { return !(nodes_[id].*slot); });
}

Reply Membership::NodeList() {
  if (!snapshot_) {
    std::vector<NodeInfo> all;
    all.reserve(nodes_.size());
    for (const Node& node : nodes_) all.push_back(node.info);
    snapshot_ = std::make_shared<const std::vector<NodeInfo>>(std::move(all));
  }
  return {.number = version_, .nodes = snapshot_};
}

std::vector<Membership::Departure> Membership::Publish(Outbox& outbox) {
  // They have all seen the same version, or they would not be waiting.
  if (!watchers_.empty() && watchers_.begin()->second != version_) {
    for (const auto& [call, seen] : std::exchange(watchers_, {})) outbox.Answer(call, NodeList());
  }
  RecordChanges(outbox.record);
  return std::exchange(departures_, {});
}

void Membership::Summarize(Summary& summary) const {
  summary.nodes = count();
  summary.started = started_;
  summary.connected = started_ ? connected_ : registering_;
  summary.failure = failure_;
  for (const int id : failed_) summary.failed.push_back(ReplicaId{id});
  for (const Node& each : nodes_) {
    if (started_ && each.info.state == NodeState::kDisconnected)
      summary.shut_down.push_back(ReplicaId{each.info.node});
  }
  if (registering_ > 0) {
    summary.waits.push_back(
        absl::StrFormat("waiting for %s to connect", Missing(&Node::registration)));
  }
  if (shutting_down_ > 0) {
    summary.waits.push_back(
        absl::StrFormat("waiting for %s to shut down", Missing(&Node::shutdown)));
  }
}

void Membership::Fence(Incarnation incarnation) {
  if (incarnation == Incarnation{} || !replaced_.insert(incarnation).second) return;
  replaced_order_.push_back(incarnation);
  if (replaced_order_.size() > std::max<std::size_t>(4096, 4 * nodes_.size())) {
    replaced_.erase(replaced_order_.front());
    replaced_order_.pop_front();
  }
}

Record::Node Membership::RecordOf(const Node& node) {
  return {node.info, node.heartbeat_timeout, node.generation, node.stages_begun};
}

void Membership::RecordChanges(Record& record) {
  if (!started_ || (changed_.empty() && recorded_failure_ == failure_)) return;
  recorded_failure_ = failure_;
  record.job = {count(), failure_, phase_};
  for (const int id : std::exchange(changed_, {})) record.nodes.push_back(RecordOf(nodes_[id]));
}

void Membership::Snapshot(Record& record) const {
  record.replaced.assign(replaced_order_.begin(), replaced_order_.end());
  if (!started_) return;
  record.job = {count(), failure_, phase_};
  for (const Node& each : nodes_) record.nodes.push_back(RecordOf(each));
}

void Membership::Restore(absl::Time now, const Record& record) {
  for (const Incarnation incarnation : record.replaced) Fence(incarnation);
  // With another number of nodes, it is another job.
  if (!record.job || (count() != 0 && count() != record.job->nodes)) return;
  if (count() == 0) Resize(record.job->nodes);
  started_ = true;
  recorded_failure_ = failure_ = record.job->failure;
  phase_ = record.job->phase;
  for (const auto& [info, heartbeat_timeout, generation, stages_begun] : record.nodes) {
    if (!CheckId(info.node).ok()) continue;
    Node& each = nodes_[info.node];
    if (each.info.incarnation != info.incarnation) Fence(each.info.incarnation);
    SetState(each, info.state);
    each.info = info;
    each.heartbeat_timeout = heartbeat_timeout;
    each.generation = generation;
    each.stages_begun = stages_begun;
    generation_ = std::max(generation_, generation);
    if (info.state == NodeState::kConnected) Connect(now, each);
  }
  changed_.clear();
}

void Membership::Reset(const absl::Status& why, Outbox& outbox) {
  for (const auto slot : {&Node::registration, &Node::poll, &Node::shutdown}) {
    AnswerAll(slot, why, outbox);
  }
  Membership fresh(options_);
  for (const Node& each : nodes_) Fence(each.info.incarnation);
  fresh.replaced_ = std::move(replaced_);
  fresh.replaced_order_ = std::move(replaced_order_);
  fresh.watchers_ = std::move(watchers_);
  fresh.version_ = version_ + 1;
  *this = std::move(fresh);
}

}  // namespace muster::coordination
