// crowd HOST:PORT COUNT NAME: plays that many members, each on a connection of its own, which
// report steps for ever. Rank 7 has the name, and is three times as slow as the others.

#include <memory>
#include <string>
#include <vector>

#include <absl/strings/str_cat.h>
#include <absl/time/clock.h>

#include "base/posix.h"
#include "base/time.h"
#include "muster/v1/coordinator.pb.h"
#include "rpc/codec/methods.h"
#include "rpc/codec/quorum_codec.h"
#include "rpc/stream/client_stream.h"

namespace muster {
namespace {

void Send(ClientStream& stream, const MemberMessage& message) {
  stream.Send(absl::Cord(Encode(message).SerializeAsString()));
}

// False once the coordinator has gone.
bool Follow(ClientStream& stream, const RegisterRequest& registration, Version& version) {
  using Event = ClientStream::Event;
  for (Event event = stream.Next(MonotonicNow()); event != Event::kNone;
       event = stream.Next(MonotonicNow())) {
    if (event == Event::kEnded) return false;
    if (event == Event::kPartial) continue;
    if (event == Event::kOpened) {
      Send(stream, registration);
      Send(stream, Join{.number = 1, .version = Version{.origin = 1}, .total_steps = 1'000'000});
    } else if (v1::CoordinatorMessage wire;
               wire.ParseFromString(stream.TakeMessage()) && wire.has_announcement()) {
      version.quorum = QuorumId{wire.announcement().header().id()};
      version.origin = wire.announcement().header().origin();
    }
  }
  return true;
}

void Play(const std::string& address, int count, const std::string& name) {
  RaiseOpenFileLimit();
  const SocketAddress coordinator = Resolve(HostPort::Parse(address).value()).value().front();
  const std::string token = FindToken().value().secret;
  std::vector<std::unique_ptr<ClientStream>> streams(count);
  for (auto& stream : streams) {
    stream = std::make_unique<ClientStream>(coordinator,
                                            ClientStream::Options{kParticipateMethod, {token}});
  }
  for (Version version;; absl::SleepFor(absl::Milliseconds(500))) {
    ++version.step;
    for (int rank = 0; rank < count; ++rank) {
      const RegisterRequest registration = {.replica = ReplicaId{rank},
                                            .incarnation = Incarnation{1},
                                            .world_size = count,
                                            .name = rank == 7 ? name : "",
                                            .host = absl::StrCat("gpu-", rank / 8)};
      if (!Follow(*streams[rank], registration, version)) return;
      if (version.quorum == QuorumId{}) continue;
      Send(*streams[rank],
           Heartbeat{.version = version, .own_time = absl::Milliseconds(rank == 7 ? 300 : 100)});
    }
  }
}

}  // namespace
}  // namespace muster

int main(int argc, char** argv) {
  if (argc != 4) return 2;
  muster::Play(argv[1], std::stoi(argv[2]), argv[3]);
}
