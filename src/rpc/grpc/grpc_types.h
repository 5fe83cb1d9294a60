#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include <absl/strings/cord.h>
#include <absl/time/time.h>
#include <grpc/support/time.h>
#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/slice.h>

#include "base/huge_pages.h"
#include "base/time.h"

// Between gRPC's buffers and clock, and Muster's.
namespace muster {

// Large chunks are shared and not copied, so one value can be on its way to many readers.
inline grpc::ByteBuffer ToByteBuffer(const absl::Cord& bytes) {
  constexpr std::size_t kLargestCopy = 4096;
  std::vector<grpc::Slice> slices;
  std::size_t offset = 0;
  for (const absl::string_view chunk : bytes.Chunks()) {
    if (chunk.size() <= kLargestCopy) {
      slices.emplace_back(chunk.data(), chunk.size());
    } else {
      auto* owner = new absl::Cord(bytes.Subcord(offset, chunk.size()));
      const absl::string_view flat = owner->Flatten();
      slices.emplace_back(
          const_cast<char*>(flat.data()), flat.size(),
          [](void* cord) { delete static_cast<absl::Cord*>(cord); }, owner);
    }
    offset += chunk.size();
  }
  return {slices.data(), slices.size()};
}

// Leaves `buffer` empty.
inline std::string TakeBytes(grpc::ByteBuffer& buffer) {
  std::vector<grpc::Slice> slices;
  std::string bytes = StringWithRoomFor(buffer.Dump(&slices).ok() ? buffer.Length() : 0);
  for (const grpc::Slice& slice : slices) {
    bytes.append(reinterpret_cast<const char*>(slice.begin()), slice.size());
  }
  buffer.Clear();
  return bytes;
}

inline gpr_timespec GrpcDeadline(absl::Time deadline) {
  const int milliseconds = PollTimeout(deadline);
  if (milliseconds < 0) return gpr_inf_future(GPR_CLOCK_MONOTONIC);
  return gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                      gpr_time_from_millis(milliseconds, GPR_TIMESPAN));
}

}  // namespace muster
