#include "protocol/agents/agent_machine.h"

#include <map>
#include <random>
#include <string>
#include <vector>

#include <gmock/gmock.h>

#include "rpc/codec/agent_codec.h"
#include "support/status.h"

namespace muster::agents {
namespace {

using test::StatusIs;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using Code = absl::StatusCode;

// Every message crosses the wire format. A node is known by the number of its connection.
class AgentMachineTest : public testing::Test {
 protected:
  struct Heard {
    int node = -1;
    Plan plan;
    ReplicaPlan replica;
    std::vector<ReplicaId> drained;
    absl::Status refusal;
    std::vector<Event> events;
  };

  void Say(int host, const AgentMessage& message) {
    const AgentMessage decoded = DecodeAgentMessage(std::string(Encode(message))).value();
    Take(agents_.Receive(now_, ConnectionId(host), decoded));
  }

  int Arrive(int host, int node, bool restart_all = false) {
    Say(host, AgentRegistration{.node = node,
                                .nodes = 2,
                                .incarnation = Incarnation(host),
                                .name = "h" + std::to_string(host),
                                .workers = 2,
                                .restart_all = restart_all});
    return heard_[host].node;
  }

  void Stand(int host, int attempt, Stage stage) {
    Say(host, AgentHeartbeat{.attempt = attempt, .stage = stage, .reason = "why", .master = "h:1"});
  }

  void Pass(int seconds, const std::vector<int>& beating = {}) {
    for (int i = 0; i < seconds; ++i) {
      now_ += absl::Seconds(1);
      for (const int host : beating) Stand(host, 0, Stage::kRunning);
      Take(agents_.Tick(now_));
    }
  }

  void Take(const Effects& effects) {
    fresh_starts_ += effects.fresh_start ? 1 : 0;
    for (const ExitReport& exit : effects.exits) exits_.push_back(Raw(exit.replica));
    if (!effects.exits.empty()) last_exit_ = effects.exits.back();
    for (const auto& [connection, sent] : effects.send) {
      const AgentUpdate update = DecodeAgentUpdate(std::string(Encode(sent))).value();
      Heard& heard = heard_[static_cast<int>(Raw(connection))];
      if (const auto* admission = std::get_if<Admission>(&update)) heard.node = admission->node;
      if (const auto* response = std::get_if<HeartbeatResponse>(&update)) {
        heard.plan = response->plan;
        heard.replica = response->replica;
        heard.drained = response->drained;
      }
      if (const auto* refusal = std::get_if<Refusal>(&update)) heard.refusal = refusal->error;
      if (const auto* event = std::get_if<Event>(&update)) heard.events.push_back(*event);
    }
  }

  std::vector<std::string> States() const {
    std::vector<std::string> states;
    for (const NodeStatus& host : agents_.status()) states.emplace_back(NameOf(host.state));
    return states;
  }

  absl::Time now_ = absl::UnixEpoch();
  JobMachine job_ = JobMachine::Create(now_, {}, 1, std::nullopt).value();
  AgentMachine agents_{{}, job_};
  std::map<int, Heard> heard_;
  std::vector<int> exits_;
  ExitReport last_exit_;
  int fresh_starts_ = 0;
};

TEST_F(AgentMachineTest, TheNumberOfAHostThatLeftIsGivenAgainButNotThatOfALostOne) {
  EXPECT_EQ(Arrive(1, -1), 0);
  EXPECT_EQ(Arrive(2, -1), 1);
  EXPECT_EQ(Arrive(3, -1), 2);
  Say(3, AgentLeave{});
  EXPECT_THAT(exits_, ElementsAre(4, 5));
  Pass(7, {1});
  EXPECT_THAT(States(), ElementsAre("present", "out of reach", "left"));
  EXPECT_EQ(Arrive(4, -1), 2);
  EXPECT_EQ(Arrive(5, -1), 3);
  EXPECT_EQ(Arrive(6, 1), 1);
}

TEST_F(AgentMachineTest, WorkersMayStartAsSoonAsTheFirstHostHasGivenItsAddress) {
  for (const int host : {1, 2}) {
    Arrive(host, host - 1);
    Say(host, AgentHeartbeat{});  // As it comes with the registration.
  }
  EXPECT_FALSE(heard_[1].plan.go);
  Stand(1, 0, Stage::kReady);
  EXPECT_TRUE(heard_[1].plan.go);
  EXPECT_TRUE(heard_[2].plan.go);
}

TEST_F(AgentMachineTest, AHostWhoseProgramHasEndedKeepsItsNumberUntilTheOthersHaveCome) {
  EXPECT_EQ(Arrive(1, -1), 0);
  Say(1, AgentLeave{});
  EXPECT_EQ(Arrive(2, -1), 1);
  EXPECT_EQ(Arrive(3, -1), 0);
}

TEST_F(AgentMachineTest, ANewCoordinatorKeepsTheNumberOfALastHostThatWasLostBefore) {
  const DurableState stored = {.expected_replicas = 4,
                               .quorum = QuorumHeader{.id = QuorumId{2}},
                               .members = {{ReplicaId{0}, Incarnation{1}, LaunchId{1}, 1}}};
  job_ = JobMachine::Create(now_, {}, 2, stored).value();
  EXPECT_EQ(Arrive(1, -1), 2);
}

TEST_F(AgentMachineTest, InTheFirstHostItKeepsThatNumberAndTellsALatecomerOfTheFailure) {
  AgentMachine machine({}, job_, /*in_first_agent=*/true);
  const auto say = [&](int host, const AgentMessage& message) {
    Take(machine.Receive(now_, ConnectionId(host), message));
  };
  const auto arrive = [&](int host, int node) {
    say(host, AgentRegistration{
                  .node = node, .nodes = 3, .incarnation = Incarnation(host), .restart_all = true});
  };
  arrive(1, -1);
  EXPECT_EQ(heard_[1].node, 1);
  arrive(2, 0);
  say(2, AgentHeartbeat{.stage = Stage::kGaveUp, .reason = "tired"});
  for (const int host : {1, 2}) say(host, AgentLeave{});
  arrive(3, 2);
  say(3, AgentHeartbeat{});
  EXPECT_THAT(heard_[3].plan.failure, StatusIs(Code::kAborted, "tired"));
}

TEST_F(AgentMachineTest, ANumberIsRefusedUntilItsHolderHasGone) {
  Arrive(1, 0);
  Arrive(2, 0);
  EXPECT_THAT(heard_[2].refusal, StatusIs(Code::kAlreadyExists, HasSubstr("\"h1\" is host 0")));
  agents_.Disconnected(now_, ConnectionId{1});
  EXPECT_EQ(Arrive(3, 0), 0);
}

TEST_F(AgentMachineTest, APauseOfTheCoordinatorLosesNoHost) {
  Arrive(1, 0);
  Pass(1);
  now_ += absl::Hours(1);
  Pass(4);
  EXPECT_THAT(States(), ElementsAre("present"));
  Pass(2);
  EXPECT_THAT(States(), ElementsAre("out of reach"));
}

TEST_F(AgentMachineTest, AHostSpeaksAndHearsOnlyOfItsOwnRanks) {
  Arrive(1, 0);
  Arrive(2, 1);
  Say(1, ExitReport{ReplicaId{2}, LaunchId{1}});
  EXPECT_THAT(exits_, IsEmpty());
  Take(agents_.ForwardEvents(
      {event::Evicted{.replica = ReplicaId{0}, .launch = {}},
       event::QuorumFormed{.quorum = QuorumId{1}, .members = {ReplicaId{1}, ReplicaId{3}}}}));
  EXPECT_EQ(heard_[1].events.size(), 2);
  ASSERT_EQ(heard_[2].events.size(), 1);
  EXPECT_THAT(std::get<event::QuorumFormed>(heard_[2].events[0]).members,
              ElementsAre(ReplicaId{3}));
}

TEST_F(AgentMachineTest, NoWorkerOfTheNextAttemptStartsWhileOneOfTheLastLives) {
  for (const int host : {1, 2}) Arrive(host, host - 1, true);
  for (const int host : {1, 2}) Stand(host, 0, Stage::kReady);
  EXPECT_TRUE(heard_[1].plan.go);
  Stand(2, 0, Stage::kRunning);
  Stand(1, 1, Stage::kStopping);
  EXPECT_EQ(heard_[2].plan.attempt, 1);
  Stand(1, 1, Stage::kReady);
  Stand(2, 1, Stage::kStopping);
  EXPECT_EQ(heard_[1].plan.waiting, "waiting for host 1 to start");
  EXPECT_EQ(std::pair(heard_[1].plan.go, fresh_starts_), std::pair(false, 1));
  Stand(2, 1, Stage::kReady);
  EXPECT_EQ(std::pair(heard_[1].plan.go, fresh_starts_), std::pair(true, 2));
  Stand(1, 1, Stage::kDone);
  EXPECT_FALSE(heard_[1].plan.done);
  Stand(2, 1, Stage::kDone);
  EXPECT_TRUE(heard_[1].plan.done);
}

TEST_F(AgentMachineTest, ANewCoordinatorLearnsTheAttemptAndRestartsNothing) {
  for (const int host : {1, 2}) Arrive(host, host - 1, true);
  for (const int host : {1, 2}) Stand(host, 2, Stage::kRunning);
  EXPECT_EQ(std::pair(heard_[1].plan.attempt, heard_[1].plan.go), std::pair(2, true));
  EXPECT_EQ(fresh_starts_, 0);
}

// Two replicas of two nodes each, in their first start. Node N has connection N + 1.
class SpanningReplicaTest : public AgentMachineTest {
 protected:
  using enum ReplicaPart::State;

  SpanningReplicaTest() {
    for (int node = 0; node < 4; ++node) {
      Join(node + 1, node);
      Tell(node + 1, {.start = 1, .state = kRunning, .launch = LaunchId{7}, .master = "h:1"});
    }
  }

  int Join(int host, int node) {
    Say(host, AgentRegistration{.node = node,
                                .nodes = 4,
                                .incarnation = Incarnation(host),
                                .workers = 2,
                                .ranks_per_replica = 4});
    return heard_[host].node;
  }

  void Tell(int host, const ReplicaPart& part) {
    Say(host, AgentHeartbeat{.stage = Stage::kRunning, .master = "h:1", .part = part});
  }

  void Lose(int host) {
    agents_.Disconnected(now_, ConnectionId(host));
    Pass(2);
  }
};

TEST_F(SpanningReplicaTest, AFailureIsToldAtOnceAndOnlyToTheNodesOfItsReplica) {
  const PartExit exit = {.shard = 3, .signal = 9, .blame = 3};
  Tell(4, {.start = 1, .exit = exit});
  EXPECT_EQ(heard_[3].replica.failure, exit);
  EXPECT_TRUE(heard_[3].replica.running);
  EXPECT_EQ(heard_[1].replica.failure, std::nullopt);
  Take(agents_.ForwardEvents({event::Evicted{.replica = ReplicaId{4}, .launch = {}}}));
  for (const int host : {1, 2, 3, 4}) EXPECT_EQ(heard_[host].events.size(), host > 2 ? 1 : 0);
}

TEST_F(SpanningReplicaTest, AnyNodeConfirmsAnExitAndTheJobAwaitsNoRestartThatLacksANode) {
  Say(2, ExitReport{ReplicaId{4}, LaunchId{7}, /*restarting=*/true});
  EXPECT_THAT(exits_, IsEmpty());
  Say(4, ExitReport{ReplicaId{4}, LaunchId{7}, /*restarting=*/true});
  EXPECT_EQ(std::pair(last_exit_.restarting, last_exit_.vacates), std::pair(true, false));
  Lose(3);
  Say(4, ExitReport{ReplicaId{4}, LaunchId{7}, /*restarting=*/true});
  EXPECT_EQ(std::pair(last_exit_.restarting, last_exit_.vacates), std::pair(false, true));
}

TEST_F(SpanningReplicaTest, ALostNodesNumberIsGivenAgainOnceTheRestOfItsReplicaWait) {
  Lose(3);
  EXPECT_THAT(heard_[4].replica.lost, ElementsAre(2));
  EXPECT_EQ(Join(5, -1), 4);
  Tell(4, {.start = 1, .state = kReady, .exit = PartExit{.signal = 9}});
  EXPECT_TRUE(heard_[4].replica.others_run);
  EXPECT_THAT(agents_.waiting(), HasSubstr("host 2, to start the replica of ranks 4-7"));
  EXPECT_EQ(Join(6, -1), 2);
  Tell(6, {.state = kReady});
  EXPECT_EQ(std::pair(heard_[6].replica.start, heard_[6].replica.ready), std::pair(1, false));
  Tell(6, {.start = 1, .state = kReady});
  EXPECT_TRUE(heard_[6].replica.ready);
}

TEST_F(SpanningReplicaTest, ANodeThatWaitsHearsAtOnceThatTheLastReplicaHasEnded) {
  Lose(3);
  Tell(4, {.start = 1, .state = kReady, .exit = PartExit{.signal = 9}});
  Tell(1, {.start = 1, .exit = PartExit()});
  EXPECT_TRUE(heard_[4].replica.others_run);
  Tell(2, {.start = 1, .exit = PartExit()});
  EXPECT_FALSE(heard_[4].replica.others_run);
}

TEST_F(SpanningReplicaTest, ADrainOfOneNodeLeavesTheOtherInTheJob) {
  Take(agents_.Drain({ReplicaId{4}}, {3}));
  EXPECT_THAT(heard_[4].drained, ElementsAre(ReplicaId{4}));
  EXPECT_THAT(States(), ElementsAre("present", "present", "present", "draining"));
  EXPECT_TRUE(agents_.IsDrained(ReplicaId{4}));
  EXPECT_FALSE(agents_.IsDrained(ReplicaId{0}));
}

TEST_F(AgentMachineTest, ItOutlivesWhateverDecodes) {
  const std::vector<AgentMessage> messages = {
      AgentRegistration{.node = 1, .nodes = 2, .incarnation = Incarnation{1}, .workers = 2},
      AgentRegistration{
          .nodes = 2, .incarnation = Incarnation{2}, .workers = 2, .restart_all = true},
      AgentRegistration{
          .nodes = 2, .incarnation = Incarnation{3}, .workers = 2, .ranks_per_replica = 4},
      AgentHeartbeat{.attempt = 1, .stage = Stage::kDone, .master = "h:1"},
      AgentHeartbeat{.part = {1, ReplicaPart::State::kReady, LaunchId{1}, "h:1", PartExit{1, 1}}},
      ExitReport{ReplicaId{2}, LaunchId{1}},
      AgentLeave{}};
  std::mt19937 random(8);
  int admitted = 0;
  for (int round = 0; round < 300; ++round) {
    AgentMachine machine({}, job_);
    for (int i = 0; i < 50; ++i) {
      std::string bytes(Encode(messages[random() % messages.size()]));
      if (random() % 2 == 0) bytes[random() % bytes.size()] = static_cast<char>(random());
      const auto message = DecodeAgentMessage(bytes);
      if (!message.ok()) continue;
      for (const auto& [to, update] :
           machine.Receive(now_, ConnectionId(random() % 4), *message).send) {
        ASSERT_OK(DecodeAgentUpdate(std::string(Encode(update))));
      }
    }
    admitted += static_cast<int>(machine.status().size());
  }
  EXPECT_GT(admitted, 300);
}

}  // namespace
}  // namespace muster::agents
