#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include <absl/status/statusor.h>

#include "base/posix.h"
#include "collective/transport/shm_segment.h"

// All of a process's shared arrays lie in one memory file, its heap. So a peer needs one descriptor
// and one mapping, however many arrays there are. All of this is thread-safe but PeerHeap.
namespace muster {

// Where some elements lie in their process's heap.
struct HeapPlace {
  std::uint64_t offset = 0;
  bool whole = false;  // They are all of an array, so RelocateShared() can take them from a peer.
};

// Empty unless the memory is within one array of the heap.
std::optional<HeapPlace> FindInHeap(std::span<const std::byte> memory);

// Once FindInHeap() has found anything.
const UniqueFd& HeapFile();

// Gives a whole array new pages of zeros at the same address. Its old place is never used again, so
// a peer may go on writing there.
void RelocateShared(std::byte* array);

// Another process's heap, as this one maps it.
class PeerHeap {
 public:
  bool has_file() const { return file_.valid(); }
  void set_file(UniqueFd file) { file_ = std::move(file); }

  // Valid until the next call. DataLoss: the file has no such bytes, or could lose them.
  absl::StatusOr<std::byte*> Map(std::uint64_t offset, std::size_t bytes);

 private:
  UniqueFd file_;
  Segment mapped_;
};

}  // namespace muster
