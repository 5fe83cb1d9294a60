// Members' and hosts' messages to the coordinator, and the coordinator's to a member.
#include "fuzz/wire.h"
#include "muster/v1/coordinator.pb.h"
#include "protocol/agents/agent_machine.h"
#include "protocol/quorum/job_machine.h"
#include "protocol/quorum/member_machine.h"
#include "rpc/codec/agent_codec.h"
#include "rpc/codec/quorum_codec.h"

namespace muster::fuzz {
namespace {

enum Kind : std::uint8_t { kMessage = 1, kHangUp, kHostMessage, kDrain, kKinds };

template <typename Wire>
auto Parse(const std::string& bytes) {
  Wire wire;
  return wire.ParseFromString(bytes) ? Decode(wire) : absl::InvalidArgumentError("it is malformed");
}

// The two machines and the recovery tracker, joined as in QuorumService, with a clock that the
// input moves. Whatever they have been sent, what they send and store must be fit to read.
class Machines {
 public:
  Machines(const QuorumOptions& options, JobMachine machine)
      : machine_(std::move(machine)), agents_(options, machine_) {}

  bool Take(const Piece& piece) {
    const int line = piece.option % 8;
    switch (piece.kind % kKinds) {
      case kTimePasses:
        now_ += TimeOf(piece);
        Carry(machine_.Tick(now_));
        Carry(agents_.Tick(now_));
        return true;
      case kMessage: {
        const absl::StatusOr<MemberMessage> message = Parse<v1::MemberMessage>(piece.body);
        if (message.ok()) Carry(machine_.Receive(now_, lines_[line], *message));
        return message.ok();
      }
      case kHostMessage: {
        const auto message = agents::DecodeAgentMessage(piece.body);
        if (message.ok()) Carry(agents_.Receive(now_, lines_[8 + line], *message));
        return message.ok();
      }
      case kDrain:
        Carry(machine_.Drain(now_, {ReplicaId{line}}));
        return true;
      default:
        HangUp(piece.option % 16);
        return true;
    }
  }

  status::Report report() const {
    return {.job = machine_.status(), .hosts = agents_.status(), .progress = tracker_.Read(now_)};
  }

 private:
  void HangUp(std::size_t line) {
    const ConnectionId connection = lines_[line];
    Close(connection);
    if (line >= 8) return agents_.Disconnected(now_, connection);
    Carry(machine_.Disconnected(now_, connection));
  }

  // The line's next message comes on a new connection.
  void Close(ConnectionId connection) {
    std::ranges::replace(lines_, connection, ConnectionId{Raw(connection) + lines_.size()});
  }

  void Carry(const Effects& effects) {
    if (effects.persist) RequireOk(ParseState(SerializeState(*effects.persist)).status());
    Publish(effects.events);
    tracker_.NoteStep(now_, machine_.step());
    for (const auto& [to, message] : effects.send) RequireOk(Decode(Encode(message)).status());
    for (const ConnectionId connection : effects.close) Close(connection);
  }

  void Carry(const agents::Effects& effects) {
    for (const auto& [to, update] : effects.send) {
      RequireOk(agents::DecodeAgentUpdate(std::string(agents::Encode(update))).status());
    }
    for (const ConnectionId connection : effects.close) Close(connection);
    Publish(effects.events);
    for (const agents::ExitReport& exit : effects.exits) {
      if (exit.vacates) machine_.Vacate(exit.replica);
      Carry(machine_.ConfirmExit(now_, exit.replica, exit.launch, exit.restarting));
    }
  }

  void Publish(const std::vector<Event>& events) {
    if (events.empty()) return;
    for (const Event& event : events) {
      Require(!Describe(event).empty(), "an event has no words");
      tracker_.Note(now_, event);
    }
    Carry(agents::Effects{.send = agents_.ForwardEvents(events).send});
  }

  absl::Time now_ = absl::UnixEpoch();
  JobMachine machine_;
  agents::AgentMachine agents_;
  status::RecoveryTracker tracker_;
  std::vector<ConnectionId> lines_ = [] {  // Eight of members, and eight of hosts.
    std::vector<ConnectionId> lines;
    for (std::uint64_t id = 1; id <= 16; ++id) lines.push_back(ConnectionId{id});
    return lines;
  }();
};

// The training thread's part, up to its next wait. A step's vote is left open if `stays_prepared`.
void Train(MemberMachine& member, absl::Time now, bool stays_prepared) {
  using enum MemberMachine::Directive;
  const MemberMachine::Directive directive = member.Advance(now, 10);
  if (directive == kEnter) {
    if (member.heals()) member.Healed(now, {});
    member.Entered();
  } else if (directive == kStep && member.Prepare(now, /*skip=*/false)) {
    stays_prepared ? member.Fail(now, {}) : member.HeardAllVotes(now, {});
  }
}

Piece From(std::uint8_t line, const MemberMessage& message) {
  return {kMessage, line, Encode(message).SerializeAsString()};
}

Piece FromAgent(std::uint8_t line, const agents::AgentMessage& message) {
  return {kHostMessage, line, std::string(agents::Encode(message))};
}

Piece To(const CoordinatorMessage& message) {
  return {kMessage, 0, Encode(message).SerializeAsString()};
}

}  // namespace

bool ToCoordinator(const Input& input, const std::optional<DurableState>& stored) {
  const int option = input[0].option;
  const QuorumOptions options = {
      .min_replicas = 1 + option % 2,
      .max_replicas = option & 2,
      .shrink_only = (option & 4) != 0,
      .rollback_after = (option & 8) != 0 ? absl::Minutes(1) : absl::InfiniteDuration()};
  absl::StatusOr<JobMachine> machine =
      JobMachine::Create(absl::UnixEpoch(), options, /*origin=*/1, stored);
  if (!machine.ok()) return false;
  Machines office(options, *std::move(machine));
  bool accepted = true;
  for (const Piece& piece : std::span(input).subspan(1)) accepted &= office.Take(piece);
  RequireShowable(office.report());
  return accepted;
}

bool ToMember(const Input& input) {
  absl::Time now = absl::UnixEpoch();
  MemberMachine member(now, {.incarnation = Incarnation{1}, .world_size = 2});
  member.Connected(now);
  bool accepted = true;
  for (const Piece& piece : std::span(input).subspan(1)) {
    Train(member, now, piece.option % 2 == 1);
    if (piece.kind % 3 == kTimePasses) {
      now += TimeOf(piece);
      member.Tick(now);
    } else if (piece.kind % 3 == kHangUp) {
      member.Disconnected(absl::UnavailableError("it closed"));
      member.Connected(now);
    } else if (const auto message = Parse<v1::CoordinatorMessage>(piece.body); message.ok()) {
      member.Receive(now, *message);
    } else {
      accepted = false;
    }
    Require(
        !member.quorum() || member.quorum()->members.at(member.position()).replica == ReplicaId{},
        "a member has another's place");
    member.TakeOutbox();
  }
  return accepted;
}

std::vector<Input> TrainingSeeds() {
  const Version fresh = {.origin = 1};
  const Version later = {QuorumId{1}, 4, 1};
  const QuorumHeader header = {QuorumId{1}, 1, fresh, 10};
  const auto greet = [](std::uint8_t line, int rank, int ranks) {
    return From(line, RegisterRequest{ReplicaId{rank},
                                      Incarnation{line + 1U},
                                      LaunchId{line + 1U},
                                      2 * ranks,
                                      0,
                                      {},
                                      ranks,
                                      "name",
                                      "host"});
  };
  const auto join = [](std::uint8_t line, std::uint64_t number, const Version& version) {
    return From(line, muster::Join{number, version, {}, "a:1", 10, false, version.quorum});
  };
  const Fault fault = {Fault::Kind::kLinkClosed, ReplicaId{1}, "it closed"};
  const agents::AgentRegistration registration = {
      .nodes = 2, .incarnation = Incarnation{1}, .name = "host"};
  const auto quorum = std::make_shared<Quorum>(
      Quorum{header, {{ReplicaId{0}, "a:1", false}, {ReplicaId{1}, "b:1", true}}});
  return {{{kToCoordinator},
           greet(0, 0, 1),
           greet(1, 1, 1),
           join(0, 1, fresh),
           join(1, 1, {.origin = 2}),
           From(1, HealReport{8, {ReplicaId{0}}, absl::Seconds(1), 4}),
           From(0, Heartbeat{absl::UnixEpoch(), later, true, 3, absl::Seconds(1)}),
           {kHangUp, 1},
           From(0, muster::Join{2, later, Version{QuorumId{1}, 5, 1}, "a:1", 10, false, QuorumId{1},
                                fault}),
           {kTimePasses, 10},
           greet(2, 1, 1),
           join(2, 1, {.origin = 3}),
           {kDrain, 1},
           From(2, Goodbye{"bye"}),
           join(0, 3, {QuorumId{2}, 10, 1})},
          {{kToCoordinator},
           From(2, LookupRequest{ReplicaId{0}, 2}),
           greet(0, 0, 2),
           From(0, FirstShardAddress{"a:2"}),
           From(1, RegisterRequest{ReplicaId{2}, Incarnation{2}, {}, 4, 1, header, 2}),
           join(1, 1, later),
           join(0, 1, fresh)},
          {{kToCoordinator},
           FromAgent(0, registration),
           FromAgent(1, agents::AgentRegistration{.node = 1, .incarnation = Incarnation{2}}),
           FromAgent(0, agents::AgentHeartbeat{1, 0, agents::Stage::kReady, "", "a:3"}),
           FromAgent(1, agents::AgentHeartbeat{1, 0, agents::Stage::kRunning}),
           greet(0, 0, 1),
           greet(1, 1, 1),
           join(0, 1, fresh),
           join(1, 1, fresh),
           FromAgent(1, agents::ExitReport{ReplicaId{1}, LaunchId{2}, true}),
           {kTimePasses, 10},
           FromAgent(0, agents::AgentLeave{true})},
          {{kToMember},
           To(RegisterResponse{1, absl::Seconds(5), absl::Seconds(30)}),
           To(HeartbeatAck{absl::UnixEpoch()}),
           To(WaitNotice{"for rank 1"}),
           To(Announcement{1, quorum}),
           {kTimePasses, 2},
           To(ChangeWanted{QuorumId{1}}),
           To(Abort{QuorumId{1}, "why"}),
           To(LookupResponse{"a:1", Incarnation{1}, absl::Seconds(5)}),
           To(Refusal{absl::UnavailableError("no")}),
           {kHangUp},
           To(DrainNotice{}),
           To(Released{true, false, later}),
           To(Finish{later})}};
}

}  // namespace muster::fuzz
