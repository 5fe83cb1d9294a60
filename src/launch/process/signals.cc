#include "launch/process/signals.h"

#include <sys/signalfd.h>
#include <unistd.h>

#include <csignal>

#include "base/wait.h"

namespace muster::launch {

absl::StatusOr<SignalReader> SignalReader::Open(std::span<const int> signals) {
  sigset_t wanted;
  sigemptyset(&wanted);
  for (const int signal : signals) {
    if (signal != SIGHUP || !IsIgnored(SIGHUP)) sigaddset(&wanted, signal);
  }
  sigset_t blocked = wanted;
  sigaddset(&blocked, SIGPIPE);
  sigaddset(&blocked, SIGXFSZ);
  pthread_sigmask(SIG_BLOCK, &blocked, nullptr);
  // If SIGCHLD were left ignored, the kernel would discard the children's exit statuses.
  const struct sigaction standard = {};
  sigaction(SIGCHLD, &standard, nullptr);

  UniqueFd fd(signalfd(-1, &wanted, SFD_CLOEXEC | SFD_NONBLOCK));
  if (!fd.valid()) return ErrnoError("cannot watch for signals");
  return SignalReader(std::move(fd));
}

std::optional<int> SignalReader::Next(absl::Time deadline) {
  pollfd entry = {fd(), POLLIN, 0};
  WaitReadyUninterruptibly({&entry, 1}, deadline);
  signalfd_siginfo info = {};
  if (read(fd_.get(), &info, sizeof info) != sizeof info) return std::nullopt;
  return static_cast<int>(info.ssi_signo);
}

bool IsIgnored(int signal) {
  struct sigaction action = {};
  return sigaction(signal, nullptr, &action) == 0 && action.sa_handler == SIG_IGN;
}

}  // namespace muster::launch
