#include "rpc/codec/call_screen.h"

#include <string>
#include <utility>

#include <absl/strings/str_cat.h>
#include <google/protobuf/wire_format_lite.h>

#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"
#include "muster/v1/coordination.pb.h"
#include "rpc/codec/session.h"

namespace muster::session {
namespace {

using google::protobuf::internal::WireFormatLite;

constexpr std::size_t kMaxFields = 2 * kMaxKeysPerCall + 16;

absl::Status Over(absl::string_view what, const std::string& limit) {
  return absl::ResourceExhaustedError(absl::StrCat(what, " is over the limit of ", limit));
}

absl::Status TooLarge() { return Over("a call", HumanBytes(store::kMaxBatchBytes)); }

}  // namespace

absl::Status CheckValueOfCall(std::size_t bytes, std::size_t batch_bytes) {
  if (bytes > store::kMaxValueBytes) return Over("a value", HumanBytes(store::kMaxValueBytes));
  return batch_bytes + bytes > store::kMaxBatchBytes ? TooLarge() : absl::OkStatus();
}

absl::Status CallScreen::Check(absl::string_view start) {
  absl::string_view bytes = start.substr(std::exchange(checked_, start.size()));
  while (to_skip_ < bytes.size()) {
    bytes.remove_prefix(std::exchange(to_skip_, 0));
    const auto byte = static_cast<std::uint8_t>(bytes.front());
    bytes.remove_prefix(1);
    if (number_bits_ >= 64) return Malformed();
    number_ |= std::uint64_t{byte & 0x7fU} << number_bits_;
    number_bits_ += 7;
    if (byte >= 0x80) continue;
    number_bits_ = 0;
    MUSTER_RETURN_IF_ERROR(TakeNumber(std::exchange(number_, 0)));
  }
  to_skip_ -= bytes.size();
  return absl::OkStatus();
}

absl::Status CallScreen::TakeNumber(std::uint64_t number) {
  const auto type_of = [](std::uint64_t tag) { return tag & WireFormatLite::kTagTypeMask; };
  if (const std::uint64_t tag = std::exchange(tag_, 0); tag != 0) {
    if (type_of(tag) == WireFormatLite::WIRETYPE_LENGTH_DELIMITED) to_skip_ = number;
    // Protobuf drops the high bits of a tag.
    return Count(static_cast<std::uint32_t>(tag) >> WireFormatLite::kTagTypeBits, to_skip_);
  }
  if (number == 0 || ++fields_ > kMaxFields) return Malformed();
  const std::uint64_t type = type_of(number);
  if (type == WireFormatLite::WIRETYPE_FIXED32) to_skip_ = sizeof(std::uint32_t);
  if (type == WireFormatLite::WIRETYPE_FIXED64) to_skip_ = sizeof(std::uint64_t);
  if (type == WireFormatLite::WIRETYPE_VARINT ||
      type == WireFormatLite::WIRETYPE_LENGTH_DELIMITED) {
    tag_ = number;
  }
  return absl::OkStatus();
}

absl::Status CallScreen::Count(std::uint64_t field, std::uint64_t length) {
  const bool is_key = field == v1::SessionCall::kKeysFieldNumber;
  const bool is_value = field == v1::SessionCall::kValuesFieldNumber;
  if (is_value) MUSTER_RETURN_IF_ERROR(CheckValueOfCall(length, batch_bytes_));
  if (length > kMaxCallBytes) return TooLarge();
  if (is_key && ++keys_ > kMaxKeysPerCall) {
    return Over("a call", absl::StrCat(kMaxKeysPerCall, " keys"));
  }
  if (is_key || is_value) batch_bytes_ += length;
  if (field == v1::SessionCall::kRanksFieldNumber ||
      field == v1::SessionCall::kFollowingFieldNumber) {
    packed_bytes_ += length;
  }
  if (batch_bytes_ > store::kMaxBatchBytes) return TooLarge();
  return packed_bytes_ > std::size_t{16} * kMaxRanks ? Malformed() : absl::OkStatus();
}

}  // namespace muster::session
