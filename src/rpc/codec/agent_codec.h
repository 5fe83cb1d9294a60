#pragma once

#include <string>

#include <absl/status/statusor.h>
#include <absl/strings/cord.h>

#include "protocol/agents/messages.h"

// The messages of muster.v1.Agents. Decoding checks every field.
namespace muster::agents {

absl::Cord Encode(const AgentMessage& message);
absl::Cord Encode(const AgentUpdate& update);

absl::StatusOr<AgentMessage> DecodeAgentMessage(const std::string& bytes);
absl::StatusOr<AgentUpdate> DecodeAgentUpdate(const std::string& bytes);

}  // namespace muster::agents
