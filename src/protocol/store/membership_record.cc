// The part of Membership that remembers: who was replaced, and what a restart must not lose.

#include <algorithm>
#include <utility>

#include "protocol/store/membership.h"

namespace muster::coordination {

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
