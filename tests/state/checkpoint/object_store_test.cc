// Storage that has no directories and renames nothing.

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include <absl/time/clock.h>

#include "state/checkpoint/file_store.h"
#include "state/checkpoint/folder_fixture.h"

namespace muster::test {
namespace {

using testing::ElementsAre;

// It can stop taking changes, as if the process that makes them had been killed.
class ObjectStore final : public FileStore {
 public:
  absl::StatusOr<std::vector<Entry>> List(const Path& directory) override {
    const std::lock_guard lock(mutex_);
    std::map<std::string, bool> names;
    for (const auto& [key, object] : objects) {
      if (!key.starts_with(directory.native() + "/")) continue;
      const std::string rest = key.substr(directory.native().size() + 1);
      names[rest.substr(0, rest.find('/'))] = rest.find('/') != std::string::npos;
    }
    std::vector<Entry> entries;
    entries.reserve(names.size());
    for (const auto& [name, is_directory] : names) entries.push_back({name, is_directory});
    return entries;
  }

  std::optional<absl::Time> Modified(const Path& file) override {
    const std::lock_guard lock(mutex_);
    return objects.contains(file) ? std::optional(objects[file].second) : std::nullopt;
  }

  absl::StatusOr<std::unique_ptr<InputFile>> Open(const Path& file) override {
    const std::lock_guard lock(mutex_);
    if (!objects.contains(file)) return DamageError(file, "it is not there");
    return std::make_unique<Input>(objects[file].first);
  }

  absl::StatusOr<std::unique_ptr<OutputFile>> Create(const Path& file) override {
    return std::make_unique<Output>(*this, file);
  }

  absl::Status Put(const Path& file, absl::string_view text) override {
    const std::lock_guard lock(mutex_);
    if (changes_left-- <= 0) return absl::UnavailableError("killed");
    objects[file] = {std::string(text), now};
    return absl::OkStatus();
  }

  absl::Status Link(const Path& file, const Path& name) override {
    return Put(name, ReadText(file, UINT64_MAX).value_or(""));
  }

  void Remove(const Path& file) override {
    const std::lock_guard lock(mutex_);
    if (changes_left-- > 0) objects.erase(file);
  }

  std::map<std::string, std::pair<std::string, absl::Time>> objects;
  std::int64_t changes_left = INT64_MAX;
  absl::Time now = absl::Now();

 private:
  struct Input final : InputFile {
    explicit Input(std::string text) : content(std::move(text)) {}
    std::uint64_t size() const override { return content.size(); }
    absl::Status Read(std::uint64_t offset, std::span<std::byte> bytes) override {
      std::ranges::copy(std::as_bytes(std::span(content)).subspan(offset, bytes.size()),
                        bytes.begin());
      return absl::OkStatus();
    }
    std::string content;
  };

  struct Output final : OutputFile {
    Output(ObjectStore& owner, Path name) : store(owner), file(std::move(name)) {}
    absl::Status Append(std::span<const std::byte> bytes) override {
      content.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
      return absl::OkStatus();
    }
    absl::Status Finish() override { return store.Put(file, content); }
    ObjectStore& store;
    Path file;
    std::string content;
  };

  std::mutex mutex_;
};

TEST(ObjectStoreTest, AKillAtAnyChangeLeavesAWholeCheckpointAndTheNextWriteClearsUp) {
  static ObjectStore store;
  SetUrlFileStore(store);
  const auto open = [] { return CheckpointFolder::Open("s3://bucket/run/", {}, 1).value(); };
  std::array<std::int64_t, 2> a = {};
  std::array<std::int64_t, 3> b = {};
  const auto state_of = [&](std::int64_t step) {
    a.fill(step);
    b.fill(-step);
    return State{{"a", a}, {"b", b}};
  };
  const auto write = [&](const CheckpointFolder& folder, std::int64_t step) {
    for (const int writer : {1, 0})
      WritePart(folder, {{step, 1}, {}, {writer, 2}, 7}, state_of(step)).IgnoreError();
  };

  std::set<std::vector<std::int64_t>> outcomes;
  for (std::int64_t changes = 0, left = -1; left < 0; ++changes) {
    store.objects.clear();
    const CheckpointFolder folder = open();
    write(folder, 1);
    const std::size_t objects_of_one = store.objects.size();
    store.changes_left = changes;
    write(folder, 2);
    left = std::exchange(store.changes_left, INT64_MAX);

    store.now += absl::Minutes(1);
    const std::vector<std::int64_t> steps = Steps(open());
    outcomes.insert(steps);
    for (const std::int64_t step : steps)
      EXPECT_EQ(ReadAll(open(), {step, 1}).value(), ContentsOf(state_of(step))) << changes;
    write(open(), 3);
    EXPECT_THAT(Steps(open()), ElementsAre(3));
    EXPECT_EQ(store.objects.size(), objects_of_one) << changes;
  }
  EXPECT_THAT(outcomes, ElementsAre(ElementsAre(1), ElementsAre(2), ElementsAre(2, 1)));
}

}  // namespace
}  // namespace muster::test
