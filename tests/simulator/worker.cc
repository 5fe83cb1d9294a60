#include "simulator/worker.h"

#include <algorithm>
#include <set>
#include <variant>

#include <absl/strings/match.h>
#include <absl/strings/str_format.h>

#include "protocol/quorum/recovery_plan.h"

namespace muster::sim {
namespace {

using Directive = MemberMachine::Directive;
using Outcome = MemberMachine::Outcome;

}  // namespace

Worker::Worker(Cluster& cluster, ReplicaId replica, const Worker* before, OnExit on_exit)
    : cluster_(cluster),
      world_(cluster.world),
      clock_(world_),
      options_{.replica = replica,
               .incarnation = Incarnation{world_.Id()},
               .launch = before != nullptr ? before->launch()
                                           : LaunchId{world_.plan().supervised ? world_.Id() : 0},
               .world_size = world_.plan().quorum.expected_replicas,
               .ranks_per_replica = world_.plan().ranks_per_replica,
               .quorum_timeout = world_.plan().quorum_timeout,
               .host = world_.Chance(50) ? "one" : "another",
               .stage = before != nullptr ? before->stage() + 1 : 0,
               .has_folder = world_.plan().checkpoint_every > 0,
               .compares = true},
      checker_(cluster.checkers[options_.stage]),
      machine_(clock_.now(), options_),
      on_exit_(std::move(on_exit)),
      weights_{world_.Id()} {
  Trace("starts");
  checker_.Started(options_.incarnation);
  Gather();
  world_.After(world_.UpTo(absl::Milliseconds(200)), InProcess([this] { Dial(); }));
}

void Worker::Trace(const char* what) {
  world_.Trace([&] {
    const std::optional<Version>& version = machine_.version();
    return absl::StrFormat(
        "rank %d/%04x of stage %d %s, at %s", Raw(replica()), Raw(options_.incarnation) >> 48U,
        stage(), what,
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
  if (!machine_.version()) checker_.LostState(options_.incarnation);
  if (machine_.quorum()) checker_.Heard(options_.incarnation, machine_.quorum()->header);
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
  EndFeeds();
  if (stream_) cluster_.coordinator.Close(stream_);
  for (OtherShard& shard : other_shards_) shard.HangUp();
  checker_.Stopped(options_.incarnation);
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
    checker_.AskedToLeave(options_.incarnation);
  });
}

void Worker::Terminate() {
  Run([this] {
    Trace("gets SIGTERM");
    Signal([this] { machine_.Terminate(clock_.now()); });
    checker_.AskedToLeave(options_.incarnation);
  });
}

// `action` tells the machine that the process is about to end, or that the whole job is.
void Worker::Signal(const Action& action) {
  const bool was_interrupted = machine_.interruption().has_value();
  action();
  if (!was_interrupted && machine_.interruption()) checker_.Interrupted(options_.incarnation);
}

void Worker::Dial() {
  if (machine_.ended()) return;
  const auto stream = std::make_shared<Stream>(Stream{.replica = replica(), .stage = stage()});
  const std::weak_ptr<Stream> weak = stream;
  stream->deliver = [this, weak](const CoordinatorMessage& message) {
    Run([this, weak, message] {
      if (!stream_ || stream_ != weak.lock()) return;
      const auto receive = [&] { machine_.Receive(clock_.now(), message); };
      const auto* drain_notice = std::get_if<DrainNotice>(&message);
      if (drain_notice == nullptr) return receive();
      Signal(receive);
      if (drain_notice->at_once) return;
      drained_ = true;
      checker_.AskedToLeave(options_.incarnation);
    });
  };
  stream->hang_up = InProcess([this, weak] {
    if (stream_ && stream_ == weak.lock()) HangUp();
  });
  if (cluster_.coordinator.Dial(stream)) {
    stream_ = stream;
    checker_.AskedAgain(machine_.ticket());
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
    other_shards_.emplace_back(world_, cluster_.coordinator,
                               LookupRequest{replica(), options_.ranks_per_replica, stage()},
                               address, [this](const Action& action) { Run(action); });
  }
  blocked_on_ = [this] {
    for (const OtherShard& shard : other_shards_) {
      if (!shard.refusal().ok()) machine_.Abandon(shard.refusal());
    }
    const bool whole =
        machine_.registered() && std::ranges::all_of(other_shards_, &OtherShard::found);
    if (!whole && !machine_.ended()) return false;
    cluster_.coverage.gathered_replicas += whole && !other_shards_.empty() ? 1 : 0;
    world_.After(world_.UpTo(absl::Milliseconds(200)), InProcess([this] { Resume(); }));
    return true;
  };
}

// The newest checkpoint may be damaged, and is then passed over.
void Worker::Resume() {
  Ask([this](bool is_running) {
    const std::vector<Checkpoint>& saved = checker_.checkpoints();
    const std::ptrdiff_t whole = std::ssize(saved) - (world_.Ambush() ? 1 : 0);
    if (!is_running && whole > 0 && !machine_.ended()) Read(saved[whole - 1]);
    NextIteration();
  });
}

void Worker::Read(const Checkpoint& checkpoint) {
  checker_.Overwrites(weights_);
  EndFeeds();
  following_ = {};
  machine_.SetVersion(checkpoint.version);
  weights_ = checkpoint.weights;
}

void Worker::Load() {
  const Request request = machine_.request();
  const std::vector<Checkpoint>& saved = checker_.checkpoints();
  const auto final_one =
      std::ranges::find(saved, CheckpointOf(request.version), &Checkpoint::version);
  if (request.kind == Request::Kind::kLoadFinal && final_one != saved.end()) {
    Read({request.version, final_one->weights});
    ++cluster_.coverage.late_finishers;
  } else if (request.kind == Request::Kind::kReload) {
    const std::int64_t own = machine_.version() ? machine_.version()->step : -1;
    if (!saved.empty() && saved.back().version.step > own) Read(saved.back());
    checker_.Reloaded(options_.incarnation);
  }
  machine_.Loaded();
  Trace("has looked for a checkpoint");
  NextIteration();
}

void Worker::Save() {
  const Version version = machine_.request().version;
  if (world_.stormy() && world_.Chance(world_.plan().full_disk_percent)) {
    ++cluster_.failed_saves;
    machine_.Saved(absl::ResourceExhaustedError("a full disk"));
  } else {
    checker_.Saved(version, weights_);
    cluster_.coverage.parting_checkpoints += machine_.leaving() && !breaks_ ? 1 : 0;
    machine_.Saved(absl::OkStatus());
  }
  Trace("has tried to save");
  NextIteration();
}

void Worker::NextIteration() {
  if (machine_.version()) checker_.Holds(options_.incarnation, *machine_.version(), weights_);
  if ((leave_ || breaks_) && !std::exchange(leaving_, true)) {
    Trace(breaks_ ? "breaks" : "asks to leave");
    StopFollowing();
    machine_.RequestLeave(breaks_ ? Departure::kBreak : Departure::kAsked);
    checker_.AskedToLeave(options_.incarnation);
  }
  if (std::exchange(review_, false) && links_ != nullptr && !machine_.ended()) return Review();
  if (!following_.goes_on) return Advance();
  blocked_on_ = [this] { return Follow(); };
}

void Worker::Advance() {
  blocked_on_ = [this] {
    if (machine_.must_heal()) ForgetWork();
    const Directive directive = machine_.Advance(clock_.now(), world_.plan().steps);
    if (directive != Directive::kWait && directive != Directive::kEnter &&
        directive != Directive::kStep) {
      ForgetWork();
    }
    if (directive != Directive::kStep) CloseLinks(/*abruptly=*/false);
    if (directive == Directive::kEnter) Enter();
    if (directive == Directive::kStep) BeginStep();
    if (directive == Directive::kSave) InProgram(world_.Latency(), [this] { Save(); });
    if (directive == Directive::kLoad) InProgram(world_.Latency(), [this] { Load(); });
    if (directive == Directive::kEnd) End();
    if (directive == Directive::kHash) {
      Hash();
      NextIteration();
    }
    return directive != Directive::kWait;
  };
}

void Worker::Review() {
  const Plan& plan = world_.plan();
  const Version version = *machine_.version();
  const bool saves = plan.checkpoint_every > 0 && version.step % plan.checkpoint_every == 0;
  // The last state is left to the coordinator to compare.
  if (version.step >= plan.steps || (!saves && version.step % plan.compare_every != 0)) {
    return NextIteration();
  }
  Hash();
  Compare([this, saves, version](std::uint64_t /*hash*/) {
    if (saves && position_ == 0) checker_.Saved(version, weights_);
    NextIteration();
  });
}

void Worker::Hash() {
  checker_.Hashed(weights_);
  machine_.Hashed(weights_.bits);
}

void Worker::Compare(std::function<void(std::uint64_t hash)> if_equal) {
  const bool entering = !quorum_->header.Committed(machine_.version().value_or(Version{}));
  Collective({.value = weights_.bits}, [this, entering, if_equal = std::move(if_equal)](int round) {
    std::set<std::uint64_t> hashes;
    for (int i = 0; i < std::ssize(quorum_->members); ++i) {
      if (!entering || !quorum_->members[i].heals) hashes.insert(links_->From(i, round).value);
    }
    if (hashes.size() == 1) return if_equal(*hashes.begin());
    Trace("sees a difference");
    if (!entering || !quorum_->members[position_].heals) checker_.SawDifference(weights_);
    CloseLinks(/*abruptly=*/true);
    machine_.FoundDifference("the weights");
    NextIteration();
  });
}

void Worker::End() {
  world_.Trace([&] {
    return absl::StrFormat("rank %d ends: %s", Raw(replica()), machine_.end_status().ToString());
  });
  const bool left = machine_.end_status().ok() && !machine_.finished();
  if (left && !machine_.leaving()) world_.Violate("a worker left without having asked to");
  if (left) checker_.Left(weights_);
  if (absl::StrContains(machine_.end_status().message(), "has gone on without")) {
    checker_.LeftBehind();
  }
  if (machine_.finished()) checker_.Finished(*machine_.version(), weights_);
  Flush();
  Exit(left ? std::nullopt : std::optional(machine_.end_status()));
}

void Worker::Enter() {
  quorum_ = machine_.quorum();
  position_ = machine_.position();
  late_.clear();
  late_hash_.reset();
  if (!machine_.relay_parent()) return Link();
  FetchList(*machine_.relay_parent(), world_.now() + world_.plan().collective_timeout);
}

void Worker::FetchList(const RelayParent& relay_parent, absl::Time deadline) {
  const QuorumHeader& header = quorum_->header;
  const auto list = cluster_.lists.find({header.id, header.origin, relay_parent.source});
  const auto cut = cluster_.cuts.find({relay_parent.source, replica()});
  const bool reaches = cut == cluster_.cuts.end() || world_.now() >= cut->second;
  if (machine_.interruption()) {
    Fail({.reason = *machine_.interruption()});
  } else if (list != cluster_.lists.end() && reaches) {
    quorum_ = list->second;
    const Quorum::Member& self = quorum_->members.at(position_);
    if (self.replica != replica() || self.heals != relay_parent.heals) {
      world_.Violate("a relay parent does not agree with the list of members");
    }
    ++cluster_.coverage.relayed_lists;
    Link();
  } else if (world_.now() >= deadline) {
    Fail({Fault::Kind::kLinkTimeout, relay_parent.source, "no list"});
  } else {
    world_.After(world_.UpTo(absl::Milliseconds(50)),
                 InProcess([this, relay_parent, deadline] { FetchList(relay_parent, deadline); }));
  }
}

void Worker::Link() {
  if (quorum_->relayed)
    cluster_.lists[{quorum_->header.id, quorum_->header.origin, replica()}] = quorum_;
  cluster_.coverage.transfer_quorums += quorum_->transfer_only && position_ == 0 ? 1 : 0;
  const auto key = std::pair(quorum_->header.id, quorum_->header.origin);
  links_ = &cluster_.links.try_emplace(key, world_, cluster_.cuts, quorum_).first->second;
  links_->Open(position_, InProcess([] {}));
  Collective({}, [this](int /*round*/) {
    if (std::ranges::none_of(quorum_->members, &Quorum::Member::heals)) return AwaitMembers();
    if (!quorum_->members[position_].heals) Hash();
    Compare([this](std::uint64_t hash) {
      Standing standing = StandingOf(*quorum_, position_, following_);
      if (standing == kHasFollowed && !HasReached(*quorum_, following_, weights_.bits, hash)) {
        ++cluster_.coverage.refused_followers;
        standing = kFetches;
      }
      if (standing == kIsLate) late_hash_ = hash;
      Transfer(standing);
    });
  });
}

void Worker::Transfer(Standing standing) {
  if (standing == kHolds) {
    checker_.Serves(weights_);
  } else {
    checker_.Overwrites(weights_);
    machine_.BeginHeal();
    checker_.LostState(options_.incarnation);
  }
  if (standing == kFetches) {
    EndFeeds();
    StopFollowing();
    following_ = {};
    weights_ = {world_.Id()};
  }
  const Links::Contribution own = {
      .value = weights_.bits, .damaged = weights_.damaged, .standing = standing};
  Collective(own, [this, standing](int round) {
    std::vector<int> excused;
    for (int i = 0; i < std::ssize(quorum_->members); ++i) {
      if (links_->From(i, round).standing == kIsLate) late_.push_back(i);
      if (links_->From(i, round).standing > kFetches) excused.push_back(i);
    }
    if (standing == kFetches) {
      const std::vector<int> sources = TransferPartners(*quorum_, position_, excused);
      const Links::Contribution& source =
          links_->From(sources.at(world_.Between(0, static_cast<int>(sources.size()) - 1)), round);
      weights_ = {source.value, source.damaged};
    }
    if (standing == kFetches || standing == kHasFollowed) {
      ++(standing == kFetches ? cluster_.coverage.heals : cluster_.coverage.followers);
      NoteHealed();
    }
    AwaitMembers();
  });
}

void Worker::NoteHealed() {
  StopFollowing();
  following_ = {};
  checker_.PassedOn(weights_);
  machine_.Healed(clock_.now(), {});
  Trace("heals");
}

void Worker::AwaitMembers() {
  Collective({.resumes = resumes_, .cost = balancer_.own_cost()}, [this](int round) {
    const int members = static_cast<int>(quorum_->members.size());
    std::vector<std::int64_t> costs;
    resumed_ = false;
    for (int i = 0; i < members; ++i) {
      costs.push_back(links_->From(i, round).cost);
      resumed_ |= links_->From(i, round).resumes;
    }
    balancer_.Enter(BalancerTime(), quorum_->active > 0 ? quorum_->active : members, position_,
                    std::move(costs));
    if (!late_hash_) NoteEntered();
    NextIteration();
  });
}

void Worker::NoteEntered() {
  machine_.Entered();
  checker_.Entered(options_.incarnation, quorum_->header);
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
  late_hash_.reset();
  if (std::exchange(in_attempt_, false)) {
    resumes_ = !weights_.half_done && world_.Chance(world_.plan().keep_percent);
    if (!resumes_) ForgetWork();
  }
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
