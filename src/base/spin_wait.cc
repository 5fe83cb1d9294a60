#include "base/spin_wait.h"

#include <sched.h>

namespace muster {
namespace {

using std::chrono::microseconds;
using std::chrono::milliseconds;

// A peer that is running answers a small frame within a few looks, which skip even the clock.
constexpr int kUntimedRounds = 8;
constexpr microseconds kSpinFor{2};

// Several times the cost of sleeping and being woken.
constexpr microseconds kPollFor{200};

// A yield that takes this long ran something else, so spinning would only have held that up.
constexpr microseconds kRanAnother{2};

// One that takes this long lost a whole time slice to a computation. A sleeper would have been
// woken ahead of it, so for a while sleeping is the faster way to wait.
constexpr milliseconds kLostSlice{1};
constexpr milliseconds kAvoidYieldsFor{20};

void Relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

bool SpinWait::Pause(bool awaits_other_cores) {
  if (rounds_ < kUntimedRounds && !core_is_shared_) {
    ++rounds_;
    return true;
  }
  const Clock::time_point now = Clock::now();
  if (rounds_ <= kUntimedRounds) {
    rounds_ = kUntimedRounds + 1;
    began_ = now;
  }
  if (now - began_ < kSpinFor && (!core_is_shared_ || awaits_other_cores)) {
    Relax();
    return true;
  }
  if (now - began_ > kPollFor || now < no_yields_until_) return false;

  sched_yield();
  const Clock::duration away = Clock::now() - now;
  core_is_shared_ = away > kRanAnother;
  if (away > kLostSlice) no_yields_until_ = now + away + kAvoidYieldsFor;
  return true;
}

}  // namespace muster
