#include "worker/replica/stack_dump.h"

#include <execinfo.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <mutex>

#include <absl/debugging/symbolize.h>

#include "base/posix.h"
#include "base/signals.h"

namespace muster {
namespace {

struct sigaction previous = {};
std::atomic<pid_t> training_thread = 0;
std::atomic<bool> wanted = false;

void PrintStack() {
  std::array<void*, 64> frames = {};
  const int count = backtrace(frames.data(), frames.size());
  WriteAll(STDERR_FILENO, "Native stack of the training thread (most recent call first):\n");
  // The first two are this handler and the kernel's way back from it.
  for (int i = 2; i < count; ++i) {
    std::array<char, 512> name = {};
    WriteAll(STDERR_FILENO, "  ");
    if (absl::Symbolize(frames[i], name.data(), name.size())) {
      WriteAll(STDERR_FILENO, name.data());
      WriteAll(STDERR_FILENO, "\n");
    } else {
      backtrace_symbols_fd(&frames[i], 1, STDERR_FILENO);
    }
  }
}

void OnAbort(int /*signal*/, siginfo_t* info, void* /*context*/) {
  if (info->si_pid != getpid()) wanted = true;
  if (wanted && ThisThread() != training_thread && SignalThread(training_thread, SIGABRT)) {
    return;
  }
  if (wanted) PrintStack();
  sigaction(SIGABRT, &previous, nullptr);
  raise(SIGABRT);  // NOLINT(cert-err33-c)
}

}  // namespace

void PrintStackOnAbort() {
  training_thread = ThisThread();
  static std::once_flag once;
  std::call_once(once, [] {
    void* frame = nullptr;
    backtrace(&frame, 1);  // The first call loads a library, which a handler must not.
    struct sigaction action = {};
    action.sa_sigaction = OnAbort;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGABRT, &action, &previous);
  });
}

}  // namespace muster
