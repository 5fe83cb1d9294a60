#include <sys/socket.h>

#include <array>
#include <cstdint>
#include <future>
#include <numeric>
#include <string>
#include <vector>

#include "net/rendezvous.h"
#include "state/state_image.h"
#include "state/transfer.h"
#include "support/status.h"

namespace muster {
namespace {

using absl::StatusCode;
using test::StatusIs;
using testing::AllOf;
using testing::HasSubstr;

constexpr TransferOptions kPatient = {.timeout = absl::Minutes(10)};

struct Model {
  explicit Model(float first, std::size_t size = StateImage::kBlockBytes + 3) : weights(size) {
    std::iota(weights.begin(), weights.end(), first);
    counter[0] = static_cast<std::int64_t>(first);
  }
  StateImage Image() {
    return StateImage::Create({{"weights", weights}, {"none", empty}, {"counter", counter}})
        .value();
  }
  bool operator==(const Model&) const = default;

  std::vector<float> weights;
  std::vector<double> empty;
  std::array<std::int64_t, 1> counter = {};
};

// Adds one end of a new connection to each list.
void Connect(int source, std::vector<TransferPeer>& sources, std::vector<TransferPeer>& healers) {
  std::array<int, 2> fds = {};
  ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds.data()), 0);
  sources.push_back({source, UniqueFd(fds[0])});
  healers.push_back({9, UniqueFd(fds[1])});
}

std::future<absl::Status> ServeInBackground(Model& model, std::vector<TransferPeer> healers) {
  return std::async(std::launch::async, [&model, healers = std::move(healers)] {
    return ServeState(model.Image(), healers, kPatient);
  });
}

absl::Status Fetch(const StateImage& state, std::span<const TransferPeer> sources,
                   const TransferOptions& options) {
  return FetchState({.image = &state}, sources, options).status();
}

// What a healer of a small state makes of `bytes` from rank 3, followed by the end of the stream.
absl::Status FetchFrom(const std::string& bytes) {
  std::vector<TransferPeer> sources;
  std::vector<TransferPeer> healers;
  Connect(3, sources, healers);
  send(healers[0].socket.get(), bytes.data(), bytes.size(), 0);
  shutdown(healers[0].socket.get(), SHUT_WR);
  Model healer(0, 10);
  return Fetch(healer.Image(), sources, kPatient);
}

// What a source of a small state answers to `request`.
absl::StatusOr<std::string> AnswerTo(const std::string& request) {
  std::vector<TransferPeer> sources;
  std::vector<TransferPeer> healers;
  Connect(3, sources, healers);
  send(sources[0].socket.get(), request.data(), request.size(), 0);
  Model source(1, 10);
  MUSTER_RETURN_IF_ERROR(ServeState(source.Image(), healers, kPatient));
  std::string answer(1000, '\0');
  answer.resize(recv(sources[0].socket.get(), answer.data(), answer.size(), 0));
  return answer;
}

std::string WholeStateRequest() { return {"\1\0\0\0\0\1\0\0\0", 9}; }

TEST(StateImageTest, RefusesABadBufferByName) {
  std::vector<float> values(6);
  const auto refused = [](const char* text) {
    return StatusIs(StatusCode::kInvalidArgument, HasSubstr(text));
  };
  EXPECT_THAT(StateImage::Create({{"", values}}), refused("has no name"));
  EXPECT_THAT(StateImage::Create({{"w", values}, {"w", {}}}), refused("\"w\" is given twice"));
  EXPECT_THAT(StateImage::Create({{"w", values, {2, 2}}}), refused("\"w\" has 6 elements"));
  EXPECT_THAT(StateImage::Create({{"w", values, {-2, -3}}}), refused("\"w\" has 6 elements"));
  EXPECT_THAT(StateImage::Create({{"w", {nullptr, 1, DataType::kInt64}}}), refused("is null"));
  EXPECT_THAT(StateImage::Create({{"w", values}, {"tail", std::span(values).last(1)}}),
              refused("\"tail\" shares memory with \"w\""));
}

TEST(StateImageTest, TheHashSeesEveryByteAndIgnoresTheOrderOfBuffers) {
  Model model(1);
  const std::uint64_t before = model.Image().Hash();
  EXPECT_EQ(StateImage::Create(
                {{"counter", model.counter}, {"weights", model.weights}, {"none", model.empty}})
                ->Hash(),
            before);
  model.weights.back() += 1;
  EXPECT_NE(model.Image().Hash(), before);
}

TEST(TransferTest, StripesFromAnyNumberOfSourcesMakeTheWholeState) {
  for (const int count : {1, 2, 3, 8}) {
    Model source(1);
    Model healer(-7);
    std::vector<TransferPeer> sources;
    std::vector<std::future<absl::Status>> serving;
    for (int rank = 0; rank < count; ++rank) {
      std::vector<TransferPeer> healers;
      Connect(rank, sources, healers);
      serving.push_back(ServeInBackground(source, std::move(healers)));
    }
    EXPECT_OK(Fetch(healer.Image(), sources, kPatient));
    for (auto& result : serving) EXPECT_OK(result.get());
    EXPECT_TRUE(healer == source);
  }
}

TEST(TransferTest, ShowsTheFirstBufferThatDiffers) {
  Model source(1, 12);
  Model healer(0, 10);
  std::vector<TransferPeer> sources;
  std::vector<TransferPeer> healers;
  Connect(3, sources, healers);
  const auto serving = ServeInBackground(source, std::move(healers));
  EXPECT_THAT(Fetch(healer.Image(), sources, kPatient),
              StatusIs(StatusCode::kFailedPrecondition,
                       HasSubstr("\"weights\" f32[10] where rank 3 has \"weights\" f32[12]")));
}

TEST(TransferTest, NoDamagedOrShortStreamPasses) {
  ASSERT_OK_AND_ASSIGN(const std::string good, AnswerTo(WholeStateRequest()));
  ASSERT_OK(FetchFrom(good));
  for (std::size_t i = 0; i < good.size(); ++i) {
    std::string damaged = good;
    damaged[i] = static_cast<char>(~damaged[i]);
    EXPECT_FALSE(FetchFrom(damaged).ok()) << "byte " << i;
    EXPECT_EQ(Blamed(FetchFrom(good.substr(0, i))), 3) << "length " << i;
  }
}

TEST(TransferTest, ASourceRefusesARequestForNoStripe) {
  EXPECT_THAT(AnswerTo({"\1\0\0\0\0\0\0\0\0", 9}),
              StatusIs(StatusCode::kDataLoss, HasSubstr("rank 9")));
}

TEST(TransferTest, ASilentSourceIsNamedAndACancellationEndsTheWait) {
  Model healer(0);
  std::vector<TransferPeer> sources;
  std::vector<TransferPeer> healers;
  Connect(3, sources, healers);
  EXPECT_THAT(
      Fetch(healer.Image(), sources, {.timeout = absl::Milliseconds(20)}),
      StatusIs(StatusCode::kDeadlineExceeded, AllOf(HasSubstr("rank 3"), HasSubstr("20ms"))));

  ASSERT_OK_AND_ASSIGN(const auto cancellation, Cancellation::Create());
  cancellation->Cancel(absl::CancelledError("enough"));
  EXPECT_THAT(Fetch(healer.Image(), sources, {absl::Minutes(10), cancellation.get()}),
              StatusIs(StatusCode::kCancelled, "enough"));
}

}  // namespace
}  // namespace muster
