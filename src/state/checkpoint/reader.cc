#include "state/checkpoint/reader.h"

#include <filesystem>
#include <optional>
#include <utility>
#include <vector>

#include <absl/strings/str_format.h>

#include "base/log.h"
#include "base/path.h"
#include "base/status.h"
#include "base/text.h"
#include "state/checkpoint/part_files.h"
#include "state/transfer/receive_buffers.h"

namespace muster {
namespace {

namespace fs = std::filesystem;

absl::StatusOr<StoredState> ReadPart(const fs::path& folder, const Part& part) {
  const fs::path path = folder / part.Name();
  if (part.shard.count > 1) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s is one of %d shards, which only a job with as many ranks per replica can read",
        QuotedPath(path), part.shard.count));
  }
  MUSTER_ASSIGN_OR_RETURN(Manifest manifest, InspectPart(folder, part));
  State state;
  for (const Manifest::Entry& entry : manifest.entries) state.push_back(entry.buffer);
  ReceiveBuffers memory({}, {});
  MUSTER_ASSIGN_OR_RETURN(state, memory.Allocate(std::move(state)));
  for (std::size_t i = 0; i < state.size(); ++i) manifest.entries[i].buffer = state[i];
  MUSTER_RETURN_IF_ERROR(ReadData(folder, manifest));
  return StoredState{part.id.step, {std::move(state), memory.memory(), path}};
}

}  // namespace

absl::StatusOr<StoredState> ReadCheckpoint(const std::string& path) {
  MUSTER_ASSIGN_OR_RETURN(fs::path given, ParseLocalPath(path));
  given = given.lexically_normal();
  if (!given.has_filename() || given.filename() == Part::kDataFile) given = given.parent_path();
  if (const std::optional<Part> part = Part::FromName(given.filename().native())) {
    return ReadPart(given.parent_path(), *part);
  }
  MUSTER_ASSIGN_OR_RETURN(const std::vector<Checkpoint> found, FindCheckpoints(given));
  absl::StatusOr<StoredState> read =
      absl::InvalidArgumentError("there is no checkpoint in " + QuotedPath(given));
  for (const Checkpoint& checkpoint : found) {
    if (!checkpoint.complete()) continue;
    if (absl::IsDataLoss(read.status())) {
      LogWarning(
          absl::StrFormat("%s; trying step %d", read.status().message(), checkpoint.id.step));
    }
    read = ReadPart(given, checkpoint.parts[0]);
    if (!absl::IsDataLoss(read.status())) break;
  }
  return read;
}

}  // namespace muster
