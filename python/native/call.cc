#include "call.h"

#include <cxxabi.h>
#include <nanobind/stl/optional.h>
#include <unistd.h>

#include <exception>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_cat.h>

#include "base/signals.h"
#include "muster/communicator.h"
#include "muster/interrupt.h"
#include "muster/replica.h"

namespace muster::python {
namespace {

// One call of RunUnlocked().
struct Frame {
  PyThreadState* thread = nullptr;
  std::exception_ptr raised;
};

thread_local Frame* innermost = nullptr;

void Lock(PyThreadState* thread) {
  try {
    PyEval_RestoreThread(thread);
  } catch (const abi::__forced_unwind&) {
    // Python ends a daemon thread that wakes during exit, and unwinding these frames would abort.
    while (true) pause();
  }
}

bool Interrupted() {
  // Python handles signals on the main thread alone, so no other needs the lock.
  if (innermost->raised == nullptr && ThisThread() == getpid()) {
    RunLocked([] {
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
    }).IgnoreError();
  }
  return innermost->raised != nullptr;
}

}  // namespace

void RunUnlocked(absl::FunctionRef<void()> body) {
  Frame frame = {.thread = PyEval_SaveThread()};
  std::exception_ptr thrown;
  {
    Frame* const outer = std::exchange(innermost, &frame);
    const absl::Cleanup leave = [outer] { innermost = outer; };
    const InterruptScope scope(Interrupted);
    try {
      body();
    } catch (const std::exception&) {
      thrown = std::current_exception();
    }
  }
  Lock(frame.thread);
  if (frame.raised != nullptr) std::rethrow_exception(frame.raised);
  if (thrown != nullptr) std::rethrow_exception(thrown);
}

bool IsInCall() { return innermost != nullptr; }

absl::Status RunLocked(absl::FunctionRef<void()> body) {
  if (!IsInCall()) {
    const nb::gil_scoped_acquire lock;
    try {
      body();
    } catch (const std::exception& error) {
      return absl::AbortedError(error.what());
    }
    return absl::OkStatus();
  }
  Frame& frame = *innermost;
  if (frame.raised == nullptr) {
    Lock(frame.thread);
    try {
      body();
    } catch (const std::exception&) {
      frame.raised = std::current_exception();
    }
    frame.thread = PyEval_SaveThread();
  }
  return frame.raised == nullptr ? absl::OkStatus()
                                 : absl::AbortedError("a callback raised an exception");
}

nb::object ExceptionOf(const absl::Status& error) {
  std::string code = absl::StatusCodeToString(error.code());
  if (IsJobFinished(error)) code = "JOB_FINISHED";
  if (IsLeft(error)) code = "LEFT";
  const nb::bytes message(error.message().data(), error.message().size());
  return nb::module_::import_("muster._errors")
      .attr("from_status")(code.c_str(), message, BlamedRank(error));
}

void Raise(const absl::Status& error) {
  // A Ctrl-C that was put off is the cause, and what the program expects.
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
  const nb::object exception = ExceptionOf(error);
  PyErr_SetObject(exception.type().ptr(), exception.ptr());
  throw nb::python_error();
}

int IntOf(nb::handle value, const char* name) {
  if (int number = 0; nb::try_cast(value, number)) return number;
  if (PyIndex_Check(value.ptr()) == 0) {
    PyErr_Format(PyExc_TypeError, "%s is %R; give an integer", name, value.ptr());
    throw nb::python_error();
  }
  Raise(absl::InvalidArgumentError(
      absl::StrCat(name, " is ", BytesOfText(nb::repr(value)), "; give an integer of 32 bits")));
}

nb::str TextOf(absl::string_view bytes) {
  PyObject* text = PyUnicode_DecodeUTF8(bytes.data(), std::ssize(bytes), "surrogateescape");
  if (text == nullptr) throw nb::python_error();
  return nb::steal<nb::str>(text);
}

std::string BytesOfText(nb::handle text) {
  if (!nb::isinstance<nb::str>(text)) {
    PyErr_Format(PyExc_TypeError, "expected a str, not %s", nb::inst_name(text).c_str());
    throw nb::python_error();
  }
  PyObject* encoded = PyUnicode_AsEncodedString(text.ptr(), "utf-8", "surrogateescape");
  if (encoded == nullptr) throw nb::python_error();
  const auto bytes = nb::steal<nb::bytes>(encoded);
  return {bytes.c_str(), bytes.size()};
}

}  // namespace muster::python
