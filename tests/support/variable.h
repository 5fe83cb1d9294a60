#pragma once

#include <cstdlib>
#include <optional>
#include <string>

namespace muster::test {

// Sets a variable of the environment for as long as it lives. An empty value counts as unset.
// NOLINTBEGIN(concurrency-mt-unsafe): for a test that has no other thread yet.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const std::string& value) : name_(name) {
    if (const char* before = std::getenv(name)) before_ = before;
    setenv(name, value.c_str(), 1);
  }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable() { before_ ? setenv(name_, before_->c_str(), 1) : unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> before_;
};
// NOLINTEND(concurrency-mt-unsafe)

}  // namespace muster::test
