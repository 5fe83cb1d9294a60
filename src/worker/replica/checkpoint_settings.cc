#include "worker/replica/checkpoint_settings.h"

#include <filesystem>
#include <optional>

#include <absl/strings/match.h>
#include <absl/strings/str_format.h>

#include "base/path.h"
#include "base/posix.h"
#include "base/status.h"

namespace muster {

absl::StatusOr<CheckpointRoot> ChooseCheckpointRoot(const Replica::Options& options,
                                                    bool follows_launcher, bool supervised) {
  const char* source = "checkpoint_dir";
  std::optional<std::string> given = options.checkpoint_dir;
  if (!given && follows_launcher) {
    given = GetEnv(source = "MUSTER_CHECKPOINT_DIR");
    if (given && absl::EqualsIgnoreCase(*given, "none")) return CheckpointRoot{};
  }
  const bool is_default = !given && supervised;
  if (is_default) given = GetEnv(source = "MUSTER_JOB_DIR");
  if (!given) return CheckpointRoot{};
  const absl::StatusOr<std::filesystem::path> path = ParseLocalPath(*given);
  MUSTER_RETURN_IF_ERROR(WithContext(path.status(), source));
  // So that "saved", "saved/" and "./saved" are known to be one.
  std::error_code error;
  const std::filesystem::path canonical = std::filesystem::weakly_canonical(*path / "", error);
  const std::filesystem::path& best = error ? *path : canonical;
  return CheckpointRoot{best.has_filename() ? best : best.parent_path(), is_default};
}

std::vector<std::string> RescueFolders(std::uint64_t run, int stage) {
  const std::string name = absl::StrFormat("muster-rescued-%016x-%d", run, stage + 1);
  return {"./" + name, "~/" + name, GetEnv("TMPDIR").value_or("/var/tmp") + "/" + name};
}

}  // namespace muster
