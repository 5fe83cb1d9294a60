#include "worker/replica/signal_delay.h"

#include <pthread.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <ctime>
#include <mutex>

#include "base/signals.h"

namespace muster {
namespace {

constexpr std::array kStopSignals = {SIGTERM, SIGINT, SIGHUP};

// The handlers read these. `owner` is zero while no signal is to be put off.
std::atomic<pid_t> owner = 0;
std::atomic<int> first_signal = 0;
std::atomic<std::time_t> first_second = 0;
std::atomic<bool> main_thread_takes_sigint = false;
std::array<struct sigaction, NSIG> previous = {};
std::atomic<std::uint64_t> checkpoint_signals = 0;

std::mutex mutex;
int delays = 0;
std::atomic<void (*)()> flush_hook = nullptr;

struct sigaction ActionOf(int signal) {
  struct sigaction action = {};
  sigaction(signal, nullptr, &action);
  return action;
}

void Install(int signal, void (*handler)(int)) {
  struct sigaction action = {};
  action.sa_handler = handler;
  action.sa_flags = SA_RESTART | SA_ONSTACK;
  sigaction(signal, &action, nullptr);
}

void OnStopSignal(int signal);

void Restore(int signal) {
  if (ActionOf(signal).sa_handler == OnStopSignal) sigaction(signal, &previous[signal], nullptr);
}

void Deliver(int signal) {
  Restore(signal);
  // Python's handler ends a sleep only if it runs on the main thread, which kill() does not ensure.
  const bool sent = signal == SIGINT && main_thread_takes_sigint && SignalThread(getpid(), signal);
  if (!sent) kill(getpid(), signal);
  // The first process of a container cannot be killed.
  if (getpid() == 1 && ActionOf(signal).sa_handler == SIG_DFL) _exit(128 + signal);
}

void OnStopSignal(int signal) {
  const int saved = errno;
  timespec now = {};
  clock_gettime(CLOCK_MONOTONIC, &now);
  int none = 0;
  if (owner != getpid()) {
    Deliver(signal);  // A forked child has the handler too, but no step to end.
  } else if (first_signal.compare_exchange_strong(none, signal)) {
    first_second = now.tv_sec;
  } else if (signal == SIGINT && now.tv_sec > first_second + 1) {
    // A second Ctrl-C, and not the first one as a launcher passes it on.
    first_signal = 0;
    Deliver(signal);
  }
  errno = saved;
}

void OnCheckpointSignal(int /*signal*/) { ++checkpoint_signals; }

}  // namespace

SignalDelay::SignalDelay(const Options& options) {
  const std::lock_guard lock(mutex);
  if (owner.exchange(getpid()) != getpid()) delays = first_signal = 0;
  ++delays;
  sigset_t blocked;
  pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
  main_thread_takes_sigint = ThisThread() == getpid() && sigismember(&blocked, SIGINT) == 0;
  for (const int signal : kStopSignals) {
    const struct sigaction action = ActionOf(signal);
    const bool is_runtimes = signal == SIGINT && options.runtime_handles_sigint &&
                             action.sa_handler != SIG_IGN && action.sa_handler != OnStopSignal;
    const bool wanted = signal == SIGTERM || options.int_and_hup;
    if (!wanted || (action.sa_handler != SIG_DFL && !is_runtimes)) continue;
    previous[signal] = action;
    Install(signal, OnStopSignal);
  }
}

SignalDelay::~SignalDelay() {
  const std::lock_guard lock(mutex);
  if (owner != getpid() || --delays > 0) return;
  if (first_signal != 0) {
    if (void (*const flush)() = flush_hook) flush();
    std::fflush(nullptr);  // NOLINT(cert-err33-c)
  }
  owner = 0;
  for (const int signal : kStopSignals) Restore(signal);
  DeliverNow();
}

int SignalDelay::pending() { return first_signal; }

void SignalDelay::DeliverNow() {
  if (const int signal = first_signal.exchange(0)) Deliver(signal);
}

void SignalDelay::SetFlushHook(void (*flush)()) { flush_hook = flush; }

void CountCheckpointSignals() {
  if (ActionOf(SIGUSR1).sa_handler == SIG_DFL) Install(SIGUSR1, OnCheckpointSignal);
}

std::uint64_t CheckpointSignals() { return checkpoint_signals; }

bool IsLeftToProgram(int signal) {
  const auto handler = ActionOf(signal).sa_handler;
  return handler != OnStopSignal && handler != OnCheckpointSignal;
}

void TakeSignal(int signal) {
  if (IsLeftToProgram(signal)) {
    kill(getpid(), signal);
  } else {
    (signal == SIGUSR1 ? OnCheckpointSignal : OnStopSignal)(signal);
  }
}

}  // namespace muster
