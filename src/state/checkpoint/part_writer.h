#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include <absl/status/statusor.h>

#include "state/checkpoint/manifest.h"
#include "state/checkpoint/stored_checkpoint.h"
#include "state/transfer/snapshot.h"

namespace muster {

// A smaller state is always written whole, into one file. Each writer of a larger one gets at least
// half as much.
inline constexpr std::uint64_t kLargeState = std::uint64_t{64} << 20U;

// Writes the files of one part. It is the one reader of its snapshot, and tells that of each block
// which it needs no more. The calls come in this order, and all are interruptible.
class PartWriter {
 public:
  PartWriter(const Part& part, Snapshot& state);

  // Reads the whole state, and touches no storage.
  absl::Status Hash();
  // Picks the files of the shard's last checkpoint that are still of use.
  void Reuse(const StoredShard& previous);
  // Whether `stored` has just this state.
  bool Matches(const StoredShard& stored) const;
  // The manifest comes last, when all else is durable. A failure leaves no file behind.
  absl::Status Write(const std::filesystem::path& directory);

  std::uint64_t written_bytes() const { return written_bytes_; }

 private:
  struct Piece {
    std::size_t buffer = 0;
    Manifest::Chunk chunk;
    bool is_own = false;
    bool is_reused = false;
  };

  const StateBuffer& BufferOf(const Piece& piece) const;
  std::size_t FirstBlockOf(const Piece& piece) const;
  // Gives its checksum. `output` may be null.
  absl::StatusOr<std::uint64_t> Read(const Piece& piece, OutputFile* output);
  void Release(const Piece& piece);
  absl::Status WriteFiles(const std::filesystem::path& directory);
  absl::Status WriteData(const std::filesystem::path& directory, bool is_whole);

  const Part part_;
  Snapshot& state_;
  std::vector<Piece> pieces_;  // Of all writers, in the order of the buffers.
  std::uint64_t state_hash_ = 0;
  std::vector<Manifest::File> files_;
  std::vector<std::filesystem::path> originals_;  // Of the first files, which are reused.
  std::uint64_t written_bytes_ = 0;
  StateImage::Scratch scratch_;
};

}  // namespace muster
