#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <string>
#include <type_traits>
#include <utility>

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

// How a call crosses from Python into Muster, and back.
namespace muster::python {

namespace nb = nanobind;

// Runs `body` without the interpreter lock. On the main thread, signal handlers run while it waits.
// Throws what a handler or a callback raised.
void RunUnlocked(absl::FunctionRef<void()> body);

// For a callback inside RunUnlocked(): runs `body` with the lock. If that raises, RunUnlocked()
// will, and this returns an error. On a thread of Muster's own, the error has the exception's text.
absl::Status RunLocked(absl::FunctionRef<void()> body);

bool IsInCall();  // This thread is inside RunUnlocked().

// The exception for an error, from muster._errors.
nb::object ExceptionOf(const absl::Status& error);
[[noreturn]] void Raise(const absl::Status& error);

inline void Unwrap(const absl::Status& status) {
  if (!status.ok()) Raise(status);
}

template <typename T>
T Unwrap(absl::StatusOr<T> result) {
  Unwrap(result.status());
  return *std::move(result);
}

// The value of a call that may wait, or its error as an exception.
template <typename Body>
auto Blocking(const Body& body) {
  std::optional<std::invoke_result_t<Body>> result;
  RunUnlocked([&] { result.emplace(body()); });
  return Unwrap(*std::move(result));
}

// An argument that must be an int. Unlike nanobind's own error, this one has its `name`.
int IntOf(nb::handle value, const char* name);

// Bytes that need not be UTF-8, as a str from which BytesOfText() gets them back.
nb::str TextOf(absl::string_view bytes);
std::string BytesOfText(nb::handle text);

}  // namespace muster::python
