#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <ranges>
#include <span>
#include <string>
#include <vector>

#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "muster/cancellation.h"
#include "muster/communicator.h"
#include "muster/hosting.h"
#include "muster/state.h"

namespace muster {

class StepLoop;

// One attempt at one training step. It must end in exactly one of Commit(), Skip() and Veto().
class Step {
 public:
  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;

  // Counts from zero. A step that does not commit comes again with the same number.
  std::int64_t number() const { return number_; }

  // How many members take part in this attempt, and this one's position among them.
  int members() const { return members_; }
  int member_index() const { return member_index_; }

  // The members from this position on are hot spares. A spare's Share() is empty, but it makes the
  // same calls and updates as the others.
  int active_members() const { return active_members_; }
  bool spare() const { return spare_; }

  // This process is new, and runs a step of the members' beside them: first once with one
  // micro-batch and no commit, to warm up, and then as a spare whose calls get their results.
  // members() leaves it out, and member_index() is not its own, and never zero.
  bool learner() const { return learner_; }

  // The same on every member, and new whenever the members have linked up anew.
  std::uint64_t quorum() const { return quorum_; }

  // This member's part of 0 .. count-1. The members' parts cover it exactly once. They are equal,
  // unless `shares_by_speed` is set, and any may be empty.
  virtual std::ranges::iota_view<std::int64_t, std::int64_t> Share(std::int64_t count) const = 0;

  // Reduces in place over the members. A failure leaves the array unspecified, and shows in
  // Commit().
  void Allreduce(Array array, ReduceOp op = ReduceOp::kSum) { Allreduce(array, {.op = op}); }
  virtual void Allreduce(Array array, const ReduceOptions& options) = 0;

  // The same, in the background. The array is in use until the step's next other call returns.
  void StartAllreduce(Array array) { StartAllreduce(array, {}); }
  virtual void StartAllreduce(Array array, const ReduceOptions& options) = 0;
  virtual void Wait() = 0;

  // Every member's bytes, by position. Empty after a failure.
  virtual std::vector<std::vector<std::byte>> AllgatherBytes(std::span<const std::byte> bytes) = 0;

  // Whether this attempt cannot commit, so that the rest of its work is of no use. It turns true
  // when a call fails, and in a replica of one rank as soon as a member is known to be gone.
  virtual bool failed() const = 0;

  // Is cancelled as soon as this attempt's quorum ends. Another thread can then end the program's
  // waits for other members that Muster does not see, such as NCCL's.
  std::shared_ptr<const Cancellation> quorum_end() const { return quorum_end_; }

  // After the attempt has ended: whether the step comes again, and was neither applied nor skipped.
  virtual bool redone() const = 0;

  // While this is set, the program may have changed the state for a while, so a signal does not
  // save it from another thread. Setting it waits for such a save. Each attempt starts without it.
  virtual void HoldState(bool held) = 0;

  // Lets the program change the state before the commit. If the attempt then fails, the program
  // must go on from where it is in the next one, which has no newcomer. Nothing is saved until the
  // step commits, and a member that drops out of it, by Leave() or Break() too, gives up its state.
  // So does one that another's Stop() after the last commit finds in this step: stop before that.
  virtual void MarkIrreversible() = 0;

  // True: every member's results are whole, so apply the update now.
  // False: leave the state alone. The step comes again, unless a member skipped it.
  [[nodiscard]] virtual bool Commit() = 0;

  // Moves on without an update, on every member: for a batch that gave NaN.
  virtual void Skip() = 0;

  // Has every member redo the step. Five in a row fail the job, with the last `reason`.
  virtual void Veto(const std::string& reason) = 0;

  // Ends the job for every member after this step, as if it were the last. Call it before or after
  // the commit, on one member or on all. It has no effect if the attempt is redone.
  virtual void Stop() = 0;

 private:
  friend class StepLoop;
  Step() = default;
  virtual ~Step() = default;

  std::int64_t number_ = 0;
  int members_ = 0;
  int active_members_ = 0;
  int member_index_ = 0;
  bool spare_ = false;
  bool learner_ = false;
  std::uint64_t quorum_ = 0;
  std::shared_ptr<const Cancellation> quorum_end_;
};

// One copy of the training state, which stays equal to the others while processes die.
// Not thread-safe. Heartbeats come from a thread of its own, so a long step is not a death.
class Replica {
 public:
  struct Options {
    // What is not set comes from the process's Job if there is one, and else from the launcher.
    // With neither, the replica trains alone.
    std::optional<std::string> coordinator;  // "host:port". Provided, unless `hosting` or
                                             // `bind_address` asks rank 0 to host it.
    std::optional<int> rank;
    std::optional<int> world_size;
    std::optional<std::string> token;  // MUSTER_TOKEN

    // By default: a free port, on the address that leads to the coordinator.
    std::optional<Listener::Options> listener;
    Transport transport = Transport::kAuto;

    // The number of steps that the state already holds, if the program loaded it from a file.
    std::int64_t initial_step = 0;

    // The members compare hashes of their state once in this many steps, and more often at first.
    // They also do before a checkpoint or a heal, and at the end. Zero turns all that off.
    std::int64_t hash_interval = 100;

    absl::Duration connect_timeout = absl::Minutes(5);     // For the first contact.
    absl::Duration collective_timeout = absl::Minutes(5);  // Of a peer's inactivity.
    absl::Duration quorum_timeout = absl::Minutes(30);     // For each wait for a quorum.

    // How long a coordinator that is inside another rank may be out of reach.
    absl::Duration coordinator_timeout = absl::Seconds(30);

    // As in Job::Options, whose values count instead if the process has a Job.
    Hosting hosting = Hosting::kAuto;
    std::optional<std::string> bind_address;
    absl::Duration shutdown_timeout = absl::Minutes(5);

    // Further state, which a step changes before it commits: BatchNorm's statistics. It is put back
    // if the step does not commit, and becomes one member's on every member if it does.
    State buffers;

    // A folder that all replicas share, for the loss of them all. By default MUSTER_CHECKPOINT_DIR,
    // or else one that `muster run` provides. The first Next() resumes from its newest whole
    // checkpoint. One is written every so many steps, at the end, and by the last member to leave.
    std::optional<std::string> checkpoint_dir;
    std::int64_t checkpoint_every = 1000;
    int checkpoints_kept = 3;

    // So many consecutive ranks make one replica, and each has a shard of its state. They make the
    // same calls and get the same answers, and a rank reduces with those that have the same shard.
    std::optional<int> ranks_per_replica;  // MUSTER_RANKS_PER_REPLICA, or else 1.

    // During the loop, SIGTERM acts as LeaveAfterStep(), and ends the process once the replica has
    // left, or has got no further for `leave_timeout`. With a checkpoint folder, so do SIGINT and
    // SIGHUP. None of them does if the program handles or ignores it.
    bool leave_on_sigterm = true;
    absl::Duration leave_timeout = absl::Minutes(2);

    // A checkpoint also comes after this long, or as much later as keeps its cost under 1%.
    absl::Duration checkpoint_interval = absl::Minutes(1);
    // For a language whose runtime has a handler for SIGINT: that is called after the save.
    bool runtime_handles_sigint = false;

    // A new process gets the state while the others train, as a learner. Otherwise they wait.
    bool heal_in_background = true;
    // A member that stays slower gets a smaller Share(). The program must then weight each member's
    // result by its share, and not divide by members().
    bool shares_by_speed = false;
  };

  // Connects to the coordinator. The memory in `state` must outlive the replica, and may be
  // changed only after a Commit() that returned true.
  //   InvalidArgument: an option, a variable or the state is wrong; the message names it.
  //   Unauthenticated, PermissionDenied: the coordinator refused the token or this host.
  //   FailedPrecondition: this rank cannot host the coordinator, or the port is another job's.
  //   DeadlineExceeded: no coordinator answered within `connect_timeout`.
  static absl::StatusOr<Replica> Create(State state, const Options& options);
  static absl::StatusOr<Replica> Create(State state);
  // The same, for a state whose parts come and go.
  static absl::StatusOr<Replica> CreateWithCallbacks(StateCallbacks state, const Options& options);

  Replica(Replica&&) noexcept;
  Replica& operator=(Replica&&) noexcept;
  // Before the job has finished, drops out as Fail() does. If this process hosts
  // the coordinator, it then waits for the other replicas, for at most `shutdown_timeout`.
  ~Replica();

  int rank() const;
  int world_size() const;  // In ranks, not replicas.
  int ranks_per_replica() const;
  int shard() const;                             // This rank's position in its replica.
  const std::string& checkpoint_folder() const;  // Absolute, and this stage's. Empty for none.

  // The next attempt, valid until the next call; null once the state is the job's final one, after
  // `total_steps` steps or a Stop(). Joins quorums, heals and serves the state as needed. Another
  // Replica that this process then creates is the job's next stage. Errors are final:
  //   IsJobFinished(): the job ended without this replica, and left it no checkpoint to read.
  //   IsLeft(): the replica has left, after LeaveAfterStep() or a SIGTERM to one of its ranks.
  //   FailedPrecondition: the last attempt was not ended, or the state's layout is not the job's.
  //   Aborted: the job failed, a restart replaced this process, or the replica lost a rank.
  //   DeadlineExceeded: no quorum within `quorum_timeout`; the message says who was waited for.
  //   Unavailable: the coordinator was inside another rank, and has gone.
  absl::StatusOr<Step*> Next(std::int64_t total_steps);

  // Calls `body` with each attempt of Next(). An error or exception from `body` is passed on, and
  // the replica drops out as Fail() does.
  absl::Status Run(std::int64_t total_steps, const std::function<absl::Status(Step&)>& body);

  enum class Handover : std::uint8_t {
    kDone,      // Another replica has the job's state.
    kNotKnown,  // This one's may be the only copy: save it if it matters.
  };

  // Leaves a job that goes on. Call it when every committed update has been applied: the last
  // holder of the state first hands it to any replica that is waiting for it.
  absl::StatusOr<Handover> Leave();

  // Has the replica leave once its next step has ended, so that no member redoes one. Safe on any
  // thread, and in a signal handler.
  void LeaveAfterStep();

  // Tells the job that the program is not hung, now and for `duration` to come, so that the step
  // timeout counts from then. It replaces an earlier call's duration. Safe on any thread.
  void KeepAlive(absl::Duration duration = absl::ZeroDuration());

  // For a program that leaves its loop early, with every committed update applied. If all members
  // do, the job has finished on this state. If others go on, this one has left them.
  absl::Status Break();

  // Drops out after an error. If no update can be half applied, and no other replica has the state,
  // it first writes a checkpoint. Later calls fail with `reason`.
  void Fail(absl::Status reason);

  // The same for a state that may be damaged: it is given up at once.
  void Abandon(absl::Status reason);

 private:
  explicit Replica(std::unique_ptr<StepLoop> loop);
  std::unique_ptr<StepLoop> loop_;
};

// True for the error of a replica that came too late to get the final state.
bool IsJobFinished(const absl::Status& status);

// True for the error of a replica that has left as it was asked to. The job goes on without it.
bool IsLeft(const absl::Status& status);

}  // namespace muster
