#include "job/termination.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <ctime>
#include <mutex>

namespace muster {
namespace {

// The handler reads these. `owner` is zero while no SIGTERM is to be put off.
std::atomic<pid_t> owner = 0;
std::atomic<bool> requested = false;
timer_t timer = {};
itimerspec allowance = {};

std::mutex mutex;
int delays = 0;
std::atomic<void (*)()> last_act = nullptr;

void Die() {
  std::signal(SIGTERM, SIG_DFL);  // NOLINT(cert-err33-c)
  kill(getpid(), SIGTERM);
}

void OnSigterm(int /*signal*/, siginfo_t* info, void* /*context*/) {
  const int saved = errno;
  // A forked child has the handler too, but no step to end.
  if (owner != getpid() || info->si_code == SI_TIMER) {
    Die();
    if (getpid() == 1) _exit(128 + SIGTERM);  // The first process of a container cannot be killed.
  } else if (!requested.exchange(true)) {
    timer_settime(timer, 0, &allowance, nullptr);
  }
  errno = saved;
}

struct sigaction CurrentAction() {
  struct sigaction action = {};
  sigaction(SIGTERM, nullptr, &action);
  return action;
}

}  // namespace

TerminationDelay::TerminationDelay(absl::Duration limit) {
  const std::lock_guard lock(mutex);
  if (delays++ > 0 || CurrentAction().sa_handler != SIG_DFL) return;
  sigevent expiry = {};
  expiry.sigev_signo = SIGTERM;
  expiry.sigev_notify = SIGEV_SIGNAL;
  if (timer_create(CLOCK_MONOTONIC, &expiry, &timer) != 0) return;
  allowance.it_value = absl::ToTimespec(std::clamp(limit, absl::Microseconds(1), absl::Hours(1e6)));
  owner = getpid();

  struct sigaction action = {};
  action.sa_sigaction = OnSigterm;
  action.sa_flags = SA_SIGINFO | SA_RESTART | SA_ONSTACK;
  sigaction(SIGTERM, &action, nullptr);
}

TerminationDelay::~TerminationDelay() {
  const std::lock_guard lock(mutex);
  if (--delays > 0 || owner != getpid()) return;
  if (requested) {
    if (void (*const flush)() = last_act) flush();
    std::fflush(nullptr);  // NOLINT(cert-err33-c)
  }
  owner = 0;
  if (CurrentAction().sa_sigaction == OnSigterm) std::signal(SIGTERM, SIG_DFL);  // NOLINT(cert-*)
  timer_delete(timer);
  if (requested.exchange(false)) Die();
}

bool TerminationDelay::pending() { return requested; }

void TerminationDelay::SetLastAct(void (*flush)()) { last_act = flush; }

}  // namespace muster
