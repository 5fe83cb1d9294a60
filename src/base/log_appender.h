#pragma once

#include <condition_variable>
#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include <absl/status/status.h>
#include <absl/strings/string_view.h>

namespace muster {

// Appends to log files on a thread of its own, so that a slow or full disk holds nobody up. What
// cannot be written is dropped, with one warning. A file is opened anew for each write, so it may
// be rotated at any time. Thread-safe.
class LogAppender {
 public:
  static constexpr std::size_t kMaxQueuedBytes = std::size_t{64} << 20U;

  // Makes the file and its folders if need be. InvalidArgument: it cannot be written.
  static absl::Status Prepare(const std::string& path);

  LogAppender();
  LogAppender(const LogAppender&) = delete;
  LogAppender& operator=(const LogAppender&) = delete;
  ~LogAppender();  // Gives what is queued a few seconds.

  void Append(const std::string& path, absl::string_view text);

 private:
  // The thread may outlive the appender, if it is stuck in a write.
  struct Queue {
    std::mutex mutex;
    std::condition_variable changed;
    std::map<std::string, std::string> texts;  // By path.
    std::size_t bytes = 0;                     // With those that are being written.
    bool overflowed = false;
    bool closing = false;
  };

  static void Run(const std::shared_ptr<Queue>& queue);

  const std::shared_ptr<Queue> queue_ = std::make_shared<Queue>();
  std::thread thread_;
};

}  // namespace muster
