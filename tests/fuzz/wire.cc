// The protobuf messages of every protocol. This file has those of a replica's shards and those to
// clients.
#include "fuzz/wire.h"

#include <sys/socket.h>

#include <array>

#include "protocol/status/json.h"
#include "protocol/status/metrics.h"
#include "rpc/codec/agent_codec.h"
#include "rpc/codec/report_codec.h"
#include "rpc/codec/session.h"
#include "worker/replica/shard_control.h"

namespace muster::fuzz {
namespace {

enum ClientKind : std::uint8_t { kAgentUpdate, kAnswer, kReport, kClientKinds };

// Each later piece is a message, which gets its length unless its kind is odd.
bool ToShard(const Input& input) {
  bool accepted = true;
  std::string stream;
  shard::Call all;
  for (const auto& [kind, option, body] : std::span(input).subspan(1)) {
    stream += kind % 2 == 0 ? LittleEndian(body.size(), 4) + body : body;
    const absl::StatusOr<shard::Message> message = shard::Parse(body);
    accepted &= message.ok();
    if (!message.ok()) continue;
    const std::string again = shard::Serialize(*message);
    Require(shard::Serialize(shard::Parse(again).value()) == again,
            "a message changed when it was sent again");
    if (const auto* call = std::get_if<shard::Call>(&*message)) all.Add(*call, 1).IgnoreError();
  }
  SocketPair sockets;
  Send(sockets.far.get(), stream);
  shutdown(sockets.far.get(), SHUT_WR);
  std::vector<ShardControl::Peer> peers;
  peers.push_back({1, Connection(std::move(sockets.near))});
  const std::unique_ptr<ShardControl> control = ShardControl::Start(std::move(peers), {}).value();
  for (absl::StatusOr<shard::Command> command;
       (command = control->Receive<shard::Command>(0)).ok();) {
    const auto* enter = std::get_if<shard::Enter>(&*command);
    Require(enter == nullptr || std::cmp_less(enter->position, enter->quorum->members.size()),
            "a command gives a place outside its quorum");
  }
  return accepted;
}

bool ToClient(const Piece& piece) {
  if (piece.kind % kClientKinds == kReport) {
    const absl::StatusOr<status::Report> report = session::DecodeReport(piece.body);
    if (report.ok()) RequireShowable(*report);
    return report.ok();
  }
  if (piece.kind % kClientKinds == kAnswer) {
    const auto message = ReadWhole<session::ServiceMessage>({absl::Cord(piece.body)});
    if (!message.ok()) return false;
    const session::Messages again = session::Encode(*message);
    Require(session::Encode(ReadWhole<session::ServiceMessage>(again).value()) == again,
            "an answer changed when it was sent again");
    return true;
  }
  const absl::StatusOr<agents::AgentUpdate> update = agents::DecodeAgentUpdate(piece.body);
  if (!update.ok()) return false;
  if (const auto* event = std::get_if<Event>(&*update)) {
    Require(!Describe(*event).empty() && IsJson(status::JsonOf(absl::UnixEpoch(), *event)),
            "an event cannot be shown");
  }
  RequireOk(agents::DecodeAgentUpdate(std::string(agents::Encode(*update))).status());
  return true;
}

bool Run(const Input& input) {
  switch (input[0].kind % (kToClient + 1)) {
    case kToCoordinator:
      return ToCoordinator(input, std::nullopt);
    case kToMember:
      return ToMember(input);
    case kToStore:
      return ToStore(input, {});
    case kToLighthouse:
      return ToLighthouse(input);
    case kToManager:
      return ToManager(input);
    case kToShard:
      return ToShard(input);
    default:
      return ToClient(input.back());
  }
}

Input ShardSeed() {
  const auto quorum =
      std::make_shared<Quorum>(Quorum{{QuorumId{1}, 1, {}, 10}, {{ReplicaId{0}, "a:1", false}}});
  Input seed = {{kToShard}};
  const Fault fault = {Fault::Kind::kVeto, ReplicaId{1}, "why"};
  for (const shard::Message& message : std::vector<shard::Message>{
           shard::Enter{.quorum = quorum, .round = 1, .addresses = {"a:2"}},
           shard::Heartbeat{true, 3}, shard::LinksAborted{1, "why"}, shard::Transfer{},
           shard::UseDisk{shard::UseDisk::Kind::kRescue, {4, 7}, 3, {1, 2}, 1, 9},
           shard::BeginStep{3, true}, MemberMachine::Outcome::kSkip,
           shard::End{JobFinishedError(4), 4}, shard::Hello{"a:2"}, shard::Call{shard::Next{10}},
           shard::Call{shard::EndStep{.skip = true}, fault},
           shard::Call{shard::Leave{Departure::kError}}, shard::Transferred{fault, 8, 4, true},
           shard::DiskResult{absl::DataLossError("why")},
           shard::Goodbye{absl::AbortedError("why")}}) {
    seed.push_back({.body = shard::Serialize(message)});
  }
  return seed;
}

std::vector<Piece> ClientSeeds() {
  const std::vector<ReplicaId> ranks = {ReplicaId{0}, ReplicaId{1}};
  const absl::Time now = absl::UnixEpoch();
  const JobStatus job = {
      .quorum = QuorumId{1},
      .step = 3,
      .total_steps = 10,
      .replicas = {
          {.activity = Activity::kTraining, .in_quorum = true, .own_time = absl::Seconds(1)},
          {.replica = ranks[1], .in_quorum = true, .own_time = absl::Seconds(9)}}};
  const status::Report report = {
      .job = job,
      .store = {.ranks = 2, .failed = ranks, .waits = {"for rank 1"}},
      .hosts = {{0, "host", agents::NodeState::kPresent, {}, 2, ranks}},
      .torchft = {{"a", 3, true}},
      .progress = {.elapsed = absl::Seconds(9),
                   .timeline = {{now, "waiting", "for rank 1"}},
                   .recoveries = {{.cause = "it died", .sources = ranks}},
                   .samples = {{now, 3}}}};
  const store::Reply reply = {.entries = {{"key", nullptr}},
                              .ranks = std::make_shared<std::vector<store::RankInfo>>(1)};
  std::vector<Piece> seeds = {
      {kReport, 0, std::string(session::Encode(report))},
      {kAnswer, 0, std::string(session::Encode(session::Answer{2, reply}).front())},
      {kAnswer, 0,
       std::string(session::Encode(session::HelloResponse{1, absl::Seconds(5), 1}).front())}};
  for (const agents::AgentUpdate& update : std::vector<agents::AgentUpdate>{
           agents::Admission{0, 2}, agents::HeartbeatResponse{1, {.master = "a:1"}, job, ranks},
           Event(event::QuorumFormed{QuorumId{1}, 3, ranks}), Event(event::RolledBack{5, 3}),
           Event(event::Healed{ranks[1], 8, ranks}), Refusal{absl::AbortedError("no")}}) {
    seeds.push_back({kAgentUpdate, 0, std::string(agents::Encode(update))});
  }
  return seeds;
}

std::vector<Input> Seeds() {
  std::vector<Input> seeds = {ShardSeed()};
  for (const std::vector<Input>& more : {TrainingSeeds(), StoreSeeds(), TorchftSeeds()}) {
    seeds.insert(seeds.end(), more.begin(), more.end());
  }
  for (const Piece& piece : ClientSeeds()) seeds.push_back({{kToClient}, piece});
  return seeds;
}

}  // namespace

void RequireShowable(const status::Report& report) {
  const absl::StatusOr<status::Report> read =
      session::DecodeReport(std::string(session::Encode(report)));
  RequireOk(read.status());
  Require(IsJson(status::JsonOf(*read)), "a report's JSON is malformed");
  Require(status::MetricsOf(report).ends_with('\n'), "a report's metrics are cut short");
}

Target WireTarget() { return {"wire", Seeds, Run}; }

}  // namespace muster::fuzz
