#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include <absl/status/statusor.h>

#include "state/checkpoint/stored_checkpoint.h"

namespace muster {

struct Exported {
  std::size_t tensors = 0;
  std::uint64_t bytes = 0;
};

// Writes the checkpoint's tensors whole into one new safetensors file, with one of them in memory
// at a time. With `only`, it takes those below that name, and leaves the name out. A failure leaves
// no file. Interruptible.
//   InvalidArgument: the file is there already, or no tensor is below `only`.
absl::StatusOr<Exported> ExportCheckpoint(StoredCheckpoint& stored,
                                          const std::filesystem::path& file,
                                          const std::string& only);

}  // namespace muster
