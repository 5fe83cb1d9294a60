// Random interleavings of many callers, against models that are too simple to share a mistake.

#include <map>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "protocol/store/harness.h"

namespace muster::store {
namespace {

constexpr unsigned kSeeds = 300;

// A key is a list of one-letter names; the machine gets it with slashes sprinkled in.
using Path = std::string;

class StoreRun {
 public:
  explicit StoreRun(unsigned seed) : random_(seed) {}

  void Step() {
    const Path path = AnyPath();
    const std::string value = random_() % 4 == 0 ? "text" : std::to_string(random_() % 3);
    switch (random_() % 8) {
      case 0:
      case 1:
        SetTwo(path, AnyPath(), value, random_() % 2 == 0);
        break;
      case 2:
        AddOne(path);
        break;
      case 3:
        Swap(path, random_() % 3 == 0 ? std::nullopt : std::optional(value));
        break;
      case 4:
        job_.Call({}, Delete{Spell(path)});
        std::erase_if(values_, [&](const auto& entry) { return entry.first.starts_with(path); });
        break;
      case 5:
        ListBelow(path);
        break;
      case 6: {
        const std::vector<Path> paths = {path, AnyPath()};
        waits_[job_.Call({}, Get{{Spell(paths[0]), Spell(paths[1])}})] = paths;
        break;
      }
      default:
        AbandonOne();
    }
    CheckWaits();
  }

  void ExpectNothingLeftOnceCleared() {
    while (!waits_.empty()) AbandonOne();
    for (const char* top : {"a", "b"}) job_.Call({}, Delete{top});
    EXPECT_EQ(job_.machine().summary().store_bytes, 0U);
    EXPECT_EQ(job_.machine().summary().pending_calls, 0U);
  }

 private:
  Path AnyPath() {
    Path path(1 + random_() % 3, 'a');
    for (char& name : path) name = random_() % 2 == 0 ? 'a' : 'b';
    return path;
  }

  std::string Spell(const Path& path) {
    std::string key(random_() % 2, '/');
    for (const char name : path) key += name + std::string(1 + random_() % 2, '/');
    return key;
  }

  void SetTwo(const Path& a, const Path& b, const std::string& value, bool overwrite) {
    const bool allowed = overwrite || (a != b && !values_.contains(a) && !values_.contains(b));
    const Set set = {{{Spell(a), Text(value)}, {Spell(b), Text(value)}}, overwrite};
    EXPECT_EQ(job_.Ask({}, set).status.ok(), allowed);
    if (allowed) values_[a] = values_[b] = value;
  }

  void AddOne(const Path& path) {
    const Reply reply = job_.Ask({}, Add{Spell(path), 1});
    const std::string before = values_.contains(path) ? values_[path] : "0";
    ASSERT_EQ(reply.status.ok(), before != "text");
    if (!reply.status.ok()) return;
    values_[path] = std::to_string(std::stoi(before) + 1);
    EXPECT_EQ(std::to_string(reply.number), values_[path]);
  }

  void Swap(const Path& path, const std::optional<std::string>& expected) {
    const auto before = values_.contains(path) ? std::optional(values_[path]) : std::nullopt;
    const Reply reply =
        job_.Ask({}, CompareAndSet{Spell(path), expected ? Text(*expected) : nullptr, Text("7")});
    EXPECT_EQ(reply.number == 1, before == expected);
    if (before == expected) values_[path] = "7";
    const Value& after = reply.entries.at(0).value;
    EXPECT_EQ(after ? *after : "none", values_.contains(path) ? values_[path] : "none");
  }

  void ListBelow(const Path& path) {
    std::vector<std::pair<Path, std::string>> listed;
    for (const Entry& entry : job_.Ask({}, List{Spell(path)}).entries) {
      listed.emplace_back(entry.key, *entry.value);
      std::erase(listed.back().first, '/');
    }
    std::vector<std::pair<Path, std::string>> below(values_.begin(), values_.end());
    std::erase_if(below, [&](const auto& entry) {
      return entry.first == path || !entry.first.starts_with(path);
    });
    EXPECT_EQ(listed, below);
  }

  void AbandonOne() {
    if (waits_.empty()) return;
    EXPECT_TRUE(job_.machine().Abandon(waits_.begin()->first));
    waits_.erase(waits_.begin());
  }

  void CheckWaits() {
    std::erase_if(waits_, [&](const auto& wait) {
      const auto& [call, paths] = wait;
      const bool due = values_.contains(paths[0]) && values_.contains(paths[1]);
      EXPECT_EQ(job_.waiting(call), !due);
      for (std::size_t i = 0; due && i < paths.size(); ++i) {
        EXPECT_EQ(*job_[call].entries.at(i).value, values_[paths[i]]);
      }
      return due;
    });
  }

  std::mt19937 random_;
  Harness job_{{}};
  std::map<Path, std::string> values_;
  std::map<CallId, std::vector<Path>> waits_;
};

TEST(ModelTest, TheStoreIsAMapWhoseReadersWakeWhenTheirKeysAreAllThere) {
  for (unsigned seed = 0; seed < kSeeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    StoreRun run(seed);
    for (int step = 0; step < 200; ++step) run.Step();
    run.ExpectNothingLeftOnceCleared();
  }
}

// Ranks call two overlapping barriers, give up, and are restarted. A round must end exactly when
// every one of its ranks has a call waiting in it.
TEST(ModelTest, ABarrierReleasesAllItsRanksTogetherAndNobodyEarlier) {
  struct Model {
    std::string id;
    std::vector<int> ranks;
    std::int64_t round = 0;
    std::map<int, CallId> waiting;
  };
  std::int64_t rounds = 0;
  for (unsigned seed = 0; seed < kSeeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    Harness job({.ranks = 4, .recoverable = true});
    job.ConnectAll();
    std::vector<int> restarts(4);
    std::vector<Model> barriers = {{"all", {0, 1, 2, 3}}, {"pair", {3, 1}}};
    for (int step = 0; step < 200; ++step) {
      Model& barrier = barriers[random() % 2];
      const int rank = barrier.ranks[random() % barrier.ranks.size()];
      if (random() % 20 == 0) {
        job.Connect(Harness::Rank(rank, ++restarts[rank]));
        for (Model& each : barriers) each.waiting.erase(rank);
      } else if (!barrier.waiting.contains(rank)) {
        barrier.waiting[rank] =
            job.Call(Harness::Rank(rank, restarts[rank]),
                     Barrier{barrier.id, barrier.round, absl::Hours(1), barrier.ranks, true});
      } else if (random() % 4 == 0) {
        EXPECT_TRUE(job.machine().Abandon(barrier.waiting.extract(rank).mapped()));
      }

      const bool complete = barrier.waiting.size() == barrier.ranks.size();
      for (const auto& [id, call] : barrier.waiting) {
        ASSERT_EQ(job.waiting(call), !complete);
        EXPECT_TRUE(!complete || (job[call].status.ok() && job[call].number == barrier.round));
      }
      if (complete) barrier = {barrier.id, barrier.ranks, barrier.round + 1};
      rounds += complete ? 1 : 0;
      ASSERT_EQ(job.machine().summary().pending_calls,
                barriers[0].waiting.size() + barriers[1].waiting.size());
    }
  }
  EXPECT_GT(rounds, 10 * kSeeds);
}

}  // namespace
}  // namespace muster::store
