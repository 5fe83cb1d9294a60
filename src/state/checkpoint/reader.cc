#include "state/checkpoint/reader.h"

#include <filesystem>
#include <optional>
#include <system_error>
#include <utility>

#include <absl/strings/str_format.h>

#include "base/log.h"
#include "base/path.h"
#include "base/status.h"
#include "state/checkpoint/resharding.h"
#include "state/transfer/receive_buffers.h"

namespace muster {

namespace fs = std::filesystem;

absl::StatusOr<std::vector<Checkpoint>> CheckpointsAt(const std::string& path) {
  MUSTER_ASSIGN_OR_RETURN(fs::path given, ParseStorePath(path));
  if (!IsUrl(given)) given = given.lexically_normal();
  if (!given.has_filename() || FileName::Parse(given.filename().native()))
    given = given.parent_path();
  if (std::error_code unused; !IsUrl(given) && fs::is_regular_file(given, unused))
    return absl::InvalidArgumentError(QuotedPath(given) + " is a file; a checkpoint is a folder");
  const std::optional<DirectoryName> name = DirectoryName::Parse(given.filename().native());
  MUSTER_ASSIGN_OR_RETURN(std::vector<Checkpoint> found,
                          FindCheckpoints(name ? given.parent_path() : given));
  if (name) {
    std::erase_if(found,
                  [&](auto& each) { return std::ranges::count(each.directories, given) == 0; });
  }
  if (!found.empty()) return found;
  MUSTER_ASSIGN_OR_RETURN(const std::optional<Checkpoint> renamed, IdentifyCheckpoint(given));
  if (renamed) return std::vector{*renamed};
  return absl::InvalidArgumentError("there is no checkpoint in " + QuotedPath(given));
}

absl::Status UseNewest(const std::string& path,
                       absl::FunctionRef<absl::Status(StoredCheckpoint&)> use) {
  MUSTER_ASSIGN_OR_RETURN(const std::vector<Checkpoint> found, CheckpointsAt(path));
  absl::Status status = absl::InvalidArgumentError(
      QuotedPath(found[0].directories[0]) + " is not complete, and there is no other checkpoint");
  for (const Checkpoint& checkpoint : found) {
    if (!checkpoint.complete) continue;
    if (absl::IsDataLoss(status))
      LogWarning(absl::StrFormat("%s; trying step %d", status.message(), checkpoint.id.step));
    absl::StatusOr<StoredCheckpoint> stored = StoredCheckpoint::Open(checkpoint);
    status = stored.ok() ? use(*stored) : stored.status();
    if (!absl::IsDataLoss(status)) break;
  }
  return status;
}

absl::StatusOr<StoredState> ReadCheckpoint(const std::string& path) {
  StoredState read;
  MUSTER_RETURN_IF_ERROR(UseNewest(path, [&](StoredCheckpoint& stored) {
    read = {stored.id().step, {.checkpoint = stored.path()}};
    return ReadState(stored, {}, [&](const State& layout) -> absl::StatusOr<State> {
      ReceiveBuffers buffers({}, {});
      MUSTER_ASSIGN_OR_RETURN(read.contents.state, buffers.Allocate(layout));
      read.contents.memory = buffers.memory();
      return read.contents.state;
    });
  }));
  return read;
}

}  // namespace muster
