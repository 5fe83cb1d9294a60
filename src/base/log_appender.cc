#include "base/log_appender.h"

#include <fcntl.h>

#include <chrono>
#include <filesystem>
#include <system_error>
#include <utility>

#include <absl/strings/str_cat.h>

#include "base/log.h"
#include "base/posix.h"
#include "base/text.h"

namespace muster {
namespace {

constexpr std::chrono::seconds kTimeToFlush(5);

absl::Status AppendTo(const std::string& path, absl::string_view text) {
  const UniqueFd file(
      open(path.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC | O_NONBLOCK, 0666));
  const int error = file.valid() ? WriteAll(file.get(), text) : errno;
  return error == 0 ? absl::OkStatus() : ErrnoError("cannot write " + Quoted(path), error);
}

}  // namespace

absl::Status LogAppender::Prepare(const std::string& path) {
  std::error_code reported_below;
  std::filesystem::create_directories(std::filesystem::path(path).parent_path(), reported_below);
  const absl::Status status = AppendTo(path, "");
  return status.ok() ? status : absl::InvalidArgumentError(status.message());
}

LogAppender::LogAppender() : thread_(Run, queue_) {}

LogAppender::~LogAppender() {
  std::unique_lock lock(queue_->mutex);
  queue_->closing = true;
  queue_->changed.notify_all();
  const bool done =
      queue_->changed.wait_for(lock, kTimeToFlush, [&] { return queue_->bytes == 0; });
  lock.unlock();
  done ? thread_.join() : thread_.detach();
}

void LogAppender::Append(const std::string& path, absl::string_view text) {
  if (text.empty()) return;
  const std::lock_guard lock(queue_->mutex);
  if (queue_->bytes > kMaxQueuedBytes) {
    queue_->overflowed = true;
    return;
  }
  queue_->bytes += text.size();
  absl::StrAppend(&queue_->texts[path], text);
  queue_->changed.notify_all();
}

void LogAppender::Run(const std::shared_ptr<Queue>& queue) {
  bool warned = false;
  std::unique_lock lock(queue->mutex);
  while (true) {
    queue->changed.wait(lock, [&] { return queue->closing || !queue->texts.empty(); });
    if (queue->texts.empty()) return;
    const std::map<std::string, std::string> texts = std::exchange(queue->texts, {});
    absl::Status trouble;
    if (queue->overflowed) trouble = absl::ResourceExhaustedError("the disk cannot keep up");
    lock.unlock();
    std::size_t bytes = 0;
    for (const auto& [path, text] : texts) {
      trouble.Update(AppendTo(path, text));
      bytes += text.size();
    }
    if (!trouble.ok() && !std::exchange(warned, true)) {
      LogWarning(absl::StrCat("a log file is missing lines: ", trouble.message()));
    }
    lock.lock();
    queue->bytes -= bytes;
    queue->changed.notify_all();
  }
}

}  // namespace muster
