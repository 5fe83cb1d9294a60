#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include <absl/cleanup/cleanup.h>

#include "arrays.h"
#include "handle.h"
#include "muster/communicator.h"

namespace muster::python {

// The Python objects that a call reads and writes. One that the call does not have is left null.
struct Operands {
  nb::handle input;
  nb::handle output;
  bool reduced = false;
};

// Keeps their memory where it is. As ArrayView, it needs the interpreter lock.
class OperandViews {
 public:
  explicit OperandViews(const Operands& operands);

  Array input() const { return input_ ? input_->array() : Array(); }
  Array output() const { return output_ ? output_->array() : Array(); }

 private:
  std::optional<ArrayView> input_;
  std::optional<ArrayView> output_;
};

// A call in the background, with the arrays that it uses. The interpreter lock guards this class.
class StartedCall {
 public:
  StartedCall(Work work, std::unique_ptr<OperandViews> views);
  StartedCall(const StartedCall&) = delete;
  StartedCall& operator=(const StartedCall&) = delete;
  ~StartedCall();

  // In a forked child too, where the call has no thread.
  bool finished() const;
  void AwaitEnd() const;

  // These let go of the arrays once the call is done. Wait() then raises its error, if any.
  bool Done();
  bool Wait(std::optional<double> seconds);

 private:
  std::unique_ptr<OperandViews> views_;
  std::unique_ptr<Work> work_;
  std::uint32_t generation_ = ForkGeneration();
};

// What Python holds of a StartedCall.
struct PythonWork {
  std::shared_ptr<StartedCall> call;
};

// A Communicator that holds its unfinished calls, so that dropping a PythonWork never waits, and
// its own thread never has to release a Python object.
class PythonCommunicator {
 public:
  explicit PythonCommunicator(Communicator connected)
      : handle_("communicator", std::move(connected)) {}
  PythonCommunicator(PythonCommunicator&&) noexcept = default;

  Handle<Communicator>& handle() { return handle_; }

  // For a call that blocks, and so first waits for those that were started.
  template <typename Body>
  auto Call(const Body& body) {
    const absl::Cleanup drop = [this] { DropFinished(); };
    return handle_.CallAlone(body);
  }

  // Makes the call `body(communicator, input, output)`. If `wrap` is None, that blocks. Otherwise
  // it goes on in the background, and this returns `wrap(work)`.
  template <typename Body>
  nb::object Perform(nb::handle wrap, const Operands& operands, Body body) {
    if (wrap.is_none()) {
      const OperandViews views(operands);
      Call([&](Communicator& own) { return body(own, views.input(), views.output()); });
      return nb::none();
    }
    return wrap(Start(operands, std::move(body)));
  }

  void Close();
  void Leak();

 private:
  PythonWork Start(const Operands& operands,
                   std::function<absl::Status(Communicator&, Array, Array)> body);
  void DropFinished();

  std::deque<std::shared_ptr<StartedCall>> started_;  // The oldest first, which is how they end.
  Handle<Communicator> handle_;  // Last, so that its thread ends before the arrays go.
};

}  // namespace muster::python
