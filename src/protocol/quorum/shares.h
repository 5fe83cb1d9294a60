#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <absl/time/time.h>

namespace muster {

// How the members of a quorum share a step's micro-batches.
struct Shares {
  // A cost is a member's time for a micro-batch, in hundredths of the median member's.
  static constexpr std::int64_t kUsualCost = 100;
  static constexpr std::int64_t kMostCost = 1'000'000;
  static constexpr std::int64_t kNoShare = 0;
  static constexpr std::int64_t kProbed = -1;  // It gets one micro-batch, to be timed again.

  struct Range {
    std::int64_t begin = 0;
    std::int64_t end = 0;
  };

  int active = 1;                   // The members from this position on get nothing.
  std::vector<std::int64_t> costs;  // One for each of the others, or none if all are equal.

  // The members' parts of 0 .. count-1 cover it once, in the order of their positions.
  Range Of(int position, std::int64_t count) const;
  // The same, with nothing for the members at these positions.
  Shares Without(std::span<const int> positions) const;
  // The first of the fastest members. Its part is empty only if all are.
  int lead() const;
};

// One member's side of the agreement on shares. All members of a quorum give it the same surveys,
// and so hold the same shares. It has no clock.
class ShareBalancer {
 public:
  // A member must be slower in every step of so many, and for so long.
  static constexpr int kStepsToJudge = 5;
  static constexpr absl::Duration kTimeToJudge = absl::Seconds(3);
  static constexpr int kSurveyFields = 3;

  // `costs` has each member's own_cost(), or is empty if all are usual.
  void Enter(absl::Time now, int active, int position, std::vector<std::int64_t> costs);
  const Shares& shares() const { return shares_; }
  std::int64_t own_cost() const { return own_cost_; }  // It outlasts a quorum.

  // Before each vote: what this member's share of that step took.
  void NoteWork(std::int64_t micro_batches, absl::Duration time);

  // A flag on the vote. If any member sets it, the next vote carries a survey.
  bool WantsSurvey(absl::Time now) const;
  // This member's entries, which the vote combines by their maximum. Empty if it carries none.
  std::vector<std::int64_t> Survey() const;
  void HeardVotes(absl::Time now, bool survey_wanted, std::span<const std::int64_t> survey);

 private:
  // A member's steps since the last survey. Paces are nanoseconds for a micro-batch.
  struct Timing {
    std::int64_t least_pace = 0;  // Zero if it has not been timed.
    std::int64_t most_pace = 0;
    std::int64_t least_time = 0;
  };
  static constexpr std::int64_t kWantsProbe = -1;  // As `least_time`.

  void Judge(std::span<const Timing> timings);
  std::int64_t CostOf(const Timing& timing, std::int64_t before) const;
  void Publish();

  int position_ = 0;
  Shares shares_;
  std::vector<std::int64_t> costs_;
  std::vector<int> probed_;
  std::int64_t own_cost_ = Shares::kUsualCost;
  bool surveys_ = false;  // In the next vote.
  Timing median_;

  absl::Time since_;
  int steps_ = 0;
  int timed_steps_ = 0;
  Timing timing_;
  absl::Duration last_time_;  // Of the last micro-batch.
  absl::Duration idle_for_;   // Since then.
};

}  // namespace muster
