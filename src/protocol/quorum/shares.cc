#include "protocol/quorum/shares.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <queue>
#include <tuple>
#include <utility>

#include <absl/numeric/int128.h>

namespace muster {
namespace {

using Costs = std::vector<std::int64_t>;

// Less than this is the scheduler's noise.
constexpr std::int64_t kLeastSlowStep = 10'000'000;  // Nanoseconds.
constexpr std::int64_t kMostPace = std::int64_t{1} << 50;
// A probe holds the others up, so it takes at most a twentieth of the time.
constexpr int kIdleTimesPerProbe = 20;

std::int64_t EqualPart(std::int64_t count, int members, int position) {
  return count / members + (position < count % members ? 1 : 0);
}

absl::int128 Duration(const Costs& costs, const Costs& parts) {
  absl::int128 longest = 0;
  for (std::size_t i = 0; i < costs.size(); ++i)
    longest = std::max(longest, absl::int128(costs[i]) * parts[i]);
  return longest;
}

// The parts with which the last member ends soonest. It is all integers, so all members agree.
Costs PartsBySpeed(const Costs& costs, std::int64_t count) {
  const auto speed = [](std::int64_t cost) {
    return cost > 0 ? (std::int64_t{1} << 40) / cost : 0;
  };
  absl::int128 total = 0;
  for (const std::int64_t cost : costs) total += speed(cost);
  using Next = std::tuple<absl::int128, std::int64_t, std::size_t>;  // When, cost and position.
  std::priority_queue<Next, std::vector<Next>, std::greater<>> queue;
  Costs parts(costs.size());
  std::int64_t left = count;
  for (std::size_t i = 0; i < costs.size(); ++i) {
    if (costs[i] <= 0) continue;
    left -= parts[i] = static_cast<std::int64_t>(absl::int128(count) * speed(costs[i]) / total);
    queue.emplace((absl::int128(parts[i]) + 1) * costs[i], costs[i], i);
  }
  for (; left > 0; --left) {
    const auto [end, cost, i] = queue.top();
    queue.pop();
    ++parts[i];
    queue.emplace(end + cost, cost, i);
  }
  return parts;
}

std::int64_t LowerMedian(Costs values) {
  const auto middle = values.begin() + (std::ssize(values) - 1) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

}  // namespace

Shares::Range Shares::Of(int position, std::int64_t count) const {
  count = std::max<std::int64_t>(count, 0);
  if (position >= active) return {count, count};
  if (costs.empty() || costs[lead()] <= 0) {
    const std::int64_t begin =
        position * (count / active) + std::min<std::int64_t>(position, count % active);
    return {begin, begin + EqualPart(count, active, position)};
  }
  Costs parts = PartsBySpeed(costs, count);
  Costs equal(costs.size());
  for (int i = 0; i < active; ++i) equal[i] = EqualPart(count, active, i);
  // Other shares change the last bits of a sum, and restart loaders, so they must gain a tenth.
  if (std::ranges::min(costs) > 0 && equal[lead()] > 0 &&
      Duration(costs, equal) * 10 <= Duration(costs, parts) * 11) {
    parts = std::move(equal);
  }
  for (int i = 0; i < active; ++i) {
    if (costs[i] != kProbed) continue;
    auto giver = std::ranges::max_element(parts);
    // Of equal parts the last gives way, and the lead never gives its only one.
    for (auto each = parts.begin(); each != parts.end(); ++each) {
      if (*each == *giver && each - parts.begin() != lead()) giver = each;
    }
    if (*giver <= (giver - parts.begin() == lead() ? 1 : 0)) continue;
    --*giver;
    ++parts[i];
  }
  const std::int64_t begin = std::reduce(parts.begin(), parts.begin() + position);
  return {begin, begin + parts[position]};
}

Shares Shares::Without(std::span<const int> positions) const {
  Shares rest = *this;
  for (const int position : positions) {
    if (position >= active) continue;
    rest.costs.resize(active, kUsualCost);
    rest.costs[position] = kNoShare;
  }
  return rest;
}

int Shares::lead() const {
  const auto rank = [](std::int64_t cost) { return std::pair(cost <= 0, cost); };
  const auto fastest = std::ranges::min_element(costs, {}, rank);
  return costs.empty() || *fastest <= 0 ? 0 : static_cast<int>(fastest - costs.begin());
}

void ShareBalancer::Enter(absl::Time now, int active, int position, Costs costs) {
  ShareBalancer fresh;
  fresh.position_ = position;
  fresh.shares_.active = active;
  fresh.costs_ = std::move(costs);
  fresh.costs_.resize(active, Shares::kUsualCost);
  for (std::int64_t& cost : fresh.costs_)
    cost = std::clamp<std::int64_t>(cost, 1, Shares::kMostCost);
  fresh.since_ = now;
  fresh.last_time_ = last_time_;
  fresh.idle_for_ = idle_for_;
  *this = std::move(fresh);
  Publish();
}

void ShareBalancer::NoteWork(std::int64_t micro_batches, absl::Duration time) {
  ++steps_;
  if (micro_batches <= 0) return;
  const std::int64_t whole = std::clamp<std::int64_t>(absl::ToInt64Nanoseconds(time), 1, kMostPace);
  const std::int64_t pace = std::max<std::int64_t>(whole / micro_batches, 1);
  if (timed_steps_++ == 0) timing_ = {pace, pace, whole};
  timing_ = {std::min(timing_.least_pace, pace), std::max(timing_.most_pace, pace),
             std::min(timing_.least_time, whole)};
  last_time_ = time / micro_batches;
  idle_for_ = {};
}

bool ShareBalancer::WantsSurvey(absl::Time now) const {
  // A survey grows with the members, so a large job has them less often.
  const int size = std::max(1, shares_.active / 256);
  return shares_.active > 1 && !surveys_ && timed_steps_ > 0 && steps_ + 1 >= kStepsToJudge &&
         now - since_ >= size * kTimeToJudge;
}

Costs ShareBalancer::Survey() const {
  Costs survey(surveys_ ? kSurveyFields * costs_.size() : 0, kWantsProbe - 1);
  if (survey.empty() || position_ >= shares_.active) return survey;
  Timing own;
  if (timed_steps_ >= (probed_.empty() ? kStepsToJudge - 1 : 1)) {
    own = timing_;
  } else if (own_cost_ > Shares::kUsualCost && idle_for_ >= kIdleTimesPerProbe * last_time_) {
    own.least_time = kWantsProbe;
  }
  std::ranges::copy(Costs{own.least_pace, own.most_pace, own.least_time},
                    survey.begin() + std::ptrdiff_t{kSurveyFields} * position_);
  return survey;
}

void ShareBalancer::HeardVotes(absl::Time now, bool survey_wanted,
                               std::span<const std::int64_t> survey) {
  surveys_ = survey_wanted;
  if (survey.empty()) return;
  std::vector<Timing> timings;
  for (std::size_t i = 0; i + kSurveyFields <= survey.size(); i += kSurveyFields) {
    timings.push_back({std::clamp<std::int64_t>(survey[i], 0, kMostPace),
                       std::clamp<std::int64_t>(survey[i + 1], 0, kMostPace), survey[i + 2]});
  }
  if (probed_.empty()) {
    Judge(timings);
  } else {
    for (const int i : std::exchange(probed_, {})) costs_[i] = CostOf(timings[i], costs_[i]);
  }
  surveys_ = !probed_.empty();
  if (timed_steps_ == 0) idle_for_ += now - since_;
  since_ = now;
  steps_ = timed_steps_ = 0;
  Publish();
}

void ShareBalancer::Judge(std::span<const Timing> timings) {
  Costs least;
  Costs most;
  for (const Timing& timing : timings) {
    if (timing.least_pace == 0) continue;
    least.push_back(timing.least_pace);
    most.push_back(timing.most_pace);
  }
  if (least.empty()) return;
  median_ = {LowerMedian(std::move(least)), LowerMedian(std::move(most))};
  for (int i = 0; i < std::ssize(timings); ++i) {
    costs_[i] = CostOf(timings[i], costs_[i]);
    if (timings[i].least_time == kWantsProbe) probed_.push_back(i);
  }
}

// Noise only ever adds time, so the quickest step says most. A cost leaves the usual one only on
// strong evidence, and then changes only by much, so that shares stay the same for long.
std::int64_t ShareBalancer::CostOf(const Timing& timing, std::int64_t before) const {
  constexpr std::int64_t kUsual = Shares::kUsualCost;
  if (timing.least_pace == 0) return before;
  const std::int64_t cost = std::clamp<std::int64_t>(
      timing.least_pace * kUsual / median_.least_pace, 1, Shares::kMostCost);
  const auto is_near = [cost](std::int64_t other) {
    return 5 * std::max(cost, other) <= 6 * std::min(cost, other);
  };
  if (before != kUsual) return is_near(kUsual) ? kUsual : is_near(before) ? before : cost;
  const bool is_slow = 2 * cost >= 3 * kUsual && timing.least_pace > median_.most_pace &&
                       timing.least_time >= kLeastSlowStep;
  const bool is_fast = 2 * timing.most_pace <= median_.least_pace &&
                       absl::int128(timing.least_time) * kUsual / cost >= kLeastSlowStep;
  return is_slow || is_fast ? cost : kUsual;
}

void ShareBalancer::Publish() {
  own_cost_ = position_ < shares_.active ? costs_[position_] : Shares::kUsualCost;
  const bool equal = std::ranges::count(costs_, Shares::kUsualCost) == std::ssize(costs_);
  shares_.costs = equal ? Costs() : costs_;
  if (equal) return;
  for (const int i : probed_) shares_.costs[i] = Shares::kProbed;
}

}  // namespace muster
