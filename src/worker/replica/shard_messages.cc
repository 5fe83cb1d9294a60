#include "worker/replica/shard_messages.h"

#include <algorithm>

#include <absl/strings/cord.h>
#include <absl/strings/str_format.h>

namespace muster {
namespace {

using Kind = ShardReport::Kind;

constexpr const char* kLeftPayload = "muster/left";

std::string CallOf(const ShardReport& report) {
  if (report.kind == Kind::kNext) {
    return absl::StrFormat("asks for the next of %d steps", report.total_steps);
  }
  return report.kind == Kind::kEndStep ? "ends a step" : "makes no call";
}

}  // namespace

absl::Status Merge(ShardReport& all, const ShardReport& one, int rank) {
  if (all.kind == Kind::kLeave || one.kind == Kind::kLeave) {
    // The others cannot go on without it. It is a break only if it is every rank's.
    all.kind = Kind::kLeave;
    all.departure = std::max(all.departure, one.departure);
  } else if (all.kind != one.kind ||
             (all.kind == Kind::kNext && all.total_steps != one.total_steps)) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the ranks of a replica must make the same calls, but rank %d %s while the first %s", rank,
        CallOf(one), CallOf(all)));
  }
  // One rank's fault interrupts the others, and the later kinds say more of the cause.
  if (one.fault && (!all.fault || one.fault->kind > all.fault->kind)) all.fault = one.fault;
  all.skip |= one.skip;
  all.links_failed |= one.links_failed;
  all.leave_after_step |= one.leave_after_step;
  all.writing |= one.writing;
  all.stop |= one.stop;
  all.wants_checkpoint |= one.wants_checkpoint;
  all.reduced_gradient |= one.reduced_gradient;
  all.overwritten |= one.overwritten;
  if (all.buffers.empty()) all.buffers = one.buffers;
  all.damage.Update(one.damage);
  all.hash += one.hash;
  all.bytes += one.bytes;
  all.skipped_bytes += one.skipped_bytes;
  return absl::OkStatus();
}

absl::Status LeftError(std::int64_t step) {
  absl::Status error = absl::CancelledError(
      absl::StrFormat("this replica was asked to leave the job, and did so at step %d", step));
  error.SetPayload(kLeftPayload, absl::Cord());
  return error;
}

bool IsLeftError(const absl::Status& status) { return status.GetPayload(kLeftPayload).has_value(); }

}  // namespace muster
