#include "communicator.h"

#include <tuple>

namespace muster::python {
namespace {

// A tensor's capsule does not keep its memory if the tensor is given other `data`.
nb::object Pinned(nb::handle array) {
  if (!array.is_valid() || PyObject_CheckBuffer(array.ptr()) != 0) return nb::borrow(array);
  return nb::module_::import_("muster._state").attr("pinned")(array);
}

}  // namespace

OperandViews::OperandViews(const Operands& operands) {
  const bool both = operands.input.is_valid() && operands.output.is_valid();
  const auto view = [&](std::optional<ArrayView>& to, nb::handle object, ArrayView::Access access,
                        const char* role) {
    if (!object.is_valid()) return;
    const char* what = both ? role : "the array";
    to.emplace(object, access, what);
    if (operands.reduced) CheckReducible(*to, what);
  };
  view(input_, operands.input, ArrayView::Access::kRead, "the input");
  view(output_, operands.output, ArrayView::Access::kWrite, "the output");
}

StartedCall::StartedCall(Work work, std::unique_ptr<OperandViews> views)
    : views_(std::move(views)), work_(std::make_unique<Work>(std::move(work))) {}

StartedCall::~StartedCall() {
  // It would wait for a thread that the child does not have.
  if (generation_ != ForkGeneration()) std::ignore = work_.release();
}

bool StartedCall::finished() const { return generation_ != ForkGeneration() || work_->done(); }

void StartedCall::AwaitEnd() const {
  if (!finished()) RunUnlocked([&] { work_->Wait().IgnoreError(); });
}

bool StartedCall::Done() {
  if (generation_ != ForkGeneration()) {
    Raise(absl::FailedPreconditionError("this work belongs to the process that forked this one"));
  }
  if (!work_->done()) return false;
  views_.reset();
  return true;
}

bool StartedCall::Wait(std::optional<double> seconds) {
  if (!Done()) {
    RunUnlocked([&] {
      if (seconds) {
        work_->WaitFor(absl::Seconds(*seconds));
      } else {
        work_->Wait().IgnoreError();
      }
    });
    if (!Done()) return false;
  }
  Unwrap(work_->Wait());
  return true;
}

PythonWork PythonCommunicator::Start(
    const Operands& operands, std::function<absl::Status(Communicator&, Array, Array)> body) {
  DropFinished();
  auto views = std::make_unique<OperandViews>(
      Operands{Pinned(operands.input), Pinned(operands.output), operands.reduced});
  // No Python code runs from here on, so no other thread can close the communicator.
  Work work = handle_.GetAlone().Async(
      [body = std::move(body), input = views->input(),
       output = views->output()](Communicator& lent) { return body(lent, input, output); });
  return {started_.emplace_back(std::make_shared<StartedCall>(std::move(work), std::move(views)))};
}

void PythonCommunicator::DropFinished() {
  while (!started_.empty() && started_.front()->finished()) {
    // Releasing an array may run any Python code, so the queue must be whole by then.
    const std::shared_ptr<StartedCall> last_use = std::move(started_.front());
    started_.pop_front();
  }
}

void PythonCommunicator::Close() {
  std::shared_ptr<StartedCall> aborted;
  if (handle_.open() && !started_.empty() && !started_.back()->finished()) {
    // Another thread's call may be waiting behind these, and would put off the destructor's abort.
    aborted = started_.back();
    handle_.Get().Abort(
        absl::CancelledError("the communicator was closed before its calls were done"));
  }
  handle_.Close();
  if (aborted) aborted->AwaitEnd();
  DropFinished();
}

void PythonCommunicator::Leak() {
  handle_.Leak();
  if (!started_.empty()) std::ignore = new auto(std::exchange(started_, {}));
}

}  // namespace muster::python
