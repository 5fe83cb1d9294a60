// The place for XLA's clients that a job's ranks ask their coordinator for.

#include <string>

#include <gmock/gmock.h>

#include "coordinator/server/coordinator_server.h"
#include "net/socket.h"
#include "raw_client.h"
#include "rpc/client/xla_runtime.h"
#include "support/status.h"

namespace muster::test {
namespace {

using testing::_;
using testing::HasSubstr;
using Code = absl::StatusCode;

constexpr const char* kToken = "a token of some length";

class XlaRuntimeTest : public testing::Test {
 protected:
  void Serve(const std::string& host) {
    ASSERT_OK_AND_ASSIGN(host_,
                         CoordinatorServer::Start({.server = {.bind = {host}, .token = kToken}}));
  }

  absl::StatusOr<HostPort> Open(std::uint64_t round, const std::string& token = kToken,
                                int ranks = 1) const {
    return OpenXlaRuntime(Resolve({"127.0.0.1", host_->address().port})->front(), {token},
                          {round, ranks, absl::Hours(1), kWaitTimeout, absl::Hours(1)});
  }

  static absl::Status Register(const HostPort& address, std::uint64_t incarnation) {
    const auto channel =
        ChannelTo((address.host == "::1" ? "ipv6:" : "ipv4:") + address.ToString());
    const RawCall call(channel, "/xla.coordination.CoordinationService/RegisterTask",
                       FixedField(3, incarnation));
    return call.Wait().status;
  }

  std::unique_ptr<CoordinatorServer> host_;
};

TEST_F(XlaRuntimeTest, ARoundHasOnePortAndTheNextRoundStartsAfresh) {
  Serve("127.0.0.1");
  ASSERT_OK_AND_ASSIGN(const HostPort first, Open(1));
  EXPECT_EQ(Open(1)->port, first.port);
  EXPECT_OK(Register(first, 11));
  EXPECT_OK(Register(Open(2).value(), 12));
  EXPECT_FALSE(host_->store_service().summary().started);
  EXPECT_THAT(Register(host_->address(), 13), StatusIs(Code::kPermissionDenied, _));
}

TEST_F(XlaRuntimeTest, ARequestWithoutTheTokenOrOutOfRangeDisturbsNothing) {
  Serve("127.0.0.1");
  ASSERT_OK_AND_ASSIGN(const HostPort first, Open(1));
  EXPECT_THAT(Open(2, "guess"), StatusIs(Code::kUnauthenticated, HasSubstr("token")));
  EXPECT_THAT(Open(2, kToken, 0), StatusIs(Code::kInvalidArgument, HasSubstr("ranks")));
  EXPECT_OK(Register(first, 11));
}

TEST_F(XlaRuntimeTest, AnAddressFromWhichNoRankHasAskedIsRefused) {
  if (!ListenTcp({"::1"}).ok()) GTEST_SKIP() << "this host has no IPv6";
  Serve("::");
  ASSERT_OK_AND_ASSIGN(const HostPort address, Open(1));
  EXPECT_THAT(Register({"::1", address.port}, 11), StatusIs(Code::kPermissionDenied, _));
  EXPECT_OK(Register(address, 11));
}

}  // namespace
}  // namespace muster::test
