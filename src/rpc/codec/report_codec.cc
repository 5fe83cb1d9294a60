#include "rpc/codec/report_codec.h"

#include "muster/v1/coordination.pb.h"
#include "rpc/codec/shared_tables.h"

namespace muster::tables {

void Table(Is<store::Summary> auto& summary, auto& wire, Codec& codec) {
  MUSTER_FIELD(count, summary.ranks);
  MUSTER_FIELD(started, summary.started);
  MUSTER_FIELD(connected, summary.connected);
  MUSTER_FIELD(failed, summary.failed);
  MUSTER_FIELD(shut_down, summary.shut_down);
  MUSTER_FIELD(failure, summary.failure);
  MUSTER_FIELD(waits, summary.waits);
  MUSTER_FIELD(keys, summary.keys);
  MUSTER_FIELD(store_bytes, summary.store_bytes);
  MUSTER_FIELD(pending_calls, summary.pending_calls);
  MUSTER_FIELD(barriers, summary.barriers);
}

void Table(Is<status::Progress::Entry> auto& entry, auto& wire, Codec& codec) {
  MUSTER_FIELD(time, entry.time);
  MUSTER_FIELD(kind, entry.kind);
  MUSTER_FIELD(text, entry.text);
  MUSTER_FIELD(trouble, entry.trouble);
}

void Table(Is<Recovery> auto& recovery, auto& wire, Codec& codec) {
  MUSTER_FIELD(rank, recovery.replica);
  MUSTER_FIELD(cause, recovery.cause);
  MUSTER_FIELD(began, recovery.began);
  MUSTER_OPTIONAL(detection, recovery.phases[Recovery::kDetection]);
  MUSTER_OPTIONAL(restart, recovery.phases[Recovery::kRestart]);
  MUSTER_OPTIONAL(quorum, recovery.phases[Recovery::kQuorum]);
  MUSTER_OPTIONAL(transfer, recovery.phases[Recovery::kTransfer]);
  MUSTER_OPTIONAL(first_commit, recovery.phases[Recovery::kFirstCommit]);
  MUSTER_OPTIONAL(survivors_resumed, recovery.survivors_resumed);
  MUSTER_FIELD(bytes, recovery.bytes);
  MUSTER_FIELD(sources, recovery.sources);
}

void Table(Is<status::Progress::Sample> auto& sample, auto& wire, Codec& codec) {
  MUSTER_FIELD(time, sample.time);
  MUSTER_FIELD(step, sample.step);
}

void Table(Is<status::Progress> auto& progress, auto& wire, Codec& codec) {
  MUSTER_FIELD(now, progress.now);
  MUSTER_FIELD(steps_per_second, progress.steps_per_second);
  MUSTER_FIELD(elapsed, progress.elapsed);
  MUSTER_FIELD(lost, progress.lost);
  MUSTER_FIELD(failures, progress.totals.failures);
  MUSTER_FIELD(timeline, progress.timeline);
  MUSTER_FIELD(recoveries, progress.recoveries);
  MUSTER_FIELD(samples, progress.samples);
}

void Table(Is<agents::NodeStatus> auto& node, auto& wire, Codec& codec) {
  MUSTER_FIELD(node, node.node);
  MUSTER_FIELD(name, node.name);
  MUSTER_FIELD(state, node.state);
  MUSTER_FIELD(first_rank, node.first_rank);
  MUSTER_FIELD(workers, node.workers);
  MUSTER_FIELD(leaving, node.leaving);
  codec.Require(node.state <= agents::NodeState::kLeft, "state of a node");
}

void Table(Is<status::TorchftReplica> auto& replica, auto& wire, Codec& codec) {
  MUSTER_FIELD(name, replica.name);
  MUSTER_FIELD(step, replica.step);
  MUSTER_FIELD(in_quorum, replica.in_quorum);
}

void Table(Is<status::Report> auto& report, auto& wire, Codec& codec) {
  MUSTER_FIELD(standalone, report.standalone);
  MUSTER_FIELD(training, report.job);
  MUSTER_FIELD(store, report.store);
  MUSTER_FIELD(hosts, report.hosts);
  MUSTER_FIELD(hosts_waiting, report.hosts_waiting);
  MUSTER_FIELD(torchft, report.torchft);
  MUSTER_FIELD(progress, report.progress);
  MUSTER_FIELD(heartbeat_timeout_micros, report.heartbeat_timeout);
  MUSTER_FIELD(term, report.term);
}

}  // namespace muster::tables

namespace muster::session {

absl::Cord Encode(const status::Report& report) {
  return absl::Cord(tables::ToBytes<v1::Report>(report));
}

absl::StatusOr<status::Report> DecodeReport(const std::string& bytes) {
  return tables::FromBytes<status::Report, v1::Report>(bytes);
}

}  // namespace muster::session
