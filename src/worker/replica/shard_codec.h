#pragma once

#include <optional>
#include <string>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

#include "worker/replica/shard_messages.h"

namespace muster {

std::string SerializeShardMessage(const ShardMessage& message);

// Checks every field. Empty for a kind of message that a later release added.
absl::StatusOr<std::optional<ShardMessage>> ParseShardMessage(absl::string_view bytes);

}  // namespace muster
