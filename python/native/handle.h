#pragma once

#include <cstdint>
#include <memory>
#include <utility>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_cat.h>

#include "call.h"
#include "muster/interrupt.h"
#include "net/fork_guard.h"

namespace muster::python {

// Owns a Muster object for Python, whose threads may call and close it in any order, and whose
// forked children inherit it. The interpreter lock guards this class.
template <typename T>
class Handle {
 public:
  Handle(const char* noun, std::shared_ptr<T> object) : noun_(noun), object_(std::move(object)) {}
  Handle(const char* noun, T object) : Handle(noun, std::make_shared<T>(std::move(object))) {}
  Handle(Handle&&) noexcept = default;

  ~Handle() {
    if (!object_) return;
    const nb::error_scope pending;  // A finalizer may run while an exception is on its way.
    try {
      Close();
    } catch (nb::python_error& error) {
      error.discard_as_unraisable(noun_);
    }
  }

  bool open() const { return object_ != nullptr && generation_ == ForkGeneration(); }

  // For what never waits.
  T& Get() const {
    if (generation_ != ForkGeneration()) Fail("belongs to the process that forked this one");
    if (!object_) Fail("is closed");
    return *object_;
  }

  // The same, for what must not happen during a CallAlone().
  T& GetAlone() const {
    T& object = Get();
    if (busy_) Fail("is in a call already; it takes one at a time");
    return object;
  }

  // For the methods of a thread-safe class.
  template <typename Body>
  auto Call(const Body& body) const {
    Get();
    std::shared_ptr<T> object = object_;
    // If it is closed meanwhile, this is the last reference, and goes without the lock.
    return Blocking([&] { return body(*std::exchange(object, nullptr)); });
  }

  // For the methods of any other.
  template <typename Body>
  auto CallAlone(const Body& body) {
    GetAlone();
    busy_ = true;
    const absl::Cleanup done = [this] { busy_ = false; };
    return Call(body);
  }

  // Destroys the object, or leaves that to a call under way.
  void Close() {
    if (generation_ != ForkGeneration()) Leak();
    if (std::shared_ptr<T> object = std::move(object_)) RunUnlocked([&] { object.reset(); });
  }

  // Close(), with none of the waits for other processes that a destructor may have.
  void CloseAtOnce() {
    if (generation_ != ForkGeneration()) Leak();
    if (std::shared_ptr<T> object = std::move(object_)) {
      RunUnlocked([&] {
        const InterruptScope never_waits([] { return true; });
        object.reset();
      });
    }
  }

  // Leaves the object to the end of the process.
  void Leak() {
    if (object_) static_cast<void>(new std::shared_ptr<T>(std::move(object_)));
  }

 private:
  [[noreturn]] void Fail(const char* why) const {
    Raise(absl::FailedPreconditionError(absl::StrCat("this ", noun_, " ", why)));
  }

  const char* noun_;
  std::shared_ptr<T> object_;
  std::uint32_t generation_ = ForkGeneration();
  bool busy_ = false;
};

template <typename T>
nb::class_<Handle<T>> BindHandle(nb::module_& module, const char* name) {
  nb::class_<Handle<T>> bound(module, name);
  bound.def_prop_ro("open", &Handle<T>::open)
      .def("close", &Handle<T>::Close)
      .def("close_at_once", &Handle<T>::CloseAtOnce)
      .def("leak", &Handle<T>::Leak);
  return bound;
}

}  // namespace muster::python
