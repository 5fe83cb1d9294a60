// scripted_worker [OPTION=VALUE | ACTION[:ARGUMENT]]...
//
// Does what its arguments say, in order, through the public headers alone, and prints a line for
// each action. The first error ends it with status 1, unless the action starts with "?".

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstddef>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <iostream>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <absl/time/clock.h>

#include "muster/job.h"
#include "worker/toy_training.h"

namespace muster::test {
namespace {

using Line = absl::StatusOr<std::string>;

// Far above a test's timeout, so a test that ends shows that nobody waited for it.
constexpr absl::Duration kLong = absl::Minutes(10);

Line Say(const absl::Status& status, const std::string& line) {
  return status.ok() ? Line(line) : status;
}

// As on a kernel that was built without it.
Line RefuseIpv6() {
  std::array<sock_filter, 6> filter = {
      {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
       BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_socket, 0, 3),
       BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args)),
       BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, AF_INET6, 0, 1),
       BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EAFNOSUPPORT),
       BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
  const sock_fprog program = {filter.size(), filter.data()};
  prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
  prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program);
  return socket(AF_INET6, SOCK_STREAM, 0) < 0 ? "no IPv6" : "IPv6 is still there";
}

class Worker {
 public:
  void SetOption(const std::string& name, const std::string& value) {
    if (name == "coordinator") options_.coordinator = value;
    if (name == "rank") options_.rank = std::stoi(value);
    if (name == "size") options_.world_size = std::stoi(value);
    if (name == "recoverable") options_.recoverable = true;
    if (name == "timeout") absl::ParseDuration(value, &timeout_);
    if (name == "outage") absl::ParseDuration(value, &outage_);
    if (name == "steps") steps_ = std::stoi(value);
    if (name == "die-at") die_at_ = std::stoi(value);
  }

  Line Do(const std::string& action, const std::string& argument) {
    const std::map<std::string, std::function<Line()>> actions = {
        {"init", [&] { return Initialize(); }},
        {"sum", [&] { return Sum(argument.empty() ? 1 : std::stoi(argument)); }},
        {"train", [&] { return Train(); }},
        {"replica", [&] { return CreateReplica(); }},
        {"barrier", [&] { return Say(job_->Barrier("here", timeout_), "passed"); }},
        {"live", [&] { return Live(); }},
        {"set", [&] { return Say(job_->store().Set(argument, "got " + argument), "set"); }},
        {"get", [&] { return job_->store().Get(argument, timeout_); }},
        {"shutdown", [&] { return Say(job_->Shutdown(), "shut down"); }},
        {"abandon", [&] { return job_->Abandon(), Line("abandoned"); }},
        {"await", [&] { return Await(argument); }},
        {"fork", [&] { return Fork(); }},
        {"no-ipv6", RefuseIpv6},
        {"throw", []() -> Line { throw std::runtime_error("a bug"); }},
        {"exit", []() -> Line { std::exit(0); }}};  // NOLINT(concurrency-mt-unsafe)
    return actions.at(action)();
  }

 private:
  Line Initialize() {
    options_.initialization_timeout = timeout_;
    absl::StatusOr<Job> job = Job::Initialize(options_);
    if (!job.ok()) return job.status();
    job_ = *std::move(job);
    return absl::StrCat("rank ", job_->rank(), " of ", job_->world_size(), " on devices ",
                        absl::StrJoin(job_->local_device_ids(), ","));
  }

  // Of `factor` times 1, 2, ... over the ranks.
  Line Sum(std::int64_t factor) {
    absl::StatusOr<Communicator> communicator = job_->NewCommunicator({.timeout = timeout_});
    if (!communicator.ok()) return communicator.status();
    std::array<std::int64_t, 1> value = {factor * (job_->rank() + 1)};
    const absl::Status status = communicator->Allreduce(value);
    return Say(status, absl::StrCat("sum ", value[0]));
  }

  Line CreateReplica() {
    if (replica_) return absl::StrCat("rank ", replica_->rank(), " of ", replica_->world_size());
    absl::StatusOr<Replica> replica =
        Replica::Create(model_.state(), {.connect_timeout = timeout_,
                                         .collective_timeout = kLong,
                                         .quorum_timeout = timeout_,
                                         .coordinator_timeout = outage_,
                                         .shutdown_timeout = kLong});
    if (!replica.ok()) return replica.status();
    replica_ = *std::move(replica);
    return CreateReplica();
  }

  Line Train() {
    Line who = CreateReplica();
    if (!who.ok()) return who;
    const absl::Status status = replica_->Run(steps_, [&](Step& step) {
      if (step.number() == die_at_) std::raise(SIGKILL);
      model_.Reduce(step);
      model_.CommitAndApply(step);
      return absl::OkStatus();
    });
    return Say(status, absl::StrCat(*who, " has digest ", model_.Digest()));
  }

  Line Live() {
    const absl::StatusOr<std::vector<Job::Node>> nodes = job_->LiveNodes(timeout_);
    if (!nodes.ok()) return nodes.status();
    std::string line = "live";
    for (const Job::Node& node : *nodes) absl::StrAppend(&line, " ", node.id);
    return line;
  }

  static Line Await(const std::string& file) {
    std::cout << "awaiting\n" << std::flush;
    while (!std::filesystem::exists(file)) absl::SleepFor(absl::Milliseconds(2));
    return "awaited";
  }

  // The child destroys its copy of the Job, as one that returns from main() would.
  Line Fork() {
    const pid_t child = fork();
    if (child == 0) {
      job_.reset();
      _exit(0);
    }
    int status = -1;
    waitpid(child, &status, 0);
    return absl::StrCat("child status ", status);
  }

  Job::Options options_ = {.shutdown_timeout = kLong, .heartbeat_timeout = kLong};
  absl::Duration timeout_ = kLong;
  absl::Duration outage_ = kLong;
  int steps_ = 20;
  int die_at_ = -1;
  ToyModel model_{/*rank=*/0};
  std::optional<Job> job_;
  std::optional<Replica> replica_;
};

int Run(const std::vector<std::string>& words) {
  Worker worker;
  for (const std::string& word : words) {
    const std::pair<std::string, std::string> parts =
        absl::StrSplit(word, absl::MaxSplits(absl::ByAnyChar("=:"), 1));
    if (word[parts.first.size()] == '=') {
      worker.SetOption(parts.first, parts.second);
      continue;
    }
    const bool may_fail = word.starts_with('?');
    const Line line = worker.Do(parts.first.substr(may_fail ? 1 : 0), parts.second);
    if (line.ok()) {
      std::cout << *line << "\n" << std::flush;
      continue;
    }
    std::cerr << absl::StrCat("error: ", line.status().ToString(), "\n");
    if (!may_fail) return 1;
  }
  return 0;
}

}  // namespace
}  // namespace muster::test

int main(int argc, char** argv) {
  try {
    return muster::test::Run({argv + 1, argv + argc});
  } catch (const std::runtime_error&) {
    return 3;
  }
}
