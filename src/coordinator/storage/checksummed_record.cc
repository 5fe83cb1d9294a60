#include "coordinator/storage/checksummed_record.h"

#include <cstddef>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <xxhash.h>

namespace muster {
namespace {

constexpr char kFormat = 1;
constexpr std::size_t kChecksumBytes = sizeof(XXH64_canonical_t);

std::string Checksum(absl::string_view bytes) {
  XXH64_canonical_t checksum;
  XXH64_canonicalFromHash(&checksum, XXH3_64bits(bytes.data(), bytes.size()));
  return {reinterpret_cast<const char*>(checksum.digest), kChecksumBytes};
}

}  // namespace

std::string PackRecord(absl::string_view magic, absl::string_view content) {
  const std::string bytes = absl::StrCat(absl::string_view(&kFormat, 1), magic, content);
  return bytes + Checksum(bytes);
}

absl::StatusOr<absl::string_view> UnpackRecord(absl::string_view magic, absl::string_view bytes) {
  const std::size_t header = 1 + magic.size();
  if (bytes.size() < header + kChecksumBytes) return absl::DataLossError("it is cut short");
  if (bytes.substr(1, magic.size()) != magic) {
    return absl::DataLossError("it is not a coordinator's state");
  }
  if (bytes[0] != kFormat) {
    return absl::DataLossError(absl::StrFormat("it has format %d, and this release reads format %d",
                                               static_cast<unsigned char>(bytes[0]), kFormat));
  }
  const absl::string_view covered = bytes.substr(0, bytes.size() - kChecksumBytes);
  if (bytes.substr(covered.size()) != Checksum(covered)) {
    return absl::DataLossError("its checksum is wrong");
  }
  return covered.substr(header);
}

}  // namespace muster
