#include "worker/replica/stack_dump.h"

#include <execinfo.h>
#include <linux/memfd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <mutex>

#include <absl/debugging/symbolize.h>
#include <absl/time/clock.h>

#include "base/limits.h"
#include "base/posix.h"
#include "base/signals.h"
#include "base/time.h"

namespace muster {
namespace {

struct sigaction previous = {};
std::atomic<pid_t> training_thread = 0;
std::atomic<bool> wanted = false;

std::atomic<bool> captured = false;
std::atomic<bool> can_capture = false;

// Inlined, so that the number of frames to leave out is known.
[[gnu::always_inline]] inline void PrintStack(int fd) {
  std::array<void*, 64> frames = {};
  const int count = backtrace(frames.data(), frames.size());
  WriteAll(fd, "Native stack of the training thread (most recent call first):\n");
  // The first two are this handler and the kernel's way back from it.
  for (int i = 2; i < count; ++i) {
    std::array<char, 512> name = {};
    WriteAll(fd, "  ");
    if (absl::Symbolize(frames[i], name.data(), name.size())) {
      WriteAll(fd, name.data());
      WriteAll(fd, "\n");
    } else {
      backtrace_symbols_fd(&frames[i], 1, fd);
    }
  }
}

void OnCapture(int /*signal*/) {
  const int error = errno;
  if (lseek(StackFile(), 0, SEEK_CUR) == 0) PrintStack(StackFile());
  captured = true;
  errno = error;
}

// The first call loads a library, which a handler must not.
void LoadUnwinder() {
  void* frame = nullptr;
  backtrace(&frame, 1);
}

void OnAbort(int /*signal*/, siginfo_t* info, void* /*context*/) {
  if (info->si_pid != getpid()) wanted = true;
  if (wanted && ThisThread() != training_thread && SignalThread(training_thread, SIGABRT)) {
    return;
  }
  if (wanted) PrintStack(STDERR_FILENO);
  sigaction(SIGABRT, &previous, nullptr);
  raise(SIGABRT);  // NOLINT(cert-err33-c)
}

}  // namespace

void PrintStackOnAbort() {
  training_thread = ThisThread();
  static std::once_flag once;
  std::call_once(once, [] {
    LoadUnwinder();
    struct sigaction action = {};
    action.sa_sigaction = OnAbort;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGABRT, &action, &previous);
  });
}

int StackSignal() { return SIGRTMIN + 11; }

int StackFile() {
  static const int fd = static_cast<int>(syscall(SYS_memfd_create, "muster-stack", MFD_CLOEXEC));
  return fd;
}

void AllowStackCapture() {
  training_thread = ThisThread();
  static std::once_flag once;
  std::call_once(once, [] {
    struct sigaction action = {};
    sigaction(StackSignal(), nullptr, &action);
    if (action.sa_handler != SIG_DFL || StackFile() < 0) return;
    LoadUnwinder();
    action.sa_handler = OnCapture;
    action.sa_flags = SA_RESTART;
    can_capture = sigaction(StackSignal(), &action, nullptr) == 0;
  });
}

std::string CaptureStack() {
  constexpr absl::Duration kTimeToAnswer = absl::Milliseconds(300);
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  struct sigaction action = {};
  sigaction(StackSignal(), nullptr, &action);
  // With no handler, the signal would end the process.
  if (!can_capture || action.sa_handler == SIG_DFL)
    return "The program has taken Muster's signal.\n";
  captured = false;
  lseek(StackFile(), 0, SEEK_SET);
  const absl::Time deadline = MonotonicNow() + kTimeToAnswer;
  if (!SignalThread(training_thread, StackSignal())) return "The training thread has ended.\n";
  while (!captured && MonotonicNow() < deadline) absl::SleepFor(absl::Milliseconds(1));
  if (!captured)
    return "The training thread takes no signal: it may be in a driver, or wait for a disk.\n";
  std::string text(std::clamp<off_t>(lseek(StackFile(), 0, SEEK_CUR), 0, kMaxStackBytes), '\0');
  text.resize(std::max<ssize_t>(pread(StackFile(), text.data(), text.size(), 0), 0));
  return text;
}

}  // namespace muster
