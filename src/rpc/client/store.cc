#include "muster/store.h"

#include <algorithm>
#include <cstddef>

#include <absl/strings/str_format.h>

#include "base/status.h"
#include "base/text.h"
#include "protocol/store/key_value_store.h"
#include "rpc/client/request_size_check.h"
#include "rpc/client/store_link.h"

namespace muster {
namespace {

absl::StatusOr<std::string> FullKey(const std::string& prefix, const std::string& key) {
  std::string full = prefix + key;
  MUSTER_RETURN_IF_ERROR(RequestSizeCheck().Add(full));
  return full;
}

store::Value Share(std::string value) {
  return std::make_shared<const std::string>(std::move(value));
}

// Each value of a reply is its alone, and the codec has not made it const.
std::string Take(const store::Value& value) {
  return std::move(const_cast<std::string&>(*value));  // NOLINT(*-const-cast)
}

absl::StatusOr<std::vector<std::optional<std::string>>> ValuesOf(
    const absl::StatusOr<store::Reply>& reply, std::size_t count) {
  if (!reply.ok()) return reply.status();
  if (reply->entries.size() != count) {
    return absl::InternalError(absl::StrFormat("the coordinator sent %d values for %d keys",
                                               reply->entries.size(), count));
  }
  std::vector<std::optional<std::string>> values(count);
  for (std::size_t i = 0; i < count; ++i) {
    if (const store::Value& value = reply->entries[i].value) values[i] = Take(value);
  }
  return values;
}

}  // namespace

// `prefix` is empty, or is normalised and ends in a slash.
Store::Store(std::shared_ptr<StoreLink> link, std::string prefix)
    : link_(std::move(link)), prefix_(std::move(prefix)) {}

Store Store::WithPrefix(const std::string& prefix) const {
  const std::string path = store::NormalizeKey(prefix_ + prefix);
  return {link_, path.empty() ? path : path + "/"};
}

absl::Status Store::Set(const std::string& key, std::string value, Overwrite overwrite) const {
  std::vector<Entry> entries;
  entries.emplace_back(key, std::move(value));
  return SetMany(std::move(entries), overwrite);
}

absl::Status Store::SetMany(std::vector<Entry> entries, Overwrite overwrite) const {
  store::Set request = {.overwrite = overwrite == Overwrite::kYes};
  RequestSizeCheck size_check;
  for (auto& [key, value] : entries) {
    const store::Entry& entry =
        request.entries.emplace_back(store::Entry{prefix_ + key, Share(std::move(value))});
    MUSTER_RETURN_IF_ERROR(size_check.Add(entry.key, entry.value->size()));
  }
  return link_->Call(std::move(request)).status();
}

absl::StatusOr<std::string> Store::Get(const std::string& key, absl::Duration timeout) const {
  MUSTER_ASSIGN_OR_RETURN(std::vector<std::string> values, GetMany({key}, timeout));
  return std::move(values.front());
}

absl::StatusOr<std::vector<std::string>> Store::GetMany(const std::vector<std::string>& keys,
                                                        absl::Duration timeout) const {
  MUSTER_RETURN_IF_ERROR(RequestSizeCheck::CheckCount(keys.size()));
  store::Get request = {.timeout = std::max(timeout, absl::ZeroDuration())};
  RequestSizeCheck size_check;
  for (const std::string& key : keys) {
    MUSTER_RETURN_IF_ERROR(size_check.Add(request.keys.emplace_back(prefix_ + key)));
  }
  const StoreLink::Wait wait = {request.timeout,
                                keys.size() == 1 ? "to set " + Quoted(keys[0]) : "to set the keys"};
  MUSTER_ASSIGN_OR_RETURN(auto found, ValuesOf(link_->Call(std::move(request), wait), keys.size()));
  std::vector<std::string> values;
  values.reserve(found.size());
  for (std::optional<std::string>& value : found) {
    if (!value) return absl::InternalError("the coordinator left out a value");
    values.push_back(*std::move(value));
  }
  return values;
}

absl::StatusOr<std::optional<std::string>> Store::TryGet(const std::string& key) const {
  MUSTER_ASSIGN_OR_RETURN(std::string full, FullKey(prefix_, key));
  store::Get request = {.keys = {std::move(full)}, .wait = false};
  MUSTER_ASSIGN_OR_RETURN(auto values, ValuesOf(link_->Call(std::move(request)), 1));
  return std::move(values.front());
}

absl::StatusOr<std::vector<Store::Entry>> Store::List(const std::string& directory) const {
  MUSTER_ASSIGN_OR_RETURN(std::string full, FullKey(prefix_, directory));
  MUSTER_ASSIGN_OR_RETURN(const store::Reply reply, link_->Call(store::List{std::move(full)}));
  std::vector<Entry> entries;
  entries.reserve(reply.entries.size());
  for (const auto& [key, value] : reply.entries) {
    if (!value || !key.starts_with(prefix_)) {
      return absl::InternalError("the coordinator listed a key that is not in the directory");
    }
    entries.emplace_back(key.substr(prefix_.size()), Take(value));
  }
  return entries;
}

absl::Status Store::Delete(const std::string& key) const {
  MUSTER_ASSIGN_OR_RETURN(std::string full, FullKey(prefix_, key));
  return link_->Call(store::Delete{std::move(full)}).status();
}

absl::StatusOr<std::int64_t> Store::Add(const std::string& key, std::int64_t amount) const {
  MUSTER_ASSIGN_OR_RETURN(std::string full, FullKey(prefix_, key));
  MUSTER_ASSIGN_OR_RETURN(const store::Reply reply,
                          link_->Call(store::Add{std::move(full), amount}));
  return reply.number;
}

absl::StatusOr<Store::Exchange> Store::CompareAndSet(const std::string& key,
                                                     const std::optional<std::string>& expected,
                                                     std::string desired) const {
  store::CompareAndSet request = {prefix_ + key, expected ? Share(*expected) : nullptr,
                                  Share(std::move(desired))};
  RequestSizeCheck size_check;
  MUSTER_RETURN_IF_ERROR(size_check.Add(request.key, request.desired->size()));
  MUSTER_RETURN_IF_ERROR(size_check.Add(request.key, expected ? expected->size() : 0));
  const absl::StatusOr<store::Reply> reply = link_->Call(std::move(request));
  MUSTER_ASSIGN_OR_RETURN(auto values, ValuesOf(reply, 1));
  return Exchange{reply->number == 1, std::move(values.front())};
}

}  // namespace muster
