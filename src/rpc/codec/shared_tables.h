#pragma once

#include "protocol/quorum/events.h"
#include "protocol/quorum/messages.h"
#include "rpc/codec/tables.h"

// The tables that more than one protocol uses.
namespace muster::tables {

void Table(Is<Refusal> auto& refusal, auto& wire, Codec& codec) {
  if constexpr (kIsConst<decltype(wire)>) {
    codec.Read(wire, refusal.error, "error");
  } else {
    codec.Write(refusal.error, wire);
  }
  codec.Require(wire.code() > 0, "error code");
}

void Table(Is<ReplicaStatus> auto& replica, auto& wire, Codec& codec) {
  MUSTER_FIELD(rank, replica.replica);
  MUSTER_FIELD(launch, replica.launch);
  MUSTER_FIELD(activity, replica.activity);
  MUSTER_FIELD(step, replica.step);
  MUSTER_FIELD(connected, replica.connected);
  MUSTER_FIELD(in_quorum, replica.in_quorum);
  MUSTER_FIELD(holds_state, replica.holds_state);
  MUSTER_FIELD(ended_normally, replica.ended_normally);
  MUSTER_FIELD(spare, replica.spare);
  MUSTER_FIELD(name, replica.name);
  MUSTER_FIELD(host, replica.host);
  MUSTER_FIELD(committed, replica.committed);
  MUSTER_FIELD(evicted, replica.evicted);
  MUSTER_FIELD(draining, replica.draining);
  MUSTER_FIELD(own_time_micros, replica.own_time);
  MUSTER_FIELD(in_program_micros, replica.in_program_for);
  MUSTER_FIELD(heard_ago_micros, replica.heard_ago);
  codec.Require(replica.activity <= Activity::kGone, "activity");
}

void Table(Is<JobStatus> auto& job, auto& wire, Codec& codec) {
  MUSTER_FIELD(quorum, job.quorum);
  MUSTER_FIELD(step, job.step);
  MUSTER_FIELD(total_steps, job.total_steps);
  MUSTER_FIELD(finished, job.finished);
  MUSTER_FIELD(failure, job.failure);
  MUSTER_FIELD(waiting, job.waiting);
  MUSTER_FIELD(replicas, job.replicas);
  MUSTER_FIELD(ranks_per_replica, job.ranks_per_replica);
  MUSTER_FIELD(held_below, job.held_below);
  MUSTER_FIELD(held_above, job.held_above);
  MUSTER_FIELD(stage, job.stage);
  codec.RequireWithin(job.ranks_per_replica, 1, kMaxRanks, "number of ranks per replica");
  codec.RequireWithin(job.stage, 0, kMaxStages, "stage");
}

}  // namespace muster::tables
