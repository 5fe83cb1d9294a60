#include "state/checkpoint/folder_lock.h"

#include <algorithm>
#include <map>

#include <absl/strings/str_format.h>

#include "base/interrupt.h"
#include "base/status.h"
#include "base/time.h"
#include "base/wait.h"
#include "state/checkpoint/file_store.h"

namespace muster {
namespace {

namespace fs = std::filesystem;
using enum LockFile::Holder;

constexpr absl::string_view kPrefix = ".muster-lock-";
// For a job that started in the same moment to see this one's lock, and give way.
constexpr absl::Duration kTimeToGiveWay = absl::Seconds(3);

}  // namespace

absl::StatusOr<std::unique_ptr<FolderLock>> FolderLock::Take(const fs::path& folder,
                                                             std::uint64_t run) {
  std::unique_ptr<FolderLock> lock(new FolderLock);
  lock->run_ = absl::StrFormat("%016x", run);
  MUSTER_ASSIGN_OR_RETURN(lock->file_, LockFile::Take(folder, kPrefix, lock->run_));
  return lock;
}

absl::Status FolderLock::CheckNoOtherJob() const {
  const fs::path folder = file_->path().parent_path();
  const absl::Time start = MonotonicNow();
  const absl::Time start_in_storage = file_->StorageTime();
  std::map<fs::path, absl::Time> first_touched;
  Backoff backoff(absl::Milliseconds(10), absl::Milliseconds(100));
  while (true) {
    const absl::Duration waited = MonotonicNow() - start;
    std::map<std::string, std::int64_t> since;  // Of each live job.
    bool unsure = false;
    for (const LockFile::Found& lock : LockFile::List(folder, kPrefix)) {
      auto [holder, touched] = LockFile::Examine(lock, start_in_storage + waited);
      if (holder == kUnknown &&
          first_touched.try_emplace(lock.path, touched).first->second != touched)
        holder = kAlive;
      // Its time may be in the future.
      if (holder == kUnknown && waited > LockFile::kMaxSilence) holder = kDead;
      if (holder == kDead) StoreOf(folder).Remove(lock.path);
      unsure |= holder == kUnknown && lock.label != run_;
      if (holder != kAlive) continue;
      std::int64_t& first = since.try_emplace(lock.label, lock.taken).first->second;
      first = std::min(first, lock.taken);
    }
    const std::int64_t own = since[run_];
    since.erase(run_);
    if (since.empty() && !unsure) return absl::OkStatus();
    if (std::ranges::any_of(
            since, [&](const auto& job) { return job.second < own || waited >= kTimeToGiveWay; })) {
      return absl::AlreadyExistsError(absl::StrFormat(
          "another job is running with the checkpoint folder %s; give each job a folder of its own",
          QuotedPath(folder)));
    }
    MUSTER_RETURN_IF_ERROR(SleepInterruptibly(backoff.Next()));
  }
}

}  // namespace muster
