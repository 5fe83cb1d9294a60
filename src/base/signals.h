#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include <string>

// What glibc has only after 2.28, on which the wheel runs.
namespace muster {

// "SIGTERM", or "signal 40" for one without a name.
std::string SignalName(int signal);

// These two are safe in a signal handler.
inline pid_t ThisThread() { return static_cast<pid_t>(syscall(SYS_gettid)); }
inline bool SignalThread(pid_t thread, int signal) {
  return syscall(SYS_tgkill, getpid(), thread, signal) == 0;
}

}  // namespace muster
