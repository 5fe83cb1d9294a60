#include "worker/replica/step_record.h"

#include "base/ids.h"
#include "net/byte_order.h"

namespace muster {

std::uint64_t CallOf(const Array& array, const ReduceOptions& options) {
  return 1 + (std::uint64_t{Raw(array.type)} << 8U) + (std::uint64_t{Raw(options.op)} << 16U);
}

std::vector<std::byte> Concatenate(const GatheredBytes& parts) {
  std::vector<std::byte> all;
  for (const std::vector<std::byte>& part : parts) {
    all.resize(all.size() + sizeof(std::uint64_t));
    StoreLittleEndian<std::uint64_t>(&all[all.size() - sizeof(std::uint64_t)], part.size());
    all.insert(all.end(), part.begin(), part.end());
  }
  return all;
}

absl::StatusOr<GatheredBytes> Separate(std::span<const std::byte> bytes, int parts) {
  GatheredBytes all;
  while (bytes.size() >= sizeof(std::uint64_t) && std::ssize(all) < parts) {
    const auto length = LoadLittleEndian<std::uint64_t>(bytes.data());
    bytes = bytes.subspan(sizeof length);
    if (length > bytes.size()) break;
    all.emplace_back(bytes.begin(), bytes.begin() + static_cast<std::ptrdiff_t>(length));
    bytes = bytes.subspan(length);
  }
  if (std::ssize(all) == parts && bytes.empty()) return all;
  return absl::DataLossError("its sources sent a malformed log");
}

}  // namespace muster
