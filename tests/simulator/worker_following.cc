// A new worker's way into a running job, and what the members send it meanwhile.

#include <algorithm>

#include "simulator/worker.h"

namespace muster::sim {
namespace {

constexpr int kMostTries = 3;

}  // namespace

void Worker::Ask(std::function<void(bool is_running)> then) {
  const std::size_t addresses = world_.plan().learners ? options_.ranks_per_replica : 0;
  machine_.AskToFollow(clock_.now(), std::vector<std::string>(addresses, "a learner"));
  blocked_on_ = [this, then = std::move(then)] {
    using enum FollowAnswer::Kind;
    const std::optional<FollowAnswer> answer = machine_.follow_answer();
    if (!answer && !machine_.ended() && !machine_.leaving()) return false;
    if (answer && answer->kind == kAskAgain && !machine_.ended()) {
      Ask(then);
      return true;
    }
    following_.goes_on = machine_.may_follow();
    is_fed_ = false;
    if (following_.goes_on) {
      Trace("follows");
      before_following_ = machine_.version();
      machine_.SetVersion(std::nullopt);
      cluster_.feeds[machine_.ticket()].wake = InProcess([] {});
    } else {
      machine_.StopFollowing();
    }
    then(answer && answer->kind != kStart);
    return true;
  };
}

bool Worker::Follow() {
  const std::shared_ptr<const Quorum> quorum = machine_.quorum();
  if (late_hash_ && quorum) {
    if (following_.step != quorum->header.base.step && !machine_.interruption()) return Replay();
    Arrive();
    return true;
  }
  if (!machine_.may_follow()) {
    Retry();
    return true;
  }
  if (!is_fed_) return Fetch();
  if (quorum && !machine_.interruption()) {
    // The last results may not be there yet.
    if (following_.step < quorum->header.base.step && world_.Chance(50) && Replay()) return true;
    Advance();
    return true;
  }
  if (has_joined_) machine_.Advance(clock_.now(), world_.plan().steps);
  if (Replay()) return true;
  if (!std::exchange(has_joined_, true)) machine_.Advance(clock_.now(), world_.plan().steps);
  return false;
}

bool Worker::Fetch() {
  const std::map<int, Stripe>& stripes = cluster_.feeds[machine_.ticket()].stripes;
  const bool has_ended = std::ranges::any_of(stripes, [](auto& each) { return each.second.ended; });
  if (!has_ended && stripes.size() < machine_.follow_answer()->sources.size()) return false;
  const Stripe& first = stripes.begin()->second;
  const auto is_alike = [&](auto& each) { return each.second.first_step == first.first_step; };
  if (has_ended || !std::ranges::all_of(stripes, is_alike)) {
    Retry();
    return true;
  }
  before_following_.reset();
  weights_ = first.state;
  for (const auto& [index, stripe] : stripes) {
    if (stripe.state != first.state) weights_ = {world_.Id()};
  }
  following_.step = first.first_step;
  is_fed_ = true;
  Trace("has fetched the state");
  InProgram(world_.UpTo(3 * world_.plan().longest_step), [this] { NextIteration(); });
  return true;
}

bool Worker::Replay() {
  std::map<int, Stripe>& stripes = cluster_.feeds[machine_.ticket()].stripes;
  bool is_whole = true;
  for (const auto& [index, stripe] : stripes) {
    if (stripe.results.empty() ? stripe.ended : stripe.results.front().step != following_.step) {
      late_hash_ ? Arrive() : Retry();
      return true;
    }
    is_whole &= !stripe.results.empty();
  }
  if (!is_whole) return false;
  const Stripe::Result result = stripes.begin()->second.results.front();
  if (result.update) weights_.bits = Mix(weights_.bits, *result.update);
  for (auto& [index, stripe] : stripes) {
    if (stripe.results.front().update != result.update) weights_ = {world_.Id()};
    stripe.results.pop_front();
  }
  if (world_.Chance(world_.plan().misreplay_percent)) weights_ = {world_.Id()};
  machine_.NoteFollowed(++*following_.step);
  Trace("replays a step");
  InProgram(world_.UpTo(world_.plan().longest_step / 2), [this] { NextIteration(); });
  return true;
}

// A member that was late has replayed all that it is going to.
void Worker::Arrive() {
  const std::uint64_t wanted = *std::exchange(late_hash_, std::nullopt);
  if (!HasReached(*quorum_, following_, weights_.bits, wanted)) {
    ++cluster_.coverage.refused_followers;
    if (!machine_.interruption()) StopFollowing();
    return Fail({.reason = "another state"});
  }
  ++cluster_.coverage.late_followers;
  NoteHealed();
  NoteEntered();
  NextIteration();
}

void Worker::Retry() {
  const bool is_asked = machine_.follow_answer()->kind == FollowAnswer::Kind::kAskAgain;
  const bool may_pass = is_asked || machine_.may_follow();
  StopFollowing();
  if (!may_pass || has_joined_ || ++tries_ >= kMostTries) return NextIteration();
  Ask([this](bool /*is_running*/) { NextIteration(); });
}

void Worker::StopFollowing() {
  if (before_following_) machine_.SetVersion(std::exchange(before_following_, std::nullopt));
  machine_.StopFollowing();
  following_.goes_on = false;
}

void Worker::StartFeeds() {
  for (const Feed& feed : std::exchange(due_feeds_, {})) {
    checker_.Serves(weights_);
    FeedLinks& links = cluster_.feeds[feed.ticket];
    if (!links.stripes.try_emplace(feed.stripe, machine_.version()->step, weights_).second)
      continue;
    feeds_.push_back(feed);
    if (links.wake) world_.After(world_.Latency(), links.wake);
  }
}

void Worker::FeedResult(bool skipped) {
  const Stripe::Result result = {machine_.version()->step - 1,
                                 skipped ? std::nullopt : std::optional(update_)};
  for (const Feed& feed : feeds_) {
    FeedLinks& links = cluster_.feeds[feed.ticket];
    links.stripes[feed.stripe].results.push_back(result);
    if (links.wake) world_.After(world_.Latency(), links.wake);
  }
}

void Worker::EndFeeds() {
  for (const Feed& feed : std::exchange(feeds_, {})) {
    FeedLinks& links = cluster_.feeds[feed.ticket];
    links.stripes[feed.stripe].ended = true;
    if (links.wake) world_.After(world_.Latency(), links.wake);
  }
}

}  // namespace muster::sim
