#include "protocol/quorum/replica_table.h"

#include <algorithm>
#include <cstddef>
#include <utility>

#include <absl/strings/str_format.h>

#include "protocol/quorum/counters.h"

namespace muster {

Roster::Roster(const QuorumOptions& options)
    : options_(options), world_size_(options.expected_replicas) {}

ReplicaRecord* Roster::Find(ReplicaId replica) {
  const auto found = processes_.find(replica);
  return found == processes_.end() ? nullptr : &found->second;
}

const ReplicaRecord* Roster::Find(ReplicaId replica) const {
  const auto found = processes_.find(replica);
  return found == processes_.end() ? nullptr : &found->second;
}

const ReplicaRecord* Roster::Find(ReplicaId replica, Incarnation incarnation) const {
  const ReplicaRecord* process = Find(replica);
  return process != nullptr && process->incarnation == incarnation ? process : nullptr;
}

Roster::Outlook Roster::outlook(ReplicaId replica) const {
  const auto found = outlooks_.find(replica);
  return found == outlooks_.end() ? Outlook::kUnknown : found->second;
}

void Roster::Inherit(const Roster& earlier, bool finished) {
  RememberShape(earlier.world_size_, earlier.ranks_per_replica_);
  outlooks_ = earlier.outlooks_;
  vacant_ = earlier.vacant_;
  fenced_ = earlier.fenced_;
  for (int i = 0; finished && i < expected(); ++i) {
    const ReplicaRecord* process = earlier.Find(Expected(i));
    if (process != nullptr && (process->responsive() || process->ended_normally)) continue;
    // It may still come, so the stage waits for it rather than fail for want of replicas.
    if (outlooks_.try_emplace(Expected(i), Outlook::kRetired).second) vacant_.insert(Expected(i));
  }
}

absl::Status Roster::CheckNotReplaced(const Greeting& greeting) const {
  const auto fenced = fenced_.find(greeting.replica);
  bool replaced =
      fenced != fenced_.end() && std::ranges::any_of(fenced->second, [&](std::uint64_t id) {
        return id == Raw(greeting.incarnation) || id == Raw(greeting.launch);
      });
  if (const ReplicaRecord* current = Find(greeting.replica)) {
    replaced |= current->incarnation == greeting.incarnation
                    ? current->presence == Presence::kGone
                    : greeting.admission != 0 && greeting.admission < current->admission;
  }
  if (!replaced) return absl::OkStatus();
  return absl::AbortedError(absl::StrFormat(
      "a later process has taken over as rank %d; if this one was not meant to be replaced, give "
      "each worker its own MUSTER_RANK",
      Raw(greeting.replica)));
}

ReplicaRecord& Roster::Admit(absl::Time now, const Greeting& greeting) {
  RememberShape(greeting.world_size, greeting.ranks_per_replica);
  outlooks_.erase(greeting.replica);
  vacant_.erase(greeting.replica);
  ReplicaRecord& process = processes_[greeting.replica];
  if (process.incarnation != greeting.incarnation) {
    Fence(greeting.replica, Raw(process.incarnation));
    // The time keeps admissions rising even over a coordinator that lost its state.
    const std::uint64_t next = std::clamp(
        process.admission + 1, static_cast<std::uint64_t>(absl::ToUnixMicros(now)), kMaxCounter);
    process = {.incarnation = greeting.incarnation,
               .launch = greeting.launch,
               .admission = greeting.admission != 0 ? greeting.admission : next,
               .last_vouched = now,
               .last_call = now};
  }
  if (process.presence == Presence::kRemembered && process.has_served) last_return_ = now;
  process.presence = Presence::kConnected;
  process.name = greeting.name;
  process.host = greeting.host;
  process.revision = greeting.revision;
  process.has_served |= greeting.last_quorum.has_value();
  return process;
}

void Roster::Remember(absl::Time now, ReplicaId replica, Incarnation incarnation, LaunchId launch,
                      std::uint64_t admission) {
  processes_[replica] = {.incarnation = incarnation,
                         .launch = launch,
                         .admission = std::max<std::uint64_t>(admission, 1),
                         .last_heard = now,
                         .last_vouched = now,
                         .last_call = now,
                         .has_served = true};
}

void Roster::RememberShape(int world_size, int ranks_per_replica) {
  if (options_.expected_replicas == 0) world_size_ = std::max(world_size_, world_size);
  ranks_per_replica_ = ranks_per_replica;
}

void Roster::NoteExit(ReplicaId replica, LaunchId launch, bool restarting) {
  Fence(replica, Raw(launch));
  const ReplicaRecord* current = Find(replica);
  const bool succeeded = current != nullptr && current->launch != launch && current->responsive();
  if (!succeeded) outlooks_[replica] = restarting ? Outlook::kRestarting : Outlook::kRetired;
}

void Roster::ForgetExits() {
  outlooks_.clear();
  vacant_.clear();
  // The next run may be smaller.
  if (std::ranges::none_of(processes_, [](const auto& each) { return each.second.monitored(); })) {
    world_size_ = options_.expected_replicas;
  }
}

void Roster::NoteHeartbeat(absl::Time now, ReplicaRecord& process,
                           const Heartbeat& heartbeat) const {
  process.version = heartbeat.version;
  if (!heartbeat.in_program || heartbeat.calls != process.calls) process.last_call = now;
  const bool active = std::exchange(process.calls, heartbeat.calls) != heartbeat.calls;
  process.in_program = heartbeat.in_program;
  process.terminating = heartbeat.terminating;
  process.own_time = heartbeat.own_time;
  process.stalled = now - process.last_call >= options_.step_timeout;
  if (process.stalled) return;
  process.last_vouched = now;
  if (active || process.in_program) process.last_busy = now;
}

absl::Time Roster::MarkSilent(absl::Time now) {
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

absl::Time Roster::MarkMissing(absl::Time now) {
  constexpr absl::Duration kLull = absl::Milliseconds(200);
  if (now < last_return_ + kLull) return last_return_ + kLull;
  for (auto& [replica, process] : processes_) {
    if (process.accused && process.presence == Presence::kRemembered) {
      process.presence = Presence::kDisconnected;
    }
  }
  return absl::InfiniteFuture();
}

void Roster::ForgiveSilence(absl::Time now) {
  for (auto& [replica, process] : processes_) {
    if (!process.silent) process.last_heard = now;
    if (!process.stalled) process.last_call = now;
    if (!process.silent && !process.stalled) process.last_vouched = now;
  }
}

void Roster::Fence(ReplicaId replica, std::uint64_t id) {
  constexpr std::size_t kKept = 16;
  if (id == 0) return;
  std::vector<std::uint64_t>& ids = fenced_[replica];
  if (std::ranges::find(ids, id) != ids.end()) return;
  if (ids.size() == kKept) ids.erase(ids.begin());
  ids.push_back(id);
}

}  // namespace muster
