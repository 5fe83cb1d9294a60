#include "rpc/codec/report_codec.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/limits.h"
#include "muster/v1/coordination.pb.h"
#include "rpc/codec/fields.h"

namespace muster::session {
namespace {

void PutSummary(const store::Summary& summary, v1::Report::Store& wire) {
  wire.set_count(summary.ranks);
  wire.set_started(summary.started);
  wire.set_connected(summary.connected);
  Put(summary.failed, *wire.mutable_failed());
  Put(summary.shut_down, *wire.mutable_shut_down());
  Put(summary.failure, *wire.mutable_failure());
  for (const std::string& line : summary.waits) wire.add_waits(line);
  wire.set_keys(summary.keys);
  wire.set_store_bytes(summary.store_bytes);
  wire.set_pending_calls(summary.pending_calls);
  wire.set_barriers(summary.barriers);
}

store::Summary SummaryFrom(const v1::Report::Store& wire) {
  store::Summary summary = {.ranks = wire.count(),
                            .started = wire.started(),
                            .connected = wire.connected(),
                            .failure = StatusFrom(wire.failure()),
                            .waits = {wire.waits().begin(), wire.waits().end()},
                            .keys = wire.keys(),
                            .store_bytes = wire.store_bytes(),
                            .pending_calls = wire.pending_calls(),
                            .barriers = wire.barriers()};
  summary.failed = RanksFrom(wire.failed());
  summary.shut_down = RanksFrom(wire.shut_down());
  return summary;
}

std::int64_t Micros(const std::optional<absl::Duration>& duration) {
  return duration ? absl::ToInt64Microseconds(*duration) : -1;
}

std::optional<absl::Duration> FromMicrosIfAny(std::int64_t micros) {
  return micros < 0 ? std::nullopt : std::optional(FromMicros(micros));
}

void PutProgress(const status::Progress& progress, v1::Report::Progress& wire) {
  wire.set_now(absl::ToUnixMicros(progress.now));
  wire.set_steps_per_second(progress.steps_per_second);
  wire.set_elapsed(Micros(progress.elapsed));
  wire.set_lost(Micros(progress.lost));
  wire.set_failures(progress.totals.failures);
  for (const status::Progress::Entry& entry : progress.timeline) {
    v1::Report::Progress::Entry& out = *wire.add_timeline();
    out.set_time(absl::ToUnixMicros(entry.time));
    out.set_kind(entry.kind);
    out.set_text(entry.text);
    out.set_trouble(entry.trouble);
  }
  for (const Recovery& recovery : progress.recoveries) {
    v1::Report::Progress::Recovery& out = *wire.add_recoveries();
    out.set_rank(Raw(recovery.replica));
    out.set_cause(recovery.cause);
    out.set_began(absl::ToUnixMicros(recovery.began));
    for (const auto& phase : recovery.phases) out.add_phases(Micros(phase));
    out.set_survivors_resumed(Micros(recovery.survivors_resumed));
    out.set_bytes(recovery.bytes);
    Put(recovery.sources, *out.mutable_sources());
  }
  for (const status::Progress::Sample& sample : progress.samples) {
    v1::Report::Progress::Sample& out = *wire.add_samples();
    out.set_time(absl::ToUnixMicros(sample.time));
    out.set_step(sample.step);
  }
}

status::Progress ProgressFrom(const v1::Report::Progress& wire) {
  status::Progress progress = {.now = absl::FromUnixMicros(wire.now()),
                               .steps_per_second = wire.steps_per_second(),
                               .elapsed = FromMicros(wire.elapsed()),
                               .lost = FromMicros(wire.lost()),
                               .totals = {.failures = wire.failures()}};
  for (const auto& entry : wire.timeline()) {
    progress.timeline.push_back(
        {absl::FromUnixMicros(entry.time()), entry.kind(), entry.text(), entry.trouble()});
  }
  for (const auto& entry : wire.recoveries()) {
    Recovery recovery = {.replica = ReplicaId{entry.rank()},
                         .cause = entry.cause(),
                         .began = absl::FromUnixMicros(entry.began()),
                         .survivors_resumed = FromMicrosIfAny(entry.survivors_resumed()),
                         .bytes = entry.bytes(),
                         .sources = RanksFrom(entry.sources())};
    for (int i = 0; i < entry.phases_size() && i < std::ssize(recovery.phases); ++i) {
      recovery.phases[i] = FromMicrosIfAny(entry.phases(i));
    }
    progress.recoveries.push_back(std::move(recovery));
  }
  for (const auto& sample : wire.samples()) {
    progress.samples.push_back({absl::FromUnixMicros(sample.time()), sample.step()});
  }
  return progress;
}

}  // namespace

void PutJob(const JobStatus& job, v1::Report::Training& wire) {
  wire.set_quorum(Raw(job.quorum));
  wire.set_step(job.step);
  wire.set_total_steps(job.total_steps);
  wire.set_finished(job.finished);
  Put(job.failure, *wire.mutable_failure());
  wire.set_waiting(job.waiting);
  wire.set_ranks_per_replica(job.ranks_per_replica);
  wire.set_held_below(job.held_below);
  wire.set_held_above(job.held_above);
  wire.set_stage(job.stage);
  for (const ReplicaStatus& status : job.replicas) {
    v1::Report::Replica& replica = *wire.add_replicas();
    replica.set_rank(Raw(status.replica));
    replica.set_activity(status.activity);
    replica.set_step(status.step);
    replica.set_connected(status.connected);
    replica.set_in_quorum(status.in_quorum);
    replica.set_holds_state(status.holds_state);
    replica.set_spare(status.spare);
    replica.set_name(status.name);
    replica.set_host(status.host);
    replica.set_draining(status.draining);
    replica.set_own_time_micros(Micros(status.own_time));
    replica.set_in_program_micros(Micros(status.in_program_for));
    replica.set_heard_ago_micros(Micros(status.heard_ago));
    replica.set_launch(Raw(status.launch));
    replica.set_ended_normally(status.ended_normally);
    replica.set_committed(status.committed);
    replica.set_evicted(status.evicted);
  }
}

JobStatus JobFrom(const v1::Report::Training& wire) {
  JobStatus job = {.quorum = QuorumId{wire.quorum()},
                   .step = wire.step(),
                   .total_steps = wire.total_steps(),
                   .finished = wire.finished(),
                   .failure = StatusFrom(wire.failure()),
                   .waiting = wire.waiting(),
                   .ranks_per_replica = std::clamp(wire.ranks_per_replica(), 1, kMaxRanks),
                   .held_below = wire.held_below(),
                   .held_above = wire.held_above(),
                   .stage = std::clamp(wire.stage(), 0, kMaxStages)};
  for (const v1::Report::Replica& replica : wire.replicas()) {
    job.replicas.push_back({.replica = ReplicaId{std::clamp(replica.rank(), 0, kMaxRanks)},
                            .launch = LaunchId{replica.launch()},
                            .activity = replica.activity(),
                            .step = replica.step(),
                            .connected = replica.connected(),
                            .in_quorum = replica.in_quorum(),
                            .holds_state = replica.holds_state(),
                            .ended_normally = replica.ended_normally(),
                            .spare = replica.spare(),
                            .name = replica.name(),
                            .host = replica.host(),
                            .committed = replica.committed(),
                            .evicted = replica.evicted(),
                            .draining = replica.draining(),
                            .own_time = FromMicros(replica.own_time_micros()),
                            .in_program_for = FromMicros(replica.in_program_micros()),
                            .heard_ago = FromMicros(replica.heard_ago_micros())});
  }
  return job;
}

absl::Cord Encode(const status::Report& report) {
  v1::Report wire;
  wire.set_standalone(report.standalone);
  PutJob(report.job, *wire.mutable_training());
  PutSummary(report.store, *wire.mutable_store());
  PutProgress(report.progress, *wire.mutable_progress());
  for (const agents::NodeStatus& host : report.hosts) {
    v1::Report::Host& out = *wire.add_hosts();
    out.set_node(host.node);
    out.set_name(host.name);
    out.set_state(host.state);
    out.set_first_rank(Raw(host.first_rank));
    out.set_workers(host.workers);
    Put(host.leaving, *out.mutable_leaving());
  }
  for (const status::TorchftReplica& replica : report.torchft) {
    v1::Report::TorchftReplica& out = *wire.add_torchft();
    out.set_name(replica.name);
    out.set_step(replica.step);
    out.set_in_quorum(replica.in_quorum);
  }
  wire.set_hosts_waiting(report.hosts_waiting);
  wire.set_heartbeat_timeout_micros(Micros(report.heartbeat_timeout));
  wire.set_term(report.term);
  return absl::Cord(wire.SerializeAsString());
}

absl::StatusOr<status::Report> DecodeReport(const std::string& bytes) {
  v1::Report wire;
  if (!wire.ParseFromString(bytes)) return absl::InvalidArgumentError("its report is malformed");
  status::Report report = {.standalone = wire.standalone(),
                           .job = JobFrom(wire.training()),
                           .store = SummaryFrom(wire.store()),
                           .hosts_waiting = wire.hosts_waiting(),
                           .progress = ProgressFrom(wire.progress()),
                           .heartbeat_timeout = FromMicros(wire.heartbeat_timeout_micros()),
                           .term = wire.term()};
  for (const v1::Report::Host& host : wire.hosts()) {
    report.hosts.push_back({host.node(), host.name(), host.state(), ReplicaId{host.first_rank()},
                            host.workers(), RanksFrom(host.leaving())});
  }
  for (const v1::Report::TorchftReplica& replica : wire.torchft()) {
    report.torchft.push_back({replica.name(), replica.step(), replica.in_quorum()});
  }
  return report;
}

}  // namespace muster::session
