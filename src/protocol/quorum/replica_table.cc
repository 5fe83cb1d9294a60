#include "protocol/quorum/replica_table.h"

#include <algorithm>
#include <cstddef>
#include <utility>

#include <absl/strings/str_format.h>

#include "base/limits.h"

namespace muster {

ReplicaTable::ReplicaTable(const QuorumOptions& options)
    : options_(options), world_size_(options.expected_replicas) {}

ReplicaRecord* ReplicaTable::Find(ReplicaId replica) {
  const auto found = processes_.find(replica);
  return found == processes_.end() ? nullptr : &found->second;
}

const ReplicaRecord* ReplicaTable::Find(ReplicaId replica) const {
  const auto found = processes_.find(replica);
  return found == processes_.end() ? nullptr : &found->second;
}

const ReplicaRecord* ReplicaTable::Find(ReplicaId replica, Incarnation incarnation) const {
  const ReplicaRecord* process = Find(replica);
  return process != nullptr && process->incarnation == incarnation ? process : nullptr;
}

ReplicaTable::RestartIntent ReplicaTable::restart_intent(ReplicaId replica) const {
  const auto found = restart_intents_.find(replica);
  return found == restart_intents_.end() ? RestartIntent::kUnknown : found->second;
}

void ReplicaTable::Inherit(const ReplicaTable& earlier, bool finished) {
  RememberShape(earlier.world_size_, earlier.ranks_per_replica_);
  restart_intents_ = earlier.restart_intents_;
  vacant_ = earlier.vacant_;
  fenced_ = earlier.fenced_;
  for (int i = 0; finished && i < expected(); ++i) {
    const ReplicaRecord* process = earlier.Find(Expected(i));
    if (process != nullptr && (process->responsive() || process->ended_normally)) continue;
    // It may still come, so the stage waits for it rather than fail for want of replicas.
    if (restart_intents_.try_emplace(Expected(i), RestartIntent::kRetired).second)
      vacant_.insert(Expected(i));
  }
}

absl::Status ReplicaTable::CheckNotReplaced(const RegisterRequest& registration) const {
  const auto fenced = fenced_.find(registration.replica);
  bool replaced =
      fenced != fenced_.end() && std::ranges::any_of(fenced->second, [&](std::uint64_t id) {
        return id == Raw(registration.incarnation) || id == Raw(registration.launch);
      });
  if (const ReplicaRecord* current = Find(registration.replica)) {
    replaced |= current->incarnation == registration.incarnation
                    ? current->presence == Presence::kGone
                    : registration.admission != 0 && registration.admission < current->admission;
  }
  if (!replaced) return absl::OkStatus();
  return absl::AbortedError(absl::StrFormat(
      "a later process has taken over as rank %d; if this one was not meant to be replaced, give "
      "each worker its own MUSTER_RANK",
      Raw(registration.replica)));
}

ReplicaRecord& ReplicaTable::Admit(absl::Time now, const RegisterRequest& registration) {
  RememberShape(registration.world_size, registration.ranks_per_replica);
  restart_intents_.erase(registration.replica);
  vacant_.erase(registration.replica);
  ReplicaRecord& process = processes_[registration.replica];
  if (process.incarnation != registration.incarnation) {
    Fence(registration.replica, Raw(process.incarnation));
    // The time keeps admissions rising even over a coordinator that lost its state.
    const std::uint64_t next = std::clamp(
        process.admission + 1, static_cast<std::uint64_t>(absl::ToUnixMicros(now)), kMaxCounter);
    process = {.incarnation = registration.incarnation,
               .launch = registration.launch,
               .admission = registration.admission != 0 ? registration.admission : next,
               .lease_renewed_at = now,
               .last_call = now};
  }
  if (process.presence == Presence::kRemembered && process.has_served) last_return_ = now;
  process.presence = Presence::kConnected;
  process.name = registration.name;
  process.host = registration.host;
  process.has_served |= registration.last_quorum.has_value();
  return process;
}

void ReplicaTable::Remember(absl::Time now, ReplicaId replica, Incarnation incarnation,
                            LaunchId launch, std::uint64_t admission) {
  processes_[replica] = {.incarnation = incarnation,
                         .launch = launch,
                         .admission = std::max<std::uint64_t>(admission, 1),
                         .last_heard = now,
                         .lease_renewed_at = now,
                         .last_call = now,
                         .has_served = true};
}

void ReplicaTable::RememberShape(int world_size, int ranks_per_replica) {
  if (options_.expected_replicas == 0) world_size_ = std::max(world_size_, world_size);
  ranks_per_replica_ = ranks_per_replica;
}

void ReplicaTable::NoteExit(ReplicaId replica, LaunchId launch, bool restarting) {
  Fence(replica, Raw(launch));
  const ReplicaRecord* current = Find(replica);
  const bool succeeded = current != nullptr && current->launch != launch && current->responsive();
  if (!succeeded)
    restart_intents_[replica] = restarting ? RestartIntent::kRestarting : RestartIntent::kRetired;
}

void ReplicaTable::ForgetExits() {
  restart_intents_.clear();
  vacant_.clear();
  // The next run may be smaller.
  if (std::ranges::none_of(processes_, [](const auto& each) { return each.second.monitored(); })) {
    world_size_ = options_.expected_replicas;
  }
}

void ReplicaTable::NoteHeartbeat(absl::Time now, ReplicaRecord& process,
                                 const Heartbeat& heartbeat) const {
  process.version = heartbeat.version;
  process.followed_step = heartbeat.followed_step;
  process.cost = heartbeat.cost;
  if (!heartbeat.in_program || heartbeat.calls != process.calls) {
    process.last_call = now;
    process.stuck = false;
  }
  const bool active = std::exchange(process.calls, heartbeat.calls) != heartbeat.calls;
  process.in_program = heartbeat.in_program;
  process.terminating = heartbeat.terminating;
  process.own_time = heartbeat.own_time;
  process.stalled = now - process.last_call >= options_.step_timeout;
  if (process.stalled) return;
  process.lease_renewed_at = now;
  if (active || process.in_program) process.last_busy = now;
}

absl::Time ReplicaTable::MarkSilent(absl::Time now) {
  absl::Time next = absl::InfiniteFuture();
  for (auto& [replica, process] : processes_) {
    if (!process.monitored()) continue;
    const absl::Time deadline = process.last_heard + options_.heartbeat_timeout;
    process.silent = now >= deadline;
    if (!process.silent) next = std::min(next, deadline);
    if (!process.silent && !process.stalled) process.evicted = false;
  }
  return next;
}

absl::Time ReplicaTable::MarkMissing(absl::Time now) {
  constexpr absl::Duration kQuietPeriod = absl::Milliseconds(200);
  if (now < last_return_ + kQuietPeriod) return last_return_ + kQuietPeriod;
  for (auto& [replica, process] : processes_) {
    if (process.link_closed && process.presence == Presence::kRemembered) {
      process.presence = Presence::kDisconnected;
    }
  }
  return absl::InfiniteFuture();
}

void ReplicaTable::ForgiveSilence(absl::Time now) {
  for (auto& [replica, process] : processes_) {
    if (!process.silent) process.last_heard = now;
    if (!process.stalled) process.last_call = now;
    if (!process.silent && !process.stalled) process.lease_renewed_at = now;
  }
}

void ReplicaTable::Fence(ReplicaId replica, std::uint64_t id) {
  constexpr std::size_t kKept = 16;
  if (id == 0) return;
  std::vector<std::uint64_t>& ids = fenced_[replica];
  if (std::ranges::find(ids, id) != ids.end()) return;
  if (ids.size() == kKept) ids.erase(ids.begin());
  ids.push_back(id);
}

}  // namespace muster
