#include "protocol/store/key_value_store.h"

#include <algorithm>
#include <memory>

#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include "base/status.h"
#include "base/text.h"
#include "base/time.h"
#include "protocol/store/options.h"

namespace muster::store {
namespace {

constexpr std::size_t kOverheadBytes = 128;

std::size_t Cost(const std::string& key, const Value& value) {
  return kOverheadBytes + key.size() + (value ? value->size() : 0);
}

// A waiting call's keys are held once as given, and one of them once more.
std::size_t Cost(const Get& get) {
  std::size_t bytes = kOverheadBytes;
  for (const std::string& key : get.keys) bytes += sizeof(std::string) + 2 * key.size();
  return bytes;
}

std::string PrefixBelow(const std::string& key, bool has_root) {
  return key.empty() && has_root ? key : key + "/";
}

Reply Batch(std::vector<Entry> entries) {
  std::size_t bytes = 0;
  for (const Entry& entry : entries) bytes += Cost(entry.key, entry.value);
  if (bytes <= kMaxBatchBytes) return {.entries = std::move(entries)};
  return {absl::ResourceExhaustedError(
      absl::StrFormat("the answer would take %s, over the limit of %s; ask for fewer keys at once",
                      HumanBytes(bytes), HumanBytes(kMaxBatchBytes)))};
}

}  // namespace

std::string NormalizeKey(absl::string_view key) {
  return absl::StrJoin(absl::StrSplit(key, '/', absl::SkipEmpty()), "/");
}

absl::Status CheckKey(const std::string& key) {
  if (key.size() <= kMaxKeyBytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrFormat("the key %s has %d bytes, over the limit of %s", Quoted(key), key.size(),
                      HumanBytes(kMaxKeyBytes)));
}

absl::Status CheckValueSize(absl::string_view key, std::size_t bytes) {
  if (bytes <= kMaxValueBytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrFormat("the value of %s has %d bytes, over the limit of %s", Quoted(key), bytes,
                      HumanBytes(kMaxValueBytes)));
}

Value KeyValueStore::Find(absl::string_view key) const {
  const auto found = values_.find(NormalizeKey(key));
  return found == values_.end() ? nullptr : found->second;
}

Reply KeyValueStore::Apply(const Set& set, Outbox& outbox) {
  return {Store(set.entries, set.overwrite, outbox)};
}

Reply KeyValueStore::Apply(const Add& add, Outbox& outbox) {
  std::int64_t sum = 0;
  if (const Value value = Find(add.key); value && !absl::SimpleAtoi(*value, &sum)) {
    return {absl::FailedPreconditionError(
        absl::StrFormat("cannot add to %s, whose value %s is not a 64-bit integer", Quoted(add.key),
                        Quoted(*value)))};
  }
  if (__builtin_add_overflow(sum, add.amount, &sum)) {
    return {absl::FailedPreconditionError(
        absl::StrFormat("adding %d to %s would overflow 64 bits", add.amount, Quoted(add.key)))};
  }
  std::vector<Entry> entries = {{add.key, std::make_shared<const std::string>(absl::StrCat(sum))}};
  if (absl::Status error = Store(entries, /*overwrite=*/true, outbox); !error.ok()) return {error};
  return {.number = sum, .entries = std::move(entries)};
}

Reply KeyValueStore::Apply(const CompareAndSet& swap, Outbox& outbox) {
  if (absl::Status error = CheckKey(swap.key); !error.ok()) return {error};
  const Value value = Find(swap.key);
  const bool matches = value && swap.expected ? *value == *swap.expected : value == swap.expected;
  if (matches) {
    const absl::Status error = Store({{swap.key, swap.desired}}, /*overwrite=*/true, outbox);
    if (!error.ok()) return {error};
  }
  return {.number = matches ? 1 : 0, .entries = {{swap.key, Find(swap.key)}}};
}

Reply KeyValueStore::Apply(const List& list, Outbox& /*outbox*/) const {
  if (absl::Status error = CheckKey(list.directory); !error.ok()) return {error};
  const std::string prefix = PrefixBelow(NormalizeKey(list.directory), list.has_root);
  std::vector<Entry> entries;
  for (auto at = values_.lower_bound(prefix); at != values_.end() && at->first.starts_with(prefix);
       ++at) {
    if (!at->first.empty()) entries.push_back({at->first, at->second});
  }
  return Batch(std::move(entries));
}

Reply KeyValueStore::Apply(const Delete& erase, Outbox& outbox) {
  if (absl::Status error = CheckKey(erase.key); !error.ok()) return {error};
  Erase(erase);
  outbox.record.erased = erase;
  return {};
}

void KeyValueStore::Erase(const Delete& erase) {
  const std::string key = NormalizeKey(erase.key);
  if (const auto entry = values_.extract(key)) bytes_ -= Cost(entry.key(), entry.mapped());
  const std::string prefix = PrefixBelow(key, erase.has_root);
  for (auto at = values_.lower_bound(prefix);
       at != values_.end() && at->first.starts_with(prefix);) {
    bytes_ -= Cost(at->first, at->second);
    at = values_.erase(at);
  }
}

// It may pass the limit, which was perhaps another when these were written.
void KeyValueStore::Restore(const Record& record) {
  if (record.erased) Erase(*record.erased);
  for (const auto& [key, value] : record.written) {
    const auto [at, is_new] = values_.try_emplace(key);
    if (!is_new) bytes_ -= Cost(key, at->second);
    at->second = value;
    bytes_ += Cost(key, value);
  }
}

void KeyValueStore::Snapshot(std::vector<Record>& records) const {
  constexpr std::size_t kRecordBytes = std::size_t{4} << 20U;
  std::size_t filled = kRecordBytes;
  for (const auto& [key, value] : values_) {
    if (filled >= kRecordBytes) {
      records.emplace_back();
      filled = 0;
    }
    records.back().written.push_back({key, value});
    filled += Cost(key, value);
  }
}

absl::Status KeyValueStore::Store(const std::vector<Entry>& entries, bool overwrite,
                                  Outbox& outbox) {
  absl::btree_map<std::string, Value> batch;
  for (const Entry& entry : entries) {
    MUSTER_RETURN_IF_ERROR(CheckKey(entry.key));
    const Value value = entry.value ? entry.value : std::make_shared<const std::string>();
    MUSTER_RETURN_IF_ERROR(CheckValueSize(entry.key, value->size()));
    const auto [at, is_new] = batch.insert_or_assign(NormalizeKey(entry.key), value);
    if (!overwrite && (!is_new || values_.contains(at->first))) {
      return absl::AlreadyExistsError(absl::StrFormat("the key %s exists", Quoted(entry.key)));
    }
  }

  std::size_t added = 0;
  std::size_t freed = 0;
  for (const auto& [key, value] : batch) {
    added += Cost(key, value);
    if (const auto old = values_.find(key); old != values_.end()) freed += Cost(key, old->second);
  }
  MUSTER_RETURN_IF_ERROR(CheckRoom(added, freed));
  bytes_ = bytes_ + added - freed;
  for (const auto& [key, value] : batch) {
    values_.insert_or_assign(key, value);
    outbox.record.written.push_back({key, value});
  }
  for (const auto& [key, value] : batch) Wake(key, outbox);
  return absl::OkStatus();
}

absl::Status KeyValueStore::CheckRoom(std::size_t added, std::size_t freed) const {
  if (bytes_ + added - freed <= max_bytes_) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "the store holds %s, and %s more would pass its limit of %s; delete some keys",
      HumanBytes(bytes_), HumanBytes(added - freed), HumanBytes(max_bytes_)));
}

Reply KeyValueStore::Read(const std::vector<std::string>& keys) const {
  std::vector<Entry> entries;
  entries.reserve(keys.size());
  for (const std::string& key : keys) entries.push_back({key, Find(key)});
  return Batch(std::move(entries));
}

// It goes on from the last missing key, so that keys set in order cost one pass. It then wraps
// around, since one that was there may have been deleted.
bool KeyValueStore::FindMissing(Wait& wait) const {
  const std::vector<std::string>& keys = wait.get.keys;
  for (std::size_t tried = 0; tried < keys.size(); ++tried) {
    if (!Find(keys[wait.missing])) return true;
    wait.missing = (wait.missing + 1) % keys.size();
  }
  return false;
}

void KeyValueStore::Await(absl::Time now, CallId call, Get get, Outbox& outbox) {
  for (const std::string& key : get.keys) {
    if (absl::Status error = CheckKey(key); !error.ok()) return outbox.Answer(call, error);
  }
  const absl::Time deadline = now + get.timeout;
  Wait wait = {.get = std::move(get), .deadline = deadline};
  if (!wait.get.wait || !FindMissing(wait)) return outbox.Answer(call, Read(wait.get.keys));
  if (absl::Status error = CheckRoom(Cost(wait.get), 0); !error.ok())
    return outbox.Answer(call, error);

  bytes_ += Cost(wait.get);
  watchers_.emplace(NormalizeKey(wait.get.keys[wait.missing]), call);
  deadlines_.emplace(deadline, call);
  waits_.emplace(call, std::move(wait));
}

void KeyValueStore::Wake(const std::string& key, Outbox& outbox) {
  while (true) {
    const auto watcher = watchers_.lower_bound({key, CallId{}});
    if (watcher == watchers_.end() || watcher->first != key) return;
    const CallId call = watcher->second;
    watchers_.erase(watcher);
    Wait& wait = waits_.at(call);
    if (FindMissing(wait)) {
      watchers_.emplace(NormalizeKey(wait.get.keys[wait.missing]), call);
    } else {
      outbox.Answer(call, Read(wait.get.keys));
      Abandon(call);
    }
  }
}

bool KeyValueStore::Abandon(CallId call) {
  const auto entry = waits_.extract(call);
  if (!entry) return false;
  const Wait& wait = entry.mapped();
  watchers_.erase({NormalizeKey(wait.get.keys[wait.missing]), call});
  deadlines_.erase({wait.deadline, call});
  bytes_ -= Cost(wait.get);
  return true;
}

void KeyValueStore::Expire(absl::Time now, Outbox& outbox) {
  while (next_deadline() <= now) {
    const CallId call = deadlines_.begin()->second;
    const Wait& wait = waits_.at(call);
    outbox.Answer(call, absl::DeadlineExceededError(absl::StrFormat(
                            "nobody set the key %s within %s", Quoted(wait.get.keys[wait.missing]),
                            HumanDuration(std::max(wait.get.timeout, absl::ZeroDuration())))));
    Abandon(call);
  }
}

absl::Time KeyValueStore::next_deadline() const {
  return deadlines_.empty() ? absl::InfiniteFuture() : deadlines_.begin()->first;
}

}  // namespace muster::store
