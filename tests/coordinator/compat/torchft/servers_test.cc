// Muster's servers and clients with each other. tests/interop has them with torchft's.

#include <future>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <gmock/gmock.h>

#include "coordinator/compat/torchft/codec.h"
#include "muster/coordination_service.h"
#include "muster/torchft.h"
#include "rpc/grpc/unary_client.h"
#include "support/forwarder.h"
#include "support/status.h"
#include "support/wait.h"

namespace muster::torchft {
namespace {

using absl::StatusCode;
using test::Eventually;
using test::StatusIs;
using testing::AllOf;
using testing::HasSubstr;

constexpr absl::Duration kLong = absl::Minutes(10);
constexpr absl::Duration kShort = absl::Milliseconds(20);
// A server explains a timeout a fiftieth ahead of it, and that must cover the round trip.
constexpr absl::Duration kExplained = absl::Seconds(1);

template <typename Function>
auto Async(Function function) {
  return std::async(std::launch::async, std::move(function));
}

class ServersTest : public testing::Test {
 protected:
  // No other test takes ports of this host, so the Lighthouse can come back to its own.
  void StartLighthouse(int min_replicas, const std::string& host = "127.0.0.79") {
    lighthouse_.reset();
    address_.host = host;
    lighthouse_ =
        LighthouseServer::Start({address_.ToString(), min_replicas, kLong, kLong}).value();
    address_.port = ParseUri(lighthouse_->address())->port;
  }

  LighthouseClient Client() const {
    return LighthouseClient::Connect(address_.ToString(), kLong).value();
  }

  ManagerServer::Options ManagerOptions(const std::string& id, int ranks = 1) const {
    return {.replica_id = id,
            .lighthouse_address = address_.ToString(),
            .world_size = ranks,
            .heartbeat_interval = kShort,
            .connect_timeout = kLong};
  }

  static ManagerClient RankOf(const ManagerServer& manager) {
    return ManagerClient::Connect(manager.address(), kLong).value();
  }

  // Waits until a stranger that asks is told this, which shows how the Lighthouse stands.
  [[nodiscard]] bool LighthouseSays(const std::string& text) const {
    const LighthouseClient probe = Client();
    return Eventually([&] {
      return testing::Value(
          std::string(probe.RequestQuorum({"probe"}, kExplained).status().message()),
          HasSubstr(text));
    });
  }

  HostPort address_;
  std::optional<LighthouseServer> lighthouse_;
};

TEST_F(ServersTest, AClosedConnectionIsADeathAtOnce) {
  StartLighthouse(1);
  const LighthouseClient survivor = Client();
  std::optional<LighthouseClient> victim = Client();
  ASSERT_OK(victim->Heartbeat("victim", kLong));
  EXPECT_THAT(survivor.RequestQuorum({"survivor"}, kShort),
              StatusIs(StatusCode::kDeadlineExceeded, HasSubstr("Timeout expired")));

  auto quorum = Async([&] { return survivor.RequestQuorum({"survivor"}, kLong); });
  victim.reset();
  EXPECT_EQ(quorum.get()->participants.size(), 1);
}

TEST_F(ServersTest, ARequestThatTimedOutIsInNoQuorumAndTheErrorSaysWhy) {
  StartLighthouse(2);
  const LighthouseClient early = Client();
  ASSERT_OK(early.Heartbeat("early", kLong));  // Its request may expire on the way.
  ASSERT_TRUE(absl::IsDeadlineExceeded(early.RequestQuorum({"early"}, 10 * kShort).status()));
  EXPECT_TRUE(
      LighthouseSays("1 of the 2 live replicas have asked for a quorum, and min_replicas is 2; "
                     "waiting for \"early\""));
}

TEST_F(ServersTest, AManagerRidesOutARestartOfTheLighthouseWhoseIdsNeverRepeat) {
  StartLighthouse(1);
  const ManagerServer manager = ManagerServer::Start(ManagerOptions("a")).value();
  const ManagerClient rank = RankOf(manager);
  const std::int64_t before = rank.RequestQuorum({}, kLong)->quorum_id;

  StartLighthouse(3);
  auto result = Async([&] { return rank.RequestQuorum({}, kLong); });
  ASSERT_TRUE(LighthouseSays("2 of the 2"));
  StartLighthouse(1);
  EXPECT_GT(result.get()->quorum_id, before);
}

TEST_F(ServersTest, AManagerTellsItsRanksWhenItGivesUp) {
  StartLighthouse(1);
  ManagerServer::Options options = ManagerOptions("a", 2);
  options.connect_timeout = kShort;
  options.quorum_retries = 1;
  const ManagerServer manager = ManagerServer::Start(options).value();
  lighthouse_.reset();

  auto other = Async([&] { return RankOf(manager).RequestQuorum({1}, kLong); });
  const auto gave_up = StatusIs(StatusCode::kUnavailable,
                                AllOf(HasSubstr("gave up"), HasSubstr(address_.ToString())));
  EXPECT_THAT(RankOf(manager).RequestQuorum({0}, kLong), gave_up);
  EXPECT_THAT(other.get(), gave_up);
}

TEST_F(ServersTest, AResetConnectionCostsAManagerNothing) {
  StartLighthouse(3, "127.0.0.1");
  test::Forwarder forwarder(address_.port);
  ManagerServer::Options options = ManagerOptions("a");
  options.lighthouse_address = forwarder.address();
  const ManagerServer manager = ManagerServer::Start(options).value();
  auto result = Async([&] { return RankOf(manager).RequestQuorum({}, kLong); });
  ASSERT_TRUE(LighthouseSays("2 of the 2"));

  const int before = forwarder.connections();
  forwarder.ResetAll();
  // Until the Lighthouse sees the reset, it would answer the request that was lost.
  ASSERT_TRUE(Eventually([&] { return forwarder.connections() > before; }));
  ASSERT_TRUE(LighthouseSays("2 of the 2"));
  auto second = Async([&] { return Client().RequestQuorum({"b"}, kLong); });
  EXPECT_OK(Client().RequestQuorum({"c"}, kLong));
  EXPECT_OK(second.get());
  EXPECT_THAT(result.get()->replica_ids, testing::ElementsAre("a", "b", "c"));
}

TEST_F(ServersTest, ATimeoutNamesTheRanksThatAreMissingAndItsVoteIsForgotten) {
  StartLighthouse(1);
  const ManagerServer manager = ManagerServer::Start(ManagerOptions("a", 2)).value();
  const ManagerClient rank = RankOf(manager);
  EXPECT_TRUE(Eventually([&] {
    const absl::Status status = rank.ShouldCommit(0, 0, false, kExplained).status();
    return status ==
           absl::DeadlineExceededError("Timeout expired: waiting for rank 1 of replica \"a\"");
  }));
  auto other = Async([&] { return rank.ShouldCommit(1, 0, true, kLong); });
  EXPECT_TRUE(rank.ShouldCommit(0, 0, true, kLong).value());
  EXPECT_TRUE(other.get().value());
}

TEST_F(ServersTest, ShuttingDownEndsTheCallsThatWait) {
  StartLighthouse(1);
  std::optional<ManagerServer> manager = ManagerServer::Start(ManagerOptions("a", 2)).value();
  const ManagerClient rank = RankOf(*manager);
  auto result = Async([&] { return rank.RequestQuorum({.checkpoint_metadata = "here"}, kLong); });
  ASSERT_TRUE(Eventually([&] { return rank.CheckpointMetadata(0, kLong).value_or("") == "here"; }));
  manager.reset();
  EXPECT_THAT(result.get(), StatusIs(StatusCode::kUnavailable, HasSubstr("shutting down")));
}

TEST_F(ServersTest, BadRequestsAreRefusedAndHarmNobody) {
  StartLighthouse(1);
  std::promise<void> killed;
  ManagerServer::Options options = ManagerOptions("a");
  options.on_kill = [&] { killed.set_value(); };
  const ManagerServer manager = ManagerServer::Start(options).value();
  const auto refused = [](const char* text) {
    return StatusIs(StatusCode::kInvalidArgument, HasSubstr(text));
  };

  UnaryClient lighthouse(address_);
  EXPECT_THAT(lighthouse.Call(kLighthouseQuorum, "", kLong), refused("missing requester"));
  EXPECT_THAT(lighthouse.Call(kLighthouseQuorum, "\xff\xff", kLong), refused("malformed"));
  EXPECT_THAT(lighthouse.Call(kLighthouseHeartbeat, "\x0a\x01\xff", kLong), refused("UTF-8"));
  UnaryClient raw(ParseUri(manager.address()).value());
  EXPECT_THAT(raw.Call(kManagerQuorum, "", absl::InfiniteDuration()), refused("missing timeout"));
  EXPECT_THAT(RankOf(manager).CheckpointMetadata(0, kLong), refused("rank not found"));
  EXPECT_THAT(ManagerClient::Connect("https://head:1", kLong), refused("http://HOST:PORT"));

  EXPECT_OK(RankOf(manager).RequestQuorum({}, absl::InfiniteDuration()));
  EXPECT_OK(RankOf(manager).Kill("enough", kLong));
  killed.get_future().get();
}

// A request with these bytes as its member, written without Muster's own encoder.
std::string RequestOf(const std::string& member) {
  return "\x0a" + std::string(1, static_cast<char>(member.size())) + member;
}

TEST_F(ServersTest, AMembersUnknownFieldsReachEveryMemberAsTheyWereSent) {
  StartLighthouse(2);
  // Its id, two handles, and fields 10, 11, 12 and 1000: a text, a varint, a fixed32 and a fixed64.
  const std::string unknown = "\x52\x02\xff\xfe\x58\x96\x01\x65wxyz\xc1\x3estuvwxyz";
  const std::string member = "\x0a\x01n\x4a\x01p\x4a\x01q" + unknown;
  auto reply = Async(
      [&] { return UnaryClient(address_).Call(kLighthouseQuorum, RequestOf(member), kLong); });
  ASSERT_OK_AND_ASSIGN(const Quorum quorum, Client().RequestQuorum({"old"}, kLong));
  EXPECT_THAT(reply.get().value(), HasSubstr(member));
  EXPECT_THAT(quorum.participants[0].reconfigure_handles, testing::ElementsAre("p", "q"));
  EXPECT_EQ(quorum.participants[0].unknown_fields, unknown);
  EXPECT_EQ(quorum.participants[1].unknown_fields, "");
}

TEST_F(ServersTest, UnknownFieldsThatWouldHarmTheOtherMembersAreNotPassedOn) {
  StartLighthouse(1);
  const auto ask = [&](std::string fields) {
    return Client().RequestQuorum({.replica_id = "a", .unknown_fields = std::move(fields)}, kLong);
  };
  const auto refused = [](const char* text) {
    return StatusIs(StatusCode::kInvalidArgument, HasSubstr(text));
  };
  // Known fields of the wrong type and a group, around one that is sound.
  EXPECT_EQ(ask("\x22\x01x\x48\x01\x50\x07\x5b\x5c").value().participants[0].unknown_fields,
            "\x50\x07");
  EXPECT_THAT(ask("\x52\x05x"), refused("malformed"));

  std::string most;
  while (most.size() < kMaxUnknownBytes) most += "\x50\x01";
  EXPECT_THAT(ask(most + "\x50\x01"), refused("over the limit of 64"));
  EXPECT_EQ(ask(most).value().participants[0].unknown_fields, most);
}

TEST_F(ServersTest, AManagerCarriesHandlesInTheFieldsThatTorchftUses) {
  StartLighthouse(1);
  const ManagerServer manager = ManagerServer::Start(ManagerOptions("a")).value();
  UnaryClient rank(ParseUri(manager.address()).value());
  EXPECT_THAT(rank.Call(kManagerQuorum, "\x3a\x03own", kLong).value(), HasSubstr("\x72\x03own"));
}

TEST(UriTest, APathIsIgnoredAndThePortMayBeLeftOut) {
  EXPECT_EQ(ParseUri("http://head/path")->ToString(), "head:80");
  EXPECT_EQ(ParseUri("http://[::1]:7/")->ToString(), "[::1]:7");
  for (const char* bad : {"head", "http://", "http://head:99999"})
    EXPECT_FALSE(ParseUri(bad).ok()) << bad;
}

TEST(CoordinatorsPortTest, ServesTorchftUnlessATokenShutsItOut) {
  const auto ask = [](const CoordinationService::Options& options) {
    const CoordinationService service = CoordinationService::Start(options).value();
    return LighthouseClient::Connect(" HTTP://" + service.address() + "/", kLong)
        ->RequestQuorum({"a"}, kLong);
  };
  EXPECT_OK(ask({}));
  EXPECT_THAT(ask({.token = "secret"}),
              StatusIs(StatusCode::kPermissionDenied, HasSubstr("--allow")));
  EXPECT_OK(ask({.token = "secret", .allow = {"127.0.0.0/8"}}));
}

}  // namespace
}  // namespace muster::torchft
