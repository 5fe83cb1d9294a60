#include "wire/report.h"

#include <algorithm>

#include "base/limits.h"
#include "muster/v1/coordination.pb.h"
#include "wire/error.h"

namespace muster::session {
namespace {

namespace co = coordination;

void PutJob(const JobStatus& job, v1::Report::Training& wire) {
  wire.set_quorum(Raw(job.quorum));
  wire.set_step(job.step);
  wire.set_total_steps(job.total_steps);
  wire.set_finished(job.finished);
  Put(job.failure, *wire.mutable_failure());
  wire.set_waiting(job.waiting);
  wire.set_ranks_per_replica(job.ranks_per_replica);
  for (const ReplicaStatus& status : job.replicas) {
    v1::Report::Replica& replica = *wire.add_replicas();
    replica.set_rank(Raw(status.replica));
    replica.set_activity(status.activity);
    replica.set_step(status.step);
    replica.set_connected(status.connected);
    replica.set_in_quorum(status.in_quorum);
    replica.set_holds_state(status.holds_state);
    replica.set_spare(status.spare);
  }
}

JobStatus JobFrom(const v1::Report::Training& wire) {
  JobStatus job = {.quorum = QuorumId{wire.quorum()},
                   .step = wire.step(),
                   .total_steps = wire.total_steps(),
                   .finished = wire.finished(),
                   .failure = StatusFrom(wire.failure()),
                   .waiting = wire.waiting(),
                   .ranks_per_replica = std::clamp(wire.ranks_per_replica(), 1, kMaxRanks)};
  for (const v1::Report::Replica& replica : wire.replicas()) {
    job.replicas.push_back({.replica = ReplicaId{replica.rank()},
                            .activity = replica.activity(),
                            .step = replica.step(),
                            .connected = replica.connected(),
                            .in_quorum = replica.in_quorum(),
                            .holds_state = replica.holds_state(),
                            .spare = replica.spare()});
  }
  return job;
}

void PutSummary(const co::Summary& summary, v1::Report::Nodes& wire) {
  wire.set_count(summary.nodes);
  wire.set_started(summary.started);
  wire.set_connected(summary.connected);
  for (const ReplicaId node : summary.failed) wire.add_failed(Raw(node));
  for (const ReplicaId node : summary.shut_down) wire.add_shut_down(Raw(node));
  Put(summary.failure, *wire.mutable_failure());
  for (const std::string& line : summary.waits) wire.add_waits(line);
  wire.set_keys(summary.keys);
  wire.set_store_bytes(summary.store_bytes);
  wire.set_pending_calls(summary.pending_calls);
  wire.set_barriers(summary.barriers);
}

co::Summary SummaryFrom(const v1::Report::Nodes& wire) {
  co::Summary summary = {.nodes = wire.count(),
                         .started = wire.started(),
                         .connected = wire.connected(),
                         .failure = StatusFrom(wire.failure()),
                         .waits = {wire.waits().begin(), wire.waits().end()},
                         .keys = wire.keys(),
                         .store_bytes = wire.store_bytes(),
                         .pending_calls = wire.pending_calls(),
                         .barriers = wire.barriers()};
  for (const int node : wire.failed()) {
    if (node >= 0 && node < kMaxRanks) summary.failed.push_back(ReplicaId{node});
  }
  for (const int node : wire.shut_down()) summary.shut_down.push_back(ReplicaId{node});
  return summary;
}

}  // namespace

absl::Cord Encode(const Report& report) {
  v1::Report wire;
  wire.set_standalone(report.standalone);
  PutJob(report.job, *wire.mutable_training());
  PutSummary(report.coordination, *wire.mutable_nodes());
  return absl::Cord(wire.SerializeAsString());
}

absl::StatusOr<Report> DecodeReport(const std::string& bytes) {
  v1::Report wire;
  if (!wire.ParseFromString(bytes)) return absl::InvalidArgumentError("its report is malformed");
  return Report{wire.standalone(), JobFrom(wire.training()), SummaryFrom(wire.nodes())};
}

}  // namespace muster::session
