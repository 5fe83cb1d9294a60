#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/strings/cord.h>
#include <absl/time/time.h>

#include "protocol/store/calls.h"
#include "protocol/store/options.h"

// The messages of muster.v1.Coordination.Session, and their encoding. The .proto file explains
// them.
namespace muster::session {

inline constexpr std::size_t kPartBytes = std::size_t{1} << 20U;
inline constexpr std::size_t kMaxKeysPerCall = std::size_t{1} << 20U;
// A batch, and the few bytes that frame each of its keys and values.
inline constexpr std::size_t kMaxCallBytes = store::kMaxBatchBytes + 16 * kMaxKeysPerCall;

inline constexpr std::uint64_t kHeartbeatId = 1;

// Long enough to dial again after a reset, and short enough that a death is known at once.
inline constexpr absl::Duration kTimeToReconnect = absl::Seconds(1);

struct Hello {
  store::Caller caller;
  std::uint64_t attempt = 0;
  bool resume = false;
  bool rejoin = false;
};

struct Part {
  std::string data;
  bool last = false;
};

struct Abandon {};
struct Leave {};

struct Call {
  std::uint64_t id = 0;
  std::variant<Hello, Part, Abandon, Leave, store::Request> body;
  std::uint64_t answers_read = 0;
  std::uint64_t oldest_write = 0;
};

struct HelloResponse {
  std::uint64_t incarnation = 0;
  absl::Duration heartbeat_timeout;
  std::uint64_t identity = 0;
};

struct Answer {
  std::uint64_t id = 0;
  store::Reply reply;
};

struct Bulk {};
struct Closing {};

using ServiceMessage = std::variant<HelloResponse, Answer, Bulk, Closing>;

// One message, or several parts. They share large values with `call`.
std::vector<absl::Cord> Encode(const Call& call);
absl::Cord Encode(const ServiceMessage& message);

inline absl::Status Malformed() { return absl::InvalidArgumentError("the message is malformed"); }

// Malformed(): the bytes are not such a message.
absl::StatusOr<Call> DecodeCall(const std::string& bytes);
absl::StatusOr<ServiceMessage> DecodeServiceMessage(const std::string& bytes);

}  // namespace muster::session
