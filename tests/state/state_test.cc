#include <sys/socket.h>

#include <array>
#include <cstdint>
#include <future>
#include <numeric>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include <absl/time/clock.h>

#include "net/rendezvous.h"
#include "state/state_image.h"
#include "state/transfer/transfer.h"
#include "support/status.h"

namespace muster {
namespace {

using absl::StatusCode;
using test::StatusIs;
using testing::AllOf;
using testing::HasSubstr;

TransferOptions WithLongTimeouts() { return {.timeout = absl::Minutes(10)}; }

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
  sources.push_back({source, Connection(UniqueFd(fds[0]))});
  healers.push_back({9, Connection(UniqueFd(fds[1]))});
}

std::future<absl::Status> ServeInBackground(Model& model, std::vector<TransferPeer> healers) {
  return std::async(std::launch::async, [&model, healers = std::move(healers)] {
    return ServeState(model.Image(), healers, WithLongTimeouts());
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
  send(healers[0].connection.fd(), bytes.data(), bytes.size(), 0);
  shutdown(healers[0].connection.fd(), SHUT_WR);
  Model healer(0, 10);
  return Fetch(healer.Image(), sources, WithLongTimeouts());
}

// What a source of a small state answers to `request`.
absl::StatusOr<std::string> AnswerTo(const std::string& request) {
  std::vector<TransferPeer> sources;
  std::vector<TransferPeer> healers;
  Connect(3, sources, healers);
  send(sources[0].connection.fd(), request.data(), request.size(), 0);
  Model source(1, 10);
  MUSTER_RETURN_IF_ERROR(ServeState(source.Image(), healers, WithLongTimeouts()));
  std::string answer(1000, '\0');
  answer.resize(recv(sources[0].connection.fd(), answer.data(), answer.size(), 0));
  return answer;
}

std::string WholeStateRequest() { return {"\0\0\0\0\1\0\0\0", 8}; }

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

TEST(StateImageTest, ALayoutReadsBackWhateverTheNames) {
  std::vector<float> values(6);
  for (const std::string name : {"w", "a \"b\" [1]", "line\nbreak", "\xff", "poids \u00e9"}) {
    ASSERT_OK_AND_ASSIGN(const StateImage image, StateImage::Create({{name, values, {2, 3}}}));
    ASSERT_OK_AND_ASSIGN(const State read, StateImage::ParseLayout(image.layout()));
    ASSERT_EQ(read.size(), 1);
    EXPECT_EQ(read[0].name, name);
    EXPECT_THAT(read[0].shape, testing::ElementsAre(2, 3));
  }
}

TEST(StateImageTest, TheHashSeesEveryByteAndIgnoresTheOrderOfBuffers) {
  Model model(1);
  const std::uint64_t before = model.Image().Hash().value();
  EXPECT_EQ(StateImage::Create(
                {{"counter", model.counter}, {"weights", model.weights}, {"none", model.empty}})
                ->Hash()
                .value(),
            before);
  model.weights.back() += 1;
  EXPECT_NE(model.Image().Hash().value(), before);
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
    EXPECT_OK(Fetch(healer.Image(), sources, WithLongTimeouts()));
    for (auto& result : serving) EXPECT_OK(result.get());
    EXPECT_TRUE(healer == source);
  }
}

// Returns the bytes that did not travel.
std::uint64_t Heal(Model& healer, Model& source, int stripes, const TransferOptions& options) {
  std::vector<TransferPeer> sources;
  std::vector<std::future<absl::Status>> serving;
  for (int rank = 0; rank < stripes; ++rank) {
    std::vector<TransferPeer> healers;
    Connect(rank, sources, healers);
    serving.push_back(ServeInBackground(source, std::move(healers)));
  }
  const StateImage image = healer.Image();
  const absl::StatusOr<std::uint64_t> skipped = FetchState({.image = &image}, sources, options);
  EXPECT_OK(skipped);
  sources.clear();
  for (auto& result : serving) EXPECT_OK(result.get());
  EXPECT_TRUE(healer == source);
  return skipped.value_or(0);
}

constexpr std::size_t kBlockFloats = StateImage::kBlockBytes / sizeof(float);

TEST(TransferTest, JustTheBlocksThatDifferTravelWhereverTheyDiffer) {
  std::mt19937 random(1);  // NOLINT(*-random-generator-seed, cert-msc*)
  for (int trial = 0; trial < 40; ++trial) {
    const std::size_t blocks = random() % 9;
    Model source(1, blocks * kBlockFloats);
    Model healer = source;
    std::uint64_t matching = sizeof source.counter;
    for (std::size_t block = 0; block < blocks; ++block) {
      const auto kind = random() % 3;
      // The prefix hash sees a change at a block's start, and only the checksum one at its end.
      if (kind > 0) healer.weights[block * kBlockFloats + (kind - 1) * (kBlockFloats - 1)] = -1;
      matching += kind == 0 ? StateImage::kBlockBytes : 0;
    }
    EXPECT_EQ(Heal(healer, source, 1 + trial % 12, WithLongTimeouts()), matching);
  }
}

TEST(TransferTest, WhatCameFromASourceThatDiedDoesNotComeAgain) {
  Model source(1, 64 * kBlockFloats);
  Model healer(-1e6F, source.weights.size());
  const StateImage image = healer.Image();
  std::vector<TransferPeer> sources;
  std::vector<TransferPeer> healers;
  Connect(3, sources, healers);
  const int dying = healers[0].connection.fd();
  const auto serving = ServeInBackground(source, std::move(healers));
  std::uint64_t had = 0;
  TransferOptions options = WithLongTimeouts();
  options.progress_interval = absl::ZeroDuration();
  options.progress = [&](std::uint64_t done, std::uint64_t total) {
    EXPECT_EQ(total, image.bytes());
    if (done > total / 2 && had <= total / 2) shutdown(dying, SHUT_RDWR);
    EXPECT_GE(done, std::exchange(had, done));
  };
  EXPECT_EQ(Blamed(Fetch(image, sources, options)), 3);

  EXPECT_GE(Heal(healer, source, 2, WithLongTimeouts()), had);
  EXPECT_GT(had, image.bytes() / 2);
}

TEST(TransferTest, ALongTransferReportsProgressAndOutlastsItsTimeoutWhileBytesFlow) {
  Model source(1, 64 * kBlockFloats);
  Model healer(-1e6F, source.weights.size());
  TransferOptions options = {.timeout = absl::Seconds(2),
                             .progress_interval = absl::ZeroDuration()};
  int reports = 0;
  options.progress = [&](std::uint64_t /*done*/, std::uint64_t /*total*/) {
    if (++reports <= 10) absl::SleepFor(options.timeout / 8);  // The slowness is under test.
  };
  Heal(healer, source, 1, options);
  EXPECT_GT(reports, 10);
}

TEST(TransferTest, ShowsTheFirstBufferThatDiffers) {
  Model source(1, 12);
  Model healer(0, 10);
  std::vector<TransferPeer> sources;
  std::vector<TransferPeer> healers;
  Connect(3, sources, healers);
  auto serving = ServeInBackground(source, std::move(healers));
  EXPECT_THAT(Fetch(healer.Image(), sources, WithLongTimeouts()),
              StatusIs(StatusCode::kFailedPrecondition,
                       HasSubstr("f32[10] \"weights\" where rank 3 has f32[12] \"weights\"")));
  sources.clear();
  EXPECT_THAT(serving.get(), StatusIs(StatusCode::kUnavailable, HasSubstr("rank 9")));
}

TEST(TransferTest, NoDamagedOrShortStreamPasses) {
  // It has two prefix hashes that match nothing, and then wants nothing more.
  const std::string request = WholeStateRequest() + std::string(18, '\0');
  ASSERT_OK_AND_ASSIGN(const std::string good, AnswerTo(request));
  ASSERT_OK(FetchFrom(good));
  for (std::size_t i = 0; i < good.size(); ++i) {
    std::string damaged = good;
    damaged[i] = static_cast<char>(~damaged[i]);
    EXPECT_FALSE(FetchFrom(damaged).ok()) << "byte " << i;
    EXPECT_EQ(Blamed(FetchFrom(good.substr(0, i))), 3) << "length " << i;
  }
}

TEST(TransferTest, ASourceRefusesARequestForNoStripe) {
  EXPECT_THAT(AnswerTo(std::string(8, '\0')), StatusIs(StatusCode::kDataLoss, HasSubstr("rank 9")));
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
