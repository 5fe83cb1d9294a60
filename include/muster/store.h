#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <absl/time/time.h>

namespace muster {

class StoreLink;

// A view of the job's key-value store. Cheap to copy, and thread-safe. Its calls fail once the
// client that it came from has shut down or failed.
//
// Keys are paths: slashes at the ends and repeated ones do not count. Values are any bytes.
// ResourceExhausted: a key is over 64 KiB, a value over 256 MiB, or the store is full.
class Store {
 public:
  using Entry = std::pair<std::string, std::string>;
  enum class Overwrite : bool { kNo, kYes };

  struct Exchange {
    bool done = false;
    std::optional<std::string> value;  // What the key has now.
  };

  // AlreadyExists: with Overwrite::kNo, a key is there. Then nothing is set.
  absl::Status Set(const std::string& key, std::string value,
                   Overwrite overwrite = Overwrite::kYes) const;
  absl::Status SetMany(std::vector<Entry> entries, Overwrite overwrite = Overwrite::kYes) const;

  // These wait until the keys exist. DeadlineExceeded names one that does not.
  absl::StatusOr<std::string> Get(const std::string& key, absl::Duration timeout) const;
  absl::StatusOr<std::vector<std::string>> GetMany(const std::vector<std::string>& keys,
                                                   absl::Duration timeout) const;

  absl::StatusOr<std::optional<std::string>> TryGet(const std::string& key) const;

  // Every entry below `directory`, at any depth, in byte order. Keys are relative to this view.
  absl::StatusOr<std::vector<Entry>> List(const std::string& directory) const;

  // The key and everything below it. It is no error if there is none.
  absl::Status Delete(const std::string& key) const;

  // Adds to a decimal integer, zero if missing, and returns the sum.
  absl::StatusOr<std::int64_t> Add(const std::string& key, std::int64_t amount) const;

  // Sets the key if it has the value `expected`, or is missing and none is expected.
  absl::StatusOr<Exchange> CompareAndSet(const std::string& key,
                                         const std::optional<std::string>& expected,
                                         std::string desired) const;

  // The view in which "key" is this one's "prefix/key".
  Store WithPrefix(const std::string& prefix) const;

 private:
  friend class CoordinationClient;
  Store(std::shared_ptr<StoreLink> link, std::string prefix);

  std::shared_ptr<StoreLink> link_;
  std::string prefix_;
};

}  // namespace muster
