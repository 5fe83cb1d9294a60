#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include <absl/status/statusor.h>
#include <absl/strings/cord.h>
#include <absl/strings/string_view.h>

#include "rpc/codec/session.h"

namespace muster::session {

// Puts a large call together. It reads the length of each field as the parts come, and so refuses a
// call that is over a limit before the rest is sent, and before it is parsed: an empty string takes
// two bytes to send and forty to hold.
class CallAssembler {
 public:
  // The call, once its last part has come. After an error, the stream must end.
  //   ResourceExhausted: the message names the limit. InvalidArgument: it is malformed.
  absl::StatusOr<std::optional<Call>> Add(Part part);

 private:
  absl::Status Scan(absl::string_view bytes);
  absl::Status TakeNumber(std::uint64_t number);
  absl::Status Count(std::uint64_t field, std::uint64_t length);

  absl::Cord parts_;  // A string would take three times their size as it grew.

  std::uint64_t number_ = 0;  // The varint that is being read.
  int number_bits_ = 0;
  std::uint64_t tag_ = 0;  // Of the field that it belongs to. Zero if it is a tag itself.
  std::uint64_t to_skip_ = 0;

  std::size_t fields_ = 0;
  std::size_t keys_ = 0;
  std::size_t batch_bytes_ = 0;
  std::size_t ranks_bytes_ = 0;
};

}  // namespace muster::session
