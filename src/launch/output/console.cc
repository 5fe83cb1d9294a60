#include "launch/output/console.h"

#include <sys/eventfd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <condition_variable>
#include <cstddef>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>

#include <absl/strings/str_cat.h>

#include "base/log.h"
#include "base/posix.h"

namespace muster::launch {
namespace {

constexpr std::size_t kFullBytes = std::size_t{4} << 20U;
// Logs and the last words of dead workers are taken even when full, but only up to this.
constexpr std::size_t kMaxQueuedBytes = std::size_t{256} << 20U;

constexpr absl::string_view kClearLine = "\r\x1b[K";
// A status that wrapped onto a second row could not be cleared.
constexpr absl::string_view kWrapOff = "\x1b[?7l";
constexpr absl::string_view kWrapOn = "\x1b[?7h";

struct Piece {
  enum class Kind : std::uint8_t { kText, kLog, kStatus };
  Kind kind = Kind::kText;
  int fd = STDERR_FILENO;
  LaunchId writer = {};
  LogLevel level = nullptr;
  std::string text;

  std::size_t cost() const { return sizeof(Piece) + text.size(); }
};

bool SameFile(int first, int second) {
  struct stat a = {};
  struct stat b = {};
  return fstat(first, &a) == 0 && fstat(second, &b) == 0 && a.st_dev == b.st_dev &&
         a.st_ino == b.st_ino;
}

}  // namespace

class Console::Writer {
 public:
  explicit Writer(int wake) : wake_(wake), thread_([this] { Run(); }) {}
  Writer(const Writer&) = delete;
  Writer& operator=(const Writer&) = delete;

  ~Writer() {
    {
      const std::lock_guard lock(mutex_);
      closing_ = true;
    }
    changed_.notify_one();
    thread_.join();
  }

  void Add(Piece piece) {
    {
      const std::lock_guard lock(mutex_);
      if (queued_bytes_ > kMaxQueuedBytes) {
        NoteError(piece.fd, ENOBUFS);
        return;
      }
      queued_bytes_ += piece.cost();
      queue_.push_back(std::move(piece));
    }
    changed_.notify_one();
  }

  std::size_t queued_bytes() const { return queued_bytes_; }
  int out_error() const { return out_error_; }

 private:
  void Run() {
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [this] { return closing_ || !queue_.empty(); });
      if (queue_.empty()) return;
      const Piece piece = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      Emit(piece);
      const std::size_t before = queued_bytes_.fetch_sub(piece.cost());
      const std::size_t after = before - piece.cost();
      if (after == 0 || (before >= kFullBytes && after < kFullBytes)) eventfd_write(wake_, 1);
      lock.lock();
    }
  }

  void Emit(const Piece& piece) {
    if (std::exchange(status_shown_, false) &&
        (piece.kind != Piece::Kind::kStatus || piece.text.empty())) {
      WriteAll(STDERR_FILENO, kClearLine);
    }
    // A debug message is seldom shown, and must not cut a line in two when it is not.
    if (open_fd_ >= 0 && piece.level != LogDebug &&
        (piece.fd != open_fd_ || piece.writer != open_writer_)) {
      WriteAll(std::exchange(open_fd_, -1), "\n");
    }
    if (piece.kind == Piece::Kind::kLog) {
      piece.level(piece.text);
    } else if (piece.kind == Piece::Kind::kText) {
      NoteError(piece.fd, WriteAll(piece.fd, piece.text));
      open_fd_ = piece.text.ends_with('\n') ? -1 : piece.fd;
      open_writer_ = piece.writer;
    } else if (!piece.text.empty()) {
      WriteAll(STDERR_FILENO, absl::StrCat(kClearLine, kWrapOff, piece.text, kWrapOn, "\r"));
      status_shown_ = true;
    }
  }

  void NoteError(int fd, int error) {
    int none = 0;
    if (fd == STDOUT_FILENO && error != 0 && out_error_.compare_exchange_strong(none, error)) {
      eventfd_write(wake_, 1);
    }
  }

  const int wake_;
  std::atomic<std::size_t> queued_bytes_ = 0;  // With the piece that is being written.
  std::atomic<int> out_error_ = 0;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Piece> queue_;
  bool closing_ = false;

  // For the thread alone.
  bool status_shown_ = false;
  int open_fd_ = -1;  // Where a line is unfinished.
  LaunchId open_writer_ = {};

  std::thread thread_;
};

Console::Console(int wake)
    : is_terminal_(isatty(STDERR_FILENO) != 0),
      err_(std::make_unique<Writer>(wake)),
      out_(SameFile(STDOUT_FILENO, STDERR_FILENO) ? nullptr : std::make_unique<Writer>(wake)) {}

Console::~Console() = default;

Console::Writer& Console::WriterOf(Stream stream) const {
  return stream == Stream::kOut && out_ ? *out_ : *err_;
}

void Console::Write(Stream stream, LaunchId writer, std::string text) {
  if (text.empty()) return;
  WriterOf(stream).Add({.fd = stream == Stream::kOut ? STDOUT_FILENO : STDERR_FILENO,
                        .writer = writer,
                        .text = std::move(text)});
}

void Console::Log(LogLevel level, std::string message) {
  err_->Add({.kind = Piece::Kind::kLog, .level = level, .text = std::move(message)});
}

void Console::ShowStatus(std::string text) {
  if (is_terminal_) err_->Add({.kind = Piece::Kind::kStatus, .text = std::move(text)});
}

bool Console::full(Stream stream) const { return WriterOf(stream).queued_bytes() >= kFullBytes; }

bool Console::idle() const {
  return WriterOf(Stream::kOut).queued_bytes() == 0 && err_->queued_bytes() == 0;
}

int Console::out_error() const { return WriterOf(Stream::kOut).out_error(); }

}  // namespace muster::launch
