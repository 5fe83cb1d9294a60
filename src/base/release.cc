#include "base/release.h"

#include <absl/strings/str_cat.h>

#include "base/text.h"

namespace muster {

const char* Release() { return MUSTER_VERSION; }

absl::Status CheckRelease(absl::string_view peer, absl::string_view theirs) {
  if (theirs == Release()) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      peer, " runs ", theirs.empty() ? "an earlier Muster" : "Muster " + Printable(theirs),
      ", and this process runs Muster ", Release(),
      "; all processes of a job must run the same release"));
}

}  // namespace muster
