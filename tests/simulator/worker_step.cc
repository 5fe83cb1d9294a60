// A worker's attempt at a step, from its share of the micro-batches to the update.

#include <algorithm>
#include <ranges>

#include "simulator/worker.h"

namespace muster::sim {
namespace {

using Outcome = MemberMachine::Outcome;

// So that a run of a few short steps is long enough to be judged.
constexpr int kBalancerSpeed = 50;

}  // namespace

absl::Time Worker::BalancerTime() const {
  return absl::UnixEpoch() + (clock_.now() - absl::UnixEpoch()) * kBalancerSpeed;
}

void Worker::SlowDown(int factor, absl::Duration duration) {
  Trace("slows down");
  slowdown_ = factor;
  slow_until_ = world_.now() + duration;
  for (Checker& checker : cluster_.checkers) checker.SlowedDown();
}

void Worker::BeginStep() {
  following_ = {};
  if (!resumes_) StartFeeds();
  in_attempt_ = true;
  if (!std::exchange(resumed_, false)) return Compute({});
  WorkReport own = {.total = resumes_ ? world_.plan().micro_batches : 0};
  for (const MicroBatch& each : done_) own.done.push_back(each.index);
  Collective({.work = own}, [this](int round) {
    std::vector<WorkReport> reports;
    reports.reserve(quorum_->members.size());
    for (int i = 0; i < std::ssize(quorum_->members); ++i)
      reports.push_back(links_->From(i, round).work);
    const KeptWork kept(reports, position_);
    if (!kept.counts_own()) {
      cluster_.coverage.discarded_work += done_.empty() ? 0 : 1;
      done_.clear();
    }
    cluster_.coverage.kept_micro_batches += static_cast<int>(done_.size());
    Compute(kept);
  });
}

void Worker::Compute(const KeptWork& kept) {
  const Plan& plan = world_.plan();
  if (world_.Chance(plan.irreversible_percent)) ChangeEarly();
  checker_.Shared(balancer_.shares());
  const bool keeps = kept.total() > 0;
  const Shares::Range part =
      balancer_.shares().Without(late_).Of(position_, keeps ? kept.missing() : plan.micro_batches);
  std::vector<std::int64_t> share = kept.ShareWith(part);
  for (std::int64_t index = part.begin; !keeps && index < part.end; ++index) share.push_back(index);
  for (const std::int64_t index : share | std::views::drop(done_.size()))
    done_.push_back({index, machine_.version().value_or(Version{})});

  const absl::Duration pace = plan.longest_step / plan.micro_batches *
                              (100 - world_.Between(0, plan.noise_percent)) / 100 *
                              (world_.now() < slow_until_ ? slowdown_ : 1);
  const absl::Duration work = pace * (part.end - part.begin);
  timed_ = keeps || !late_.empty() ? 0 : part.end - part.begin;
  work_ = work;
  InProgram(work + world_.Latency() + std::exchange(hang_, {}), [this] { Reduce(); });
}

void Worker::Reduce() {
  if (std::exchange(throws_, false)) {
    leaving_ = true;
    machine_.RequestLeave(Departure::kError);
    checker_.AskedToLeave(options_.incarnation);
    ForgetWork();
    return Fail({.reason = "an exception"});
  }
  if (world_.stormy() && world_.Chance(world_.plan().veto_percent)) {
    ++cluster_.vetoes;
    ForgetWork();
    return Fail({.kind = Fault::Kind::kVeto, .reason = "a veto"});
  }
  Collective({.value = world_.Id(), .micro_batches = done_}, [this](int round) {
    update_ = 0;
    std::vector<MicroBatch> all;
    for (int i = 0; i < std::ssize(quorum_->members); ++i) {
      const Links::Contribution& theirs = links_->From(i, round);
      update_ = Mix(update_, theirs.value);
      all.insert(all.end(), theirs.micro_batches.begin(), theirs.micro_batches.end());
    }
    if (machine_.version()) checker_.Reduced(*machine_.version(), std::move(all));
    balancer_.NoteWork(timed_, work_);
    world_.After(world_.Latency(), InProcess([this] { Vote(); }));
  });
}

void Worker::ForgetWork() {
  done_.clear();
  resumes_ = in_attempt_ = false;
}

void Worker::ChangeEarly() {
  machine_.MarkIrreversible();
  EndFeeds();
  if (std::exchange(weights_.half_done, true)) return;
  Trace("changes its state early");
  checker_.WentOn(options_.incarnation, *machine_.version());
  bits_before_step_ = std::exchange(weights_.bits, world_.Id());
}

void Worker::Vote() {
  ForgetWork();
  const Plan& plan = world_.plan();
  const bool stop = plan.early_end == EarlyEnd::kStopBeforeCommit && replica() == plan.stopper &&
                    machine_.version() && machine_.version()->step + 1 == plan.early_step;
  if (stop) checker_.WantedEnd(plan.early_step);
  const auto vote = machine_.Prepare(clock_.now(), world_.Chance(plan.skip_percent), stop);
  if (!vote) {
    CloseLinks(/*abruptly=*/true);
    NextIteration();
    return;
  }
  checker_.Voted(*quorum_, *machine_.version(), vote->skip);
  const Links::Contribution own = {.vote = *vote,
                                   .wants_survey = balancer_.WantsSurvey(BalancerTime()),
                                   .survey = balancer_.Survey()};
  Collective(own, [this](int round) {
    Links::Contribution tally = links_->From(position_, round);
    for (int i = 0; i < std::ssize(quorum_->members); ++i) {
      const Links::Contribution& theirs = links_->From(i, round);
      tally.vote.change |= theirs.vote.change;
      tally.vote.stop |= theirs.vote.stop;
      tally.vote.skip |= theirs.vote.skip;
      tally.vote.feed_serial = std::min(tally.vote.feed_serial, theirs.vote.feed_serial);
      tally.wants_survey |= theirs.wants_survey;
      if (theirs.survey.size() != tally.survey.size())
        return world_.Violate("members disagree on whether a vote carries a survey");
      std::ranges::transform(tally.survey, theirs.survey, tally.survey.begin(), std::ranges::max);
    }
    balancer_.HeardVotes(BalancerTime(), tally.wants_survey, tally.survey);
    late_.clear();
    machine_.HeardAllVotes(clock_.now(), tally.vote);
    for (Feed& feed : machine_.TakeFeeds()) {
      checker_.StartedFeed(feed.ticket, *machine_.version());
      due_feeds_.push_back(std::move(feed));
    }
    Conclude(/*by_vote=*/machine_.outcome() != Outcome::kPending);
  });
}

void Worker::Conclude(bool by_vote) {
  if (!by_vote) CloseLinks(/*abruptly=*/true);
  blocked_on_ = [this, by_vote] {
    const Outcome outcome = machine_.outcome();
    if (outcome == Outcome::kPending) return false;
    if (outcome != Outcome::kRedo) {
      Trace(by_vote ? "commits" : "commits late");
      checker_.Committed(*machine_.version(), outcome == Outcome::kSkip, by_vote);
      Update(outcome == Outcome::kSkip);
      review_ = by_vote;
    }
    if (!by_vote)
      ++(outcome == Outcome::kRedo ? cluster_.coverage.late_redos : cluster_.coverage.late_commits);
    InProgram(world_.Latency(), [this] { NextIteration(); });
    return true;
  };
}

// All that the program does after a commit.
void Worker::Update(bool skipped) {
  if (std::exchange(weights_.half_done, false)) weights_.bits = bits_before_step_;
  checker_.EndedStep(options_.incarnation);
  if (!skipped) weights_.bits = Mix(weights_.bits, update_);
  FeedResult(skipped);
  if (std::exchange(damage_, false)) {
    Trace("is damaged");
    weights_ = {world_.Id(), /*damaged=*/true};
    ++cluster_.damages;
  }
  checker_.Holds(options_.incarnation, *machine_.version(), weights_);
  const Plan& plan = world_.plan();
  if (machine_.version()->step != plan.early_step) return;
  breaks_ = plan.early_end == EarlyEnd::kBreak;
  const bool stops = plan.early_end == EarlyEnd::kStopAfterCommit && replica() == plan.stopper;
  if (stops) machine_.Stop(clock_.now());
  if (stops || breaks_) checker_.WantedEnd(plan.early_step);
}

}  // namespace muster::sim
