#include "protocol/quorum/kept_work.h"

#include <algorithm>

namespace muster {

KeptWork::KeptWork(std::span<const WorkReport> reports, int position) {
  std::int64_t total = 0;
  for (const WorkReport& report : reports) {
    if (report.vetoed || (total != 0 && report.total != 0 && report.total != total)) return;
    if (report.total != 0) total = report.total;
  }
  if (total <= 0 || total > kMaxKeptMicroBatches) return;

  std::vector<bool> kept(total);
  const auto is_new = [&](std::int64_t index) {
    return index >= 0 && index < total && !kept[index];
  };
  for (int i = 0; i < std::ssize(reports); ++i) {
    // One that was cut off for a while may have computed what another has since.
    if (!std::ranges::all_of(reports[i].done, is_new)) continue;
    for (const std::int64_t index : reports[i].done) kept[index] = true;
    if (i != position) continue;
    counts_own_ = true;
    own_ = reports[i].done;
  }
  if (std::ranges::find(kept, true) == kept.end()) return;
  total_ = total;
  for (std::int64_t index = 0; index < total; ++index) {
    if (!kept[index]) missing_.push_back(index);
  }
}

std::vector<std::int64_t> KeptWork::ShareWith(Shares::Range part) const {
  const std::int64_t end = std::clamp<std::int64_t>(part.end, 0, missing());
  const std::int64_t begin = std::clamp<std::int64_t>(part.begin, 0, end);
  std::vector<std::int64_t> share = own_;
  share.insert(share.end(), missing_.begin() + begin, missing_.begin() + end);
  return share;
}

}  // namespace muster
