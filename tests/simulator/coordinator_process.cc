#include "simulator/coordinator_process.h"

#include <algorithm>
#include <utility>
#include <variant>

#include "base/limits.h"
#include "base/variants.h"

namespace muster::sim {
namespace {

std::optional<DurableState> StageOf(const std::optional<DurableState>& job, int stage) {
  if (!job || stage == 0) return job;
  const auto found = std::ranges::find(job->later_stages, stage, &DurableState::stage);
  return found == job->later_stages.end() ? std::nullopt : std::optional(*found);
}

}  // namespace

CoordinatorProcess::CoordinatorProcess(World& world, std::deque<Checker>& checkers,
                                       Coverage& coverage,
                                       std::function<void(const Event&)> on_event)
    : world_(world), checkers_(checkers), coverage_(coverage), on_event_(std::move(on_event)) {
  world_.After(world_.UpTo(absl::Milliseconds(200)), [this] { Boot(); });
}

void CoordinatorProcess::Boot() {
  world_.Trace([&] { return disk_ ? "coordinator starts from its disk" : "coordinator starts"; });
  machine_.emplace(*JobMachine::Create(world_.now(), world_.plan().quorum, world_.Id(), disk_));
  Apply(machine_->Tick(world_.now()));
  for (const Exit& exit : exits_) Report(exit);
}

void CoordinatorProcess::Crash() {
  if (!machine_) return;
  const bool forget = world_.plan().amnesia && world_.Chance(60);
  world_.Trace(
      [&] { return forget ? "coordinator crashes and loses its disk" : "coordinator crashes"; });
  machine_.reset();
  timer_ = absl::InfiniteFuture();
  if (forget) {
    forgot_a_finish_ |= disk_ && (disk_->final_version || !disk_->failure.ok());
    disk_.reset();
    checkers_[0].Forgot();
  }
  for (const auto& [id, stream] : std::exchange(streams_, {})) {
    stream->reset = world_.Chance(50);
    world_.At(Arrival(*stream, /*upwards=*/false), stream->hang_up);
  }
  world_.After(world_.UpTo(absl::Seconds(world_.Chance(20) ? 8 : 1)), [this] { Boot(); });
}

void CoordinatorProcess::FailOver() {
  if (!machine_) return;
  world_.Trace([] { return "the leader falls silent"; });
  ++coverage_.failovers;
  machine_.reset();
  timer_ = absl::InfiniteFuture();
  const absl::Duration lease = world_.UpTo(absl::Seconds(3));
  // Those that do not hear of the election have to notice the silence.
  for (const auto& [id, stream] : std::exchange(streams_, {})) {
    if (world_.Chance(80)) world_.After(lease + world_.Latency(), stream->hang_up);
  }
  world_.After(lease, [this] { Boot(); });
}

bool CoordinatorProcess::Dial(const std::shared_ptr<Stream>& stream) {
  const absl::Time cut_until =
      std::max(cut_until_[{stream->replica, true}], cut_until_[{stream->replica, false}]);
  if (!machine_ || world_.now() < cut_until) return false;
  stream->id = ConnectionId{++last_stream_};
  streams_[stream->id] = stream;
  return true;
}

absl::Time CoordinatorProcess::Arrival(Stream& stream, bool upwards) {
  absl::Time& last = upwards ? stream.last_up : stream.last_down;
  const absl::Time sent = std::max(world_.now(), cut_until_[{stream.replica, upwards}]);
  last = std::max(last, sent + world_.Latency());
  return last;
}

void CoordinatorProcess::Send(const std::shared_ptr<Stream>& stream, const MemberMessage& message) {
  const bool opens = IsOneOf<RegisterRequest, LookupRequest>(message);
  for (int copies = opens ? 1 : world_.Copies(); copies > 0; --copies) {
    world_.At(Arrival(*stream, /*upwards=*/true), [this, stream, message] {
      if (stream->reset || !streams_.contains(stream->id)) return;
      Apply(machine_->Receive(world_.now(), stream->id, message));
    });
  }
}

void CoordinatorProcess::Close(const std::shared_ptr<Stream>& stream) {
  world_.At(Arrival(*stream, /*upwards=*/true), [this, stream] {
    if (streams_.erase(stream->id) > 0) Apply(machine_->Disconnected(world_.now(), stream->id));
  });
}

void CoordinatorProcess::Reset(const std::shared_ptr<Stream>& stream) {
  stream->reset = true;
  Close(stream);
  world_.After(world_.Latency(), stream->hang_up);
}

void CoordinatorProcess::ConfirmExit(const Exit& exit) {
  exits_.push_back(exit);
  if (machine_) Report(exit);
}

void CoordinatorProcess::ReplaceHost(ReplicaId replica) {
  for (Exit& exit : exits_) {
    if (exit.replica == replica) exit.restarting |= std::exchange(exit.vacates, false);
  }
}

void CoordinatorProcess::Report(const Exit& exit) {
  if (exit.vacates) machine_->Vacate(exit.replica);
  Apply(machine_->ConfirmExit(world_.now(), exit.replica, exit.launch, exit.restarting));
}

void CoordinatorProcess::Drain(ReplicaId replica) {
  if (machine_) Apply(machine_->Drain(world_.now(), {replica}));
}

void CoordinatorProcess::Apply(const Effects& effects) {
  if (effects.persist) disk_ = effects.persist;
  Audit(effects);
  for (const Event& event : effects.events) on_event_(event);
  for (const auto& [id, message] : effects.send) {
    if (const auto found = streams_.find(id); found != streams_.end())
      Deliver(found->second, message);
  }
  for (const ConnectionId id : effects.close) {
    if (const auto entry = streams_.extract(id)) {
      Stream& stream = *entry.mapped();
      world_.At(Arrival(stream, /*upwards=*/false), stream.hang_up);
    }
  }
  if (effects.persist && world_.Ambush()) world_.After(world_.Latency(), [this] { Crash(); });

  if (effects.wake_at >= timer_) return;
  timer_ = effects.wake_at;
  world_.At(timer_, [this, due = timer_] {
    if (due != timer_) return;
    timer_ = absl::InfiniteFuture();
    Apply(machine_->Tick(world_.now()));
  });
}

void CoordinatorProcess::Audit(const Effects& effects) {
  bool rollback = false;
  for (const Event& event : effects.events) {
    world_.Trace([&] { return "coordinator: " + Describe(event); });
    rollback |= std::holds_alternative<event::RolledBack>(event);
    if (const auto* diverged = std::get_if<event::Diverged>(&event)) {
      ++(diverged->tie ? coverage_.ties : coverage_.outvoted_states);
    }
    coverage_.quarantines += std::holds_alternative<event::Quarantined>(event) ? 1 : 0;
    if (const auto* formed = std::get_if<event::QuorumFormed>(&event)) {
      if (!effects.persist) return world_.Violate("a quorum formed and was not stored");
      checkers_[formed->stage].Formed(*StageOf(effects.persist, formed->stage), formed->healing,
                                      rollback);
    }
  }
  if (effects.persist) checkers_[0].Stored(*effects.persist);
  coverage_.rollbacks += rollback ? 1 : 0;
  if (world_.Chance(5)) AuditBriefing();
}

// What a host is told of the other hosts' holders comes from a cache.
void CoordinatorProcess::AuditBriefing() {
  const std::vector<ReplicaStatus> all = machine_->status(ReplicaId{0}, kMaxRanks).replicas;
  if (all.empty()) return;
  const auto holds = [](const ReplicaStatus& one) { return one.holds_state || one.ended_normally; };
  const auto own = all.begin() + (++audits_ % std::ssize(all));
  const JobStatus told = machine_->status(own->replica, 1);
  if (told.held_below != std::any_of(all.begin(), own, holds) ||
      told.held_above != std::any_of(own + 1, all.end(), holds)) {
    world_.Violate("a host is misinformed of who holds the state");
  }
}

void CoordinatorProcess::Deliver(const std::shared_ptr<Stream>& stream,
                                 const CoordinatorMessage& message) {
  if (const auto* announcement = std::get_if<Announcement>(&message)) {
    checkers_[stream->stage].Announced(*announcement, StageOf(disk_, stream->stage));
  }
  const bool delicate = IsOneOf<Announcement, Finish, Request>(message);
  if (delicate && world_.Ambush()) Reset(stream);
  for (int copies = world_.Copies(); copies > 0; --copies) {
    world_.At(Arrival(*stream, /*upwards=*/false), [stream, message] {
      if (!stream->reset) stream->deliver(message);
    });
  }
}

}  // namespace muster::sim
