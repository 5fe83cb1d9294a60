#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

namespace muster {

// Where a coordinator keeps what must outlive it: three strings of bytes, each of which is used by
// one thread at a time. What a call has written survives a power cut once the call returns. After
// any error, the coordinator must stop using it.
class Storage {
 public:
  enum class Part : std::uint8_t {
    kQuorum,   // See quorum_record.h.
    kJournal,  // See journal.h.
    kOwner,    // See ownership.h. It is small, and is never appended to.
  };

  virtual ~Storage() = default;

  // Empty if it was never written. Call it before the other two.
  virtual absl::StatusOr<std::optional<std::string>> Read(Part part) = 0;
  // A crash leaves the old bytes or the new.
  virtual absl::Status Replace(Part part, absl::string_view bytes) = 0;
  // After a Replace(). A crash may leave any of the bytes out.
  virtual absl::Status Append(Part part, absl::string_view bytes) = 0;

  virtual std::string NameOf(Part part) const = 0;  // For errors.

  // Not OK from the moment that another coordinator may have taken over. Cheap and thread-safe.
  virtual absl::Status CheckLease() const { return absl::OkStatus(); }
  virtual std::uint64_t term() const { return 0; }  // Rises with each election.
};

}  // namespace muster
