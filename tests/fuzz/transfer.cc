// Either end of a state's transfer, and the results that follow it to a learner.
#include "state/transfer/transfer.h"

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cstring>
#include <future>
#include <optional>
#include <thread>

#include <xxhash.h>

#include "base/status.h"
#include "fuzz/target.h"
#include "net/rendezvous.h"
#include "state/transfer/receive_buffers.h"
#include "state/transfer/step_log.h"

namespace muster::fuzz {
namespace {

// With kFetchSealed, the first piece is a layout and each later one is a block, to which the target
// adds lengths and checksums. The other kinds are the stream as it is.
enum Kind : std::uint8_t { kServe, kFetch, kFetchSealed, kFollow };
enum Option : std::uint8_t { kAnyLayout = 1 };

constexpr absl::string_view kLayout = "i64[1] \"count\"\nf32[2,3] \"weights \\\"1\\\"\"\n";

// A state in memory of its own, made as a healer with callbacks makes it.
class Holder {
 public:
  absl::StatusOr<const StateImage*> Allocate(const State& layout) {
    MUSTER_RETURN_IF_ERROR(StateImage::Create(layout, StateImage::Use::kDescribe).status());
    MUSTER_ASSIGN_OR_RETURN(State state, incoming_.Allocate(layout));
    MUSTER_ASSIGN_OR_RETURN(image_, StateImage::Create(std::move(state)));
    if (image_->bytes() > 1 << 20) return absl::FailedPreconditionError("it would be slow to hash");
    return &*image_;
  }

  const StateImage& Fill(absl::string_view layout, int byte) {
    RequireOk(Allocate(StateImage::ParseLayout(layout).value()).status());
    for (const std::span<std::byte> block : image_->blocks()) {
      std::memset(block.data(), byte, block.size());
    }
    return *image_;
  }

  const StateImage& image() const { return *image_; }

 private:
  ReceiveBuffers incoming_ = ReceiveBuffers({}, {});
  std::optional<StateImage> image_;
};

TransferOptions Options() { return {.timeout = absl::InfiniteDuration()}; }

// What has arrived can be served in turn.
void RequireRoundTrip(const StateImage& state, const TransferOptions& options) {
  SocketPair sockets;
  const std::array<TransferPeer, 1> healer = {{{1, Connection(std::move(sockets.near))}}};
  const std::array<TransferPeer, 1> source = {{{0, Connection(std::move(sockets.far))}}};
  auto served = std::async(std::launch::async, [&] { return ServeState(state, healer, options); });
  Holder copy;
  RequireOk(FetchState({.image = &copy.Fill(state.layout(), 0)}, source, options).status());
  RequireOk(served.get());
  Require(copy.image().Hash() == state.Hash(), "a state changed on its way");
}

std::string Sealed(const Input& input) {
  std::string stream = LittleEndian(input[0].body.size()) + input[0].body;
  for (const auto& [mark, index, block] : std::span(input).subspan(1)) {
    const std::string sum = LittleEndian(XXH3_64bits_withSeed(block.data(), block.size(), index));
    stream += LittleEndian(mark, 1).append(sum).append(mark == 0 ? "" : block);
  }
  return stream;
}

std::shared_ptr<MemoryBudget> Budget() { return std::make_shared<MemoryBudget>(64 << 20); }

// Whether any step was whole.
bool Follow(UniqueFd socket) {
  std::vector<TransferPeer> source;
  source.push_back({1, Connection(std::move(socket))});
  step_log::Reader log(std::move(source), Budget());
  log.Receive(Options());
  for (bool any = false;; any = true) {
    const absl::Status end = log.AwaitStep(absl::InfiniteFuture()).status();
    RequirePrintable(end);
    if (!end.ok()) return any;
    while (log.Take(0).ok()) continue;
    log.DropStep();
  }
}

std::string LogOfAStep() {
  using enum step_log::Entry::Kind;
  step_log::Writer log(0, 1, 1 << 20, Budget());
  log.Add({.attempt = {.step = 7, .members = 2, .active = 2}});
  log.Add({.kind = kResult, .bytes = 8}, std::array<std::byte, 8>());
  log.Add({.kind = kApplied});
  SocketPair sockets;
  const TransferPeer learner = {1, Connection(std::move(sockets.near))};
  std::jthread sender([&] { log.Send(learner, Options()); });
  pollfd sent = {.fd = sockets.far.get(), .events = POLLIN};
  poll(&sent, 1, -1);
  log.End(absl::CancelledError("it has left"));
  sender.join();
  return Drain(sockets.far.get());
}

bool Run(const Input& input) {
  const Piece& first = input[0];
  const int kind = first.kind % 4;
  SocketPair sockets;
  Send(sockets.far.get(), kind == kFetchSealed ? Sealed(input) : first.body);
  shutdown(sockets.far.get(), SHUT_WR);
  if (kind == kFollow) return Follow(std::move(sockets.near));

  const std::array<TransferPeer, 1> peer = {{{1, Connection(std::move(sockets.near))}}};
  Holder holder;
  Destination destination = {
      .make_room = [&](const State& layout, absl::string_view) { return holder.Allocate(layout); }};
  if (kind == kServe || (first.option & kAnyLayout) == 0) {
    destination.image = &holder.Fill(kLayout, 'a');
  }
  const absl::Status status = kind == kServe ? ServeState(holder.image(), peer, Options())
                                             : FetchState(destination, peer, Options()).status();
  RequirePrintable(status);
  Require(status.ok() || absl::IsFailedPrecondition(status) || Blamed(status) == 1,
          status.message());
  if (status.ok() && kind != kServe) RequireRoundTrip(holder.image(), Options());
  return status.ok();
}

// What a source sends to a healer that sends `heard`.
std::string Served(const StateImage& state, const std::string& heard) {
  SocketPair sockets;
  const std::array<TransferPeer, 1> peer = {{{1, Connection(std::move(sockets.near))}}};
  Send(sockets.far.get(), heard);
  RequireOk(ServeState(state, peer, Options()));
  return Drain(sockets.far.get());
}

std::vector<Input> Seeds() {
  Holder holder;
  const StateImage& state = holder.Fill(kLayout, 'b');
  const std::string stripe = LittleEndian(0, 4) + LittleEndian(1, 4);
  const std::string request = stripe + LittleEndian(state.PrefixHash(0).value()) + LittleEndian(0) +
                              LittleEndian(1, 2);  // The first block is wanted after all.
  std::vector<Input> seeds = {{{kServe, 0, request}}, {{kFollow, 0, LogOfAStep()}}};
  for (std::uint8_t option = 0; option < 2; ++option) {
    seeds.push_back({{kFetch, option, Served(state, request)}});
    seeds.push_back({{kFetchSealed, option, state.layout()},
                     {1, 0, std::string(Text(state.blocks()[0]))},
                     {1, 1, std::string(Text(state.blocks()[1]))}});
  }
  return seeds;
}

}  // namespace

Target TransferTarget() { return {"transfer", Seeds, Run}; }

}  // namespace muster::fuzz
