#include "rpc/grpc/service.h"

#include <future>
#include <memory>
#include <string>

#include <gmock/gmock.h>

#include "base/time.h"
#include "coordinator/server/port.h"
#include "net/socket.h"
#include "rpc/grpc/client_stream.h"
#include "support/status.h"

namespace muster::test {
namespace {

constexpr int kLastWords = 50;

// Answers the first message with many, and closes.
class BurstHandler final : public StreamHandler {
 public:
  BurstHandler(ServerCall& stream, std::promise<void>& closed) : stream_(stream), closed_(closed) {}

  bool OnMessage(const std::string& /*message*/) override {
    for (int i = 0; i < kLastWords; ++i) stream_.Send(absl::Cord("word"));
    stream_.Close(absl::OkStatus());
    closed_.set_value();
    return true;
  }

 private:
  ServerCall& stream_;
  std::promise<void>& closed_;
};

TEST(RpcServiceTest, AServerThatStopsDeliversWhatAClosedStreamStillHolds) {
  constexpr const char* kMethod = "/test.Service/Talk";
  std::promise<void> closed;
  ASSERT_OK_AND_ASSIGN(UniqueFd listener, ListenTcp({.host = "127.0.0.1"}));
  ASSERT_OK_AND_ASSIGN(const SocketAddress address, LocalAddress(listener.get()));
  const auto open = [&](ServerCall& stream) {
    return std::make_unique<BurstHandler>(stream, closed);
  };
  const auto service = std::make_shared<RpcService>();
  service->AddMethod({.path = kMethod, .open = open, .max_unsent_messages = kLastWords});
  ASSERT_OK_AND_ASSIGN(std::unique_ptr<Port> port,
                       Port::Open(std::move(listener), {.max_message_bytes = 16}, {{service}}));
  const auto stopping = std::async(std::launch::async, [&] {
    closed.get_future().wait_for(std::chrono::minutes(1));
    port.reset();
  });

  ClientStream stream(address, {.method = kMethod});
  const absl::Time deadline = MonotonicNow() + absl::Minutes(1);
  int words = 0;
  for (auto event = stream.Next(deadline);
       event != ClientStream::Event::kEnded && MonotonicNow() < deadline;
       event = stream.Next(deadline)) {
    if (event == ClientStream::Event::kOpened) stream.Send(absl::Cord("talk"));
    if (event == ClientStream::Event::kMessage) words += stream.TakeMessage() == "word" ? 1 : 0;
  }
  EXPECT_EQ(words, kLastWords);
}

}  // namespace
}  // namespace muster::test
