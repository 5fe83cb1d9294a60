#include "quorum/events.h"

#include <absl/strings/str_format.h>

#include "base/text.h"
#include "base/time.h"

namespace muster {
namespace {

std::string Line(const event::Connected& e) {
  return absl::StrFormat("rank %d connected", Raw(e.replica));
}

std::string Line(const event::Evicted& e) {
  return absl::StrFormat("rank %d is evicted: it %s", Raw(e.replica), e.reason);
}

std::string Line(const event::QuorumBroken& e) {
  return absl::StrFormat("quorum %d ended: %s", Raw(e.quorum), e.reason);
}

std::string Line(const event::QuorumFormed& e) {
  return absl::StrFormat("quorum %d starts at step %d with %s%s%s", Raw(e.quorum), e.step,
                         HumanRanks(e.members),
                         e.healing.empty() ? "" : "; healing " + HumanRanks(e.healing),
                         e.spares.empty() ? "" : "; spare: " + HumanRanks(e.spares));
}

std::string Line(const event::Healed& e) {
  const std::string skipped =
      absl::StrFormat("; it had %s of that already", HumanBytes(e.skipped_bytes));
  return absl::StrFormat("rank %d healed %s from %s in %s%s", Raw(e.replica), HumanBytes(e.bytes),
                         HumanRanks(e.sources), HumanDuration(e.duration),
                         e.skipped_bytes == 0 ? "" : skipped);
}

std::string Line(const event::Left& e) {
  return absl::StrFormat("rank %d left%s", Raw(e.replica),
                         e.last_holder ? ", as the last holder of the state" : "");
}

std::string Line(const event::Committed& e) {
  return absl::StrFormat("rank %d committed step %d in quorum %d", Raw(e.replica), e.step,
                         Raw(e.quorum));
}

std::string Line(const event::Benched& e) {
  return absl::StrFormat("rank %d sits out for %s, because its link to rank %d keeps failing",
                         Raw(e.replica), HumanDuration(e.duration), Raw(e.peer));
}

std::string Line(const event::RolledBack& e) {
  return absl::StrFormat(
      "rollback to step %d: every holder of the newest state (step %d or later) is gone", e.to_step,
      e.from_step);
}

std::string Line(const event::Waiting& e) { return e.reason; }

std::string Line(const event::Misconfigured& e) { return e.problem; }

std::string Line(const event::Finished& e) {
  return absl::StrFormat("the job finished at step %d", e.step);
}

std::string Line(const event::Failed& e) { return std::string(e.error.message()); }

}  // namespace

std::string Describe(const Event& event) {
  return std::visit([](const auto& e) { return Line(e); }, event);
}

}  // namespace muster
