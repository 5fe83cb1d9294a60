#include "storage/quorum_record.h"

#include <cstddef>
#include <string>
#include <utility>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <xxhash.h>

#include "base/status.h"
#include "wire/codec.h"

namespace muster {
namespace {

constexpr Storage::Part kPart = Storage::Part::kQuorum;
constexpr char kFormat = 1;
constexpr absl::string_view kMagic = "muster-quorum\n";
constexpr std::size_t kChecksumBytes = sizeof(XXH64_canonical_t);

std::string Checksum(absl::string_view bytes) {
  XXH64_canonical_t checksum;
  XXH64_canonicalFromHash(&checksum, XXH3_64bits(bytes.data(), bytes.size()));
  return {reinterpret_cast<const char*>(checksum.digest), kChecksumBytes};
}

absl::StatusOr<DurableState> Unpack(absl::string_view bytes) {
  const std::size_t header = 1 + kMagic.size();
  if (bytes.size() < header + kChecksumBytes) return absl::DataLossError("it is cut short");
  if (bytes.substr(1, kMagic.size()) != kMagic) {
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
  return ParseState(covered.substr(header));
}

}  // namespace

absl::StatusOr<std::optional<DurableState>> LoadQuorum(Storage& storage) {
  MUSTER_ASSIGN_OR_RETURN(const std::optional<std::string> bytes, storage.Read(kPart));
  if (!bytes) return std::nullopt;
  absl::StatusOr<DurableState> state = Unpack(*bytes);
  if (state.ok()) return *std::move(state);
  return absl::DataLossError(absl::StrFormat(
      "cannot read %s: %s. If it is moved away, the coordinator relearns the job from its replicas",
      storage.NameOf(kPart), state.status().message()));
}

absl::Status StoreQuorum(Storage& storage, const DurableState& state) {
  const std::string bytes =
      absl::StrCat(absl::string_view(&kFormat, 1), kMagic, SerializeState(state));
  return storage.Replace(kPart, bytes + Checksum(bytes));
}

}  // namespace muster
