#include <future>
#include <list>
#include <string>
#include <utility>
#include <vector>

#include <gmock/gmock.h>

#include "base/release.h"
#include "base/time.h"
#include "coordinator/server/port.h"
#include "coordinator/server/protocol_mux.h"
#include "muster/coordination_client.h"
#include "muster/coordination_service.h"
#include "net/certificates.h"
#include "net/socket.h"
#include "rpc/client/cluster.h"
#include "rpc/client/first_shard_lookup.h"
#include "rpc/client/member_session.h"
#include "rpc/client/probe.h"
#include "support/forwarder.h"
#include "support/status.h"
#include "support/wait.h"

namespace muster::test {
namespace {

using absl::StatusCode;
using testing::AllOf;
using testing::HasSubstr;
using Options = CoordinationClient::Options;

std::vector<int> Ids(const std::vector<CoordinationClient::Node>& nodes) {
  std::vector<int> ids;
  ids.reserve(nodes.size());
  for (const CoordinationClient::Node& node : nodes) ids.push_back(node.id);
  return ids;
}

TEST(ClientTest, ABadOptionIsNamed) {
  for (const auto& [name, spoil] : std::vector<std::pair<std::string, Cluster::Adjust>>{
           {"address", [](Options& options) { options.address = "head"; }},
           {"port zero", [](Options& options) { options.address = "head:0"; }},
           {"node_id", [](Options& options) { options.node_id = -1; }},
           {"node_id", [](Options& options) { options.node_count = options.node_id = 2; }},
           {"rpc_timeout", [](Options& options) { options.rpc_timeout = {}; }},
           {"init_timeout", [](Options& options) { options.init_timeout = -kShort; }},
           {"max_missed", [](Options& options) { options.max_missed_heartbeats = 0; }}}) {
    Options options = LongTimeoutOptions("127.0.0.1:1", 0);
    spoil(options);
    EXPECT_THAT(CoordinationClient::Create(options),
                StatusIs(StatusCode::kInvalidArgument, HasSubstr(name)));
  }
}

TEST(ClientTest, ConnectAndShutdownEachWaitForAll) {
  const Cluster cluster({.ranks = 2});
  CoordinationClient first = cluster.MakeClient(0);
  CoordinationClient second = cluster.MakeClient(1);
  EXPECT_THAT(first.store().Set("a", "b"),
              StatusIs(StatusCode::kFailedPrecondition, HasSubstr("not connected")));

  auto connect = Async([&] { return first.Connect(); });
  ASSERT_TRUE(cluster.Says("waiting for rank 1 to connect"));
  ASSERT_OK(second.Connect());
  ASSERT_OK(connect.get());

  auto shutdown = Async([&] { return second.Shutdown(); });
  ASSERT_TRUE(cluster.Says("waiting for rank 0 to shut down"));
  EXPECT_OK(first.Shutdown());
  EXPECT_OK(shutdown.get());
  EXPECT_OK(first.Shutdown());
  EXPECT_THAT(first.store().Set("a", "b"),
              StatusIs(StatusCode::kFailedPrecondition, HasSubstr("shut down")));
}

TEST(ClientTest, AnInitTimeoutOfZeroMakesOneAttempt) {
  Options options = LongTimeoutOptions(ClosedAddress(), 0);
  options.init_timeout = absl::ZeroDuration();
  EXPECT_THAT(
      CoordinationClient::Create(options)->Connect(),
      StatusIs(StatusCode::kUnavailable, AllOf(HasSubstr(options.address), HasSubstr("refused"))));
}

TEST(ClientTest, ATimeoutListsWhoIsMissingHoweverManyBarriersAreOpen) {
  constexpr int kOpen = 20;
  Cluster cluster({.ranks = 3});
  cluster.ConnectAll();
  std::vector<std::future<absl::Status>> waits;
  for (int i = 0; i < kOpen; ++i) {
    waits.push_back(Async([&, i] { return cluster[0].Barrier(std::to_string(i), kLong); }));
    EXPECT_TRUE(Eventually([&] { return std::cmp_greater(cluster.summary().barriers, i); }));
  }
  EXPECT_THAT(cluster[1].Barrier(std::to_string(kOpen - 1), kShort),
              StatusIs(StatusCode::kDeadlineExceeded, HasSubstr("waiting for rank 2 to reach")));
  cluster[0].Disconnect();
}

TEST(ClientTest, ATimeoutListsWhoIsMissing) {
  Cluster cluster({.ranks = 3});
  const auto hasty = [](Options& options) { options.init_timeout = absl::Seconds(1); };
  EXPECT_THAT(cluster.MakeClient(1, hasty).Connect(),
              StatusIs(StatusCode::kDeadlineExceeded, HasSubstr("ranks 0, 2")));

  cluster.ConnectAll([](Options& options) { options.shutdown_timeout = kShort; });
  // Connect() does not wait for its poll for errors to arrive.
  ASSERT_TRUE(Eventually([&] { return cluster.summary().pending_calls == 3; }));
  EXPECT_THAT(
      cluster[0].Barrier("loaded", kShort),
      StatusIs(StatusCode::kDeadlineExceeded, AllOf(HasSubstr("ranks 1, 2"), HasSubstr("loaded"))));
  EXPECT_THAT(cluster[0].LiveNodes(kShort),
              StatusIs(StatusCode::kDeadlineExceeded, HasSubstr("ranks 1, 2")));
  EXPECT_EQ(cluster.summary().pending_calls, 3);  // Each rank's poll for errors.
  EXPECT_THAT(cluster[2].Shutdown(),
              StatusIs(StatusCode::kDeadlineExceeded, HasSubstr("ranks 0, 1")));
}

TEST(ClientTest, TheWrongTokenOrCountIsRefusedAtOnce) {
  const Cluster cluster({.ranks = 2}, "secret");
  EXPECT_THAT(cluster.MakeClient(0, [](Options& options) { options.token = "guess"; }).Connect(),
              StatusIs(StatusCode::kUnauthenticated, HasSubstr("MUSTER_TOKEN")));
  EXPECT_THAT(cluster.MakeClient(0, [](Options& options) { options.node_count = 3; }).Connect(),
              StatusIs(StatusCode::kInvalidArgument, HasSubstr("has 2")));
  EXPECT_THAT(cluster.MakeClient(2).Connect(),
              StatusIs(StatusCode::kInvalidArgument, HasSubstr("no rank 2")));
}

TEST(ClientTest, AServerThatLacksTheTokenIsToldNothingAndIsNotBelieved) {
  class Listening final : public StreamHandler {
    bool OnMessage(std::string /*message*/) override {
      ADD_FAILURE() << "the impostor was sent a message";
      return true;
    }
  };
  ASSERT_OK_AND_ASSIGN(UniqueFd listener, ListenTcp({.host = "127.0.0.1"}));
  const SocketAddress address = LocalAddress(listener.get()).value();
  const StreamMethod method = {.name = "/a/b",
                               .admit =
                                   [](const StreamRequest& request) {
                                     EXPECT_EQ(request.key, "");
                                     return absl::OkStatus();
                                   },
                               .open =
                                   [](ServerStream& stream) {
                                     stream.Send(absl::Cord("an answer"));
                                     return std::make_unique<Listening>();
                                   },
                               .max_message_bytes = 1024};
  ASSERT_OK_AND_ASSIGN(
      const auto port,
      Port::Open(std::move(listener), {.tls = ServerTls{IdentityOf("a guess")}},
                 {.rpc = {std::make_shared<RpcService>()}, .streams = {{{method}}}}));
  EXPECT_FALSE(AskOnce(address, "/a/b", {"the token"}, "a request", kLong).ok());
}

TEST(ClientTest, ACoordinatorOfAnotherReleaseIsNamedAndNotTriedAgain) {
  ASSERT_OK_AND_ASSIGN(UniqueFd listener, ListenTcp({.host = "127.0.0.1"}));
  const HostPort address = LocalAddress(listener.get())->host_port();
  std::list<Connection> callers;
  const auto refuse = [&](UniqueFd socket, const SocketAddress& /*peer*/,
                          ProtocolMux::Protocol /*protocol*/) {
    FrameWriter writer;
    writer.Add(FrameKind::kOtherRelease, absl::Cord("9.9.9"));
    writer.Flush(callers.emplace_back(std::move(socket)));
  };
  const ProtocolMux port(std::move(listener), ProtocolMux::Waits::Create().value(),
                         {.streams = true,
                          .opens = [](int /*socket*/, const SocketAddress&) { return true; },
                          .serve = refuse});
  const auto names_both =
      StatusIs(StatusCode::kFailedPrecondition,
               AllOf(HasSubstr("the coordinator runs Muster 9.9.9"), HasSubstr(Release())));

  EXPECT_THAT(Probe(address, kLong), names_both);
  for (const std::vector<HostPort>& coordinators : {std::vector{address}, {address, address}}) {
    EXPECT_THAT(
        CoordinationClient::Create(LongTimeoutOptions(JoinAddresses(coordinators), 0))->Connect(),
        names_both);
    EXPECT_THAT(MemberSession(coordinators, {"token"}, {.incarnation = Incarnation{1}}).Connect(),
                names_both);
    EXPECT_THAT(FirstShardLookup(coordinators, {"token"}, {}).Next(MonotonicNow() + kLong),
                names_both);
  }
}

TEST(ClientTest, AClientThatFailedToConnectMayTryAgainWithItsStore) {
  const Cluster cluster({.ranks = 2});
  CoordinationClient first =
      cluster.MakeClient(0, [](Options& options) { options.init_timeout = kShort; });
  const Store store = first.store();
  EXPECT_THAT(first.Connect(), StatusIs(StatusCode::kDeadlineExceeded, testing::_));
  EXPECT_THAT(store.Set("a", "b"),
              StatusIs(StatusCode::kFailedPrecondition, HasSubstr("not connected")));

  CoordinationClient second = cluster.MakeClient(1);
  auto connect = Async([&] { return second.Connect(); });
  ASSERT_TRUE(Eventually([&] { return first.Connect().ok(); }));
  EXPECT_OK(connect.get());
  EXPECT_OK(store.Set("a", "b"));
}

TEST(ClientTest, APeersFailureEndsPendingAndLaterCalls) {
  Cluster cluster({.ranks = 2});
  cluster.ConnectAll();
  auto get = Async([&] { return cluster[0].store().Get("never", kLong); });
  cluster.Destroy(1);

  const auto names_it = StatusIs(StatusCode::kUnavailable, HasSubstr("rank 1 failed"));
  EXPECT_THAT(get.get(), names_it);
  EXPECT_THAT(cluster[0].store().Set("a", "b"), names_it);
  EXPECT_THAT(cluster[0].health(), names_it);
}

TEST(ClientTest, WithACallbackTheStoreOutlivesAPeer) {
  std::promise<absl::Status> failure;
  Cluster cluster({.ranks = 2});
  cluster.ConnectAll([&](Options& options) {
    if (options.node_id == 1) return;
    options.on_failure = [&](const absl::Status& error) { failure.set_value(error); };
  });
  cluster.Destroy(1);

  EXPECT_THAT(failure.get_future().get(), StatusIs(StatusCode::kUnavailable, HasSubstr("rank 1")));
  EXPECT_OK(cluster[0].store().Set("a", "b"));
}

TEST(ClientTest, WithoutPollingAPeersFailureShowsOnlyWhereItIsNeeded) {
  Cluster cluster({.ranks = 2});
  cluster.ConnectAll([](Options& options) { options.poll_for_errors = false; });
  cluster.Destroy(1);

  EXPECT_THAT(cluster[0].Barrier("both", kLong),
              StatusIs(StatusCode::kInternal, HasSubstr("rank 1")));
  EXPECT_OK(cluster[0].health());
}

TEST(ClientTest, ASilentServiceIsNoticedAfterTheMissedBeats) {
  Cluster cluster({.ranks = 1});
  Forwarder forwarder(cluster.address().port);
  cluster.ConnectAll([&](Options& options) {
    options.address = forwarder.address();
    options.heartbeat_interval = absl::Milliseconds(250);
    options.max_missed_heartbeats = 4;
  });
  forwarder.Freeze();
  EXPECT_THAT(cluster[0].store().Get("never", kLong),
              StatusIs(StatusCode::kUnavailable, HasSubstr("silent for 1s")));
}

TEST(ClientTest, APausedClientHasItsWholeHeartbeatTimeout) {
  CoordinatorServer::Options options;
  options.store_service.store.ranks = 1;
  options.store_service.heartbeat_timeout = absl::Seconds(4);
  options.store_service.xla_heartbeat_timeout = options.quorum_service.quorum.heartbeat_timeout =
      absl::Milliseconds(500);
  ASSERT_OK_AND_ASSIGN(const auto host, CoordinatorServer::Start(options));
  Forwarder forwarder(host->address().port);
  CoordinationClient::Options client_options = LongTimeoutOptions(forwarder.address(), 0);
  client_options.heartbeat_timeout = options.store_service.heartbeat_timeout;
  client_options.heartbeat_interval = absl::Seconds(1);
  client_options.max_missed_heartbeats = 1000;
  ASSERT_OK_AND_ASSIGN(CoordinationClient client, CoordinationClient::Create(client_options));
  ASSERT_OK(client.Connect());

  forwarder.Freeze();

  ASSERT_TRUE(Eventually([&] { return !host->store_service().summary().failure.ok(); }));
  EXPECT_THAT(host->store_service().summary().failure,
              StatusIs(StatusCode::kUnavailable, HasSubstr("no heartbeat for 4")));
}

TEST(ClientTest, ACallThatGetsNoAnswerEndsAtTheRpcTimeout) {
  Cluster cluster({.ranks = 1});
  Forwarder forwarder(cluster.address().port);
  cluster.ConnectAll([&](Options& options) {
    options.address = forwarder.address();
    options.rpc_timeout = kShort;
  });
  forwarder.Freeze();
  ASSERT_TRUE(Eventually([&] { return !cluster[0].store().Set("a", "b").ok(); }));
  EXPECT_THAT(cluster[0].store().Set("a", "b"),
              StatusIs(StatusCode::kDeadlineExceeded, HasSubstr("did not answer within 50ms")));
}

TEST(ClientTest, AServiceThatShutsDownEndsTheCalls) {
  Cluster cluster({.ranks = 1});
  cluster.ConnectAll();
  auto get = Async([&] { return cluster[0].store().Get("never", kLong); });
  cluster.StopService();
  EXPECT_THAT(get.get(), StatusIs(StatusCode::kUnavailable, HasSubstr("has shut down")));
}

TEST(ClientTest, DestructionShutsDownIfAsked) {
  Cluster cluster({.ranks = 2});
  cluster.ConnectAll([](Options& options) { options.shutdown_on_destruction = true; });
  auto destruction = Async([&] { cluster.Destroy(1); });
  ASSERT_TRUE(cluster.Says("waiting for rank 0 to shut down"));
  EXPECT_OK(cluster[0].Shutdown());
}

TEST(ClientTest, CompressedValuesArriveWhole) {
  Cluster cluster({.ranks = 2});
  const Forwarder elsewhere(cluster.address().port);
  cluster.ConnectAll([&](Options& options) {
    options.address = elsewhere.address();
    options.compression = options.node_id == 0;
  });
  const std::string value(3 << 20, 'x');
  ASSERT_OK(cluster[0].store().Set("large", value));
  EXPECT_TRUE(cluster[1].store().Get("large", kLong).value() == value);
}

TEST(ClientTest, SurvivorsAgreeOnWhoIsLiveAndASuccessorFencesItsPredecessor) {
  Cluster cluster({.ranks = 3, .recoverable = true});
  cluster.ConnectAll();
  auto first = Async([&] { return cluster[0].LiveNodes(kLong).value(); });
  auto second = Async([&] { return cluster[2].LiveNodes(kLong).value(); });
  cluster.Destroy(1);
  const std::vector<CoordinationClient::Node> live = first.get();
  EXPECT_EQ(second.get(), live);
  ASSERT_THAT(Ids(live), testing::ElementsAre(0, 2));

  CoordinationClient successor = cluster.MakeClient(2);
  ASSERT_OK(successor.Connect());
  EXPECT_THAT(cluster[2].store().Set("a", "stale"),
              StatusIs(StatusCode::kAborted, HasSubstr("taken over rank 2")));
  EXPECT_NE(successor.LiveNodes(kLong, {2})->front(), live.back());
}

TEST(ServiceTest, ServesOnAPortThatItDoesNotShare) {
  ASSERT_OK_AND_ASSIGN(CoordinationService service, CoordinationService::Start({}));
  ASSERT_OK_AND_ASSIGN(auto client,
                       CoordinationClient::Create(LongTimeoutOptions(service.address(), 0)));
  ASSERT_OK(client.Connect());
  EXPECT_THAT(
      std::string(
          CoordinationService::Start({.bind_address = service.address()}).status().message()),
      HasSubstr(service.address()));

  service.Shutdown();
  service.Shutdown();
  EXPECT_FALSE(client.store().Set("a", "b").ok());
}

TEST(ServiceTest, ItsRegistrationTimeoutTellsEveryWaiterWhoIsMissing) {
  ASSERT_OK_AND_ASSIGN(
      const CoordinationService service,
      CoordinationService::Start({.node_count = 2, .registration_timeout = kShort}));
  EXPECT_THAT(CoordinationClient::Create(LongTimeoutOptions(service.address(), 0))->Connect(),
              StatusIs(StatusCode::kDeadlineExceeded, HasSubstr("rank 1 did not connect")));
}

TEST(ServiceTest, ABadOptionIsNamed) {
  for (const auto& [name, options] :
       std::vector<std::pair<std::string, CoordinationService::Options>>{
           {"node_count", {.node_count = 0}},
           {"bind_address", {.bind_address = "nonsense"}},
           {"MUSTER_TOKEN", {.bind_address = "0.0.0.0:0", .token = "short"}},
           {"allow", {.allow = {"10.0.0.0/99"}}},
           {"heartbeat_timeout", {.heartbeat_timeout = absl::ZeroDuration()}}}) {
    EXPECT_THAT(CoordinationService::Start(options),
                StatusIs(StatusCode::kInvalidArgument, HasSubstr(name)));
  }
}

}  // namespace
}  // namespace muster::test
