#include "support/process.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <csignal>
#include <utility>

#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <gtest/gtest.h>

#include "support/temp_dir.h"
#include "support/wait.h"

namespace muster::test {
namespace {

std::vector<std::string> Variables(const Process::Environment& added) {
  std::vector<std::string> variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string variable = *entry;
    const std::string name = variable.substr(0, variable.find('='));
    const bool dropped = name.starts_with("MUSTER_") || absl::EndsWithIgnoreCase(name, "_proxy");
    if (!dropped && !added.contains(name)) variables.push_back(variable);
  }
  for (const auto& [name, value] : added) variables.push_back(absl::StrCat(name, "=", value));
  return variables;
}

std::vector<char*> Pointers(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& text : strings) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

std::function<bool(const std::string&)> Containing(const std::string& part) {
  return [part](const std::string& line) { return absl::StrContains(line, part); };
}

}  // namespace

Process::Process(std::vector<std::string> command, const Environment& environment)
    : stop_reading_(eventfd(0, EFD_CLOEXEC)) {
  std::vector<std::string> variables = Variables(environment);
  const std::vector<char*> argv = Pointers(command);
  const std::vector<char*> envp = Pointers(variables);
  std::array<int, 2> out = {};
  std::array<int, 2> err = {};
  EXPECT_EQ(pipe2(out.data(), O_CLOEXEC), 0);
  EXPECT_EQ(pipe2(err.data(), O_CLOEXEC), 0);

  pid_ = fork();
  if (pid_ == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    dup2(out[1], STDOUT_FILENO);
    dup2(err[1], STDERR_FILENO);
    execvpe(argv[0], argv.data(), envp.data());
    _exit(127);
  }
  EXPECT_GT(pid_, 0) << "cannot fork";
  close(out[1]);
  close(err[1]);
  out_.reader = std::thread([this, pipe = UniqueFd(out[0])] { Collect(pipe, out_); });
  err_.reader = std::thread([this, pipe = UniqueFd(err[0])] { Collect(pipe, err_); });
}

Process::~Process() {
  Signal(SIGKILL);
  Wait();
}

void Process::Signal(int signal) const {
  if (pid_ > 0 && !status_) kill(pid_, signal);
}

int Process::Wait() {
  if (status_) return *status_;
  int status = 0;
  if (pid_ > 0 && !Eventually([&] { return waitpid(pid_, &status, WNOHANG) == pid_; })) {
    ADD_FAILURE() << "process " << pid_ << " hangs; its log:\n" << err();
    kill(pid_, SIGKILL);
    waitpid(pid_, &status, 0);
  }
  status_ = WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
  // A grandchild may hold the pipes open for ever, so read only what is there.
  eventfd_write(stop_reading_.get(), 1);
  out_.reader.join();
  err_.reader.join();
  return *status_;
}

std::string Process::out() const {
  const std::lock_guard lock(mutex_);
  return out_.text;
}

std::string Process::err() const {
  const std::lock_guard lock(mutex_);
  return err_.text;
}

std::optional<std::string> Process::AwaitOut(
    const std::function<bool(const std::string&)>& qualifies) {
  return Await(out_, qualifies);
}

std::optional<std::string> Process::AwaitOut(const std::string& part) {
  return Await(out_, Containing(part));
}

std::optional<std::string> Process::AwaitErr(const std::string& part) {
  return Await(err_, Containing(part));
}

void Process::Collect(const UniqueFd& pipe, Stream& stream) {
  std::array<char, 65536> buffer = {};
  for (bool more = true; more;) {
    std::array<pollfd, 2> fds = {{{pipe.get(), POLLIN, 0}, {stop_reading_.get(), POLLIN, 0}}};
    if (poll(fds.data(), fds.size(), -1) < 0) continue;
    const ssize_t size = fds[0].revents != 0 ? read(pipe.get(), buffer.data(), buffer.size()) : 0;
    more = size > 0;
    const std::lock_guard lock(mutex_);
    if (more) stream.text.append(buffer.data(), static_cast<std::size_t>(size));
    stream.ended = !more;
    changed_.notify_all();
  }
}

std::optional<std::string> Process::Await(
    Stream& stream, const std::function<bool(const std::string&)>& qualifies) {
  const auto deadline = std::chrono::steady_clock::now() + absl::ToChronoSeconds(kWaitTimeout);
  while (std::chrono::steady_clock::now() < deadline) {
    std::unique_lock lock(mutex_);
    const auto line_end = [&] { return stream.text.find('\n', stream.cursor); };
    changed_.wait_until(lock, deadline,
                        [&] { return stream.ended || line_end() != std::string::npos; });
    const std::size_t end = line_end();
    if (end == std::string::npos) break;
    std::string line = stream.text.substr(stream.cursor, end - stream.cursor);
    stream.cursor = end + 1;
    lock.unlock();
    if (qualifies(line)) return line;
  }
  return std::nullopt;
}

char StateOf(pid_t pid) {
  const std::string stat = ReadFile("/proc/" + std::to_string(pid) + "/stat");
  const char state = stat.empty() ? 'Z' : stat[stat.rfind(')') + 2];
  return state == 'X' ? 'Z' : state;
}

bool ReachesState(pid_t pid, char state) {
  return Eventually([&] { return StateOf(pid) == state; });
}

}  // namespace muster::test
