#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>

#include "muster/communicator.h"
#include "muster/data_type.h"
#include "net/byte_order.h"

namespace muster {

// The numbers travel in frames.
enum class Operation : std::uint8_t {
  kConnect = 0,
  kAllreduce = 1,
  kAllgatherBytes = 2,
  kBarrier = 3,
  kReduce = 4,
  kReduceScatter = 5,
  kAllgather = 6,
  kVariableAllgather = 7,
  kBroadcast = 8,
  kGather = 9,
  kScatter = 10,
  kAllToAll = 11,
  kVariableAllToAll = 12,
  kSplit = 13,
  kSend = 14,
  kReceive = 15,
};

// How an allreduce may stray from the fixed order. The numbers travel in frames.
enum class Mode : std::uint8_t { kExact = 0, kFast = 1, kQuantized = 2, kFastQuantized = 3 };

// What ranks must agree on.
struct Call {
  static constexpr int kCountBits = 40;
  static constexpr std::uint32_t kMaxDetail = (1U << (64 - kCountBits)) - 1;

  // Collectives are numbered together, and messages for each direction of each pair of ranks.
  std::uint64_t number = 0;
  Operation operation = Operation::kConnect;
  DataType type = DataType::kUint8;
  ReduceOp op = ReduceOp::kSum;
  Mode mode = Mode::kExact;

  // The root; or the other rank of a message; or a digest of a variable allgather's counts; or, in
  // a variable all-to-all, one if `count` is that of one pair's part.
  std::uint32_t detail = 0;
  std::uint64_t count = 0;

  bool operator==(const Call&) const = default;

  bool collective() const { return operation < Operation::kSend; }

  // "allreduce #7 (sum of 1024 f32)".
  std::string ToString() const;
};

const char* NameOf(Operation operation);

// Comes before every payload. The receiver knows what is due and only compares, so nothing in a
// header is ever used as a length.
class FrameHeader {
 public:
  static constexpr std::size_t kBytes = 24;

  FrameHeader() = default;
  FrameHeader(const Call& call, std::size_t payload_bytes) {
    StoreLittleEndian(&bytes_[kNumber], call.number);
    StoreLittleEndian(&bytes_[kCount], (call.count & Communicator::kMaxCount) |
                                           (std::uint64_t{call.detail} << Call::kCountBits));
    StoreLittleEndian(&bytes_[kShape], static_cast<std::uint64_t>(call.operation) |
                                           (static_cast<std::uint64_t>(call.type) << 8) |
                                           (static_cast<std::uint64_t>(call.op) << 16) |
                                           (static_cast<std::uint64_t>(call.mode) << 24) |
                                           (static_cast<std::uint64_t>(payload_bytes) << 32));
  }

  bool operator==(const FrameHeader& other) const {
    return std::memcmp(data(), other.data(), kBytes) == 0;
  }

  // Whole words are stored, so that the loads which follow can be served from the stores.
  FrameHeader WithLength(std::size_t payload_bytes) const {
    FrameHeader header = *this;
    StoreLittleEndian(&header.bytes_[kShape], LoadLittleEndian<std::uint32_t>(&bytes_[kShape]) |
                                                  (std::uint64_t{payload_bytes} << 32));
    return header;
  }

  std::uint64_t number() const { return LoadLittleEndian<std::uint64_t>(&bytes_[kNumber]); }
  Call call() const;
  bool plausible() const;  // Whether any rank could have made that call.

  std::byte* data() { return bytes_.data(); }
  const std::byte* data() const { return bytes_.data(); }

 private:
  static constexpr std::size_t kNumber = 0;
  static constexpr std::size_t kCount = 8;   // And the detail.
  static constexpr std::size_t kShape = 16;  // Operation, type, reduction, mode, payload length.

  alignas(8) std::array<std::byte, kBytes> bytes_ = {};
};

}  // namespace muster
