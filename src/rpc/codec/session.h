#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>

#include <absl/container/inlined_vector.h>
#include <absl/status/statusor.h>
#include <absl/strings/cord.h>
#include <absl/time/time.h>

#include "protocol/store/calls.h"
#include "protocol/store/options.h"

// The messages of muster.v1.Coordination.Session, and their encoding. The .proto file explains
// them.
namespace muster::session {

// A value of this size follows its call or answer as a message of its own.
inline constexpr std::size_t kLargeValueBytes = std::size_t{16} << 10U;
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

struct Abandon {};
struct Leave {};

struct Call {
  std::uint64_t id = 0;
  std::variant<Hello, Abandon, Leave, store::Request> body;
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

struct Closing {};

using ServiceMessage = std::variant<HelloResponse, Answer, Closing>;

// One message, and then one for each large value, which they share.
using Messages = absl::InlinedVector<absl::Cord, 1>;
Messages Encode(const Call& call);
Messages Encode(const ServiceMessage& message);

inline absl::Status Malformed() { return absl::InvalidArgumentError("the message is malformed"); }

// Reads what Encode() gives. `Whole` is Call or ServiceMessage. After an error, the stream must
// end.
//   ResourceExhausted: the message names the limit. InvalidArgument: it is malformed.
template <typename Whole>
class Reader {
 public:
  Reader();
  Reader(Reader&&) noexcept;
  Reader& operator=(Reader&&) noexcept;
  ~Reader();

  // Gives it once its last message has come.
  absl::StatusOr<std::optional<Whole>> Add(std::string message);

  // May refuse the next message, of `size` bytes, by the start that has come of it.
  absl::Status Screen(absl::string_view start, std::size_t size);

 private:
  struct Unfinished;

  std::unique_ptr<Unfinished> unfinished_;  // Null for small ones, and between two.
};

}  // namespace muster::session
