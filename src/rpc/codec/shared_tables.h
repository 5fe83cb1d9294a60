#pragma once

#include <algorithm>
#include <functional>
#include <memory>

#include "protocol/agents/messages.h"
#include "protocol/quorum/events.h"
#include "protocol/quorum/messages.h"
#include "rpc/codec/tables.h"

// The tables that more than one protocol uses.
namespace muster::tables {

// It leaves room to add one without overflow, as kMaxCounter does.
inline void RequireStep(std::optional<std::int64_t> step, Codec& codec) {
  codec.RequireWithin(step.value_or(0), 0, kMaxSteps, "step");
}

inline void RequireAddress(const std::string& address, Codec& codec) {
  codec.Require(address.size() <= kMaxAddressBytes, "length of an address");
}

inline void RequireSources(const std::vector<ReplicaId>& sources, Codec& codec) {
  codec.Require(std::ssize(sources) <= kMaxFeeds &&
                    std::ranges::adjacent_find(sources, std::greater_equal()) == sources.end(),
                "list of sources");
}

void Table(Is<Version> auto& version, auto& wire, Codec& codec) {
  MUSTER_FIELD(quorum, version.quorum);
  MUSTER_FIELD(step, version.step);
  MUSTER_FIELD(origin, version.origin);
  MUSTER_FIELD(skipped, version.skipped);
  codec.Require(Raw(version.quorum) <= kMaxCounter, "quorum id");
  RequireStep(version.step, codec);
}

void Table(Is<QuorumHeader> auto& header, auto& wire, Codec& codec) {
  MUSTER_FIELD(id, header.id);
  MUSTER_FIELD(origin, header.origin);
  MUSTER_FIELD(base, header.base);
  MUSTER_FIELD(total_steps, header.total_steps);
  MUSTER_OPTIONAL(stop_step, header.stop_step);
  MUSTER_FIELD(run, header.run);
  codec.Require(header.id != QuorumId{} && Raw(header.id) <= kMaxCounter, "quorum id");
  RequireStep(header.total_steps, codec);
  RequireStep(header.stop_step, codec);
}

void Table(Is<Fault> auto& fault, auto& wire, Codec& codec) {
  MUSTER_FIELD(kind, fault.kind);
  MUSTER_OPTIONAL(peer, fault.peer);
  MUSTER_FIELD(reason, Cut(fault.reason));
  codec.Require(fault.kind <= Fault::Kind::kUnsound, "kind of fault");
}

void Table(Is<Quorum::Member> auto& member, auto& wire, Codec& codec) {
  MUSTER_FIELD(replica, member.replica);
  MUSTER_FIELD(address, member.address);
  MUSTER_FIELD(heals, member.heals);
  RequireAddress(member.address, codec);
}

void Table(Is<Quorum> auto& quorum, auto& wire, Codec& codec) {
  MUSTER_FIELD(header, quorum.header);
  MUSTER_FIELD(members, quorum.members);
  MUSTER_FIELD(transfer_only, quorum.transfer_only);
  MUSTER_FIELD(active, quorum.active);
  MUSTER_FIELD(relayed, quorum.relayed);
  MUSTER_FIELD(one_step, quorum.one_step);
  const auto disorder =
      std::ranges::adjacent_find(quorum.members, std::greater_equal(), &Quorum::Member::replica);
  codec.Require(disorder == quorum.members.end(), "member order");
  if (quorum.members.empty()) return;  // They are relayed.
  codec.RequireWithin(quorum.active, 0, std::ssize(quorum.members), "number of active members");
  codec.Require(!std::ranges::all_of(quorum.members, &Quorum::Member::heals), "list of sources");
}

void Table(Is<std::shared_ptr<const Quorum>> auto& quorum, auto& wire, Codec& codec) {
  if constexpr (kIsConst<decltype(quorum)>) {
    Table(*quorum, wire, codec);
  } else {
    const auto read = std::make_shared<Quorum>();
    Table(*read, wire, codec);
    quorum = read;
  }
}

void Table(Is<Feed> auto& feed, auto& wire, Codec& codec) {
  MUSTER_FIELD(learner, feed.learner);
  MUSTER_FIELD(addresses, feed.addresses);
  MUSTER_FIELD(ticket, feed.ticket);
  MUSTER_FIELD(stripe, feed.stripe);
  MUSTER_FIELD(stripes, feed.stripes);
  MUSTER_FIELD(serial, feed.serial);
  for (const std::string& address : feed.addresses) RequireAddress(address, codec);
  codec.Require(feed.stripe >= 0 && feed.stripe < feed.stripes && feed.stripes <= kMaxFeeds,
                "stripe");
}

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
  MUSTER_FIELD(cost, replica.cost);
  MUSTER_FIELD(stack, replica.stack);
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
  MUSTER_OPTIONAL(checkpoint_step, job.checkpoint_step);
  MUSTER_FIELD(checkpoint_age_micros, job.checkpoint_age);
  MUSTER_FIELD(stage, job.stage);
  codec.RequireWithin(job.ranks_per_replica, 1, kMaxRanks, "number of ranks per replica");
  codec.RequireWithin(job.stage, 0, kMaxStages, "stage");
}

void Table(Is<agents::OperatorRequest> auto& request, auto& wire, Codec& codec) {
  MUSTER_FIELD(ranks, request.ranks);
  MUSTER_FIELD(nodes, request.nodes);
  MUSTER_FIELD(hosts, request.hosts);
  MUSTER_FIELD(names, request.names);
  MUSTER_FIELD(force, request.force);
  MUSTER_FIELD(action, request.action);
  codec.Require(request.action <= agents::OperatorRequest::Action::kStacks, "action");
}

}  // namespace muster::tables
