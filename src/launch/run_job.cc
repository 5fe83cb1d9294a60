#include "launch/run_job.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "base/log.h"
#include "base/posix.h"
#include "base/random.h"
#include "base/status.h"
#include "base/time.h"
#include "launch/console.h"
#include "launch/family.h"
#include "launch/relay.h"
#include "launch/reserved_port.h"
#include "launch/signals.h"
#include "launch/supervisor.h"
#include "server/coordinator_host.h"

namespace muster::launch {
namespace {

constexpr std::array kSignals = {SIGCHLD, SIGINT,  SIGTERM, SIGHUP,
                                 SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP};

// After a signal, how long a reader that has stalled may delay the exit.
constexpr absl::Duration kTimeToFlush = absl::Seconds(2);

bool EndsTheJob(int signal) {
  return signal == SIGINT || signal == SIGTERM || signal == SIGHUP || signal == SIGQUIT;
}

// The event loop: it connects a Supervisor to processes, signals, output and the coordinator.
class Runner final : public Host {
 public:
  Runner(const RunOptions& options, SignalReader signals, UniqueFd wake,
         std::unique_ptr<Family> family)
      : options_(options),
        signals_(std::move(signals)),
        wake_(std::move(wake)),
        family_(std::move(family)),
        console_(wake_.get()),
        relay_(options.quorum.expected_replicas, console_),
        master_ports_(options.replicas()) {}

  absl::Status Listen() {
    const auto on_event = [this](absl::Time time, const Event& event) {
      const std::lock_guard lock(events_mutex_);
      events_.emplace_back(time, event);
      eventfd_write(wake_.get(), 1);
    };
    // Recoverable, since a worker that is restarted has to get its place back.
    const Hub::Options hub = {
        .coordination = {.nodes = options_.quorum.expected_replicas, .recoverable = true},
        .heartbeat_timeout = options_.quorum.heartbeat_timeout};
    MUSTER_ASSIGN_OR_RETURN(
        host_,
        CoordinatorHost::Start({.coordinator = {.quorum = options_.quorum, .on_event = on_event},
                                .hub = hub,
                                .server = {.token = token_}}));
    return absl::OkStatus();
  }

  int Run() {
    Supervisor supervisor(options_, *this);
    for (absl::Time wake_at = supervisor.Tick(); !supervisor.done(); wake_at = supervisor.Tick()) {
      // Waking often is what shows that this process was itself suspended.
      Wait(std::min({wake_at, family_->wake_at(), Now() + options_.quorum.heartbeat_timeout / 4}));
      HandleSignals(supervisor);
      HandleChanges(supervisor);
      HandleOutputError(supervisor);
    }
    family_.reset();
    console_.ShowStatus("");
    return Flush(supervisor.Finish());
  }

  absl::Time Now() override { return MonotonicNow(); }

  void Log(LogLevel level, std::string message) override {
    console_.Log(level, std::move(message));
  }

  absl::StatusOr<LaunchId> Start(ReplicaId rank) override {
    const LaunchId launch{RandomId()};
    SpawnOptions spawn = {
        .command = options_.command,
        .variables = {{"MUSTER_COORDINATOR", host_->address().ToString()},
                      {"MUSTER_RANK", absl::StrCat(Raw(rank))},
                      {"MUSTER_LOCAL_RANK", absl::StrCat(Raw(rank))},
                      {"MUSTER_WORLD_SIZE", absl::StrCat(options_.quorum.expected_replicas)},
                      {"MUSTER_TOKEN", token_},
                      {"MUSTER_TERMINAL", console_.is_terminal() ? "1" : ""}}};
    MUSTER_RETURN_IF_ERROR(DescribeReplica(rank, spawn));
    MUSTER_ASSIGN_OR_RETURN(Child child, family_->Start(rank, launch, std::move(spawn)));
    relay_.Attach(rank, launch, std::move(child.out), std::move(child.err));
    Log(LogDebug, absl::StrFormat("started rank %d as process %d", Raw(rank), child.pid));
    return launch;
  }

  void Signal(ReplicaId rank, int signal) override { family_->Signal(rank, signal); }
  bool IsDying(ReplicaId rank) override { return family_->IsDying(rank); }
  JobStatus Status() override { return host_->coordinator().status(); }

  void ConfirmExit(ReplicaId rank, LaunchId launch, bool restarting) override {
    host_->coordinator().ConfirmExit(rank, launch, restarting);
  }

 private:
  // With several ranks, each replica looks to torch.distributed like a job of its own.
  absl::Status DescribeReplica(ReplicaId rank, SpawnOptions& spawn) {
    const int size = options_.ranks_per_replica;
    spawn.variables["MUSTER_RANKS_PER_REPLICA"] = size > 1 ? absl::StrCat(size) : "";
    if (size == 1) return absl::OkStatus();
    const int shard = Raw(rank) % size;
    ReservedPort& port = master_ports_[Raw(rank) / size];
    if (shard == 0) {
      // The last start's port is still held here, so the new one differs from it.
      MUSTER_ASSIGN_OR_RETURN(port, ReservedPort::Take());
    }
    spawn.variables.insert({{"RANK", absl::StrCat(shard)},
                            {"WORLD_SIZE", absl::StrCat(size)},
                            {"LOCAL_RANK", absl::StrCat(Raw(rank))},  // It picks a device.
                            {"LOCAL_WORLD_SIZE", absl::StrCat(size)},
                            {"MASTER_ADDR", "127.0.0.1"},
                            {"MASTER_PORT", absl::StrCat(port.number)},
                            // With this one, rank 0 would leave it to torchrun to listen.
                            {"TORCHELASTIC_USE_AGENT_STORE", ""}});
    return absl::OkStatus();
  }

  void Wait(absl::Time deadline) {
    entries_ = {{.fd = signals_.fd(), .events = POLLIN}, {.fd = wake_.get(), .events = POLLIN}};
    const std::size_t own = entries_.size();
    relay_.AddPollEntries(entries_);
    poll(entries_.data(), entries_.size(), PollTimeout(deadline));
    eventfd_t count = 0;
    eventfd_read(wake_.get(), &count);
    relay_.Pump(std::span(entries_).subspan(own));
  }

  void HandleSignals(Supervisor& supervisor) {
    while (const std::optional<int> signal = signals_.Next()) {
      if (EndsTheJob(*signal)) {
        interrupted_ = true;
        supervisor.Interrupt(*signal, *signal);
      } else if (*signal == SIGTSTP) {
        // The terminal's Ctrl-Z reaches this group alone.
        supervisor.SuspendWorkers();
        kill(getpid(), SIGSTOP);
        supervisor.ResumeWorkers();
      } else if (*signal != SIGCHLD) {
        supervisor.Forward(*signal);
      }
    }
  }

  // Events go first: what a worker told the coordinator happened before its exit.
  void HandleChanges(Supervisor& supervisor) {
    std::vector<Family::Change> changes = family_->Reap();
    std::vector<std::pair<absl::Time, Event>> events;
    {
      const std::lock_guard lock(events_mutex_);
      events.swap(events_);
    }
    const absl::Time now = Now();
    if (now - std::exchange(last_turn_, now) > options_.quorum.heartbeat_timeout / 2) {
      supervisor.OnTimeLost();
    }
    for (const auto& [time, event] : events) supervisor.OnEvent(time, event);
    for (Family::Change& change : changes) {
      if (change.kind == Family::Change::Kind::kExited) {
        change.exit.last_output = relay_.Detach(change.rank);
        supervisor.OnExit(change.rank, change.exit);
      } else if (change.kind == Family::Change::Kind::kStopped) {
        supervisor.OnStopped(change.rank);
      } else {
        supervisor.OnContinued(change.rank);
      }
    }
  }

  // A closed pipe ends the job, as it would end the program alone. A full disk does not.
  void HandleOutputError(Supervisor& supervisor) {
    if (NoteOutputError() && out_error_ == EPIPE) supervisor.Interrupt(SIGPIPE, SIGTERM);
  }

  // True the first time that there is one.
  bool NoteOutputError() {
    if (out_error_ != 0) return false;
    out_error_ = console_.out_error();
    if (out_error_ == 0) return false;
    Log(LogError, std::string(ErrnoError("cannot write to stdout", out_error_).message()));
    return true;
  }

  // Waits for the output to be read, and returns the final exit status.
  int Flush(int status) {
    absl::Time deadline = interrupted_ ? Now() + kTimeToFlush : absl::InfiniteFuture();
    while (!console_.idle() || NoteOutputError()) {
      // A thread that is stuck in write(2) cannot be joined.
      if (Now() >= deadline) std::_Exit(status);
      Wait(deadline);
      while (const std::optional<int> signal = signals_.Next()) {
        if (*signal == SIGTSTP) kill(getpid(), SIGSTOP);
        if (!EndsTheJob(*signal)) continue;
        if (!interrupted_) status = 128 + *signal;
        deadline = Now();
      }
    }
    if (status != 0 || out_error_ == 0) return status;
    return out_error_ == EPIPE ? 128 + SIGPIPE : 1;
  }

  const RunOptions& options_;
  const std::string token_ = RandomToken();
  SignalReader signals_;
  UniqueFd wake_;
  std::unique_ptr<Family> family_;
  Console console_;
  Relay relay_;
  std::vector<ReservedPort> master_ports_;  // By replica.
  std::vector<pollfd> entries_;
  absl::Time last_turn_ = MonotonicNow();
  bool interrupted_ = false;
  int out_error_ = 0;

  std::mutex events_mutex_;
  std::vector<std::pair<absl::Time, Event>> events_;
  std::unique_ptr<CoordinatorHost> host_;
};

// Otherwise a pipe or a socket could take a closed stream's number, and be written to as that.
void OpenMissingStreams() {
  UniqueFd null(open("/dev/null", O_RDWR));
  while (null.valid() && null.get() <= STDERR_FILENO) null.Reset(dup(null.Release()));
}

}  // namespace

absl::StatusOr<int> RunJob(const RunOptions& options) {
  const int workers = options.quorum.expected_replicas;
  if (options.command.empty() || workers < 1 || workers > kMaxWorkers) {
    return absl::InvalidArgumentError(
        absl::StrFormat("a job needs a program, and -n from 1 to %d", kMaxWorkers));
  }
  if (options.ranks_per_replica < 1 || workers % options.ranks_per_replica != 0) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "-n is %d, which is no multiple of --ranks-per-replica (%d); -n counts processes", workers,
        options.ranks_per_replica));
  }
  if (options.ranks_per_replica > 1 && options.quorum.min_replicas > options.replicas()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "--min-replicas is %d, but -n %d with --ranks-per-replica %d makes only %d",
        options.quorum.min_replicas, workers, options.ranks_per_replica, options.replicas()));
  }
  if (options.drill.interval <= absl::ZeroDuration()) {
    return absl::InvalidArgumentError("--drill-interval must be more than zero");
  }
  MUSTER_RETURN_IF_ERROR(options.quorum.Validate());

  OpenMissingStreams();
  MUSTER_ASSIGN_OR_RETURN(SignalReader signals, SignalReader::Open(kSignals));
  MUSTER_ASSIGN_OR_RETURN(std::unique_ptr<Family> family, Family::Create(workers));
  UniqueFd wake(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!wake.valid()) return ErrnoError("cannot make an eventfd");
  Runner runner(options, std::move(signals), std::move(wake), std::move(family));
  MUSTER_RETURN_IF_ERROR(runner.Listen());
  return runner.Run();
}

}  // namespace muster::launch
