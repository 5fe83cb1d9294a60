#include "launch/process/spawn.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <system_error>
#include <utility>

#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>

#include "base/status.h"
#include "base/text.h"
#include "launch/process/signals.h"

namespace muster::launch {
namespace {

struct Pipe {
  UniqueFd read;
  UniqueFd write;
};

absl::StatusOr<Pipe> MakePipe() {
  std::array<int, 2> ends = {};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return ErrnoError("cannot make a pipe");
  return Pipe{.read = UniqueFd(ends[0]), .write = UniqueFd(ends[1])};
}

std::vector<std::string> Environment(const std::map<std::string, std::string>& changes) {
  std::vector<std::string> variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    std::string variable = *entry;
    if (!changes.contains(variable.substr(0, variable.find('=')))) {
      variables.push_back(std::move(variable));
    }
  }
  for (const auto& [name, value] : changes) {
    if (!value.empty()) variables.push_back(absl::StrCat(name, "=", value));
  }
  return variables;
}

std::vector<char*> Pointers(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& text : strings) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

// All that the child needs, made beforehand: it may not allocate or take a lock.
struct Plan {
  std::vector<char*> argv;
  std::vector<char*> envp;
  std::array<int, 3> streams;
  int report;  // Takes errno if the program cannot be executed.
  pid_t parent;
  rlimit open_files;
  bool ignore_hangup;
};

void ResetSignals(bool ignore_hangup) {
  struct sigaction ignore = {};
  ignore.sa_handler = SIG_IGN;
  const struct sigaction standard = {};
  // Ignoring it first drops a Ctrl-Z that came before this process had left the terminal's group.
  sigaction(SIGTSTP, &ignore, nullptr);
  for (int signal = 1; signal < NSIG; ++signal) {
    sigaction(signal, signal == SIGHUP && ignore_hangup ? &ignore : &standard, nullptr);
  }
  sigset_t none;
  sigemptyset(&none);
  pthread_sigmask(SIG_SETMASK, &none, nullptr);
}

// Not all of gRPC's descriptors are marked close-on-exec from the moment that they are made.
void CloseOthersOnExec() {
  constexpr int kFirst = STDERR_FILENO + 1;
  constexpr unsigned kOnExec = 4;  // CLOSE_RANGE_CLOEXEC, which glibc 2.28 lacks.
  if (syscall(SYS_close_range, kFirst, ~0U, kOnExec) == 0) return;
  const int end = getdtablesize();  // Before Linux 5.11.
  for (int fd = kFirst; fd < end; ++fd) fcntl(fd, F_SETFD, FD_CLOEXEC);
}

[[noreturn]] void BecomeProgram(const Plan& plan) {
  setpgid(0, 0);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != plan.parent) _exit(1);
  for (int fd = 0; const int stream : plan.streams) dup2(stream, fd++);
  CloseOthersOnExec();
  setrlimit(RLIMIT_NOFILE, &plan.open_files);
  ResetSignals(plan.ignore_hangup);
  execvpe(plan.argv[0], plan.argv.data(), plan.envp.data());
  const int error = errno;
  _exit(write(plan.report, &error, sizeof error) < 0 ? 126 : 127);
}

// fork() would copy the page tables and run gRPC's fork handlers, and posix_spawn() cannot set the
// parent-death signal. The child makes only system calls, and no handler is installed to run in it.
[[gnu::noinline]] pid_t StartProcess(const Plan& plan) {
  const pid_t pid = vfork();  // NOLINT(bugprone-unsafe-functions)
  if (pid == 0) BecomeProgram(plan);
  return pid;
}

std::string Advice(const std::string& program, int error) {
  std::error_code ignored;
  const bool is_path = absl::StrContains(program, '/');
  if (is_path && std::filesystem::is_directory(program, ignored)) return "; it is a directory";
  if (!std::filesystem::is_regular_file(program, ignored)) {
    if (absl::StrContains(program, ' ')) return "; give its arguments as separate words";
    return is_path || error != ENOENT ? "" : "; it is not on PATH";
  }
  if (!is_path) return absl::StrCat("; it is not on PATH, so write ./", Printable(program));
  if (error == EACCES) return "; make it executable with chmod +x";
  if (error != ENOENT) return "";
  std::array<char, 256> line = {};
  std::ifstream(program).getline(line.data(), line.size());
  if (absl::EndsWith(line.data(), "\r")) return "; its #! line ends in CRLF, so save it with LF";
  return "; the file is there, but its interpreter or loader is not";
}

absl::Status ExecError(const std::string& program, int error) {
  const std::string message = absl::StrCat(
      ErrnoError("cannot run " + Quoted(program), error).message(), Advice(program, error));
  const bool shortage = error == ENOMEM || error == EAGAIN || error == EMFILE || error == ENFILE;
  return shortage ? absl::ResourceExhaustedError(message) : absl::InvalidArgumentError(message);
}

}  // namespace

absl::StatusOr<Child> Spawn(SpawnOptions options) {
  const UniqueFd input(open("/dev/null", O_RDONLY | O_CLOEXEC));
  if (!input.valid()) return ErrnoError("cannot open /dev/null");
  MUSTER_ASSIGN_OR_RETURN(Pipe out, MakePipe());
  MUSTER_ASSIGN_OR_RETURN(Pipe err, MakePipe());
  MUSTER_ASSIGN_OR_RETURN(Pipe report, MakePipe());
  std::vector<std::string> variables = Environment(options.variables);

  const pid_t pid = StartProcess({.argv = Pointers(options.command),
                                  .envp = Pointers(variables),
                                  .streams = {options.input >= 0 ? options.input : input.get(),
                                              out.write.get(), err.write.get()},
                                  .report = report.write.get(),
                                  .parent = getpid(),
                                  .open_files = options.open_files,
                                  .ignore_hangup = IsIgnored(SIGHUP)});
  if (pid < 0) return ErrnoError("cannot start a process");
  report.write.Reset();
  if (int error = 0; read(report.read.get(), &error, sizeof error) == sizeof error) {
    waitpid(pid, nullptr, 0);
    return ExecError(options.command.front(), error);
  }
  fcntl(out.read.get(), F_SETFL, O_NONBLOCK);
  fcntl(err.read.get(), F_SETFL, O_NONBLOCK);
  return Child{.pid = pid, .out = std::move(out.read), .err = std::move(err.read)};
}

}  // namespace muster::launch
