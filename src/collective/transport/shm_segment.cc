#include "collective/transport/shm_segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <utility>

#include "base/status.h"

namespace muster {
namespace {

constexpr const char* kCannotCreate = "cannot create shared memory";

}  // namespace

void Unmap::operator()(std::byte* address) const { munmap(address, bytes); }

UniqueFd CreateGrowingFile() {
  UniqueFd file(memfd_create("muster", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file.valid() || fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK) != 0) return {};
  return file;
}

absl::Status Grow(const UniqueFd& file, std::size_t bytes) {
  // The kernel counts it as a file, and its own answer would be SIGXFSZ, which ends the process.
  if (rlimit limit = {}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur) {
    return absl::ResourceExhaustedError(
        "cannot create shared memory: it is larger than a file may be (see ulimit -f)");
  }
  const bool grown = ftruncate(file.get(), static_cast<off_t>(bytes)) == 0;
  return grown ? absl::OkStatus() : ErrnoError(kCannotCreate);
}

bool CannotShrink(const UniqueFd& file) {
  const int seals = fcntl(file.get(), F_GET_SEALS);
  return seals >= 0 && (seals & F_SEAL_SHRINK) != 0;
}

absl::StatusOr<UniqueFd> CreateSegmentFile(std::size_t bytes) {
  UniqueFd file = CreateGrowingFile();
  if (!file.valid()) return ErrnoError(kCannotCreate);
  MUSTER_RETURN_IF_ERROR(Grow(file, bytes));
  if (fcntl(file.get(), F_ADD_SEALS, F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return ErrnoError(kCannotCreate);
  }
  return file;
}

absl::StatusOr<Segment> MapSegment(const UniqueFd& file, std::size_t bytes) {
  if (!CannotShrink(file)) return absl::DataLossError("the shared memory is not sealed");
  struct stat facts = {};
  if (fstat(file.get(), &facts) != 0 || std::cmp_not_equal(facts.st_size, bytes)) {
    return absl::DataLossError("the shared memory has the wrong size");
  }
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (address == MAP_FAILED) return ErrnoError("cannot map shared memory");
  return Segment(static_cast<std::byte*>(address), Unmap{bytes});
}

}  // namespace muster
