#include "worker/replica/stage.h"

#include <algorithm>
#include <map>
#include <mutex>

#include <absl/strings/str_format.h>

#include "base/limits.h"
#include "base/log.h"
#include "state/checkpoint/names.h"

namespace muster {

struct Stage::Entry {
  std::string root;
  std::string folder;
  bool begun = false;
  bool finished = false;
  std::optional<StopRecord> stop;
  std::weak_ptr<void> holder;
  std::optional<std::uint64_t> failed_on;
};

namespace {

struct Registry {
  std::mutex mutex;
  std::map<std::string, std::vector<std::shared_ptr<Stage::Entry>>> jobs;
};

Registry& TheRegistry() {
  static auto* const registry = new Registry;
  return *registry;
}

}  // namespace

absl::StatusOr<Stage> Stage::Take(const std::string& job, const std::string& root,
                                  const std::vector<std::string>& earlier) {
  const std::lock_guard lock(TheRegistry().mutex);
  std::vector<std::shared_ptr<Entry>>& entries = TheRegistry().jobs[job];
  while (entries.size() < earlier.size()) {
    entries.push_back(
        std::make_shared<Entry>(Entry{.root = earlier[entries.size()], .finished = true}));
  }
  // One whose loop has begun and not finished is tried again, as after an error.
  const auto place = std::ranges::find_if(entries, [](const std::shared_ptr<Entry>& entry) {
    return !entry->finished && (entry->begun || entry->holder.expired());
  });
  Stage stage;
  stage.number_ = static_cast<int>(place - entries.begin());
  if (stage.number_ >= kMaxStages) {
    return absl::OutOfRangeError(
        absl::StrFormat("a program may run at most %d replicas in turn", kMaxStages));
  }
  const auto failed_on = place != entries.end() ? (*place)->failed_on : std::nullopt;
  entries.erase(place, entries.end());
  if (!entries.empty()) {
    stage.before_ = entries.back();
    stage.queued_ = !stage.before_->finished;
  }
  const bool shared = !root.empty() && std::ranges::any_of(entries, [&](auto& entry) {
    return entry->root == root;
  });
  const auto entry = entries.emplace_back(std::make_shared<Entry>(
      Entry{root, shared ? root + "/" + StageFolder(stage.number_) : root}));
  stage.entry_ = entry;
  entry->holder = stage.alive_;
  entry->failed_on = failed_on;
  return stage;
}

const std::string& Stage::folder() const { return entry_->folder; }

const std::string& Stage::root() const { return entry_->root; }

void Stage::Begin() const {
  std::unique_lock lock(TheRegistry().mutex);
  entry_->begun = true;
  const std::optional<StopRecord> stop = before_ ? before_->stop : std::nullopt;
  lock.unlock();
  if (!stop || before_->folder.empty()) return;
  if (const absl::Status error = stop->Write(before_->folder); !error.ok()) {
    LogWarning(error.message());
  }
}

void Stage::NoteFailure(std::optional<std::uint64_t> hash) const {
  const std::lock_guard lock(TheRegistry().mutex);
  entry_->failed_on = hash;
}

std::optional<std::uint64_t> Stage::failed_on() const {
  const std::lock_guard lock(TheRegistry().mutex);
  return entry_->failed_on;
}

void Stage::Finish(std::optional<StopRecord> stop) const {
  const std::lock_guard lock(TheRegistry().mutex);
  entry_->finished = true;
  entry_->stop = stop;
}

}  // namespace muster
