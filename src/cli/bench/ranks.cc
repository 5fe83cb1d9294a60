#include "cli/bench/ranks.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <string>
#include <utility>

#include <absl/strings/str_format.h>

#include "base/posix.h"
#include "base/random.h"
#include "base/status.h"
#include "base/text.h"
#include "cli/bench/group.h"
#include "cli/command.h"
#include "muster/listener.h"

namespace muster::cli {
namespace {

const char* LinkName(Transport transport) {
  if (transport == Transport::kAuto) return "none";
  return transport == Transport::kTcp ? "tcp" : "shm";
}

absl::Status Report(const Bench& bench, Transport transport, const Timing& timing) {
  if (bench.json) {
    absl::PrintF(R"({"bytes":%d,"ranks":%d,"transport":"%s","median_us":%.4f,)"
                 R"("operation":"%s","algorithm":"%s"})"
                 "\n",
                 timing.bytes, bench.ranks, LinkName(transport), timing.microseconds,
                 NameOf(bench.what.operation), NameOf(timing.algorithm));
  } else {
    const double gigabytes = static_cast<double>(timing.bytes) / timing.microseconds / 1e3;
    absl::PrintF("%10s %6d %10s %12.2f %8.2f  %s\n", HumanBytes(timing.bytes), bench.ranks,
                 LinkName(transport), timing.microseconds, gigabytes, NameOf(timing.algorithm));
  }
  return std::fflush(stdout) == 0 ? absl::OkStatus() : ErrnoError("cannot write the results");
}

absl::Status RunRank(const Bench& bench, Listener& listener, const Communicator::Options& options) {
  BindToProcessor(options.rank, bench.ranks);
  MUSTER_ASSIGN_OR_RETURN(Communicator communicator, Communicator::Connect(&listener, options));
  const Transport transport = bench.ranks > 1 ? communicator.transport_to(1) : bench.transport;
  if (options.rank == 0 && !bench.json) {
    absl::PrintF("%10s %6s %10s %12s %8s  %s\n", "size", "ranks", "transport", "median us", "GB/s",
                 "algorithm");
  }
  MusterGroup group(communicator);
  BenchCase what = bench.what;
  for (const std::size_t bytes : bench.sizes) {
    what.bytes = bytes;
    MUSTER_ASSIGN_OR_RETURN(const Timing timing, group.Time(what));
    if (options.rank == 0) MUSTER_RETURN_IF_ERROR(Report(bench, transport, timing));
  }
  return absl::OkStatus();
}

// The ranks' processes. None outlives this object, or the process that holds it.
class Children {
 public:
  Children() = default;
  Children(const Children&) = delete;
  Children& operator=(const Children&) = delete;
  ~Children() {
    for (const pid_t pid : pids_) kill(pid, SIGKILL);
    for (const pid_t pid : pids_) waitpid(pid, nullptr, 0);
  }

  template <typename Body>
  absl::Status Start(const Body& body) {
    const pid_t parent = getpid();
    const pid_t pid = fork();
    if (pid < 0) return ErrnoError("cannot start a rank");
    if (pid == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      _exit(getppid() == parent ? ExitStatus(body()) : kExitFailure);
    }
    pids_.push_back(pid);
    return absl::OkStatus();
  }

  // Until all have succeeded, or one has not.
  absl::Status Wait() {
    while (!pids_.empty()) {
      int status = 0;
      const pid_t pid = wait(&status);
      if (pid < 0 && errno != EINTR) return ErrnoError("cannot wait for the ranks");
      if (std::erase(pids_, pid) == 0 || status == 0) continue;
      if (WIFSIGNALED(status)) {
        return absl::AbortedError(absl::StrFormat("signal %d ended a rank", WTERMSIG(status)));
      }
      return {WEXITSTATUS(status) == kExitUsage ? absl::StatusCode::kInvalidArgument
                                                : absl::StatusCode::kAborted,
              "the benchmark did not finish"};
    }
    return absl::OkStatus();
  }

 private:
  std::vector<pid_t> pids_;
};

absl::Status CheckMemory(const Bench& bench) {
  const auto memory = static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  const std::size_t largest = std::ranges::max(bench.sizes);
  const int buffers = bench.ranks * (Workload::InPlace(bench.what.operation) ? 1 : 2);
  if (largest <= memory / static_cast<std::size_t>(buffers)) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("%d buffers of %s do not fit in this host's %s of memory", buffers,
                      HumanBytes(largest), HumanBytes(memory)));
}

}  // namespace

absl::Status Run(const Bench& bench) {
  MUSTER_RETURN_IF_ERROR(CheckMemory(bench));
  Communicator::Options options = {.token = RandomToken(), .transport = bench.transport};
  std::vector<Listener> listeners;
  for (int rank = 0; rank < bench.ranks; ++rank) {
    MUSTER_ASSIGN_OR_RETURN(Listener listener, Listener::Bind({}));
    options.addresses.push_back(listener.address());
    listeners.push_back(std::move(listener));
  }
  // If the caller ignores this signal, children are reaped unseen.
  std::signal(SIGCHLD, SIG_DFL);
  Children children;
  for (options.rank = 0; options.rank < bench.ranks; ++options.rank) {
    MUSTER_RETURN_IF_ERROR(
        children.Start([&] { return RunRank(bench, listeners[options.rank], options); }));
  }
  return children.Wait();
}

}  // namespace muster::cli
