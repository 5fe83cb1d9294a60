#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

#include "coordinator/storage/storage.h"

namespace muster {

// Keeps a state directory or an etcd prefix to one job, which is known by its token. Not
// thread-safe.
//
// Format 1: a small record with the magic line "muster-owner\n". Its content is 16 bytes of salt,
// 16 of scrypt (N = 16,384, r = 8, p = 1) of the token, and 16 of the same of the allocation, or
// zeros.
class Ownership {
 public:
  struct Options {
    std::string token;
    // Where a token changes when its job is requeued: the scheduler's id, which does not.
    std::string allocation;
    std::string place;   // For errors: "the state directory ...".
    std::string flag;    // The one that names the place.
    std::string record;  // What to delete to give the place away.
  };

  enum class Match : std::uint8_t {
    kSame,
    kUnproven,  // Neither has a token, or they only share an allocation.
  };

  explicit Ownership(Options options) : options_(std::move(options)) {}

  // AlreadyExists: `record` is another job's. DataLoss: it is damaged. The same record is slow
  // only the first time.
  absl::StatusOr<Match> Compare(const std::string& record);

  // Call before anything else is read or written. State that has no owner becomes this job's. Fails
  // as Compare() does, and also if an unproven owner's job has ended, unless `seen_alive`.
  absl::Status Claim(const std::shared_ptr<Storage>& storage, bool seen_alive = false);

 private:
  absl::Status Derive(absl::string_view salt);

  const Options options_;
  std::string own_;  // The content of this job's record, with the salt that was last seen.
};

}  // namespace muster
