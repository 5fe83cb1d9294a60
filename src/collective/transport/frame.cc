#include "collective/transport/frame.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

namespace muster {
namespace {

template <typename Enum, std::size_t kCount>
const char* Lookup(const std::array<const char*, kCount>& names, Enum value) {
  const auto index = static_cast<std::size_t>(value);
  return index < kCount ? names[index] : "unknown";
}

std::string Arguments(const Call& call) {
  constexpr std::array kOps = {"sum", "max", "min", "product", "average"};
  constexpr std::array kModes = {"", ", in any order", ", quantized", ", quantized, in any order"};
  const std::string elements = absl::StrCat(call.count, " ", NameOf(call.type));
  const std::string reduction = absl::StrCat(Lookup(kOps, call.op), " of ", elements);
  switch (call.operation) {
    case Operation::kAllreduce:
    case Operation::kReduceScatter:
      return absl::StrCat(reduction, Lookup(kModes, call.mode));
    case Operation::kReduce:
      return absl::StrCat(reduction, ", root ", call.detail);
    case Operation::kAllgather:
    case Operation::kAllToAll:
      return absl::StrCat(elements, " each");
    case Operation::kVariableAllgather:
      return absl::StrFormat("%s in all, counts with digest %06x", elements, call.detail);
    case Operation::kBroadcast:
      return absl::StrCat(elements, ", root ", call.detail);
    case Operation::kGather:
    case Operation::kScatter:
      return absl::StrCat(elements, " each, root ", call.detail);
    case Operation::kVariableAllToAll:
      return call.detail != 0 ? absl::StrCat(elements, " in this part") : NameOf(call.type);
    case Operation::kSend:
      return absl::StrCat(elements, " to rank ", call.detail);
    case Operation::kReceive:
      return absl::StrCat(elements, " from rank ", call.detail);
    default:
      return "";
  }
}

}  // namespace

const char* NameOf(Operation operation) {
  constexpr std::array kNames = {
      "connect",        "allreduce",  "allgather",           "barrier",   "reduce",
      "reduce-scatter", "allgather",  "variable allgather",  "broadcast", "gather",
      "scatter",        "all-to-all", "variable all-to-all", "split",     "send",
      "receive"};
  return Lookup(kNames, operation);
}

std::string Call::ToString() const {
  if (operation == Operation::kConnect) return NameOf(operation);
  const std::string arguments = Arguments(*this);
  return absl::StrCat(NameOf(operation), " #", number,
                      arguments.empty() ? "" : absl::StrCat(" (", arguments, ")"));
}

Call FrameHeader::call() const {
  const auto count = LoadLittleEndian<std::uint64_t>(&bytes_[kCount]);
  return {.number = LoadLittleEndian<std::uint64_t>(&bytes_[kNumber]),
          .operation = static_cast<Operation>(bytes_[kShape]),
          .type = static_cast<DataType>(bytes_[kShape + 1]),
          .op = static_cast<ReduceOp>(bytes_[kShape + 2]),
          .mode = static_cast<Mode>(bytes_[kShape + 3]),
          .detail = static_cast<std::uint32_t>(count >> Call::kCountBits),
          .count = count & Communicator::kMaxCount};
}

bool FrameHeader::plausible() const {
  const Call claimed = call();
  return claimed.operation <= Operation::kReceive && SizeOf(claimed.type) != 0 &&
         claimed.op <= ReduceOp::kAverage && claimed.mode <= Mode::kFastQuantized;
}

}  // namespace muster
