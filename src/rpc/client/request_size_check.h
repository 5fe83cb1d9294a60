#pragma once

#include <cstddef>
#include <string>

#include <absl/status/status.h>
#include <absl/strings/str_format.h>

#include "base/status.h"
#include "base/text.h"
#include "protocol/store/key_value_store.h"
#include "protocol/store/options.h"
#include "rpc/codec/session.h"

namespace muster {

// Adds up one call to the store, so that what the service would refuse is refused before it is
// sent.
class RequestSizeCheck {
 public:
  // ResourceExhausted: the message names the limit.
  absl::Status Add(const std::string& key, std::size_t value_bytes = 0) {
    MUSTER_RETURN_IF_ERROR(store::CheckKey(key));
    MUSTER_RETURN_IF_ERROR(store::CheckValueSize(key, value_bytes));
    bytes_ += key.size() + value_bytes;
    if (bytes_ <= store::kMaxBatchBytes) return CheckCount(++keys_);
    return absl::ResourceExhaustedError("the size of one call is over the limit of " +
                                        HumanBytes(store::kMaxBatchBytes));
  }

  static absl::Status CheckCount(std::size_t keys) {
    if (keys <= session::kMaxKeysPerCall) return absl::OkStatus();
    return absl::ResourceExhaustedError(
        absl::StrFormat("one call is over the limit of %d keys", session::kMaxKeysPerCall));
  }

 private:
  std::size_t bytes_ = 0;
  std::size_t keys_ = 0;
};

}  // namespace muster
