#include "collective/transport/shared_heap.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <new>
#include <tuple>
#include <utility>

#include <absl/strings/str_cat.h>

#include "base/text.h"
#include "muster/shared_array.h"

namespace muster {
namespace {

constexpr int kReadWrite = PROT_READ | PROT_WRITE;
constexpr std::uint64_t kLargestHeap = std::uint64_t{1} << 46;

// Until then an allreduce needs neither the heap nor its lock.
std::atomic<bool> has_allocated = false;

std::size_t WholePages(std::size_t bytes) {
  static const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  return std::max<std::size_t>((bytes + page - 1) / page, 1) * page;
}

void* MapPrivate(void* address, std::size_t length) {
  const int fixed = address != nullptr ? MAP_FIXED : 0;
  return mmap(address, length, kReadWrite, MAP_PRIVATE | MAP_ANONYMOUS | fixed, -1, 0);
}

class Heap {
 public:
  static Heap& Get() {
    static Heap* const heap = [] {
      pthread_atfork([] { Get().mutex_.lock(); }, [] { Get().mutex_.unlock(); },
                     [] {
                       Get().LeaveToParent();
                       Get().mutex_.unlock();
                     });
      return new Heap;  // Never freed: arrays may outlive static objects.
    }();
    return *heap;
  }

  const UniqueFd& file() const { return file_; }

  absl::StatusOr<std::byte*> Allocate(std::size_t bytes) {
    // Private first, as only then does the kernel refuse more than the host could ever hold.
    errno = ENOMEM;
    void* const address =
        bytes < kLargestHeap ? MapPrivate(nullptr, WholePages(bytes)) : MAP_FAILED;
    if (address == MAP_FAILED) {
      return absl::ResourceExhaustedError(
          ErrnoError(absl::StrCat("cannot allocate a shared array of ", HumanBytes(bytes)))
              .message());
    }
    auto* const array = static_cast<std::byte*>(address);
    const std::lock_guard lock(mutex_);
    arrays_[array] = {bytes, Place(array, WholePages(bytes))};
    return array;
  }

  bool Free(std::byte* array) {
    const std::lock_guard lock(mutex_);
    const auto node = arrays_.extract(array);
    if (node.empty()) return false;
    const auto [bytes, offset] = node.mapped();
    munmap(array, WholePages(bytes));
    // An array's place must hold zeros, so one that cannot be cleared stays taken.
    if (offset && Clear(*offset, WholePages(bytes))) taken_.erase(*offset);
    return true;
  }

  void Relocate(std::byte* array) {
    const std::lock_guard lock(mutex_);
    auto& [bytes, offset] = arrays_.at(array);
    const std::uint64_t old = *offset;
    MapPrivate(array, WholePages(bytes));
    Clear(old, WholePages(bytes));
    offset = Place(array, WholePages(bytes));
  }

  std::optional<HeapPlace> Find(std::span<const std::byte> memory) {
    const std::lock_guard lock(mutex_);
    const auto after = arrays_.upper_bound(memory.data());
    if (after == arrays_.begin()) return std::nullopt;
    const auto& [address, array] = *std::prev(after);
    const auto start = static_cast<std::size_t>(memory.data() - address);
    if (!array.offset || start + memory.size() > array.bytes) return std::nullopt;
    return HeapPlace{*array.offset + start, memory.size() == array.bytes};
  }

 private:
  struct Entry {
    std::size_t bytes = 0;
    std::optional<std::uint64_t> offset;  // Without one it is private, and is reduced as any other.
  };

  // Peers keep the file mapped, so only a hole gives its memory back.
  bool Clear(std::uint64_t offset, std::size_t length) const {
    return fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                     static_cast<off_t>(offset), static_cast<off_t>(length)) == 0;
  }

  // Maps the first gap of the file that is long enough over private memory.
  std::optional<std::uint64_t> Place(std::byte* array, std::size_t length) {
    std::uint64_t offset = 0;
    for (const auto& [begin, end] : taken_) {
      if (begin - offset >= length) break;
      offset = end;
    }
    if (!file_.valid()) file_ = CreateGrowingFile();
    if (offset + length > size_) {
      if (offset + length > kLargestHeap || !Grow(file_, offset + length).ok()) return std::nullopt;
      size_ = offset + length;
    }
    if (!Clear(offset, length)) return std::nullopt;
    if (mmap(array, length, kReadWrite, MAP_SHARED | MAP_FIXED, file_.get(),
             static_cast<off_t>(offset)) == MAP_FAILED) {
      MapPrivate(array, length);
      return std::nullopt;
    }
    taken_[offset] = offset + length;
    return offset;
  }

  // What a forked child writes or frees must not reach the parent's arrays. It must not allocate,
  // so `taken_` stays, and only leaves gaps in the child's own file.
  void LeaveToParent() {
    for (auto& [address, array] : arrays_) {
      if (!array.offset) continue;
      // NOLINTNEXTLINE(*-const-cast): the keys are const so that Find() can look them up.
      std::ignore = mmap(const_cast<std::byte*>(address), WholePages(array.bytes), kReadWrite,
                         MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, file_.get(),
                         static_cast<off_t>(*std::exchange(array.offset, std::nullopt)));
    }
    file_.Reset();
    size_ = 0;
  }

  std::mutex mutex_;
  UniqueFd file_;
  std::uint64_t size_ = 0;
  std::map<const std::byte*, Entry> arrays_;
  std::map<std::uint64_t, std::uint64_t> taken_;  // Where each run of the file begins, and ends.
};

class HeapResource final : public std::pmr::memory_resource {
  void* do_allocate(std::size_t bytes, std::size_t /*alignment*/) override {
    const absl::StatusOr<std::byte*> memory = AllocateShared(bytes);
    if (!memory.ok()) throw std::bad_alloc();
    return *memory;
  }
  void do_deallocate(void* memory, std::size_t /*bytes*/, std::size_t /*alignment*/) override {
    FreeShared(memory);
  }
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }
};

}  // namespace

std::pmr::memory_resource* SharedMemoryResource() {
  static auto* const resource = new HeapResource;  // Never freed, like the heap.
  return resource;
}

absl::StatusOr<std::byte*> AllocateShared(std::size_t bytes) {
  has_allocated = true;
  return Heap::Get().Allocate(bytes);
}

bool FreeShared(void* memory) { return Heap::Get().Free(static_cast<std::byte*>(memory)); }
void RelocateShared(std::byte* array) { Heap::Get().Relocate(array); }
const UniqueFd& HeapFile() { return Heap::Get().file(); }

std::optional<HeapPlace> FindInHeap(std::span<const std::byte> memory) {
  return has_allocated ? Heap::Get().Find(memory) : std::nullopt;
}

absl::StatusOr<std::byte*> PeerHeap::Map(std::uint64_t offset, std::size_t bytes) {
  const auto holds = [&](std::uint64_t size) { return offset <= size && bytes <= size - offset; };
  const std::size_t mapped = mapped_ != nullptr ? mapped_.get_deleter().bytes : 0;
  if (holds(mapped)) return mapped_.get() + offset;

  struct stat facts = {};
  const auto size = fstat(file_.get(), &facts) == 0 ? static_cast<std::size_t>(facts.st_size) : 0;
  if (!holds(size) || size > kLargestHeap || !CannotShrink(file_)) {
    return absl::DataLossError("the shared array lies outside its memory");
  }
  // Unlike a new mapping, this keeps the page tables.
  void* const address = mapped != 0 ? mremap(mapped_.get(), mapped, size, MREMAP_MAYMOVE)
                                    : mmap(nullptr, size, kReadWrite, MAP_SHARED, file_.get(), 0);
  if (address == MAP_FAILED) return ErrnoError("cannot map a peer's shared arrays (see ulimit -v)");
  std::ignore = mapped_.release();
  mapped_ = Segment(static_cast<std::byte*>(address), Unmap{size});
  return mapped_.get() + offset;
}

}  // namespace muster
