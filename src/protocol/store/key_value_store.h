#pragma once

#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include <absl/container/btree_map.h>
#include <absl/container/btree_set.h>
#include <absl/strings/string_view.h>

#include "protocol/store/calls.h"
#include "protocol/store/outbox.h"

namespace muster::store {

// Without slashes at the ends, or runs of them.
std::string NormalizeKey(absl::string_view key);

// ResourceExhausted: the message names the key and the limit.
absl::Status CheckKey(const std::string& key);
absl::Status CheckValueSize(absl::string_view key, std::size_t bytes);

class KeyValueStore {
 public:
  // `max_bytes` covers keys, values, the keys of waiting calls, and an overhead for each.
  explicit KeyValueStore(std::size_t max_bytes) : max_bytes_(max_bytes) {}

  // An error changes nothing. These three may also answer waiting calls.
  Reply Apply(const Set& set, Outbox& outbox);
  Reply Apply(const Add& add, Outbox& outbox);
  Reply Apply(const CompareAndSet& swap, Outbox& outbox);
  Reply Apply(const List& list, Outbox& outbox) const;
  Reply Apply(const Delete& erase, Outbox& outbox);

  void Await(absl::Time now, CallId call, Get get, Outbox& outbox);
  bool Abandon(CallId call);

  void Expire(absl::Time now, Outbox& outbox);
  absl::Time next_deadline() const;

  void Restore(const Record& record);
  void Snapshot(std::vector<Record>& records) const;

  std::size_t keys() const { return values_.size(); }
  std::size_t bytes() const { return bytes_; }

 private:
  struct Wait {
    Get get;
    std::size_t missing = 0;  // The index of the key that it watches.
    absl::Time deadline;
  };

  Value Find(absl::string_view key) const;
  absl::Status Store(const std::vector<Entry>& entries, bool overwrite, Outbox& outbox);
  absl::Status CheckRoom(std::size_t added, std::size_t freed) const;
  void Erase(const Delete& erase);
  Reply Read(const std::vector<std::string>& keys) const;
  bool FindMissing(Wait& wait) const;
  void Wake(const std::string& key, Outbox& outbox);

  std::size_t max_bytes_;
  std::size_t bytes_ = 0;
  absl::btree_map<std::string, Value> values_;
  absl::btree_map<CallId, Wait> waits_;
  absl::btree_set<std::pair<std::string, CallId>> watchers_;
  absl::btree_set<std::pair<absl::Time, CallId>> deadlines_;
};

}  // namespace muster::store
