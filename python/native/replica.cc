#include "muster/replica.h"

#include <fcntl.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "arrays.h"
#include "base/posix.h"
#include "base/status.h"
#include "bindings.h"
#include "handle.h"
#include "options.h"
#include "protocol/quorum/kept_work.h"
#include "state.h"
#include "worker/replica/signal_delay.h"
#include "worker/replica/stack_dump.h"
#include "worker/replica/step_loop.h"
#include "worker/replica/supervisor_link.h"

namespace muster::python {
namespace {

using Access = ArrayView::Access;

struct Loop {
  Replica replica;
  StepLoop* step = nullptr;
};

// A Replica, with the Python objects that it uses. It has only a weak reference to the callbacks,
// so that a cycle through them can be collected.
class PythonReplica {
 public:
  PythonReplica(const nb::dict& state, const nb::dict& buffers, nb::handle functions,
                const nb::dict& given) {
    const bool has_callbacks = !functions.is_none();
    if (has_callbacks) callbacks_ = nb::weakref(functions);
    Replica::Options options;
    const OptionReader read(given);
    MUSTER_REPLICA_OPTIONS(MUSTER_READ_OPTION);
    options.buffers = Borrow(buffers, Access::kWrite, views_);
    const State in_place = Borrow(state, Access::kWrite, views_);
    StateCallbacks callbacks = {
        .save = [this] { return Save(); },
        .load = [this](const ReceivedState& received) { return Load(received); },
        .lasting = true,
        .allocate = [this](const State& wanted) { return Allocate(wanted); }};
    read("in_place", callbacks.in_place);
    saved_access_ = callbacks.in_place ? Access::kWrite : Access::kRead;
    loop_.emplace("replica", Loop{Blocking([&] {
                    return has_callbacks ? Replica::CreateWithCallbacks(callbacks, options)
                                         : Replica::Create(in_place, options);
                  })});
  }

  Handle<Loop>& loop() { return *loop_; }

  template <typename Body>
  auto Call(const Body& body) {
    // This is set inside the call, where no other thread of Python's can be.
    std::deque<ArrayView> saved;
    std::deque<ArrayView> released;
    return loop_->CallAlone([&](Loop& own) {
      saved_ = &saved;
      const absl::Cleanup forget = [&] {
        saved_ = nullptr;
        // A learner or a checkpoint may be sent that state until the attempt ends.
        if (own.step == nullptr || !own.step->serves_state()) {
          released.swap(served_);
        } else if (!saved.empty()) {
          saved.swap(served_);
        }
      };
      return body(own);
    });
  }

  StepLoop& step() {
    StepLoop* open = loop_->Get().step;
    if (open == nullptr) Raise(absl::FailedPreconditionError("no step is open"));
    return *open;
  }

  // For the methods of the open attempt that end the reductions which were started.
  template <typename Body>
  void CallStep(const Body& body) {
    OnStep(body);
    // Releasing an array may run any Python code, so the list must be whole by then.
    std::exchange(started_, {}).clear();
  }

  void StartAllreduce(nb::handle array, const ReduceOptions& options) {
    auto view = std::make_unique<ArrayView>(array, Access::kWrite, "the array");
    CheckReducible(*view, "the array");
    loop_->GetAlone();
    const Array memory = started_.emplace_back(std::move(view))->array();
    OnStep([&](Step& open) { open.StartAllreduce(memory, options); });
  }

  void KeepInput(nb::handle array) {
    auto view = std::make_unique<ArrayView>(array, Access::kWrite, "the array");
    loop_->GetAlone();
    const Array memory = kept_.emplace_back(std::move(view))->array();
    OnStep([&](StepLoop& open) { open.KeepInput(memory); });
  }
  void ForgetInputs() { std::exchange(kept_, {}).clear(); }

  void Leak() {
    loop_->Leak();
    if (!started_.empty()) std::ignore = new auto(std::exchange(started_, {}));
  }

  template <typename Body>
  void OnStep(const Body& body) {
    step();
    Call([&](Loop& own) {
      body(*own.step);
      return absl::OkStatus();
    });
  }

 private:
  absl::StatusOr<State> Save() {
    State state;
    MUSTER_RETURN_IF_ERROR(RunLocked([&] {
      std::deque<ArrayView>& views = IsInCall() && saved_ != nullptr ? *saved_ : last_saved_;
      views.clear();
      state = Borrow(nb::cast<nb::dict>(callbacks_().attr("save")()), saved_access_, views);
    }));
    return state;
  }

  // The callbacks hold on to what they give.
  absl::StatusOr<State> Allocate(const State& wanted) {
    State state;
    MUSTER_RETURN_IF_ERROR(RunLocked([&] {
      std::deque<ArrayView> views;
      const nb::object given = callbacks_().attr("allocate")(BuffersOf({wanted}));
      state = Borrow(nb::cast<nb::dict>(given), Access::kWrite, views);
    }));
    return state;
  }

  absl::Status Load(const ReceivedState& received) {
    return RunLocked(
        [&] { callbacks_().attr("load")(BuffersOf(received), TextOf(received.checkpoint)); });
  }

  std::deque<ArrayView> views_;
  std::vector<std::unique_ptr<ArrayView>> started_;
  std::vector<std::unique_ptr<ArrayView>> kept_;
  std::deque<ArrayView> served_;
  Access saved_access_ = Access::kRead;
  nb::object callbacks_;
  std::deque<ArrayView> last_saved_;  // By Muster's own thread, or by the destructor.
  std::deque<ArrayView>* saved_ = nullptr;
  std::optional<Handle<Loop>> loop_;  // Last, so that it goes before the memory that it uses.
};

nb::object AttemptOf(PythonReplica& self) {
  self.ForgetInputs();
  const StepLoop& step = self.step();
  return nb::make_tuple(step.number(), step.members(), step.member_index(), step.active_members(),
                        step.quorum(), step.spare(), step.learner(), step.leads(),
                        step.attempt().starts_quorum, step.attempt().resumed, step.serves_state(),
                        step.has_learners());
}

nb::object Next(PythonReplica& self, std::int64_t total_steps) {
  const Step* step = self.Call([&](Loop& loop) {
    absl::StatusOr<Step*> next = loop.replica.Next(total_steps);
    loop.step = static_cast<StepLoop*>(next.value_or(nullptr));  // NOLINT(*-downcast)
    return next;
  });
  self.loop().Get();  // Another thread may have closed it, and the step with it.
  return step == nullptr ? nb::none() : AttemptOf(self);
}

nb::object Resume(PythonReplica& self) {
  bool resumed = false;
  self.CallStep([&](StepLoop& step) { resumed = step.Resume(); });
  return resumed ? AttemptOf(self) : nb::none();
}

bool RestoreInputs(PythonReplica& self) {
  bool restored = false;
  self.CallStep([&](StepLoop& step) { restored = step.RestoreInputs(); });
  return restored;
}

void BindKeptWork(nb::module_& module) {
  using Report = std::tuple<std::int64_t, std::vector<std::int64_t>, bool>;
  nb::class_<KeptWork>(module, "KeptWork")
      .def("__init__",
           [](KeptWork* self, const std::vector<Report>& given, int position) {
             std::vector<WorkReport> reports;
             reports.reserve(given.size());
             for (const auto& [total, done, vetoed] : given)
               reports.push_back({total, done, vetoed});
             new (self) KeptWork(reports, position);
           })
      .def_prop_ro("counts_own", &KeptWork::counts_own)
      .def_prop_ro("total", &KeptWork::total)
      .def_prop_ro("missing", &KeptWork::missing)
      .def("share_with", [](const KeptWork& self, std::int64_t begin, std::int64_t end) {
        return self.ShareWith({begin, end});
      });
}

void Allreduce(PythonReplica& self, nb::handle array, std::uint8_t op, std::uint8_t order,
               bool quantized) {
  const ArrayView view(array, Access::kWrite, "the array");
  CheckReducible(view, "the array");
  self.CallStep([&](Step& step) {
    step.Allreduce(view.array(), {ReduceOp{op}, ReduceOrder{order}, quantized});
  });
}

void StartAllreduce(PythonReplica& self, nb::handle array, std::uint8_t op, std::uint8_t order,
                    bool quantized) {
  self.StartAllreduce(array, {ReduceOp{op}, ReduceOrder{order}, quantized});
}

nb::list AllgatherBytes(PythonReplica& self, nb::handle data) {
  const BytesView own(data);
  std::vector<std::vector<std::byte>> parts;
  self.CallStep([&](Step& step) { parts = step.AllgatherBytes(own.bytes()); });
  nb::list all;
  for (const std::vector<std::byte>& part : parts) all.append(nb::bytes(part.data(), part.size()));
  return all;
}

nb::tuple Share(PythonReplica& self, std::int64_t count, bool by_speed) {
  if (!by_speed) self.step().KeepSharesEqual();
  const auto share = self.step().Share(count);
  return nb::make_tuple(*share.begin(), *share.begin() + std::ssize(share));
}

bool Failed(PythonReplica& self) {
  self.loop().GetAlone();
  return self.step().failed();
}

bool CallFailed(PythonReplica& self) {
  self.loop().GetAlone();
  return self.step().call_failed();
}

// The caller owns the descriptor, which becomes readable when the quorum ends.
int OpenQuorumEnd(PythonReplica& self) {
  const int fd = fcntl(self.step().quorum_end()->fd(), F_DUPFD_CLOEXEC, 0);
  if (fd < 0) Raise(ErrnoError("cannot watch the quorum"));
  return fd;
}

// A process that dies of the SIGTERM which it has put off runs no exit handlers.
void FlushOutput() {
  RunLocked([] { nb::module_::import_("muster._events").attr("flush")(); }).IgnoreError();
}

bool Commit(PythonReplica& self) {
  bool committed = false;
  self.CallStep([&](Step& step) { committed = step.Commit(); });
  return committed;
}

void Veto(PythonReplica& self, nb::handle given) {
  const std::string reason = BytesOfText(given);
  self.CallStep([&](Step& step) { step.Veto(reason); });
}

template <void (Replica::*kDropOut)(absl::Status)>
void DropOut(PythonReplica& self, nb::handle given) {
  const absl::Status reason = absl::AbortedError(BytesOfText(given));
  self.Call([&](Loop& loop) {
    (loop.replica.*kDropOut)(reason);
    return absl::OkStatus();
  });
}

void Stop(PythonReplica& self) {
  self.Call([](Loop& loop) {
    if (loop.step != nullptr) loop.step->Stop();
    return absl::OkStatus();
  });
}

}  // namespace

void BindReplica(nb::module_& module) {
  SignalDelay::SetFlushHook(FlushOutput);

  using Self = PythonReplica;
  nb::class_<Self>(module, "Replica")
      .def_prop_ro("open", [](Self& self) { return self.loop().open(); })
      .def_prop_ro("rank", [](Self& self) { return self.loop().Get().replica.rank(); })
      .def_prop_ro("world_size", [](Self& self) { return self.loop().Get().replica.world_size(); })
      .def_prop_ro("ranks_per_replica",
                   [](Self& self) { return self.loop().Get().replica.ranks_per_replica(); })
      .def("checkpoint_folder",
           [](Self& self) { return TextOf(self.loop().Get().replica.checkpoint_folder()); })
      .def("close", [](Self& self) { self.loop().Close(); })
      .def("close_at_once", [](Self& self) { self.loop().CloseAtOnce(); })
      .def("leak", &Self::Leak)
      .def("next", Next)
      .def("share", Share)
      .def("allreduce", Allreduce, nb::arg().none(), nb::arg(), nb::arg(), nb::arg())
      .def("start_allreduce", StartAllreduce, nb::arg().none(), nb::arg(), nb::arg(), nb::arg())
      .def("wait", [](Self& self) { self.CallStep([](Step& step) { step.Wait(); }); })
      .def("allgather_bytes", AllgatherBytes, nb::arg().none())
      .def("failed", Failed)
      .def("call_failed", CallFailed)
      .def("redone", [](Self& self) { return self.step().redone(); })
      .def("watches_gradients", [](Self& self) { return self.step().attempt().watches_gradients; })
      .def("mark_irreversible",
           [](Self& self) { self.OnStep([](Step& step) { step.MarkIrreversible(); }); })
      .def("hold_state",
           [](Self& self, bool held) {
             self.OnStep([&](StepLoop& step) { step.DelaySaves(held); });
           })
      .def("keep_input", &Self::KeepInput)
      .def("restore_inputs", RestoreInputs)
      .def("resume", Resume)
      .def("discard", [](Self& self) { self.OnStep([](StepLoop& step) { step.Discard(); }); })
      .def("preserve_all", [](Self& self) { self.OnStep([](StepLoop& step) { step.Preserve(); }); })
      .def("open_quorum_end", OpenQuorumEnd)
      .def("commit", Commit)
      .def("skip", [](Self& self) { self.CallStep([](Step& step) { step.Skip(); }); })
      .def("stop", Stop)
      .def("veto", Veto)
      .def("abandon", DropOut<&Replica::Abandon>)
      .def("fail", DropOut<&Replica::Fail>)
      .def("break_loop",
           [](Self& self) { self.Call([](Loop& loop) { return loop.replica.Break(); }); })
      .def("leave_after_step", [](Self& self) { self.loop().Get().replica.LeaveAfterStep(); })
      .def("keep_alive",
           [](Self& self, double seconds) {
             self.loop().Get().replica.KeepAlive(absl::Seconds(seconds));
           })
      .def("leave", [](Self& self) {
        return self.Call([](Loop& loop) { return loop.replica.Leave(); }) ==
               Replica::Handover::kDone;
      });
  module.def(
      "create_replica",
      [](const nb::dict& state, const nb::dict& buffers, nb::handle callbacks,
         const nb::dict& given) {
        return std::make_unique<Self>(state, buffers, callbacks, given);
      },
      nb::arg(), nb::arg(), nb::arg().none(), nb::arg());
  module.def("is_signal_pending", [] { return SignalDelay::pending() != 0; });
  BindKeptWork(module);
  module.def("stack_signal", StackSignal);
  module.def("stack_file", StackFile);
  module.def("note_main", SupervisorLink::NoteMain);
  module.def("note_exit", SupervisorLink::NoteExit);
}

}  // namespace muster::python
