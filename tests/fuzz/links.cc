// What a rank that has passed the handshake can send: frames, control messages and close reasons,
// and whatever it writes into shared memory.
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cstring>
#include <future>

#include <absl/strings/str_cat.h>

#include "base/wait.h"
#include "collective/settings.h"
#include "collective/transport/control_channel.h"
#include "collective/transport/shm_link.h"
#include "fuzz/target.h"
#include "muster/communicator.h"
#include "muster/listener.h"

namespace muster::fuzz {
namespace {

enum Kind : std::uint8_t { kFrames, kControl, kSetup, kSharedMemory };

// A call of each kind that reads something from its peer's payload, and a few that do not.
absl::Status MakeCalls(Communicator& world) {
  std::array<float, 8> values = {1, -2, 3, 4, 5, 6, 7, 800};
  std::array<float, 8> others = {};
  const std::array<std::size_t, 2> halves = {4, 4};
  const int peer = 1 - world.rank();
  absl::Status status = world.AllgatherBytes(BytesOf("some bytes")).status();
  status.Update(world.Allreduce(values, ReduceOp::kMax));
  status.Update(world.Broadcast(values, 1));
  status.Update(world.Allreduce(values, {.quantized = true}));
  status.Update(world.AllToAll(values, halves, others, halves));
  status.Update(world.SendReceive(values, peer, others, peer));
  status.Update(world.Barrier());
  return status;
}

// A real rank of two, and the raw sockets of its peer.
class RawPeer {
 public:
  explicit RawPeer(int rank) {
    static std::array<std::array<Listener, 2>, 2> all = {{{Bind(), Bind()}, {Bind(), Bind()}}};
    std::array<Listener, 2>& listeners = all[rank];
    Communicator::Options options = {.rank = rank,
                                     .addresses = {listeners[0].address(), listeners[1].address()},
                                     .token = "token",
                                     .transport = Transport::kTcp,
                                     .connections = 1,
                                     .algorithm = Algorithm::kDirect};
    result_ = std::async(std::launch::async, [options, &own = listeners[rank]] {
      absl::StatusOr<Communicator> world = Communicator::Connect(&own, options);
      return world.ok() ? MakeCalls(*world) : world.status();
    });
    options.rank = 1 - rank;
    for (int connection = 0; connection < 2; ++connection) {
      Rendezvous plan = Settings::From(options)->PlanFor(connection);
      plan.peers = {{.rank = rank, .address = options.addresses[rank], .dial = rank == 0}};
      sockets_[connection] = std::move(ConnectPeers(listeners[1 - rank], plan).value()[0]);
      CloseAbruptly(sockets_[connection].fd());
    }
  }

  int control() const { return sockets_[0].fd(); }
  int data() const { return sockets_[1].fd(); }
  absl::Status Result() { return result_.get(); }

 private:
  static Listener Bind() { return Listener::Bind({}).value(); }

  std::array<Connection, 2> sockets_;
  std::future<absl::Status> result_;
};

// Later pieces of an even kind are frames, and the others go to the control channel.
bool Frames(const Input& input) {
  std::array<std::string, 2> streams;
  for (const Piece& piece : std::span(input).subspan(1)) streams[piece.kind % 2] += piece.body;
  RawPeer honest(0);
  Send(honest.data(), streams[0]);
  shutdown(honest.data(), SHUT_WR);
  Send(honest.control(), streams[1]);
  shutdown(honest.control(), SHUT_WR);
  const absl::Status status = honest.Result();
  RequirePrintable(status);
  Require(status.ok() || BlamedRank(status) || absl::IsFailedPrecondition(status),
          status.message());
  return status.ok();
}

// What a real rank 1 sends to a real rank 0.
Input RecordFrames() {
  std::array<RawPeer, 2> ranks = {RawPeer(0), RawPeer(1)};
  std::array<pollfd, 2> fds = {{{ranks[0].data(), POLLIN, 0}, {ranks[1].data(), POLLIN, 0}}};
  std::string sent;
  while (fds[0].fd >= 0 || fds[1].fd >= 0) {
    if (poll(fds.data(), fds.size(), -1) <= 0) continue;
    for (int rank = 0; rank < 2; ++rank) {
      if (fds[rank].revents == 0) continue;
      const std::string bytes = Drain(fds[rank].fd);
      if (bytes.empty()) fds[rank].fd = -1;
      Send(ranks[1 - rank].data(), bytes);
      if (rank == 1) sent += bytes;
    }
  }
  for (RawPeer& rank : ranks) RequireOk(rank.Result());
  return {{kFrames}, {0, 0, sent}, {1, 0, Drain(ranks[1].control())}};
}

std::string Describe(const std::optional<CloseReason>& close_reason) {
  if (!close_reason) return "";
  RequirePrintable({close_reason->code, close_reason->cause});
  Require(close_reason->blamed >= 0 && close_reason->blamed < kMaxRanks,
          "a close reason blames no rank");
  return absl::StrCat(close_reason->next_call, " ", close_reason->blamed, " ", close_reason->cause);
}

// All that the channel knows, and has answered, once the bytes have come `stride` at a time.
std::string Hear(absl::string_view bytes, std::size_t stride, bool& parted) {
  SocketPair sockets;
  ControlChannel channel(std::move(sockets.near));
  channel.Ping();
  std::string heard;
  for (std::size_t at = 0; at < bytes.size() && !channel.ended(); at += stride) {
    Send(sockets.far.get(), bytes.substr(at, stride));
    for (pollfd unread = {channel.fd(), POLLIN, 0}; !channel.ended() && poll(&unread, 1, 0) > 0;) {
      channel.Read({});
      heard += Drain(sockets.far.get());
    }
  }
  parted = channel.close_reason().has_value();
  if (const std::optional<PeerProgress>& peer_progress = channel.peer_progress()) {
    absl::StrAppend(&heard, peer_progress->call.ToString(), peer_progress->collectives,
                    peer_progress->sends);
  }
  return absl::StrCat(
      heard, channel.ended(), channel.TakeHeartbeat(), channel.asked(), channel.answered(),
      absl::FormatDuration(channel.TakeBlameRequest().value_or(absl::ZeroDuration())),
      Describe(channel.close_reason()));
}

bool Control(const Input& input) {
  const auto& [kind, option, bytes] = input[0];
  bool parted = false;
  Require(Hear(bytes, 64, parted) == Hear(bytes, 1 + option / 2, parted),
          "what a control channel hears depends on how the bytes are cut");
  return parted;
}

bool Setup(const Input& input) {
  SocketPair sockets;
  ControlChannel channel(std::move(sockets.near));
  Send(sockets.far.get(), input[0].body);
  while (!channel.ended() && IsReady({channel.fd(), POLLIN, 0})) channel.Read({});
  std::vector<std::byte> message(1 + input[0].option / 2 % 64);
  return !Describe(channel.close_reason()).empty() && channel.TakeSetup(message);
}

// Each later piece has one end send or receive, or overwrites the start of a slot or of an end.
bool SharedMemory(const Input& input) {
  constexpr std::size_t kHead = 128;
  const std::size_t bytes = ShmSegmentBytes();
  const UniqueFd file = CreateSegmentFile(bytes).value();
  const ControlChannel control{UniqueFd()};
  std::array<std::unique_ptr<Link>, 2> links;
  std::array<std::byte*, 2> memory = {};
  for (int end = 0; end < 2; ++end) {
    Segment segment = MapSegment(file, bytes).value();
    memory[end] = segment.get();
    links[end] = NewShmLink(std::move(segment), end == 0, control);
  }
  bool intact = true;
  for (const auto& [kind, option, body] : std::span(input).subspan(1)) {
    const int end = option % 2;
    if (kind % 3 == 0) {
      intact &= links[end]->Send({}, BytesOf(body)) == Io::kDone;
    } else if (kind % 3 == 1) {
      IncomingFrame frame = {.due = {{}, body.size()}, .bytes = body.size(), .lend = true};
      const bool came = links[end]->Receive(frame) == Io::kDone;
      Require(!came || (frame.payload >= memory[end] &&
                        frame.payload + kLinkCapacity / 2 <= memory[end] + bytes),
              "a payload lies outside the segment");
      intact &= came && Text({frame.payload, frame.bytes}) == body;
      if (came) links[end]->Release();
    } else {
      const std::size_t place = option / 2 % 6;
      const std::size_t offset = place * kHead + (place > 2 ? place - 2 : 0) * kLinkCapacity;
      body.copy(reinterpret_cast<char*>(memory[0]) + end * bytes / 2 + offset, kHead);
    }
  }
  return intact;
}

bool Run(const Input& input) {
  constexpr std::array kParsers = {Frames, Control, Setup, SharedMemory};
  return kParsers[input[0].kind % kParsers.size()](input);
}

std::vector<Input> Seeds() {
  const CloseReason close_reason = {3, absl::StatusCode::kUnavailable, 1, "rank 1 gave up"};
  SocketPair talk;
  ControlChannel control(std::move(talk.near));
  control.Wake();
  control.Ping();
  Send(talk.far.get(), "\1");
  control.Read({.call = {.number = 2, .operation = Operation::kAllreduce, .count = 8}});
  control.RequestBlame(absl::Seconds(1));
  control.Close(close_reason);
  const std::string said = Drain(talk.far.get());

  SocketPair connecting;
  const ControlChannel setup(std::move(connecting.near));
  setup.SendHeartbeat();
  setup.SendSetup(BytesOf("y"));
  setup.SendSetup(BytesOf("an offer"));
  setup.Close(close_reason);

  std::vector<Input> seeds = {RecordFrames(),
                              {{kControl, 1, said}},
                              {{kSetup, 1, Drain(connecting.far.get())}},
                              {{kSharedMemory, 1}}};
  seeds[0][2].body = said;
  for (std::uint8_t turn = 0; turn < 10; ++turn) {
    const std::string payload(turn * 8, 'x');
    seeds.back().push_back({0, turn, payload});
    seeds.back().push_back({1, static_cast<std::uint8_t>(turn + 1), payload});
  }
  seeds.back().push_back({2, 0, LittleEndian(0x32100002, 4)});
  return seeds;
}

}  // namespace

Target LinksTarget() { return {"links", Seeds, Run}; }

}  // namespace muster::fuzz
