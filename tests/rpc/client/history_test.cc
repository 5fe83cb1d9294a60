// Real clients at once, while their connections are reset: what they saw must have an order in
// which a plain variable would have given the same answers.

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <optional>
#include <random>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <gmock/gmock.h>

#include "rpc/client/cluster.h"
#include "support/forwarder.h"
#include "support/status.h"

namespace muster::test {
namespace {

constexpr int kRanks = 4;
using Value = std::optional<std::int64_t>;

struct Operation {
  enum Kind { kSet, kSetIfMissing, kGet, kAdd, kCompareAndSet, kDelete, kKinds };

  Kind kind = kGet;
  std::int64_t argument = 0;
  Value expected;
  Value answer;
  int began = 0;
  int ended = 0;
};

// One list for each rank, in its own order.
using History = std::array<std::vector<Operation>, kRanks>;

// The model: changes `value`, and returns the answer.
Value Apply(const Operation& operation, Value& value) {
  switch (operation.kind) {
    case Operation::kSet:
      return value = operation.argument;
    case Operation::kSetIfMissing:
      return value ? std::nullopt : (value = operation.argument);
    case Operation::kAdd:
      return value = value.value_or(0) + operation.argument;
    case Operation::kCompareAndSet:
      return value == operation.expected ? (value = operation.argument) : value;
    case Operation::kDelete:
      return value = std::nullopt;
    default:
      return value;
  }
}

class OrderSearch {
 public:
  explicit OrderSearch(const History& history) : history_(history) {}

  bool Succeeds(std::array<std::size_t, kRanks> done = {}, Value value = std::nullopt) {
    if (!tried_.emplace(done, value).second) return false;
    int first_end = INT32_MAX;
    for (int rank = 0; rank < kRanks; ++rank) {
      if (done[rank] == history_[rank].size()) continue;
      first_end = std::min(first_end, history_[rank][done[rank]].ended);
    }
    if (first_end == INT32_MAX) return true;
    for (int rank = 0; rank < kRanks; ++rank) {
      if (done[rank] == history_[rank].size()) continue;
      const Operation& next = history_[rank][done[rank]];
      Value after = value;
      if (next.began > first_end || Apply(next, after) != next.answer) continue;
      auto more = done;
      ++more[rank];
      if (Succeeds(more, after)) return true;
    }
    return false;
  }

 private:
  const History& history_;
  std::set<std::pair<std::array<std::size_t, kRanks>, Value>> tried_;
};

Value Number(const std::optional<std::string>& text) {
  return text ? Value(std::stoll(*text)) : std::nullopt;
}

Value Perform(const Store& store, const Operation& operation) {
  const std::string text = std::to_string(operation.argument);
  switch (operation.kind) {
    case Operation::kSet:
      EXPECT_OK(store.Set("key", text));
      return operation.argument;
    case Operation::kSetIfMissing:
      return store.Set("key", text, Store::Overwrite::kNo).ok() ? Value(operation.argument)
                                                                : std::nullopt;
    case Operation::kAdd:
      return store.Add("key", operation.argument).value();
    case Operation::kCompareAndSet: {
      std::optional<std::string> expected;
      if (operation.expected) expected = std::to_string(*operation.expected);
      return Number(store.CompareAndSet("key", expected, text).value().value);
    }
    case Operation::kDelete:
      EXPECT_OK(store.Delete("key"));
      return std::nullopt;
    default:
      return Number(store.TryGet("key").value());
  }
}

class HistoryTest : public testing::Test {
 protected:
  HistoryTest() {
    cluster_.ConnectAll([&](auto& options) { options.address = forwarder_.address(); });
  }

  // Rank 0 resets every connection at each call of `reset`.
  template <typename Body>
  void OnEveryRank(const Body& body) {
    std::vector<std::future<void>> ranks;
    ranks.reserve(kRanks);
    for (int rank = 0; rank < kRanks; ++rank) {
      ranks.push_back(Async([&, rank] {
        body(rank, [&] {
          if (rank == 0) forwarder_.ResetAll();
        });
      }));
    }
    for (auto& rank : ranks) rank.get();
  }

  Cluster cluster_{{.ranks = kRanks}};
  Forwarder forwarder_{cluster_.address().port};
  std::atomic<int> clock_ = 0;
};

TEST(OrderSearchTest, AcceptsAnOverlapButNotAStaleReadOrARepeatedAdd) {
  const Operation add = {Operation::kAdd, 5, {}, 5, 1, 4};
  const auto read = [](Value answer, int began) {
    return Operation{Operation::kGet, 0, {}, answer, began, began + 1};
  };
  EXPECT_TRUE(OrderSearch({{{add}, {read(std::nullopt, 2)}}}).Succeeds());
  EXPECT_TRUE(OrderSearch({{{add}, {read(5, 2)}}}).Succeeds());
  EXPECT_FALSE(OrderSearch({{{add}, {read(std::nullopt, 5)}}}).Succeeds());
  EXPECT_FALSE(OrderSearch({{{add}, {read(10, 5)}}}).Succeeds());
}

TEST_F(HistoryTest, EachStoreCallTakesEffectOnceBetweenItsStartAndItsEnd) {
  for (unsigned seed = 0; seed < 10; ++seed) {
    History history;
    OnEveryRank([&](int rank, const auto& reset) {
      std::mt19937 random((seed * kRanks) + rank);
      const Store store = cluster_[rank].store().WithPrefix(std::to_string(seed));
      for (int i = 0; i < 150; ++i) {
        if (i == 50) reset();
        Operation operation = {static_cast<Operation::Kind>(random() % Operation::kKinds),
                               static_cast<std::int64_t>(1 + (random() % 3))};
        if (random() % 4 != 0) operation.expected = 1 + (random() % 3);
        operation.began = ++clock_;
        operation.answer = Perform(store, operation);
        operation.ended = ++clock_;
        history[rank].push_back(operation);
      }
    });
    ASSERT_TRUE(OrderSearch(history).Succeeds()) << "seed " << seed;
  }
  EXPECT_GT(forwarder_.connections(), kRanks);
}

TEST_F(HistoryTest, NobodyLeavesARoundOfABarrierBeforeAllItsNodesHaveEnteredIt) {
  constexpr int kRounds = 200;
  // Every round has a barrier of all, and one for each half.
  std::vector<std::atomic<int>> entered(3 * kRounds);
  OnEveryRank([&](int rank, const auto& reset) {
    const int half = rank % 2;
    for (int round = 0; round < kRounds; ++round) {
      if (round % 40 == 20) reset();
      std::atomic<int>& pair = entered[(3 * round) + half];
      ++pair;
      ASSERT_OK(cluster_[rank].Barrier("half " + std::to_string(half), kLong, {half, half + 2}));
      ASSERT_EQ(pair, 2);
      std::atomic<int>& all = entered[(3 * round) + 2];
      ++all;
      ASSERT_OK(cluster_[rank].Barrier("all", kLong));
      ASSERT_EQ(all, kRanks);
    }
  });
}

}  // namespace
}  // namespace muster::test
