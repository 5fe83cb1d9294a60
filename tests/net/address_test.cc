#include "net/address.h"

#include <string>

#include <gmock/gmock.h>

#include "muster/listener.h"
#include "net/socket.h"
#include "support/status.h"
#include "support/strangers.h"

namespace muster::test {
namespace {

using absl::StatusCode;
using testing::HasSubstr;

auto Invalid(const std::string& part) {
  return StatusIs(StatusCode::kInvalidArgument, HasSubstr(part));
}

SocketAddress Numeric(const std::string& host) { return Resolve({host, 80}).value().front(); }

TEST(HostPortTest, ReadsNamesAndBothFamiliesWithSurroundingSpace) {
  for (const std::string text : {"node-1.example:7000", "10.0.0.1:0", "[fe80::1%eth0]:65535"}) {
    ASSERT_OK_AND_ASSIGN(const HostPort address, HostPort::Parse(" " + text + "\r\n"));
    EXPECT_EQ(address.ToString(), text);
  }
  EXPECT_EQ(HostPort::Parse("[::1]:5")->host, "::1");
}

TEST(HostPortTest, SaysWhatIsWrongWithAnAddress) {
  EXPECT_THAT(HostPort::Parse(""), Invalid("no port"));
  EXPECT_THAT(HostPort::Parse("node"), Invalid("no port"));
  EXPECT_THAT(HostPort::Parse("[::1]"), Invalid("no port"));
  EXPECT_THAT(HostPort::Parse(":80"), Invalid("no host"));
  EXPECT_THAT(HostPort::Parse("::1:80"), Invalid("brackets"));
  EXPECT_THAT(HostPort::Parse("http://node:80"), Invalid("scheme"));
  EXPECT_THAT(HostPort::Parse("no de:80"), Invalid("character"));
  EXPECT_THAT(HostPort::Parse(std::string(300, 'a') + ":80"), Invalid("too long"));
  for (const char* text : {"node:", "node:65536", "node:-1", "node:http", "node:99999999999"}) {
    EXPECT_THAT(HostPort::Parse(text), Invalid("0 to 65535"));
  }
}

TEST(SocketAddressTest, TreatsAMappedAddressAsIpv4) {
  EXPECT_EQ(Numeric("::ffff:127.0.1.1").host_port().ToString(), "127.0.1.1:80");
  for (const char* host : {"::ffff:127.0.1.1", "127.0.0.1", "::1"}) {
    EXPECT_TRUE(Numeric(host).is_loopback()) << host;
    EXPECT_FALSE(Numeric(host).is_unspecified()) << host;
  }
  for (const char* host : {"::ffff:0.0.0.0", "0.0.0.0", "::"}) {
    EXPECT_FALSE(Numeric(host).is_loopback()) << host;
    EXPECT_TRUE(Numeric(host).is_unspecified()) << host;
  }
}

TEST(SocketAddressTest, LoopbackIsReachedFromLoopback) {
  ASSERT_OK_AND_ASSIGN(const SocketAddress source, SourceAddressToward(Numeric("127.0.0.1")));
  EXPECT_EQ(source.host_port().host, "127.0.0.1");
}

TEST(CidrTest, ContainsExactlyItsRange) {
  const auto contains = [](const char* range, const char* host) {
    return Cidr::Parse(range).value().Contains(Numeric(host));
  };
  EXPECT_TRUE(contains("10.0.0.0/9", "10.127.255.255"));
  EXPECT_FALSE(contains("10.0.0.0/9", "10.128.0.0"));
  EXPECT_TRUE(contains("10.0.0.0/8", "::ffff:10.1.2.3"));
  EXPECT_TRUE(contains(" 10.0.0.7 ", "10.0.0.7"));
  EXPECT_FALSE(contains("10.0.0.7", "10.0.0.6"));
  EXPECT_TRUE(contains("FD00::/8", "fd12::1"));
  EXPECT_FALSE(contains("0.0.0.0/0", "fd12::1"));
}

TEST(CidrTest, RefusesWhatIsNotARange) {
  for (const char* text : {"", "10.0.0.0/33", "10.0.0.0/", "10.0.0/8", "::/129", "node/8"}) {
    EXPECT_THAT(Cidr::Parse(text), Invalid("not an address range"));
  }
}

TEST(ListenerTest, BindsOneHostAndMayAdvertiseAnother) {
  ASSERT_OK_AND_ASSIGN(const Listener named, Listener::Bind({.advertised_host = "node-7"}));
  EXPECT_THAT(named.address(), testing::StartsWith("node-7:"));
  EXPECT_TRUE(DialLoopback(PortOf(named.address())).valid());

  ASSERT_OK_AND_ASSIGN(const Listener mapped,
                       Listener::Bind({.advertised_host = "fd00::7", .advertised_port = 9}));
  EXPECT_EQ(mapped.address(), "[fd00::7]:9");
}

TEST(ListenerTest, AnUnspecifiedHostNeedsAnAdvertisedOne) {
  EXPECT_THAT(Listener::Bind({.host = "0.0.0.0"}), Invalid("set the advertised host"));
  EXPECT_THAT(Listener::Bind({.advertised_host = "::"}), Invalid("set the advertised host"));
  EXPECT_THAT(Listener::Bind({.advertised_host = "a b"}), Invalid("the advertised host"));
  EXPECT_THAT(Listener::Bind({.advertised_host = "node:80"}), Invalid("the advertised host"));
  EXPECT_OK(Listener::Bind({.host = "0.0.0.0", .advertised_host = "127.0.0.1"}));
}

TEST(ListenerTest, APortInUseIsNamedAndNeverShared) {
  ASSERT_OK_AND_ASSIGN(const Listener first, Listener::Bind({}));
  EXPECT_THAT(Listener::Bind({.port = PortOf(first.address())}),
              StatusIs(StatusCode::kFailedPrecondition, HasSubstr(first.address())));
}

TEST(ListenTest, TellsATakenPortFromAnErrorWithTheSameWords) {
  ASSERT_OK_AND_ASSIGN(const UniqueFd first, ListenTcp({"127.0.0.1", 0}));
  const absl::Status taken = ListenTcp(LocalAddress(first.get())->host_port()).status();
  EXPECT_TRUE(IsPortTaken(taken));
  EXPECT_FALSE(IsPortTaken({taken.code(), taken.message()}));
}

}  // namespace
}  // namespace muster::test
