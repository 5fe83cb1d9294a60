#pragma once

#include <string>

#include <absl/status/statusor.h>
#include <absl/strings/cord.h>
#include <absl/strings/string_view.h>

#include "protocol/quorum/last_quorum.h"
#include "protocol/quorum/messages.h"

// Between protobuf and the state machines' own types. Decoding checks every field, so the machines
// can trust what they are given.
namespace muster {
namespace v1 {
class CoordinatorMessage;
class MemberMessage;
}  // namespace v1

v1::MemberMessage Encode(const MemberMessage& message);
v1::CoordinatorMessage Encode(const CoordinatorMessage& message);

// InvalidArgument: the message names the field that is out of range.
absl::StatusOr<MemberMessage> Decode(const v1::MemberMessage& wire);
absl::StatusOr<CoordinatorMessage> Decode(const v1::CoordinatorMessage& wire);

// The same, from and to the bytes of a stream.
absl::Cord Serialize(const MemberMessage& message);
absl::StatusOr<CoordinatorMessage> ParseCoordinatorMessage(const std::string& bytes);

std::string SerializeState(const DurableState& state);
absl::StatusOr<DurableState> ParseState(absl::string_view bytes);

}  // namespace muster
