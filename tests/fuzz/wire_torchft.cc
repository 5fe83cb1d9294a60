// torchft's calls of the Lighthouse and of a Manager.
#include <set>

#include "coordinator/compat/torchft/assignment.h"
#include "coordinator/compat/torchft/codec.h"
#include "coordinator/compat/torchft/lighthouse_machine.h"
#include "coordinator/compat/torchft/manager_machine.h"
#include "fuzz/wire.h"

namespace muster::fuzz {
namespace {

using torchft::QuorumMember;

// The option is the connection, or the call to abandon.
enum LighthouseKind : std::uint8_t {
  kHeartbeat = 1,
  kRequest,
  kWithdraw,
  kClose,
  kLighthouseKinds
};
enum ManagerKind : std::uint8_t {
  kAbandon,
  kRankRequest,
  kVote,
  kQuorum,
  kMetadata,
  kManagerKinds
};

void RequireSound(const torchft::QuorumResult& result) {
  const auto is_rank = [&](std::int64_t rank) {
    return rank >= 0 && rank < result.replica_world_size;
  };
  Require(is_rank(result.replica_rank) && is_rank(result.recover_src_replica_rank.value_or(0)) &&
              std::ranges::all_of(result.recover_dst_replica_ranks, is_rank) &&
              result.heal == result.recover_src_replica_rank.has_value(),
          "a rank is told of a replica that the quorum does not have");
  Require(Encode(torchft::DecodeResult(Encode(result)).value()) == Encode(result),
          "a result changed on its way");
}

}  // namespace

bool ToLighthouse(const Input& input) {
  torchft::LighthouseMachine machine({.min_replicas = 1 + input[0].option % 3}, {});
  absl::Time now = absl::UnixEpoch();
  std::set<std::string> waiting;
  bool accepted = true;
  for (const Piece& piece : std::span(input).subspan(1)) {
    const int kind = piece.kind % kLighthouseKinds;
    if (kind == kTimePasses) {
      now += TimeOf(piece);
    } else if (kind == kClose) {
      machine.Close(piece.option);
    } else if (kind == kRequest) {
      const absl::StatusOr<QuorumMember> member = torchft::DecodeRequester(piece.body);
      const bool taken = member.ok() && machine.Hear(now, member->replica_id, piece.option).ok() &&
                         machine.Request(now, *member).ok();
      if (taken) waiting.insert(member->replica_id);
      accepted &= taken;
    } else if (const absl::StatusOr<std::string> id = torchft::DecodeText(piece.body); !id.ok()) {
      accepted = false;
    } else if (kind == kHeartbeat) {
      accepted &= machine.Hear(now, *id, piece.option).ok();
    } else if (waiting.erase(*id) == 1) {
      machine.Withdraw(*id);
    }
    if (const std::shared_ptr<const torchft::Quorum> quorum = machine.Decide(now)) {
      Require(!quorum->participants.empty(), "a quorum is empty");
      const torchft::Quorum read = torchft::DecodeQuorum(Encode(*quorum)).value();
      for (const QuorumMember& member : quorum->participants) {
        Require(waiting.erase(member.replica_id) == 1, "a quorum has a replica that did not ask");
        RequireSound(Assign(read, member.replica_id, piece.option, /*init_sync=*/true).value());
      }
    }
    RequirePrintable(absl::UnknownError(machine.Reason()));
  }
  return accepted;
}

bool ToManager(const Input& input) {
  torchft::ManagerMachine machine({.replica_id = "a", .world_size = 1U + input[0].option % 2});
  std::uint64_t calls = 0;
  bool accepted = true;
  for (const auto& [kind, option, body] : std::span(input).subspan(1)) {
    if (kind % kManagerKinds == kRankRequest) {
      const auto request = torchft::DecodeRankRequest(body);
      accepted &= request.ok() && machine.Arrive(++calls, *request, absl::InfiniteFuture()).ok();
    } else if (kind % kManagerKinds == kVote) {
      const auto vote = torchft::DecodeVote(body);
      accepted &= vote.ok() && machine.Cast(++calls, *vote).ok();
      machine.TakeTally();
    } else if (kind % kManagerKinds == kMetadata) {
      const auto rank = torchft::DecodeRank(body);
      accepted &= rank.ok() && machine.CheckpointMetadata(*rank).ok();
    } else if (kind % kManagerKinds == kAbandon) {
      machine.Abandon(option);
    } else if (machine.question()) {
      for (const auto& [call, result] :
           machine.Answer(machine.question()->number, torchft::DecodeQuorum(body))) {
        if (result.ok()) RequireSound(*result);
        accepted &= result.ok();
      }
    }
    RequirePrintable(absl::UnknownError(machine.MissingFromQuorum() + machine.MissingFromVote()));
  }
  return accepted;
}

std::vector<Input> TorchftSeeds() {
  const QuorumMember a = {"a", "http://a:1", "a:2", 3, 2, false, "{}", 1, {"h0", "h1"}, "\x50\x01"};
  const QuorumMember b = {"b", "http://b:1", "b:2", 5, 2};
  return {{{kToLighthouse, 1},
           {kHeartbeat, 3, torchft::EncodeText("c")},
           {kRequest, 1, Encode(a)},
           {kRequest, 2, Encode(b)},
           {kClose, 3},
           {kTimePasses, 10},
           {kRequest, 1, Encode(a)},
           {kWithdraw, 1, torchft::EncodeText("a")}},
          {{kToManager, 1},
           {kRankRequest, 0, Encode(torchft::RankRequest{0, 3, "metadata", false, true, 0, "h0"})},
           {kRankRequest, 0, Encode(torchft::RankRequest{1, 3})},
           {kQuorum, 0, Encode(torchft::Quorum{7, {a, b}})},
           {kMetadata, 0, torchft::EncodeRank(1)},
           {kVote, 0, Encode(torchft::Vote{true, 0, 5})},
           {kVote, 0, Encode(torchft::Vote{true, 1, 5})},
           {kAbandon, 1}}};
}

}  // namespace muster::fuzz
