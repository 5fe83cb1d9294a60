#pragma once

#include <cfenv>

namespace muster {

// Sets the default floating-point modes while it lives. Frameworks turn on flush-to-zero, and not
// always on every rank.
class DefaultFloatModes {
 public:
  DefaultFloatModes() : overriding_(MayHaveOtherModes()) {
    if (!overriding_) return;
    std::fegetenv(&callers_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultFloatModes(const DefaultFloatModes&) = delete;
  DefaultFloatModes& operator=(const DefaultFloatModes&) = delete;
  ~DefaultFloatModes() {
    if (overriding_) std::fesetenv(&callers_);
  }

 private:
  // False only if the modes are known to be the default ones.
  static bool MayHaveOtherModes() {
#if defined(__x86_64__)
    constexpr unsigned kModeBits = 0xffc0;
    constexpr unsigned kDefaultModes = 0x1f80;
    return (__builtin_ia32_stmxcsr() & kModeBits) != kDefaultModes;
#else
    return true;
#endif
  }

  const bool overriding_;
  std::fenv_t callers_;
};

}  // namespace muster
