#pragma once

#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>

#include "coordinator/storage/storage.h"
#include "protocol/store/record.h"

namespace muster {

// The coordination service's records: a snapshot, and the changes since. Not thread-safe.
//
// Format 1: the byte 1 and "muster-store\n", and then frames. The first has the snapshot, and each
// later one what was appended at once. A frame is its content's size and XXH3-64, the XXH3-64 of
// those two seeded with the frame's offset, and the content: muster.v1.JournalRecords, each after
// its size. Every number has 8 bytes, the least significant first.
class Journal {
 public:
  explicit Journal(std::shared_ptr<Storage> storage) : storage_(std::move(storage)) {}

  // An appended frame that is damaged and has no whole one after it was cut off by a crash, before
  // any call learned of it, and is left out. DataLoss: there is other damage.
  absl::Status Replay(absl::FunctionRef<void(const store::Record&)> apply) const;

  absl::Status Rewrite(const std::vector<store::Record>& snapshot);
  absl::Status Append(const std::vector<store::Record>& changes);  // After a Rewrite().

  bool wants_rewrite() const;  // The changes have outgrown the snapshot.

 private:
  std::shared_ptr<Storage> storage_;
  std::size_t snapshot_bytes_ = 0;
  std::size_t bytes_ = 0;
  std::size_t appends_ = 0;
};

}  // namespace muster
