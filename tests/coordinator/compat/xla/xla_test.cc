// What real jaxlib clients cannot be made to send. tests/interop/jax_test covers the rest.

#include <atomic>
#include <cstddef>
#include <list>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "coordinator/compat/xla/methods.h"
#include "coordinator/server/coordinator_server.h"
#include "muster/coordination_client.h"
#include "net/socket.h"
#include "raw_client.h"
#include "support/forwarder.h"
#include "support/status.h"

namespace muster::test {
namespace {

using testing::_;
using testing::HasSubstr;
using Code = absl::StatusCode;

constexpr std::uint64_t kDisconnected = 2;
constexpr std::uint64_t kConnected = 3;
constexpr std::uint64_t kError = 4;

std::string LegacyTask(int id) { return BytesField(1, "jax_worker") + IntField(2, id); }

std::string EntryOf(const std::string& key, const std::string& value) {
  return BytesField(1, key) + BytesField(2, value);
}

// A coordinator for two ranks, and clients of the current dialect.
class XlaTest : public testing::Test {
 protected:
  XlaTest() {
    options_.store_service.store.ranks = 2;
    options_.store_service.xla_heartbeat_timeout = options_.store_service.heartbeat_timeout =
        absl::Hours(1);
    options_.store_service.on_trouble = [this](const std::string& /*line*/) { ++troubles_; };
  }

  void Serve() {
    ASSERT_OK_AND_ASSIGN(host_, CoordinatorServer::Start(options_));
    service_ = host_->store_service().incarnation();
    const bool v6 = host_->address().host.find(':') != std::string::npos;
    channel_ = ChannelTo((v6 ? "ipv6:" : "ipv4:") + host_->address().ToString());
  }

  void StartJob() {
    Serve();
    const RawCall first = Register(0);
    ASSERT_OK(Register(1).Wait().status);
    ASSERT_EQ(first.Wait().response.number(1), service_);
  }

  RawCall Send(const std::string& method, const std::string& request) const {
    const std::string package = legacy_ ? "/tensorflow" : "/xla.coordination";
    return {channel_, package + ".CoordinationService/" + method, request};
  }

  std::string Sender(int task) const {
    return BytesField(1, FixedField(2, incarnations_[task]) + FixedField(3, service_));
  }

  RawCall Register(int task) const {
    return Send("RegisterTask",
                FixedField(3, incarnations_[task]) +
                    (legacy_ ? BytesField(5, LegacyTask(task)) : IntField(5, task)));
  }

  RawCall FromTask(const std::string& method, int task) const {
    return Send(method,
                legacy_ ? BytesField(1, LegacyTask(task)) : Sender(task) + IntField(2, task));
  }

  RawCall Poll(int task) const { return FromTask("PollForError", task); }

  RawCall Insert(const std::string& key, const std::string& value) const {
    const std::string entry = EntryOf(key, value);
    return Send("InsertKeyValue",
                legacy_ ? BytesField(1, entry) : Sender(0) + BytesField(2, entry));
  }

  RawCall WithKey(const std::string& method, const std::string& key) const {
    return Send(method, legacy_ ? BytesField(1, key) : Sender(0) + BytesField(2, key));
  }

  RawCall Barrier(int task, const std::string& id, int counter, int timeout_ms = 3'600'000) const {
    return Send("Barrier", legacy_ ? BytesField(1, id) + IntField(2, timeout_ms) +
                                         BytesField(4, LegacyTask(task)) + IntField(5, counter)
                                   : Sender(task) + BytesField(2, id) + IntField(3, timeout_ms) +
                                         IntField(5, task) + IntField(6, counter));
  }

  RawCall CancelBarrier(int task, const std::string& id, int counter) const {
    return Send(
        "CancelBarrier",
        IntField(3, counter) + (legacy_ ? BytesField(1, id) + BytesField(2, LegacyTask(task))
                                        : Sender(task) + BytesField(2, id) + IntField(4, task)));
  }

  RawCall Watch(std::int64_t version) const {
    return legacy_ ? Send("WatchJobState", BytesField(1, "jax_worker") + IntField(2, version))
                   : Send("WatchTasks", Sender(0) + IntField(2, version));
  }

  std::uint64_t IdIn(const RawMessage& message, int field) const {
    return legacy_ ? message.part(field).number(2) : message.number(field);
  }

  store::Summary summary() const { return host_->store_service().summary(); }

  bool AwaitPending(std::size_t calls) const {
    return Eventually([&] { return summary().pending_calls == calls; });
  }

  bool legacy_ = false;
  std::vector<std::uint64_t> incarnations_ = {100, 101};
  std::uint64_t service_ = 0;
  std::atomic<int> troubles_ = 0;
  CoordinatorServer::Options options_;
  std::unique_ptr<CoordinatorServer> host_;
  std::shared_ptr<grpc::Channel> channel_;
};

class XlaDialectTest : public XlaTest, public testing::WithParamInterface<bool> {
 protected:
  XlaDialectTest() { legacy_ = GetParam(); }
};

INSTANTIATE_TEST_SUITE_P(Both, XlaDialectTest, testing::Bool(),
                         [](const auto& dialect) { return dialect.param ? "Legacy" : "Current"; });

TEST_P(XlaDialectTest, AWatchWaitsForAChangeAndShowsEveryTask) {
  options_.store_service.store.recoverable = true;
  StartJob();
  const RawMessage before = Watch(-1).Wait().response;
  ASSERT_EQ(before.all(1).size(), 2U);
  EXPECT_EQ(before.all(1)[1].number(2), kConnected);

  const RawCall watch = Watch(static_cast<std::int64_t>(before.number(2)));
  RawCall poll = Poll(1);
  ASSERT_TRUE(AwaitPending(2));
  poll.Cancel();

  const RawMessage after = watch.Wait().response;
  EXPECT_GT(after.number(2), before.number(2));
  ASSERT_EQ(after.all(1).size(), 2U);
  const RawMessage dead = after.all(1)[1];
  EXPECT_EQ(IdIn(dead, 1), 1U);
  EXPECT_EQ(dead.number(2), kError);
  EXPECT_EQ(static_cast<Code>(dead.number(3)), Code::kUnavailable);
  EXPECT_THAT(dead.part(4).bytes, HasSubstr("rank 1"));
  EXPECT_EQ(IdIn(dead.part(5), 4), 1U);
  EXPECT_EQ(dead.number(6), incarnations_[1]);

  ASSERT_OK(FromTask("ShutdownTask", 0).Wait().status);
  EXPECT_EQ(Watch(-1).Wait().response.part(1).number(2), kDisconnected);
}

TEST_P(XlaDialectTest, CancellingABarrierEndsItsOpenRoundAndGivesTheCounter) {
  StartJob();
  const RawCall first = Barrier(0, "b", 0);
  ASSERT_OK(Barrier(1, "b", 0).Wait().status);
  ASSERT_OK(first.Wait().status);
  const RawCall second = Barrier(0, "b", 1);
  ASSERT_TRUE(AwaitPending(1));

  EXPECT_OK(CancelBarrier(1, "b", 1).Wait().status);

  EXPECT_THAT(second.Wait().status, StatusIs(Code::kCancelled, HasSubstr("rank 1")));
  EXPECT_EQ(second.Wait().payload("BarrierError").value_or(RawMessage{}).number(2), 1U);
  EXPECT_THAT(CancelBarrier(1, "b", 1).Wait().status, StatusIs(Code::kFailedPrecondition, _));
}

TEST_P(XlaDialectTest, ADroppedPollFailsTheJobAtOnce) {
  StartJob();
  const RawCall survivor = Poll(0);
  RawCall victim = Poll(1);
  ASSERT_TRUE(AwaitPending(2));
  victim.Cancel();
  EXPECT_THAT(survivor.Wait().status, StatusIs(Code::kUnavailable, HasSubstr("rank 1")));
}

TEST_P(XlaDialectTest, TheEndOfAnOldPollDoesNotFailTheSuccessor) {
  options_.store_service.store.recoverable = true;
  StartJob();
  // Which of the two the server sees first is left to chance.
  for (int restart = 0; restart < 50; ++restart) {
    RawCall old_poll = Poll(1);
    ASSERT_TRUE(AwaitPending(1));
    ++incarnations_[1];
    const RawCall successor = Register(1);
    if (restart % 2 == 0) successor.Wait();
    old_poll.Cancel();
    ASSERT_OK(successor.Wait().status);
    ASSERT_EQ(Watch(-1).Wait().response.all(1).at(1).number(2), kConnected);
  }
}

TEST_P(XlaDialectTest, AbandonedReadsAreFreedAndFailNobody) {
  StartJob();
  std::list<std::unique_ptr<RawCall>> reads;
  // More than the 100 streams at which HTTP/2 servers often stop.
  for (int i = 0; i < 150; ++i) reads.emplace_back(new RawCall(WithKey("GetKeyValue", "never")));
  ASSERT_TRUE(AwaitPending(150));
  reads.clear();
  EXPECT_TRUE(AwaitPending(0));
  EXPECT_EQ(summary().connected, 2);
}

TEST_P(XlaDialectTest, ReadsAndSumsEchoTheKeyAsItWasSent) {
  StartJob();
  const std::string key = "//n\xff/";
  const std::string request = legacy_ ? BytesField(1, key) + IntField(2, -7)
                                      : Sender(0) + BytesField(2, key) + IntField(3, -7);
  EXPECT_EQ(Send("IncrementKeyValue", request).Wait().response.part(1).bytes, EntryOf(key, "-7"));
  EXPECT_EQ(WithKey("GetKeyValue", key).Wait().response.part(1).bytes, EntryOf(key, "-7"));
}

TEST_P(XlaDialectTest, AnErrorAboutAHugeNameKeepsItsCode) {
  StartJob();
  const std::string name(60'000, '\xff');
  EXPECT_THAT(WithKey("TryGetKeyValue", name).Wait().status, StatusIs(Code::kNotFound, _));
  const RawResult late = Barrier(0, name, 0, /*timeout_ms=*/0).Wait();
  EXPECT_THAT(late.status, StatusIs(Code::kDeadlineExceeded, HasSubstr("rank 1")));
  EXPECT_TRUE(late.payload("BarrierError"));
  EXPECT_THAT(WithKey("GetKeyValue", std::string(17 << 20, 'k')).Wait().status,
              StatusIs(Code::kResourceExhausted, HasSubstr("16 MiB")));
}

TEST_P(XlaDialectTest, SharesTheJobWithANativeClient) {
  Serve();
  ASSERT_OK_AND_ASSIGN(CoordinationClient native,
                       CoordinationClient::Create({.address = host_->address().ToString(),
                                                   .node_id = 1,
                                                   .shutdown_on_destruction = false}));
  const RawCall registration = Register(0);
  ASSERT_OK(native.Connect());
  ASSERT_OK(registration.Wait().status);

  const RawCall read = WithKey("GetKeyValue", "from/native");
  ASSERT_OK(native.store().Set("from/native", "one"));
  EXPECT_EQ(read.Wait().response.part(1).part(2).bytes, "one");
  ASSERT_OK(Insert("from/xla", "two").Wait().status);
  EXPECT_EQ(native.store().Get("from/xla", kWaitTimeout).value_or(""), "two");

  const RawCall barrier = Barrier(0, "both", 0);
  EXPECT_OK(native.Barrier("both", kWaitTimeout));
  EXPECT_OK(barrier.Wait().status);
}

TEST_F(XlaTest, ATaskThatReportsAnErrorFailsTheJob) {
  StartJob();
  const RawCall survivor = Poll(0);
  const std::string report = Sender(1) + IntField(2, 1) + IntField(3, 13) + BytesField(4, "NaN\n");
  EXPECT_OK(Send("ReportErrorToService", report).Wait().status);
  EXPECT_THAT(survivor.Wait().status,
              StatusIs(Code::kUnavailable, HasSubstr("rank 1 gave up: INTERNAL: NaN\\x0")));
}

TEST_F(XlaTest, APausedTaskHasItsWholeHeartbeatTimeout) {
  options_.store_service.store.ranks = 1;
  options_.store_service.xla_heartbeat_timeout = absl::Seconds(3);
  Serve();
  Forwarder forwarder(host_->address().port);
  channel_ = ChannelTo("ipv4:" + forwarder.address());
  ASSERT_OK(Register(0).Wait().status);
  const RawCall poll = Poll(0);
  ASSERT_TRUE(Eventually([&] { return summary().pending_calls == 1 || !summary().failure.ok(); }));

  forwarder.Freeze();

  ASSERT_TRUE(Eventually([&] { return !summary().failure.ok(); }));
  EXPECT_THAT(summary().failure, StatusIs(Code::kUnavailable, HasSubstr("no heartbeat for 3")));
}

TEST_F(XlaTest, AClientOfAnEarlierRunIsToldSo) {
  StartJob();
  const std::uint64_t actual = std::exchange(service_, service_ ^ 2U);
  const RawResult result = Insert("key", "value").Wait();
  EXPECT_THAT(result.status, StatusIs(Code::kInternal, HasSubstr("another run")));
  EXPECT_EQ(result.payload("ServiceMismatchError").value_or(RawMessage{}).number(1), actual);
  EXPECT_EQ(summary().keys, 0U);
}

TEST_F(XlaTest, LayoutsBetweenTheDialectsAreRefusedForGood) {
  StartJob();
  const std::vector<std::pair<std::string, std::string>> calls = {
      // The older messages under the newer paths.
      {"RegisterTask", FixedField(3, 7) + BytesField(5, LegacyTask(1))},
      {"PollForError", BytesField(1, LegacyTask(1))},
      {"InsertKeyValue", BytesField(1, EntryOf("key", "value"))},
      {"GetKeyValue", BytesField(1, "key")},
      // Numbers for tasks, but no incarnations.
      {"PollForError", ""},
      {"PollForError", IntField(1, 1)},
      {"Heartbeat", FixedField(3, 101) + IntField(4, 1)},
  };
  for (const auto& [method, request] : calls) {
    const RawResult result = Send(method, request).Wait();
    EXPECT_THAT(result.status, StatusIs(Code::kFailedPrecondition, HasSubstr("layout"))) << method;
    EXPECT_TRUE(result.payload("CoordinationServiceError")) << method;
  }
  EXPECT_EQ(summary().connected, 2);
  EXPECT_EQ(summary().keys, 0U);
}

TEST_F(XlaTest, AFieldThatALaterReleaseAddsIsPassedOver) {
  StartJob();
  const std::string request = Sender(0) + BytesField(2, EntryOf("k", "v")) + BytesField(9, "new");
  EXPECT_OK(Send("InsertKeyValue", request).Wait().status);
  EXPECT_EQ(summary().keys, 1U);
}

TEST_F(XlaTest, RubbishIsRefusedAndHarmsNobody) {
  StartJob();
  for (const xla::Method& method : xla::Methods()) {
    for (const char* rubbish : {"\xff\xff\xff", "\x0a\xff\xff\xff\xff\x07", "GET / HTTP/1.1"}) {
      EXPECT_THAT(RawCall(channel_, method.path, rubbish).Wait().status,
                  StatusIs(Code::kFailedPrecondition, HasSubstr("layout")))
          << method.path;
    }
  }
  EXPECT_EQ(summary().connected, 2);
}

TEST_F(XlaTest, OtherMethodsAreUnimplemented) {
  legacy_ = true;
  Serve();
  EXPECT_THAT(Send("WaitForAllTasks", "").Wait().status, StatusIs(Code::kUnimplemented, _));
}

TEST_F(XlaTest, AClientThatAsksForRecoveryIsToldHowToGetIt) {
  legacy_ = true;
  Serve();
  const std::string request = FixedField(3, 7) + BytesField(5, LegacyTask(0) + IntField(3, 1));
  EXPECT_THAT(Send("RegisterTask", request).Wait().status,
              StatusIs(Code::kFailedPrecondition, HasSubstr("--recoverable")));
}

TEST_F(XlaTest, WithATokenOnlyAllowedRangesAreAdmitted) {
  options_.server.token = "secret";
  for (const std::string address : {"127.0.0.1", "::1"}) {
    options_.server.bind.host = address;
    if (!ListenTcp(options_.server.bind).ok()) continue;  // This host has no IPv6.
    options_.server.allow = {*Cidr::Parse("192.0.2.0/24")};
    Serve();
    const RawResult refused = Register(0).Wait();
    EXPECT_THAT(refused.status, StatusIs(Code::kPermissionDenied, HasSubstr("--allow")));
    EXPECT_THAT(refused.status, StatusIs(Code::kPermissionDenied, HasSubstr(address)));
    EXPECT_TRUE(refused.payload("CoordinationServiceError"));
    EXPECT_THAT(Insert("key", std::string(8 << 20, 'v')).Wait().status,
                StatusIs(Code::kPermissionDenied, _));

    options_.server.allow.push_back(*Cidr::Parse(address));
    StartJob();
  }
  EXPECT_NE(host_, nullptr);
}

TEST_F(XlaTest, StoppingTheServerEndsOpenCallsAndBlamesNoTask) {
  StartJob();
  const RawCall poll = Poll(0);
  const RawCall read = WithKey("GetKeyValue", "never");
  ASSERT_TRUE(AwaitPending(2));
  const int before = troubles_;
  host_.reset();
  EXPECT_FALSE(poll.Wait().status.ok());
  EXPECT_FALSE(read.Wait().status.ok());
  EXPECT_EQ(troubles_, before);
}

}  // namespace
}  // namespace muster::test
