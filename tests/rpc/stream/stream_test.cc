#include <atomic>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include <gmock/gmock.h>

#include "base/time.h"
#include "coordinator/server/port.h"
#include "net/certificates.h"
#include "net/socket.h"
#include "rpc/stream/client_stream.h"
#include "rpc/stream/stream_server.h"
#include "support/status.h"
#include "support/strangers.h"
#include "support/wait.h"

namespace muster::test {
namespace {

using absl::StatusCode;
using testing::HasSubstr;
using Event = ClientStream::Event;
using Reaction = std::function<void(ServerStream&, const std::string& message)>;

constexpr const char* kMethod = "talk";
constexpr const char* kToken = "the token";
constexpr std::size_t kMost = std::size_t{64} << 20U;

// A port with one method, which reacts to each message.
class Server {
 public:
  explicit Server(Reaction react, std::size_t max_unsent = 1024) : react_(std::move(react)) {
    UniqueFd listener = ListenTcp({.host = "127.0.0.1"}).value();
    address_ = LocalAddress(listener.get()).value();
    const StreamMethod method = {
        .name = kMethod,
        .open = [this](ServerStream& stream) { return std::make_unique<Handler>(*this, stream); },
        .max_message_bytes = kMost,
        .max_unsent_messages = max_unsent};
    port_ = Port::Open(std::move(listener), {.tls = ServerTls{IdentityOf(kToken)}},
                       {.rpc = {std::make_shared<RpcService>()}, .streams = {{{method}}}})
                .value();
  }

  const SocketAddress& address() const { return *address_; }
  int ended() const { return ended_; }
  void Stop() { port_.reset(); }

 private:
  struct Handler final : StreamHandler {
    Handler(Server& owner, ServerStream& own) : server(owner), stream(own) {}
    ~Handler() override { ++server.ended_; }

    bool OnMessage(std::string message) override {
      server.react_(stream, message);
      return true;
    }

    Server& server;
    ServerStream& stream;
  };

  const Reaction react_;
  std::optional<SocketAddress> address_;
  std::atomic<int> ended_ = 0;
  std::unique_ptr<Port> port_;
};

void Echo(ServerStream& stream, const std::string& message) { stream.Send(absl::Cord(message)); }

Event NextWhole(ClientStream& stream) {
  const absl::Time deadline = MonotonicNow() + absl::Minutes(5);
  Event event = stream.Next(deadline);
  while (event == Event::kPartial) event = stream.Next(deadline);
  return event;
}

// Sends all at once, hangs up, and gives what comes back.
std::vector<std::string> Converse(ClientStream& stream, const std::vector<std::string>& messages) {
  EXPECT_EQ(NextWhole(stream), Event::kOpened);
  for (const std::string& message : messages) stream.Send(absl::Cord(message));
  stream.CloseGently();
  std::vector<std::string> answers;
  while (NextWhole(stream) == Event::kMessage) answers.push_back(stream.TakeMessage());
  return answers;
}

TEST(StreamTest, MessagesOfEverySizeArriveWholeAndInOrder) {
  std::mt19937 random(1);
  std::vector<std::string> messages;
  for (const int edge : {1, 1024, 4096, 16384 - 9, 16384, 256 << 10, 1 << 20, 4 << 20}) {
    for (const int size : {edge - 1, edge, edge + 1}) {
      std::string& message = messages.emplace_back(size, 'x');
      for (int i = 0; i < size; i += 1 + (i / 100)) message[i] = static_cast<char>(random());
    }
  }
  messages.insert(messages.end(), 500, "one of many in a read");
  const Server server(Echo);
  for (const char* token : {"", kToken}) {  // With a token, it speaks TLS.
    for (const bool compression : {false, true}) {
      ClientStream stream(server.address(), {kMethod, {token}, compression});
      EXPECT_TRUE(Converse(stream, messages) == messages) << token << compression;
    }
  }
}

TEST(StreamTest, AClientThatIsStillSendingLearnsWhyItIsRefused) {
  const Server server(Echo);
  for (const auto& [method, code, why] :
       {std::tuple(kMethod, StatusCode::kResourceExhausted, "64 MiB"),
        {"other", StatusCode::kUnimplemented, "\"other\""}}) {
    ClientStream stream(server.address(), {method});
    EXPECT_THAT(Converse(stream, {std::string(kMost + 1, 'x')}), testing::IsEmpty());
    EXPECT_THAT(stream.status(), StatusIs(code, HasSubstr(why)));
  }
}

TEST(StreamTest, AClientThatReadsNothingIsCutOffWhileOthersAreServed) {
  const absl::Cord large(std::string(1 << 20, 'x'));
  const Server server([&](ServerStream& stream, const std::string&) { stream.Send(large); },
                      /*max_unsent=*/4);
  ClientStream deaf(server.address(), {kMethod});
  ASSERT_EQ(NextWhole(deaf), Event::kOpened);
  for (int i = 0; i < 100; ++i) deaf.Send({});
  EXPECT_TRUE(Eventually([&] { return server.ended() == 1; }));

  ClientStream other(server.address(), {kMethod});
  EXPECT_EQ(Converse(other, {""}).size(), 1);
}

TEST(StreamTest, OtherThreadsMaySendAndCancelWhileOneWaits) {
  const Server server(Echo);
  ClientStream stream(server.address(), {kMethod});
  ASSERT_EQ(NextWhole(stream), Event::kOpened);
  const auto wait = [&] { return std::async(std::launch::async, NextWhole, std::ref(stream)); };

  std::future<Event> event = wait();
  stream.Send(absl::Cord(std::string(kMost, 'x')));  // More than the socket takes at once.
  EXPECT_EQ(event.get(), Event::kMessage);
  EXPECT_EQ(stream.TakeMessage().size(), kMost);

  event = wait();
  stream.Cancel();
  EXPECT_EQ(event.get(), Event::kEnded);
  EXPECT_TRUE(Eventually([&] { return server.ended() == 1; }));
}

TEST(StreamTest, AClientThatIsSlowToSpeakIsServedAfterHundredsOfSilentOnes) {
  const Server server(Echo);
  ClientStream slow(server.address(), {kMethod});
  std::vector<UniqueFd> silent(400);
  for (UniqueFd& socket : silent) socket = DialLoopback(server.address().host_port().port);
  ClientStream later(server.address(), {kMethod});
  EXPECT_THAT(Converse(later, {"a"}), testing::ElementsAre("a"));
  EXPECT_THAT(Converse(slow, {"b"}), testing::ElementsAre("b"));
}

TEST(StreamTest, AServerThatStopsDeliversWhatAClosedStreamStillHolds) {
  constexpr int kLastWords = 50;
  const absl::Cord word(std::string(200'000, 'x'));
  std::promise<void> closed;
  Server server([&](ServerStream& stream, const std::string& /*message*/) {
    for (int i = 0; i < kLastWords; ++i) stream.Send(word);
    stream.Close(absl::OkStatus());
    closed.set_value();
  });
  const auto stopping = std::async(std::launch::async, [&] {
    closed.get_future().wait_for(std::chrono::minutes(1));
    server.Stop();
  });
  ClientStream stream(server.address(), {kMethod});
  EXPECT_EQ(Converse(stream, {"talk"}).size(), kLastWords);
}

TEST(StreamTest, AServerOfAnotherProtocolIsNotTakenForAnOutage) {
  UniqueFd listener = ListenTcp({.host = "127.0.0.1"}).value();
  const SocketAddress address = LocalAddress(listener.get()).value();
  ASSERT_OK_AND_ASSIGN(const auto port,
                       Port::Open(std::move(listener), {},
                                  {{std::make_shared<RpcService>()},
                                   [](const HttpRequest&) { return HttpResponse(); }}));
  for (const char* token : {"", kToken}) {
    ClientStream stream(address, {kMethod, {token}});
    while (NextWhole(stream) == Event::kOpened) {
    }
    EXPECT_THAT(stream.status(),
                StatusIs(StatusCode::kUnimplemented, HasSubstr("not a Muster coordinator")));
  }
}

}  // namespace
}  // namespace muster::test
