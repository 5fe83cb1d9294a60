#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "protocol/quorum/member_machine.h"
#include "simulator/checker.h"
#include "simulator/coordinator_process.h"
#include "simulator/links.h"
#include "simulator/other_shard.h"
#include "simulator/world.h"

namespace muster::sim {

// What one source has sent one learner.
struct Stripe {
  struct Result {
    std::int64_t step = 0;
    std::optional<std::uint64_t> update;  // None if the step was skipped.
  };

  std::int64_t first_step = 0;
  Weights state;
  std::deque<Result> results;
  bool ended = false;
};

struct FeedLinks {
  std::map<int, Stripe> stripes;
  std::function<void()> wake;
};

inline std::uint64_t Mix(std::uint64_t a, std::uint64_t b) {
  return (a ^ (a >> 29U)) * 0x9E3779B97F4A7C15 + b;
}

// What every worker is attached to.
struct Cluster {
  World& world;
  std::deque<Checker>& checkers;  // By stage.
  Coverage& coverage;
  CoordinatorProcess& coordinator;
  LinkCuts cuts;
  std::map<std::pair<QuorumId, std::uint64_t>, Links> links;
  // Those of the members of a relayed quorum that have its list.
  std::map<std::tuple<QuorumId, std::uint64_t, ReplicaId>, std::shared_ptr<const Quorum>> lists;
  std::map<std::uint64_t, FeedLinks> feeds;  // By ticket.
  int vetoes = 0;
  int damages = 0;
  int failed_saves = 0;
};

// One replica in one stage: a MemberMachine, with a session and a training loop that drive it as
// the real ones do. Its weights are a hash of every update, and a redone step gives another update.
class Worker {
 public:
  // `on_exit` gets the loop's result, or nothing if the process crashed or left.
  using OnExit = std::function<void(Worker&, const std::optional<absl::Status>&)>;

  // `before` is the same process in the last stage, if it has been through one.
  Worker(Cluster& cluster, ReplicaId replica, const Worker* before, OnExit on_exit);

  ReplicaId replica() const { return options_.replica; }
  LaunchId launch() const { return options_.launch; }
  int stage() const { return options_.stage; }
  bool alive() const { return alive_; }
  bool drained() const { return drained_; }

  // Faults.
  void Crash();
  void Freeze(absl::Duration duration);
  void Hang(absl::Duration duration) { hang_ = duration; }  // In the next step's own code.
  void SlowDown(int factor, absl::Duration duration);
  void ResetStream();
  void Leave() { leave_ = true; }
  void LeaveAfterStep();
  void Terminate();
  void Damage() { damage_ = true; }  // After its next update.
  void Throw() { throws_ = true; }   // In its next step.

 private:
  using Action = std::function<void()>;

  // `action` as an event of this process: held while it is frozen, and dropped once it is dead.
  Action InProcess(Action action);
  void Run(const Action& action);
  void Settle();
  void Exit(const std::optional<absl::Status>& result);
  void Trace(const char* what);
  void Signal(const Action& action);

  // The session.
  void Dial();
  void HangUp();
  void Flush();

  // The loop. Each stage hands over to the next.
  void Gather();
  void Resume();
  void Read(const Checkpoint& checkpoint);
  void Load();
  void Save();
  void NextIteration();
  void Advance();
  void Review();
  void Compare(std::function<void(std::uint64_t hash)> if_equal);
  void End();
  void Enter();
  void FetchList(const RelayParent& relay_parent, absl::Time deadline);
  void Link();
  void Transfer(Standing standing);
  void NoteHealed();
  void AwaitMembers();
  void NoteEntered();
  void Hash();
  void Collective(const Links::Contribution& contribution, std::function<void(int round)> then);
  void Fail(Fault fault);
  void CloseLinks(bool abruptly);
  void InProgram(absl::Duration duration, Action then);

  // A step.
  void BeginStep();
  void Compute(const KeptWork& kept);
  void Reduce();
  void ForgetWork();
  void ChangeEarly();
  void Vote();
  void Conclude(bool by_vote);
  void Update(bool skipped);
  absl::Time BalancerTime() const;

  // As a learner.
  void Ask(std::function<void(bool is_running)> then);
  bool Follow();  // These three return whether the loop has moved on.
  bool Fetch();
  bool Replay();
  void Arrive();
  void Retry();
  void StopFollowing();

  // As a learner's source.
  void StartFeeds();
  void FeedResult(bool skipped);
  void EndFeeds();

  Cluster& cluster_;
  World& world_;
  const Clock clock_;
  const MemberMachine::Options options_;
  Checker& checker_;
  MemberMachine machine_;
  OnExit on_exit_;
  std::deque<OtherShard> other_shards_;

  bool alive_ = true;
  bool frozen_ = false;
  std::vector<Action> held_;
  absl::Duration hang_;
  bool leave_ = false;
  bool leaving_ = false;
  bool damage_ = false;
  bool throws_ = false;
  bool breaks_ = false;
  bool review_ = false;
  bool drained_ = false;

  std::shared_ptr<Stream> stream_;
  absl::Time timer_ = absl::InfiniteFuture();

  Weights weights_;
  std::uint64_t bits_before_step_ = 0;  // While the weights are half done.
  std::uint64_t update_ = 0;
  std::function<bool()> blocked_on_;  // Returns true once the loop has moved on.
  std::shared_ptr<const Quorum> quorum_;
  Links* links_ = nullptr;
  int position_ = 0;

  ShareBalancer balancer_;
  int slowdown_ = 1;
  absl::Time slow_until_;
  std::int64_t timed_ = 0;  // So many micro-batches took `work_`.
  absl::Duration work_;
  std::vector<int> late_;
  std::vector<MicroBatch> done_;
  bool resumes_ = false;  // It is in an attempt that has failed.
  bool resumed_ = false;  // Any member is, at the quorum's start.
  bool in_attempt_ = false;

  Following following_;
  std::optional<Version> before_following_;  // Until its memory is overwritten.
  bool is_fed_ = false;
  bool has_joined_ = false;
  int tries_ = 0;
  std::optional<std::uint64_t> late_hash_;
  std::vector<Feed> due_feeds_;
  std::vector<Feed> feeds_;
};

}  // namespace muster::sim
