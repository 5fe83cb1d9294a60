#include "simulator/worker.h"

#include <algorithm>
#include <variant>

#include <absl/strings/str_format.h>

#include "quorum/recovery_plan.h"

namespace muster::sim {
namespace {

using Directive = MemberMachine::Directive;
using Outcome = MemberMachine::Outcome;

std::uint64_t Mix(std::uint64_t a, std::uint64_t b) {
  return (a ^ (a >> 29U)) * 0x9E3779B97F4A7C15 + b;
}

}  // namespace

Worker::Worker(Cluster& cluster, ReplicaId replica, OnExit on_exit)
    : cluster_(cluster),
      world_(cluster.world),
      clock_(world_),
      options_{.replica = replica,
               .incarnation = Incarnation{world_.Id()},
               .launch = LaunchId{world_.plan().supervised ? world_.Id() : 0},
               .world_size = world_.plan().quorum.expected_replicas,
               .ranks_per_replica = world_.plan().ranks_per_replica,
               .quorum_timeout = world_.plan().quorum_timeout},
      machine_(clock_.now(), options_),
      on_exit_(std::move(on_exit)),
      weights_(world_.Id()) {
  Trace("starts");
  cluster_.checker.Started(options_.incarnation);
  Gather();
  world_.After(world_.UpTo(absl::Milliseconds(200)), InProcess([this] { Dial(); }));
}

void Worker::Trace(const char* what) {
  world_.Trace([&] {
    const std::optional<Version>& version = machine_.version();
    return absl::StrFormat(
        "rank %d/%04x %s, at %s", Raw(replica()), Raw(options_.incarnation) >> 48U, what,
        version ? absl::StrFormat("(%d, %d)", Raw(version->quorum), version->step) : "no version");
  });
}

Worker::Action Worker::InProcess(Action action) {
  return [this, action = std::move(action)] { Run(action); };
}

void Worker::Run(const Action& action) {
  if (!alive_) return;
  if (frozen_) {
    held_.push_back(action);
    return;
  }
  action();
  Settle();
}

void Worker::Settle() {
  if (machine_.quorum()) cluster_.checker.Heard(options_.incarnation, machine_.quorum()->header);
  while (alive_ && blocked_on_) {
    std::function<bool()> condition = std::exchange(blocked_on_, nullptr);
    if (condition()) continue;
    blocked_on_ = std::move(condition);
    break;
  }
  if (!alive_) return;
  Flush();
  if (machine_.wake_at() >= timer_) return;
  timer_ = machine_.wake_at();
  world_.At(clock_.WhenItShows(timer_), InProcess([this, due = timer_] {
              if (due != timer_) return;
              timer_ = absl::InfiniteFuture();
              machine_.Tick(clock_.now());
            }));
}

void Worker::Crash() {
  if (!alive_) return;
  Trace("crashes");
  Exit(std::nullopt);
}

void Worker::Exit(const std::optional<absl::Status>& result) {
  alive_ = false;
  CloseLinks(/*abruptly=*/true);
  if (stream_) cluster_.coordinator.Close(stream_);
  for (Follower& follower : followers_) follower.HangUp();
  cluster_.checker.Stopped(options_.incarnation);
  on_exit_(*this, result);
}

void Worker::Freeze(absl::Duration duration) {
  if (std::exchange(frozen_, true)) return;
  Trace("freezes");
  world_.After(duration, [this] {
    frozen_ = false;
    for (const Action& action : std::exchange(held_, {})) Run(action);
  });
}

void Worker::ResetStream() {
  if (stream_) cluster_.coordinator.Reset(stream_);
}

void Worker::LeaveAfterStep() {
  Run([this] {
    Trace("asks to leave after its step");
    machine_.LeaveAfterStep();
    cluster_.checker.AskedToLeave(options_.incarnation);
  });
}

void Worker::Dial() {
  if (machine_.ended()) return;
  const auto stream = std::make_shared<Stream>(Stream{.replica = replica()});
  const std::weak_ptr<Stream> weak = stream;
  stream->deliver = [this, weak](const CoordinatorMessage& message) {
    Run([this, weak, message] {
      if (!stream_ || stream_ != weak.lock()) return;
      machine_.Receive(clock_.now(), message);
      if (!std::holds_alternative<Dismissal>(message)) return;
      dismissed_ = true;
      cluster_.checker.AskedToLeave(options_.incarnation);
    });
  };
  stream->hang_up = InProcess([this, weak] {
    if (stream_ && stream_ == weak.lock()) HangUp();
  });
  if (cluster_.coordinator.Dial(stream)) {
    stream_ = stream;
    machine_.Connected(clock_.now());
  } else {
    HangUp();
  }
}

void Worker::HangUp() {
  if (stream_) cluster_.coordinator.Close(std::exchange(stream_, nullptr));
  machine_.Disconnected(absl::UnavailableError("no connection"));
  world_.After(world_.UpTo(absl::Milliseconds(300)), InProcess([this] { Dial(); }));
}

void Worker::Flush() {
  const MemberMachine::Outbox outbox = machine_.TakeOutbox();
  for (const MemberMessage& message : outbox.send) cluster_.coordinator.Send(stream_, message);
  if (outbox.reconnect) HangUp();
}

void Worker::Gather() {
  const std::string address = std::to_string(Raw(options_.incarnation));
  machine_.set_address(address);
  for (int rank = 1; rank < options_.ranks_per_replica; ++rank) {
    followers_.emplace_back(world_, cluster_.coordinator,
                            Inquiry{replica(), options_.ranks_per_replica}, address,
                            [this](const Action& action) { Run(action); });
  }
  blocked_on_ = [this] {
    for (const Follower& follower : followers_) {
      if (!follower.refusal().ok()) machine_.Abandon(follower.refusal());
    }
    const bool whole = machine_.welcomed() && std::ranges::all_of(followers_, &Follower::found);
    if (!whole && !machine_.ended()) return false;
    cluster_.coverage.gathered_replicas += whole && !followers_.empty() ? 1 : 0;
    world_.After(world_.UpTo(absl::Milliseconds(200)), InProcess([this] { Resume(); }));
    return true;
  };
}

// The newest checkpoint may be damaged, and is then passed over.
void Worker::Resume() {
  const std::vector<Checkpoint>& saved = cluster_.checkpoints;
  const std::ptrdiff_t whole = std::ssize(saved) - (world_.Ambush() ? 1 : 0);
  if (whole > 0 && !machine_.ended()) {
    machine_.SetInitialStep(saved[whole - 1].step);
    weights_ = saved[whole - 1].weights;
  }
  NextIteration();
}

void Worker::Save() {
  const int every = world_.plan().checkpoint_every;
  const std::int64_t step = machine_.version()->step;
  if (every > 0 && position_ == 0 && step % every == 0 && step < world_.plan().steps) {
    cluster_.checkpoints.push_back({step, weights_});
  }
}

void Worker::NextIteration() {
  if (machine_.version())
    cluster_.checker.Holds(options_.incarnation, *machine_.version(), weights_);
  if (leave_ && !std::exchange(leaving_, true)) {
    Trace("asks to leave");
    machine_.RequestLeave();
    cluster_.checker.AskedToLeave(options_.incarnation);
  }
  blocked_on_ = [this] {
    const Directive directive = machine_.Advance(clock_.now(), world_.plan().steps);
    if (directive != Directive::kStep) CloseLinks(/*abruptly=*/false);
    if (directive == Directive::kEnter) Enter();
    if (directive == Directive::kStep) Compute();
    if (directive == Directive::kEnd) {
      world_.Trace([&] {
        return absl::StrFormat("rank %d ends: %s", Raw(replica()),
                               machine_.end_status().ToString());
      });
      const bool left = machine_.end_status().ok() && !machine_.finished();
      if (left && !machine_.leaving()) world_.Violate("a worker left without having asked to");
      if (machine_.end_status().ok() && !left)
        cluster_.checker.Finished(*machine_.version(), weights_);
      Flush();
      Exit(left ? std::nullopt : std::optional(machine_.end_status()));
    }
    return directive != Directive::kWait;
  };
}

void Worker::Enter() {
  quorum_ = machine_.quorum();
  position_ = machine_.position();
  if (!machine_.referral()) return Link();
  FetchList(*machine_.referral(), world_.now() + world_.plan().collective_timeout);
}

void Worker::FetchList(const Referral& referral, absl::Time deadline) {
  const QuorumHeader& header = quorum_->header;
  const auto list = cluster_.lists.find({header.id, header.origin, referral.source});
  const auto cut = cluster_.cuts.find({referral.source, replica()});
  const bool reaches = cut == cluster_.cuts.end() || world_.now() >= cut->second;
  if (machine_.interruption()) {
    Fail({.reason = *machine_.interruption()});
  } else if (list != cluster_.lists.end() && reaches) {
    quorum_ = list->second;
    const Quorum::Member& self = quorum_->members.at(position_);
    if (self.replica != replica() || self.heals != referral.heals) {
      world_.Violate("a referral does not agree with the list of members");
    }
    ++cluster_.coverage.relayed_lists;
    Link();
  } else if (world_.now() >= deadline) {
    Fail({Fault::Kind::kLinkTimeout, referral.source, "no list"});
  } else {
    world_.After(world_.UpTo(absl::Milliseconds(50)),
                 InProcess([this, referral, deadline] { FetchList(referral, deadline); }));
  }
}

void Worker::Link() {
  if (quorum_->relayed)
    cluster_.lists[{quorum_->header.id, quorum_->header.origin, replica()}] = quorum_;
  cluster_.coverage.transfer_quorums += quorum_->transfer_only && position_ == 0 ? 1 : 0;
  const auto key = std::pair(quorum_->header.id, quorum_->header.origin);
  links_ = &cluster_.links.try_emplace(key, world_, cluster_.cuts, quorum_).first->second;
  links_->Open(position_, InProcess([] {}));
  Collective({}, [this](int /*round*/) { Transfer(); });
}

void Worker::Transfer() {
  const bool heals = quorum_->members[position_].heals;
  if (heals) {
    machine_.BeginHeal();
    weights_ = world_.Id();
    cluster_.checker.LostState(options_.incarnation);
  }
  Collective({.value = weights_}, [this, heals](int round) {
    if (heals) {
      const std::vector<int> sources = TransferPartners(*quorum_, position_);
      weights_ =
          links_->From(sources.at(world_.Between(0, static_cast<int>(sources.size()) - 1)), round)
              .value;
      machine_.Healed(clock_.now(), {});
      ++cluster_.coverage.heals;
      Trace("heals");
    }
    Collective({}, [this](int /*round*/) {
      machine_.Entered();
      cluster_.checker.Entered(options_.incarnation, quorum_->header);
      NextIteration();
    });
  });
}

void Worker::Compute() {
  InProgram(world_.UpTo(world_.plan().longest_step) + std::exchange(hang_, {}), [this] {
    if (world_.stormy() && world_.Chance(world_.plan().veto_percent)) {
      ++cluster_.vetoes;
      Fail({.kind = Fault::Kind::kVeto, .reason = "a veto"});
      return;
    }
    Collective({.value = world_.Id()}, [this](int round) {
      update_ = 0;
      for (int i = 0; i < std::ssize(quorum_->members); ++i) {
        update_ = Mix(update_, links_->From(i, round).value);
      }
      world_.After(world_.Latency(), InProcess([this] { Vote(); }));
    });
  });
}

void Worker::Vote() {
  const auto vote = machine_.Prepare(clock_.now(), world_.Chance(world_.plan().skip_percent));
  if (!vote) {
    CloseLinks(/*abruptly=*/true);
    NextIteration();
    return;
  }
  cluster_.checker.Voted(*quorum_, *machine_.version(), vote->skip);
  Collective({.vote = *vote}, [this](int round) {
    MemberMachine::Vote tally;
    for (int i = 0; i < std::ssize(quorum_->members); ++i) {
      tally.change |= links_->From(i, round).vote.change;
      tally.skip |= links_->From(i, round).vote.skip;
    }
    machine_.HeardAllVotes(clock_.now(), tally);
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
      cluster_.checker.Committed(*machine_.version(), outcome == Outcome::kSkip, by_vote);
      if (outcome == Outcome::kApply) weights_ = Mix(weights_, update_);
      cluster_.checker.Holds(options_.incarnation, *machine_.version(), weights_);
      Save();
    }
    if (!by_vote)
      ++(outcome == Outcome::kRedo ? cluster_.coverage.late_redos : cluster_.coverage.late_commits);
    InProgram(world_.Latency(), [this] { NextIteration(); });
    return true;
  };
}

void Worker::Collective(const Links::Contribution& contribution,
                        std::function<void(int round)> then) {
  const int round = links_->Contribute(position_, contribution);
  const absl::Time deadline = world_.now() + world_.plan().collective_timeout;
  world_.At(deadline, InProcess([] {}));
  const bool alone = quorum_->members.size() == 1;
  // What the others sent is lost on the way here, though ours may reach them.
  const bool deaf = !alone && world_.Ambush() && world_.Chance(40);
  if (world_.Ambush() && world_.Chance(10)) world_.After(world_.Latency(), [this] { Crash(); });

  blocked_on_ = [this, round, deadline, deaf, then = std::move(then)] {
    using State = Links::Progress::State;
    const Links::Progress progress = links_->Poll(position_, round);
    if (deaf) {
      const int neighbour = (position_ + 1) % static_cast<int>(quorum_->members.size());
      Fail({Fault::Kind::kLinkClosed, quorum_->members[neighbour].replica, "a lost message"});
    } else if (machine_.interruption() && (progress.state != State::kDone || world_.Chance(50))) {
      Fail({.reason = *machine_.interruption()});
    } else if (progress.state == State::kDone) {
      then(round);
    } else if (progress.state == State::kClosed) {
      Fail({Fault::Kind::kLinkClosed, progress.peer, "a closed link"});
    } else if (world_.now() >= deadline) {
      Fail({Fault::Kind::kLinkTimeout, progress.peer, "a timeout"});
    } else {
      return false;
    }
    return true;
  };
}

void Worker::Fail(Fault fault) {
  Trace("leaves its quorum");
  CloseLinks(/*abruptly=*/true);
  machine_.Fail(clock_.now(), std::move(fault));
  if (machine_.outcome() == Outcome::kPending) {
    Conclude(/*by_vote=*/false);
  } else {
    world_.After(world_.Latency(), InProcess([this] { NextIteration(); }));
  }
}

void Worker::CloseLinks(bool abruptly) {
  if (links_ != nullptr) std::exchange(links_, nullptr)->Close(position_, abruptly);
}

void Worker::InProgram(absl::Duration duration, Action then) {
  machine_.set_in_program(clock_.now(), true);
  world_.After(duration, InProcess([this, then = std::move(then)] {
                 machine_.set_in_program(clock_.now(), false);
                 then();
               }));
}

}  // namespace muster::sim
