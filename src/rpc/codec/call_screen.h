#pragma once

#include <cstddef>
#include <cstdint>

#include <absl/status/status.h>
#include <absl/strings/string_view.h>

// After an error of these, the stream must end.
//   ResourceExhausted: the message names the limit. InvalidArgument: the call is malformed.
namespace muster::session {

// For a value of a call whose other keys and values have `batch_bytes` so far.
absl::Status CheckValueOfCall(std::size_t bytes, std::size_t batch_bytes);

// Reads the length of each field of one encoded call as it comes, and so refuses a call that is
// over a limit before the rest is sent, and before it is parsed: an empty string takes two bytes to
// send and forty to hold.
class CallScreen {
 public:
  // `start` is all that has come so far.
  absl::Status Check(absl::string_view start);

 private:
  absl::Status TakeNumber(std::uint64_t number);
  absl::Status Count(std::uint64_t field, std::uint64_t length);

  std::size_t checked_ = 0;
  std::uint64_t number_ = 0;  // The varint that is being read.
  int number_bits_ = 0;
  std::uint64_t tag_ = 0;  // Of the field that it belongs to. Zero if it is a tag itself.
  std::uint64_t to_skip_ = 0;

  std::size_t fields_ = 0;
  std::size_t keys_ = 0;
  std::size_t batch_bytes_ = 0;
  std::size_t packed_bytes_ = 0;
};

}  // namespace muster::session
