#include "muster/store.h"

#include <cstdint>
#include <limits>
#include <random>
#include <string>
#include <vector>

#include <gmock/gmock.h>

#include "rpc/client/cluster.h"
#include "support/forwarder.h"
#include "support/status.h"
#include "support/wait.h"

namespace muster::test {
namespace {

using absl::StatusCode;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Pair;

class StoreTest : public testing::Test {
 protected:
  StoreTest() { cluster_.ConnectAll(); }
  Store store(int rank = 0) { return cluster_[rank].store(); }

  Cluster cluster_{{.ranks = 2}};
};

TEST_F(StoreTest, CarriesAnyBytesBetweenRanks) {
  const std::string bytes("\0\xff\n", 3);
  ASSERT_OK(store().SetMany({{bytes, bytes}, {"empty", ""}}));

  EXPECT_THAT(store(1).GetMany({"/empty//", bytes}, kLong).value(), ElementsAre("", bytes));
  EXPECT_EQ(store(1).TryGet("empty").value(), "");
  EXPECT_EQ(store(1).TryGet("absent").value(), std::nullopt);
  EXPECT_THAT(store(1).GetMany({}, kLong).value(), ElementsAre());
}

TEST_F(StoreTest, SetsNothingOfABatchThatWouldOverwrite) {
  ASSERT_OK(store().Set("b", "old"));

  EXPECT_THAT(store().SetMany({{"a", "1"}, {"b", "2"}}, Store::Overwrite::kNo),
              StatusIs(StatusCode::kAlreadyExists, HasSubstr("\"b\"")));
  EXPECT_EQ(store().TryGet("a").value(), std::nullopt);
  EXPECT_EQ(store().TryGet("b").value(), "old");
}

TEST_F(StoreTest, AGetWaitsWhileOtherCallsGoOn) {
  auto get = Async([&] { return store().Get("late", absl::InfiniteDuration()); });
  ASSERT_TRUE(Eventually([&] { return cluster_.summary().store_bytes > 0; }));

  ASSERT_OK(store().Set("late", "here"));
  EXPECT_EQ(get.get().value(), "here");
}

TEST_F(StoreTest, AGetThatTimesOutNamesTheKeyAndIsFreed) {
  for (const absl::Duration timeout : {-kShort, absl::ZeroDuration(), kShort}) {
    EXPECT_THAT(store().Get("absent", timeout),
                StatusIs(StatusCode::kDeadlineExceeded, HasSubstr("\"absent\"")));
  }
  EXPECT_EQ(cluster_.summary().store_bytes, 0);
}

TEST_F(StoreTest, AViewListsAndDeletesOnlyWhatIsBelowIt) {
  const Store view = store().WithPrefix("/job//").WithPrefix("").WithPrefix("a");
  ASSERT_OK(view.SetMany({{"d/y/z", "2"}, {"/d/x", "1"}, {"dx", "3"}}));
  ASSERT_OK(store().Set("job/ab", "4"));

  EXPECT_THAT(view.List("d").value(), ElementsAre(Pair("d/x", "1"), Pair("d/y/z", "2")));
  ASSERT_OK(view.Delete("d"));
  EXPECT_THAT(view.List("").value(), ElementsAre(Pair("dx", "3")));
  EXPECT_THAT(store().List("job").value(), ElementsAre(Pair("job/a/dx", "3"), Pair("job/ab", "4")));
}

TEST_F(StoreTest, ListsTheWholeStoreFromItsRoot) {
  ASSERT_OK(store().SetMany({{"a", "1"}, {"b/c", "2"}, {"", "root"}}));

  EXPECT_THAT(store().List("/").value(), ElementsAre(Pair("a", "1"), Pair("b/c", "2")));
  ASSERT_OK(store().Delete(""));
  EXPECT_EQ(cluster_.summary().keys, 0);
}

TEST_F(StoreTest, AddsAndRefusesToOverflow) {
  EXPECT_EQ(store().Add("n", -3).value(), -3);
  EXPECT_THAT(store().Add("n", std::numeric_limits<std::int64_t>::min()),
              StatusIs(StatusCode::kFailedPrecondition, HasSubstr("overflow")));
  EXPECT_EQ(store(1).Add("n", 0).value(), -3);
}

TEST_F(StoreTest, CompareAndSetTellsEmptyFromMissing) {
  EXPECT_THAT(store().CompareAndSet("k", "", "a").value(), testing::FieldsAre(false, std::nullopt));
  EXPECT_THAT(store().CompareAndSet("k", std::nullopt, "").value(), testing::FieldsAre(true, ""));
  EXPECT_THAT(store().CompareAndSet("k", std::nullopt, "b").value(), testing::FieldsAre(false, ""));
  EXPECT_THAT(store().CompareAndSet("k", "", "c").value(), testing::FieldsAre(true, "c"));
}

TEST_F(StoreTest, TakesTheLargestKeyAndValueAndNoMore) {
  const std::string key(store::kMaxKeyBytes, 'k');
  std::string value(store::kMaxValueBytes, 'v');
  value.back() = 'w';
  ASSERT_OK(store().Set(key, value));
  EXPECT_TRUE(store(1).Get(key, kLong).value() == value);

  const auto over = [](const char* limit) {
    return StatusIs(StatusCode::kResourceExhausted, HasSubstr(limit));
  };
  EXPECT_THAT(store().GetMany({key, key}, kLong), over("272 MiB"));
  EXPECT_THAT(store().TryGet(key + "k"), over("64 KiB"));
  EXPECT_THAT(store().WithPrefix("p").Delete(key), over("64 KiB"));
  EXPECT_THAT(cluster_[0].Barrier(key + "k", kLong), over("64 KiB"));
  EXPECT_THAT(store().GetMany(std::vector<std::string>((1 << 20) + 1), kLong),
              over("1048576 keys"));
  EXPECT_THAT(store().Set("k", std::move(value) + "v"), over("256 MiB"));
  EXPECT_OK(store().Delete(key));
}

TEST(FullStoreTest, RefusesUntilSomethingIsDeleted) {
  Cluster cluster({.ranks = 1, .max_store_bytes = 1 << 20});
  cluster.ConnectAll();
  const Store store = cluster[0].store();
  const std::string value(600'000, 'v');
  ASSERT_OK(store.Set("a", value));

  EXPECT_THAT(store.Set("b", value), StatusIs(StatusCode::kResourceExhausted, HasSubstr("1 MiB")));
  ASSERT_OK(store.Delete("a"));
  EXPECT_OK(store.Set("b", value));
}

TEST(StoreSizesTest, KeepsValuesWholeAroundEveryChangeOfEncoding) {
  Cluster cluster({.ranks = 2});
  const Forwarder elsewhere(cluster.address().port);
  cluster.ConnectAll([&](auto& options) {
    options.compression = options.node_id == 1;
    if (options.compression) options.address = elsewhere.address();
  });
  std::mt19937 random(1);
  for (const int size : {1023, 4097, 16383, 16384, (1 << 20) - 20, 1 << 20, (3 << 20) + 1}) {
    std::string value(size, '\0');
    for (char& byte : value) byte = static_cast<char>(random() % 7);
    for (const int rank : {0, 1}) {
      ASSERT_OK(cluster[rank].store().SetMany({{"a", "x"}, {"b", value}, {"c", ""}, {"d", "y"}}));
      const std::vector<std::string> expected = {"x", value, "", "y"};
      EXPECT_TRUE(cluster[1 - rank].store().GetMany({"a", "b", "c", "d"}, kLong).value() ==
                  expected)
          << size;
      EXPECT_TRUE(cluster[rank].store().CompareAndSet("b", value, value + "z")->value ==
                  value + "z");
      ASSERT_OK(cluster[rank].store().Delete("b"));
    }
  }
}

}  // namespace
}  // namespace muster::test
