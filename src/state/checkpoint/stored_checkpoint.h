#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "state/checkpoint/directories.h"
#include "state/checkpoint/file_store.h"
#include "state/checkpoint/manifest.h"

namespace muster {

// The manifests of one shard's writers, as one. Each buffer's chunks cover it, in order.
struct StoredShard {
  std::filesystem::path directory;
  std::vector<Manifest::File> files;
  std::map<std::string, Manifest::Entry> entries;

  std::filesystem::path PathOf(std::size_t file) const {
    return directory / files[file].name.Format();
  }
};

// The checkpoint that `directory` is, under any name, by its manifest. Empty if it has none.
absl::StatusOr<std::optional<Checkpoint>> IdentifyCheckpoint(
    const std::filesystem::path& directory);

// The files of a complete checkpoint. Whatever moves data is interruptible.
//   DataLoss: damaged or unreadable. The message names the file and the cause.
//   FailedPrecondition: it has a later release's format.
class StoredCheckpoint {
 public:
  static absl::StatusOr<StoredCheckpoint> Open(const Checkpoint& checkpoint);

  CheckpointId id() const { return checkpoint_.id; }
  const std::filesystem::path& path() const { return checkpoint_.directories[0]; }
  int shards() const { return shards_; }
  int writers() const { return manifests_[0].writer.count; }
  std::optional<absl::Time> WrittenAt() const;

  // Checks all that can be known without reading the data. It lasts as long as this object.
  absl::StatusOr<const StoredShard*> ReadShard(int index);
  absl::StatusOr<std::vector<const StoredShard*>> ReadShards();

  struct ChunkRead {
    const StoredShard* shard = nullptr;
    const Manifest::Entry* entry = nullptr;
    const Manifest::Chunk* chunk = nullptr;
    // Where its bytes go. Without either, they are only checked.
    std::byte* memory = nullptr;
    std::function<absl::Status(std::uint64_t begin, std::span<const std::byte>)> take;
  };
  // In the order in which they are stored. After an error their memory holds anything.
  absl::Status Read(std::vector<ChunkRead> reads);

  absl::Status Verify();  // Reads everything.

 private:
  StoredCheckpoint() = default;

  absl::Status AddPart(const FileName& name, int index, StoredShard& shard) const;
  absl::Status OpenData(const StoredShard& shard, std::size_t file);
  absl::Status ReadAndCheck(const ChunkRead& read, const std::string& what);

  Checkpoint checkpoint_;
  int shards_ = 1;
  std::vector<FileName> manifests_;  // Of the first directory.
  std::map<int, StoredShard> read_;

  std::set<std::filesystem::path> checked_headers_;
  std::filesystem::path open_path_;
  std::unique_ptr<InputFile> open_file_;
  std::vector<std::byte> piece_;
};

}  // namespace muster
