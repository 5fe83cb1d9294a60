#pragma once

#include <sys/types.h>

#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "base/posix.h"

namespace muster::test {

// A child process whose output is collected as it comes. It inherits no MUSTER_ variable, and is
// killed when this object is destroyed or the test dies.
class Process {
 public:
  using Environment = std::map<std::string, std::string>;

  explicit Process(std::vector<std::string> command, const Environment& environment = {});
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  pid_t pid() const { return pid_; }
  void Signal(int signal) const;

  // The exit status as a shell shows it: 128 + N after signal N. A hang fails the test.
  int Wait();

  std::string out() const;
  std::string err() const;

  // Each waits for the next whole line of its stream that qualifies, and passes over the lines
  // before it. Empty if the stream ends or hangs first.
  std::optional<std::string> AwaitOut(const std::function<bool(const std::string&)>& qualifies);
  std::optional<std::string> AwaitOut(const std::string& part);
  std::optional<std::string> AwaitErr(const std::string& part);

 private:
  struct Stream {
    std::string text;
    std::size_t cursor = 0;
    bool ended = false;
    std::thread reader;
  };
  void Collect(const UniqueFd& pipe, Stream& stream);
  std::optional<std::string> Await(Stream& stream,
                                   const std::function<bool(const std::string&)>& qualifies);

  pid_t pid_ = -1;
  std::optional<int> status_;
  UniqueFd stop_reading_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  Stream out_;
  Stream err_;
};

// 'R', 'S', 'T' and so on; 'Z' for one that has exited, reaped or not.
char StateOf(pid_t pid);
[[nodiscard]] bool ReachesState(pid_t pid, char state);

}  // namespace muster::test
