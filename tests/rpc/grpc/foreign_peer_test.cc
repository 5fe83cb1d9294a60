// What the gRPC of other programs does, and Muster's own does not.

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <absl/strings/match.h>
#include <gmock/gmock.h>

#include "base/text.h"
#include "base/time.h"
#include "coordinator/compat/torchft/codec.h"
#include "coordinator/compat/xla/raw_client.h"
#include "coordinator/server/port.h"
#include "coordinator/storage/election.h"
#include "coordinator/storage/etcd_client.h"
#include "muster/torchft.h"
#include "net/socket.h"
#include "rpc/grpc/service.h"
#include "support/status.h"

namespace muster::test {
namespace {

using absl::StatusCode;

// A server with one method.
class Stub {
 public:
  Stub(const char* path, decltype(RpcMethod::handle) handle) {
    UniqueFd listener = ListenTcp({"127.0.0.1", 0}).value();
    address_ = LocalAddress(listener.get())->host_port();
    const auto service = std::make_shared<RpcService>();
    service->AddMethod({.path = path, .handle = std::move(handle)});
    port_ = Port::Open(std::move(listener), {.max_message_bytes = 1 << 20}, {{service}}).value();
  }

  const HostPort& address() const { return address_; }

 private:
  HostPort address_;
  std::unique_ptr<Port> port_;
};

TEST(ForeignPeerTest, ALongErrorKeepsItsCodeAndIsCutBetweenCharacters) {
  const Stub stub("/a/b", [](const ServerCallPtr& /*call*/, absl::string_view request) {
    return absl::AbortedError(request);
  });
  const auto channel = ChannelTo(stub.address().ToString());
  for (std::string text : {"", "a", "ab"}) {
    while (text.size() < 30'000) text += "\u20ac";
    const absl::Status error = RawCall(channel, "/a/b", text).Wait().status;
    EXPECT_EQ(error.code(), StatusCode::kAborted);
    EXPECT_GT(error.message().size(), 2000);
    EXPECT_TRUE(absl::StartsWith(text, Printable(error.message())));
  }
}

TEST(ForeignPeerTest, PortsThatAreOpenToAllUnpackNothingOverTheirLimit) {
  ASSERT_OK_AND_ASSIGN(const auto lighthouse, torchft::LighthouseServer::Start({"127.0.0.1:0", 1}));
  const std::string address =
      "127.0.0.1:" + std::to_string(torchft::ParseUri(lighthouse.address())->port);
  ASSERT_OK_AND_ASSIGN(const auto manager,
                       torchft::ManagerServer::Start({.replica_id = "a",
                                                      .lighthouse_address = address,
                                                      .hostname = "127.0.0.1",
                                                      .bind = "127.0.0.1:0"}));
  const std::string large(2 * std::size_t{torchft::kMaxRequestBytes}, 'a');
  for (const auto& [target, method] :
       {std::pair(address, torchft::kLighthouseHeartbeat),
        std::pair(torchft::ParseUri(manager.address())->ToString(), torchft::kManagerMetadata)}) {
    EXPECT_THAT(RawCall(ChannelTo(target), method, large).Wait().status,
                StatusIs(StatusCode::kResourceExhausted, testing::HasSubstr("limit of 4 MiB")));
  }
}

TEST(ForeignPeerTest, AnElectionPassesOverALearnerAndOverWhatIsNotEtcd) {
  constexpr const char* kRange = "/etcdserverpb.KV/Range";
  const Stub learner(kRange, [](const ServerCallPtr& /*call*/, absl::string_view /*request*/) {
    return absl::FailedPreconditionError("not supported for learner");
  });
  const Stub stranger("/a/b", nullptr);
  const Stub voter(kRange, [](const ServerCallPtr& call, absl::string_view /*request*/) {
    call->Finish(absl::Cord(BytesField(2, BytesField(5, "another"))));
    return absl::OkStatus();
  });
  ASSERT_OK_AND_ASSIGN(
      const Election election,
      Election::Create({.members = {learner.address(), stranger.address(), voter.address()}},
                       "me"));
  EXPECT_TRUE(Eventually([&] {
    const absl::StatusOr<Election::Result> result = election.Stand();
    return result.ok() && result->leader == "another";
  }));
}

TEST(ForeignPeerTest, EtcdsRefusalIsNotHiddenByALastTryThatRunsOutOfTime) {
  const Stub full("/etcdserverpb.KV/Txn", [](const ServerCallPtr& /*call*/, absl::string_view) {
    return absl::ResourceExhaustedError("database space exceeded");
  });
  const UniqueFd silent = ListenTcp({"127.0.0.1", 0}).value();
  etcd::Client client({full.address(), LocalAddress(silent.get())->host_port()}, std::nullopt,
                      absl::Minutes(10));
  EXPECT_THAT(client.Transact({}, MonotonicNow() + absl::Seconds(1)).status(),
              StatusIs(StatusCode::kUnavailable, testing::HasSubstr(full.address().ToString())));
}

}  // namespace
}  // namespace muster::test
