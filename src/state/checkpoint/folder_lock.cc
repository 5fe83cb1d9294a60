#include "state/checkpoint/folder_lock.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_split.h>
#include <absl/time/clock.h>

#include "base/interrupt.h"
#include "base/random.h"
#include "base/status.h"
#include "base/time.h"
#include "base/wait.h"
#include "state/checkpoint/files.h"

namespace muster {
namespace {

namespace fs = std::filesystem;

// Then the run, the kernel, the time in microseconds and a random number, with underscores between.
constexpr absl::string_view kPrefix = ".muster-lock-";
constexpr absl::Duration kTouchInterval = absl::Seconds(3);
constexpr absl::Duration kMaxSilence = absl::Seconds(30);
// For a job that started in the same moment to see this one's lock, and give way.
constexpr absl::Duration kTimeToGiveWay = absl::Seconds(3);

// Record locks are not inherited by a data loader that outlives its parent. But a process does not
// see its own, and loses one by closing any descriptor of the file, so it must know their names.
struct OwnLocks {
  std::mutex mutex;
  std::set<fs::path> names;
};

OwnLocks& Own() {
  static auto* const own = new OwnLocks;
  return *own;
}

struct Entry {
  fs::path path;
  std::uint64_t run = 0;
  bool same_kernel = false;
  std::int64_t taken = 0;
};

std::vector<Entry> ListLocks(const fs::path& folder) {
  std::vector<Entry> entries;
  std::error_code error;
  for (fs::directory_iterator file(folder, error), end; !error && file != end;
       file.increment(error)) {
    const std::string name = file->path().filename();
    absl::string_view rest = name;
    if (!absl::ConsumePrefix(&rest, kPrefix)) continue;
    const std::vector<absl::string_view> words = absl::StrSplit(rest, '_');
    Entry entry = {.path = file->path()};
    if (words.size() == 4 && absl::SimpleHexAtoi(words[0], &entry.run) &&
        absl::SimpleAtoi(words[2], &entry.taken)) {
      entry.same_kernel = words[1] == KernelId();
      entries.push_back(std::move(entry));
    }
  }
  return entries;
}

std::optional<absl::Time> TouchedAt(int fd) {
  struct stat status = {};
  if (fstat(fd, &status) != 0) return std::nullopt;
  return absl::TimeFromTimespec(status.st_mtim);
}

enum class Holder : std::uint8_t { kDead, kUnknown, kAlive };

// `now` is by the file system's clock. `seen` keeps when each lock had been touched at first sight.
Holder Examine(const Entry& entry, absl::Time now, std::map<fs::path, absl::Time>& seen) {
  {
    const std::lock_guard lock(Own().mutex);
    if (Own().names.contains(entry.path.filename())) return Holder::kAlive;
  }
  const UniqueFd fd(open(entry.path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOFOLLOW));
  const std::optional<absl::Time> touched = TouchedAt(fd.get());
  if (!touched) return Holder::kDead;
  struct flock query = {.l_type = F_RDLCK};
  const bool has_locks = fcntl(fd.get(), F_GETLK, &query) == 0;
  if (has_locks && query.l_type != F_UNLCK) return Holder::kAlive;
  if (seen.try_emplace(entry.path, *touched).first->second != *touched) return Holder::kAlive;
  const bool dead = (has_locks && entry.same_kernel) || now - *touched > kMaxSilence;
  return dead ? Holder::kDead : Holder::kUnknown;
}

}  // namespace

absl::StatusOr<std::unique_ptr<FolderLock>> FolderLock::Take(const fs::path& folder,
                                                             std::uint64_t run) {
  const std::string name = absl::StrFormat("%s%016x_%s_%d_%016x", kPrefix, run, KernelId(),
                                           absl::ToUnixMicros(absl::Now()), RandomId());
  // It gets its name only once it is locked, or it would look dead for a moment.
  const fs::path temp_file = folder / (".muster-new-" + RandomToken());
  UniqueFd file(open(temp_file.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0644));
  const struct flock whole = {.l_type = F_WRLCK};
  if (file.valid()) fcntl(file.get(), F_SETLK, &whole);  // Without locks, the touches tell.
  const std::lock_guard lock(Own().mutex);
  if (!file.valid() || std::rename(temp_file.c_str(), (folder / name).c_str()) != 0) {
    const int error = errno;
    unlink(temp_file.c_str());
    return FileError("cannot write in", folder, error);
  }
  Own().names.insert(name);
  return std::unique_ptr<FolderLock>(new FolderLock(folder / name, run, std::move(file)));
}

FolderLock::FolderLock(fs::path path, std::uint64_t run, UniqueFd file)
    : path_(std::move(path)),
      run_(run),
      file_(std::move(file)),
      thread_([this](const std::stop_token& stop) { KeepFresh(stop); }) {}

FolderLock::~FolderLock() {
  unlink(path_.c_str());
  const std::lock_guard lock(Own().mutex);
  Own().names.erase(path_.filename());
}

void FolderLock::KeepFresh(const std::stop_token& stop) const {
  while (SleepUnlessStopped(stop, kTouchInterval)) futimens(file_.get(), nullptr);
}

absl::Status FolderLock::CheckNoOtherJob() const {
  const fs::path folder = path_.parent_path();
  const absl::Time start = MonotonicNow();
  const absl::Time start_on_disk = TouchedAt(file_.get()).value_or(absl::Now());
  std::map<fs::path, absl::Time> seen;
  Backoff backoff(absl::Milliseconds(10), absl::Milliseconds(100));
  while (true) {
    const absl::Duration waited = MonotonicNow() - start;
    std::map<std::uint64_t, std::int64_t> since;  // Of each live job.
    bool unsure = false;
    for (const Entry& entry : ListLocks(folder)) {
      Holder holder = Examine(entry, start_on_disk + waited, seen);
      // Its time may be in the future.
      if (holder == Holder::kUnknown && waited > kMaxSilence) holder = Holder::kDead;
      if (holder == Holder::kDead) unlink(entry.path.c_str());
      unsure |= holder == Holder::kUnknown && entry.run != run_;
      if (holder != Holder::kAlive) continue;
      std::int64_t& first = since.try_emplace(entry.run, entry.taken).first->second;
      first = std::min(first, entry.taken);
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
