#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

#include "muster/state.h"
#include "state/checkpoint/parts.h"

namespace muster {

// What one shard's data file holds. docs/checkpoints.md gives the text's format.
struct Manifest {
  static constexpr std::size_t kMaxBytes = std::size_t{128} << 20U;

  struct Entry {
    StateBuffer buffer;
    std::uint64_t checksum = 0;
  };

  CheckpointId id;
  Shard shard;
  std::uint64_t header_bytes = 0;  // All that comes before the first buffer.
  std::uint64_t header_checksum = 0;
  std::vector<Entry> entries;  // In the file's order, with nothing between them.

  std::uint64_t FileBytes() const;
};

std::string FormatManifest(const Manifest& manifest);

// The buffers get no memory.
//   DataLoss: the text is damaged.
//   FailedPrecondition: it is whole, and has a format that this release does not know.
absl::StatusOr<Manifest> ParseManifest(absl::string_view text);

}  // namespace muster
