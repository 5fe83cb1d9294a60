#include "state/transfer/spill_buffer.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <string>

#include <absl/strings/str_cat.h>

#include "base/status.h"
#include "base/text.h"

namespace muster {
namespace {

constexpr auto kChunk = static_cast<std::uint64_t>(SpillBuffer::kChunkBytes);
constexpr std::uint64_t kDiskLeftFree = std::uint64_t{1} << 30U;

std::string Folder() { return GetEnv("TMPDIR").value_or("/var/tmp"); }

absl::Status NoRoom(absl::string_view why) {
  return absl::ResourceExhaustedError(
      absl::StrCat("it has no memory to spare, and ", Quoted(Folder()), " (TMPDIR) ", why));
}

}  // namespace

SpillBuffer::~SpillBuffer() {
  file_.Reset();
  while (!chunks_.empty()) DropChunk();
}

absl::Status SpillBuffer::Append(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const std::lock_guard lock(mutex_);
    const std::uint64_t at = end_;
    if (at / kChunk == first_chunk_ + chunks_.size()) MUSTER_RETURN_IF_ERROR(AddChunk());
    const auto part = bytes.first(std::min<std::uint64_t>(bytes.size(), kChunk - at % kChunk));
    if (std::byte* const memory = chunks_.back()) {
      std::ranges::copy(part, memory + at % kChunk);
    } else if (pwrite(file_.get(), part.data(), part.size(), static_cast<off_t>(at)) !=
               std::ssize(part)) {
      return NoRoom("cannot be written");
    }
    end_ += part.size();
    bytes = bytes.subspan(part.size());
  }
  return absl::OkStatus();
}

absl::Status SpillBuffer::Read(std::uint64_t offset, std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const std::lock_guard lock(mutex_);
    if (offset < begin_ || offset > end_ || bytes.size() > end_ - offset)
      return absl::OutOfRangeError("those bytes are not there");
    const auto part = bytes.first(std::min<std::uint64_t>(bytes.size(), kChunk - offset % kChunk));
    if (const std::byte* const memory = chunks_[offset / kChunk - first_chunk_]) {
      std::copy_n(memory + offset % kChunk, part.size(), part.data());
    } else if (pread(file_.get(), part.data(), part.size(), static_cast<off_t>(offset)) !=
               std::ssize(part)) {
      return ErrnoError("cannot read a temporary file");
    }
    offset += part.size();
    bytes = bytes.subspan(part.size());
  }
  return absl::OkStatus();
}

void SpillBuffer::DropBefore(std::uint64_t offset) {
  const std::lock_guard lock(mutex_);
  begin_ = std::clamp<std::uint64_t>(offset, begin_, end_);
  while (first_chunk_ < begin_ / kChunk) DropChunk();
}

absl::Status SpillBuffer::AddChunk() {
  if (budget_->fetch_sub(kChunkBytes) >= kChunkBytes) {
    void* memory =
        mmap(nullptr, kChunk, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory != MAP_FAILED) {
      // Or a data loader that is forked meanwhile would keep these pages for as long as it lives.
      madvise(memory, kChunk, MADV_DONTFORK);
      madvise(memory, kChunk, MADV_HUGEPAGE);
      chunks_.push_back(static_cast<std::byte*>(memory));
      return absl::OkStatus();
    }
  }
  *budget_ += kChunkBytes;
  if (!file_.valid()) file_.Reset(open(Folder().c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600));
  struct statfs disk = {};
  if (fstatfs(file_.get(), &disk) != 0) return NoRoom("takes no temporary file");
  if (disk.f_type == TMPFS_MAGIC) return NoRoom("is in memory too");
  if (disk.f_bavail * disk.f_bsize < kDiskLeftFree) return NoRoom("is nearly full");
  // The latest chunks go to the disk, and leave the page cache once they are there. It never waits.
  const std::uint64_t recent = std::min<std::uint64_t>(end_, 16 * kChunk);
  posix_fadvise(file_.get(), static_cast<off_t>(end_ - recent), static_cast<off_t>(recent),
                POSIX_FADV_DONTNEED);
  chunks_.push_back(nullptr);
  return absl::OkStatus();
}

void SpillBuffer::DropChunk() {
  if (chunks_.front() != nullptr) {
    munmap(chunks_.front(), kChunk);
    *budget_ += kChunkBytes;
  } else if (file_.valid()) {
    fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
              static_cast<off_t>(first_chunk_ * kChunk), kChunkBytes);
  }
  chunks_.pop_front();
  ++first_chunk_;
}

}  // namespace muster
