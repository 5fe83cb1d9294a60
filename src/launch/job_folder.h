#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>

#include <absl/status/status.h>

#include "state/checkpoint/folder_lock.h"

namespace muster::launch {

// Where this node's workers keep checkpoints: in a folder that the user has named, or else in one
// that is this run's alone, which they make when they need it.
class JobFolder {
 public:
  // `run` is the same on all nodes of a job, and so is the folder if they share a file system.
  void ChooseDefault(std::uint64_t run);
  const std::filesystem::path& default_path() const { return default_; }  // Empty if there is none.
  bool uses_default() const { return uses_default_; }

  // A worker's word. With a `run`, the folder is locked for as long as this lives.
  void Note(const std::filesystem::path& folder, std::uint64_t run);
  void NoteRescue(const std::filesystem::path& folder) { rescued_ = folder; }

  // A program that skips a stage gives its result to the next. Then the last one is left over.
  absl::Status CheckNoLaterStage(int last_stage) const;

  enum class Ending : std::uint8_t {
    kClean,  // Every worker has got to the end of its program.
    kFinished,
    kUnfinished,
  };
  // Removes what is needed no more, and says where the state is. Empty if no worker had a folder.
  std::string Close(Ending ending);

 private:
  bool IsDefault(const std::filesystem::path& folder) const;

  std::filesystem::path default_;
  bool uses_default_ = false;
  std::filesystem::path last_;
  std::filesystem::path rescued_;
  std::filesystem::path locked_;
  // Another job would begin with the first stage's folder.
  std::unique_ptr<FolderLock> first_lock_;
  std::unique_ptr<FolderLock> last_lock_;
};

}  // namespace muster::launch
