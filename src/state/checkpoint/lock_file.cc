#include "state/checkpoint/lock_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <mutex>
#include <set>
#include <utility>

#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>
#include <absl/time/clock.h>

#include "base/path.h"
#include "base/random.h"
#include "base/status.h"
#include "base/wait.h"
#include "state/checkpoint/file_store.h"
#include "state/xxh3.h"

namespace muster {
namespace {

namespace fs = std::filesystem;

constexpr absl::Duration kTouchInterval = absl::Seconds(3);
constexpr const char* kNoKernel = "none";

// The same for all processes that share a kernel, and so its locks.
std::string KernelId() {
  std::array<char, 64> boot = {};
  const UniqueFd fd(open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC));
  const bool known = read(fd.get(), boot.data(), boot.size()) > 0;
  return absl::StrFormat("%016x", known ? XXH3_64bits(boot.data(), boot.size()) : RandomId());
}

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

void SetOwn(const fs::path& path, bool is_own) {
  const std::lock_guard lock(Own().mutex);
  if (is_own) {
    Own().names.insert(path.filename());
  } else {
    Own().names.erase(path.filename());
  }
}

// It gets its name only once it is locked, or it would look dead for a moment.
UniqueFd CreateLocked(const fs::path& path) {
  const fs::path temporary = path.parent_path() / (kNewFilePrefix + RandomToken());
  UniqueFd file(open(temporary.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0644));
  const struct flock whole = {.l_type = F_WRLCK};
  if (file.valid() && fcntl(file.get(), F_SETLK, &whole) == 0 &&
      std::rename(temporary.c_str(), path.c_str()) == 0) {
    return file;
  }
  file.Reset();
  unlink(temporary.c_str());
  return file;
}

}  // namespace

absl::StatusOr<std::unique_ptr<LockFile>> LockFile::Take(const fs::path& folder,
                                                         absl::string_view prefix,
                                                         absl::string_view label) {
  const auto path_for = [&](const std::string& kernel) {
    return folder / absl::StrFormat("%s%s_%s_%d_%016x", prefix, label, kernel,
                                    absl::ToUnixMicros(absl::Now()), RandomId());
  };
  if (!IsUrl(folder)) {
    const fs::path path = path_for(KernelId());
    SetOwn(path, true);
    if (UniqueFd file = CreateLocked(path); file.valid())
      return std::unique_ptr<LockFile>(new LockFile(path, std::move(file)));
    SetOwn(path, false);
  }
  const fs::path path = path_for(kNoKernel);
  MUSTER_RETURN_IF_ERROR(StoreOf(path).Put(path, ""));
  SetOwn(path, true);
  return std::unique_ptr<LockFile>(new LockFile(path, UniqueFd()));
}

LockFile::LockFile(fs::path path, UniqueFd file)
    : path_(std::move(path)), file_(std::move(file)), toucher_([this](const std::stop_token& stop) {
        while (SleepUnlessStopped(stop, kTouchInterval)) {
          if (file_.valid()) {
            futimens(file_.get(), nullptr);
          } else {
            StoreOf(path_).Put(path_, "").IgnoreError();
          }
        }
      }) {}

LockFile::~LockFile() {
  toucher_ = {};  // Or it might put the file back.
  StoreOf(path_).Remove(path_);
  SetOwn(path_, false);
}

absl::Time LockFile::StorageTime() const {
  const absl::Time touched = StoreOf(path_).Modified(path_).value_or(absl::InfiniteFuture());
  return touched == absl::InfiniteFuture() ? absl::Now() : touched;
}

std::vector<LockFile::Found> LockFile::List(const fs::path& folder, absl::string_view prefix) {
  std::vector<Found> found;
  const std::string kernel = KernelId();
  for (const auto& entry : StoreOf(folder).List(folder).value_or(std::vector<FileStore::Entry>())) {
    absl::string_view rest = entry.name;
    if (!absl::ConsumePrefix(&rest, prefix)) continue;
    const std::vector<std::string> words = absl::StrSplit(rest, '_');
    if (std::int64_t taken = 0; words.size() == 4 && absl::SimpleAtoi(words[2], &taken))
      found.push_back({folder / entry.name, words[0], words[1] == kernel, taken});
  }
  return found;
}

LockFile::Verdict LockFile::Examine(const Found& lock, absl::Time storage_time) {
  {
    const std::lock_guard guard(Own().mutex);
    if (Own().names.contains(lock.path.filename())) return {Holder::kAlive};
  }
  if (!IsUrl(lock.path)) {
    // To open it also makes NFS look at its time again.
    const UniqueFd fd(open(lock.path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOFOLLOW));
    if (struct flock query = {.l_type = F_RDLCK}; fcntl(fd.get(), F_GETLK, &query) == 0) {
      if (query.l_type != F_UNLCK) return {Holder::kAlive};
      if (lock.same_kernel) return {Holder::kDead};
    }
  }
  const std::optional<absl::Time> touched = StoreOf(lock.path).Modified(lock.path);
  if (!touched || storage_time - *touched > kMaxSilence) return {Holder::kDead};
  return {Holder::kUnknown, *touched};
}

}  // namespace muster
