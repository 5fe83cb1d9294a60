#include "protocol/quorum/events.h"

#include <algorithm>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>

#include "base/text.h"
#include "base/time.h"
#include "base/variants.h"

namespace muster {
namespace {

std::string Line(const event::Connected& e) {
  return absl::StrFormat("rank %d connected%s%s", Raw(e.replica),
                         e.host.empty() ? "" : " from " + Quoted(e.host),
                         e.name.empty() ? "" : " as " + Quoted(e.name));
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

std::string Line(const event::Quarantined& e) {
  return absl::StrFormat("rank %d sits out for %s, because its link to rank %d keeps failing",
                         Raw(e.replica), HumanDuration(e.duration), Raw(e.peer));
}

std::string Line(const event::RolledBack& e) {
  return absl::StrFormat(
      "rollback to step %d: the job lost every sound copy of its state at step %d or later",
      e.to_step, std::max(e.from_step, e.to_step));
}

std::string Line(const event::Diverged& e) {
  return absl::StrFormat(
      "the state of %s differs from the others' after %d steps, in %s; %s", HumanRanks(e.replicas),
      e.step, e.reason,
      e.tie ? "there is no majority, so none of them is kept" : "the majority's takes its place");
}

std::string Line(const event::Waiting& e) { return e.reason; }

std::string Line(const event::Misconfigured& e) { return e.problem; }

std::string Line(const event::Finished& e) {
  const std::string what = e.stage == 0 ? "the job" : absl::StrCat("stage ", e.stage + 1);
  return absl::StrFormat("%s finished at step %d", what, e.step);
}

std::string Line(const event::Failed& e) { return std::string(e.error.message()); }

std::string Line(const event::Draining& e) { return "draining " + HumanRanks(e.replicas); }

std::string Line(const event::NodeChanged& e) {
  constexpr std::array kVerbs = {"joined", "left", "is out of reach"};
  return absl::StrFormat("host %d (%s) %s", e.node, Quoted(e.name), kVerbs[Raw(e.kind)]);
}

std::string Line(const event::Restarting& e) {
  return absl::StrFormat("restart %d of all workers: %s", e.attempt, e.reason);
}

std::string Line(const event::Recovered& e) {
  const Recovery& recovery = e.recovery;
  std::vector<std::string> phases;
  absl::Duration total;
  for (std::size_t i = 0; i < recovery.phases.size(); ++i) {
    if (!recovery.phases[i]) continue;
    total += *recovery.phases[i];
    phases.push_back(absl::StrCat(absl::StrReplaceAll(Recovery::kPhaseNames[i], {{"_", " "}}), " ",
                                  HumanDuration(*recovery.phases[i])));
    if (i != Recovery::kTransfer) continue;
    absl::StrAppend(&phases.back(), " (", HumanBytes(recovery.bytes), " from ",
                    HumanRanks(recovery.sources), ")");
  }
  return absl::StrFormat("rank %d recovered in %s: %s", Raw(recovery.replica), HumanDuration(total),
                         absl::StrJoin(phases, ", "));
}

std::string Line(const event::Pausing& e) {
  return absl::StrFormat("the job pauses while rank %d heals, because %s", Raw(e.replica),
                         e.reason);
}

std::string Line(const event::Straggling& e) {
  if (e.percent <= Shares::kUsualCost)
    return absl::StrFormat("rank %d is no longer slow, and has its share back", Raw(e.replica));
  return absl::StrFormat("rank %d takes %.1f times as long as the median member, so %s",
                         Raw(e.replica), static_cast<double>(e.percent) / 100,
                         e.gets_fewer ? "it gets fewer micro-batches" : "the others wait for it");
}

std::string Line(const event::RestartAsked& e) {
  return absl::StrFormat("restarting rank %d, as an operator has asked", Raw(e.replica));
}

}  // namespace

const char* NameOf(const Event& event) {
  constexpr std::array kNames = {
      "connected", "evicted",     "quorum_broken", "quorum_formed", "healed",    "committed",
      "benched",   "rolled_back", "waiting",       "misconfigured", "finished",  "failed",
      "left",      "draining",    "host_changed",  "restarting",    "recovered", "diverged",
      "pausing",   "straggling",  "restart_asked"};
  static_assert(kNames.size() == std::variant_size_v<Event>);
  return kNames[event.index()];
}

const char* NameOf(Activity activity) {
  constexpr std::array kNames = {"not joined",   "waiting for a quorum",
                                 "following",    "healing",
                                 "training",     "spare",
                                 "saving",       "stuck",
                                 "stalled",      "silent",
                                 "disconnected", "finished",
                                 "gone"};
  return kNames[Raw(activity)];
}

bool IsTrouble(const Event& event) {
  if (const auto* host = std::get_if<event::NodeChanged>(&event)) {
    return host->kind == event::NodeChanged::Kind::kLost;
  }
  return IsOneOf<event::Evicted, event::QuorumBroken, event::Quarantined, event::RolledBack,
                 event::Waiting, event::Misconfigured, event::Failed, event::Restarting,
                 event::Diverged, event::Pausing, event::Straggling, event::RestartAsked>(event);
}

std::string Describe(const Event& event) {
  return std::visit([](const auto& e) { return Line(e); }, event);
}

}  // namespace muster
