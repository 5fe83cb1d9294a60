#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "state/checkpoint/stop_record.h"

namespace muster {

// A Replica's place among those that its program runs in turn. A restarted program makes the same
// ones in the same order, and so gives them the same numbers and folders. Thread-safe.
class Stage {
 public:
  // The first that this process has neither finished nor made ready. `job` tells a coordinator and
  // a rank from others, `root` is the folder that the program gives, if any, and `earlier` are the
  // roots of stages that other processes have finished. OutOfRange: there are too many.
  static absl::StatusOr<Stage> Take(const std::string& job, const std::string& root,
                                    const std::vector<std::string>& earlier);

  int number() const { return number_; }
  // A folder of its own, which is below the root if an earlier stage has that. Empty for none.
  const std::string& folder() const;
  const std::string& root() const;
  // An earlier one was made ready too, and the program has yet to finish that.
  bool queued() const { return queued_; }

  void Begin() const;
  // The stop is recorded when the next stage begins, as the program has then gone on from it.
  void Finish(std::optional<StopRecord> stop) const;
  // The hash of the state on which the last try at this stage failed.
  void NoteFailure(std::optional<std::uint64_t> hash) const;
  std::optional<std::uint64_t> failed_on() const;

  struct Entry;

 private:
  Stage() = default;

  int number_ = 0;
  bool queued_ = false;
  std::shared_ptr<Entry> entry_;
  std::shared_ptr<Entry> before_;
  std::shared_ptr<bool> alive_ = std::make_shared<bool>();  // The entry outlives this object.
};

}  // namespace muster
