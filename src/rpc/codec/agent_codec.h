#pragma once

#include <optional>
#include <string>

#include <absl/status/statusor.h>
#include <absl/strings/cord.h>

#include "protocol/agents/messages.h"

// The messages of muster.v1.Fleet. Decoding checks every field, and gives nothing for a kind that a
// later release added.
namespace muster::fleet {

absl::Cord Encode(const HostMessage& message);
absl::Cord Encode(const News& news);

absl::StatusOr<std::optional<HostMessage>> DecodeHostMessage(const std::string& bytes);
absl::StatusOr<std::optional<News>> DecodeNews(const std::string& bytes);

}  // namespace muster::fleet
