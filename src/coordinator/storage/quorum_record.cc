#include "coordinator/storage/quorum_record.h"

#include <string>
#include <utility>

#include <absl/strings/str_format.h>

#include "base/status.h"
#include "coordinator/storage/checksummed_record.h"
#include "rpc/codec/quorum_codec.h"

namespace muster {
namespace {

constexpr Storage::Part kPart = Storage::Part::kQuorum;
constexpr absl::string_view kMagic = "muster-quorum\n";

absl::StatusOr<DurableState> Unpack(absl::string_view bytes) {
  MUSTER_ASSIGN_OR_RETURN(const absl::string_view content, UnpackRecord(kMagic, bytes));
  return ParseState(content);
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
  return storage.Replace(kPart, PackRecord(kMagic, SerializeState(state)));
}

}  // namespace muster
