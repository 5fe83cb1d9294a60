#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include <absl/status/status.h>

#include "base/limits.h"

namespace muster {

// A rank's last message to each peer, while connecting or later.
struct CloseReason {
  static constexpr std::byte kFirstByte{3};
  static constexpr std::size_t kLongest = 16 + kMaxReasonBytes;

  std::uint64_t next_call = 0;                    // It completed every collective before this one.
  absl::StatusCode code = absl::StatusCode::kOk;  // kOk: it left without a failure.
  int blamed = 0;
  std::string cause;  // In the words of the rank that failed first.
};

// Writes it, and then nothing more can be.
void SendCloseReason(int socket, const CloseReason& close_reason);

struct ParsedCloseReason {
  bool malformed = false;
  std::optional<CloseReason> close_reason;  // If it is whole.
};
ParsedCloseReason ParseCloseReason(std::span<const std::byte> bytes);

}  // namespace muster
