#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

#include "muster/state.h"
#include "state/checkpoint/names.h"

namespace muster {

// Where one part's bytes are. docs/checkpoints.md gives the text's format.
struct Manifest {
  static constexpr std::size_t kMaxBytes = std::size_t{128} << 20U;

  struct File {
    FileName name;
    std::uint64_t bytes = 0;
    std::uint64_t header_bytes = 0;  // All that comes before the first buffer.
    std::uint64_t header_checksum = 0;

    friend bool operator==(const File&, const File&) = default;
  };

  // A range of a buffer's bytes.
  struct Chunk {
    std::uint64_t begin = 0;
    std::uint64_t bytes = 0;
    std::uint64_t checksum = 0;
    std::size_t file = 0;
    std::uint64_t file_offset = 0;

    bool HasSameBytes(const Chunk& other) const {
      return begin == other.begin && bytes == other.bytes && checksum == other.checksum;
    }
    friend bool operator==(const Chunk&, const Chunk&) = default;
  };

  struct Entry {
    StateBuffer buffer;
    std::vector<Chunk> chunks;
  };

  CheckpointId id;
  Shard shard;
  Shard writer;
  std::vector<File> files;
  std::vector<Entry> entries;
};

std::string FormatManifest(const Manifest& manifest);

// Of any format so far. The buffers get no memory, and each chunk lies in its buffer and its file.
//   DataLoss: the text is damaged.
//   FailedPrecondition: it is whole, and has a format that this release does not know.
absl::StatusOr<Manifest> ParseManifest(absl::string_view text);

}  // namespace muster
