#include <nanobind/stl/vector.h>

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "arrays.h"
#include "bindings.h"
#include "collective/kernels/scaled_sum.h"
#include "communicator.h"
#include "handle.h"
#include "muster/communicator.h"
#include "muster/exact_sum.h"
#include "muster/shared_array.h"
#include "net/acceptor.h"
#include "options.h"

namespace muster::python {
namespace {

using Access = ArrayView::Access;

Handle<Listener> Bind(const nb::dict& given) {
  Listener::Options options;
  const OptionReader read(given);
  read("listener", options);
  Listener listener = Blocking([&] { return Listener::Bind(options); });
  listener.acceptor().KeepFromChildren();
  return {"listener", std::move(listener)};
}

PythonCommunicator Connect(Handle<Listener>* listener, const nb::dict& given) {
  Communicator::Options options;
  const OptionReader read(given);
  read("rank", options.rank)("addresses", options.addresses)("token", options.token);
  read("generation", options.generation)("timeout", options.timeout);
  read("transport", options.transport)("connections", options.connections);
  read("algorithm", options.algorithm);
  if (listener == nullptr) {
    return PythonCommunicator(Blocking([&] { return Communicator::Connect(nullptr, options); }));
  }
  return PythonCommunicator(
      listener->CallAlone([&](Listener& bound) { return Communicator::Connect(&bound, options); }));
}

nb::list AllgatherBytes(PythonCommunicator& self, nb::handle data) {
  const BytesView own(data);
  const auto parts =
      self.Call([&](Communicator& comm) { return comm.AllgatherBytes(own.bytes()); });
  nb::list gathered;
  for (const auto& part : parts) gathered.append(nb::bytes(part.data(), part.size()));
  return gathered;
}

PythonCommunicator Split(PythonCommunicator& self, nb::handle given_color, nb::handle given_key) {
  const int color = IntOf(given_color, "color");
  const int key = IntOf(given_key, "key");
  return PythonCommunicator(self.Call([&](Communicator& comm) { return comm.Split(color, key); }));
}

nb::list RecentCalls(PythonCommunicator& self) {
  nb::list records;
  for (const CallRecord& record : self.handle().Get().RecentCalls()) {
    records.append(nb::make_tuple(record.call, NameOf(record.algorithm),
                                  absl::ToDoubleSeconds(record.began - absl::UnixEpoch()),
                                  static_cast<int>(record.state)));
  }
  return records;
}

void BindCommunicator(nb::module_& module) {
  using Self = PythonCommunicator;
  nb::class_<Self> bound(module, "Communicator");
  bound.def_prop_ro("open", [](Self& self) { return self.handle().open(); })
      .def_prop_ro("rank", [](Self& self) { return self.handle().Get().rank(); })
      .def_prop_ro("world_size", [](Self& self) { return self.handle().Get().world_size(); })
      .def("close", &Self::Close)
      .def("leak", &Self::Leak)
      .def(
          "transport_to",
          [](Self& self, nb::handle peer) {
            return static_cast<int>(self.handle().Get().transport_to(IntOf(peer, "peer")));
          },
          nb::arg().none())
      .def("allgather_bytes", AllgatherBytes, nb::arg().none())
      .def("barrier",
           [](Self& self) { self.Call([](Communicator& comm) { return comm.Barrier(); }); })
      .def("split", Split, nb::arg().none(), nb::arg().none())
      .def("recent_calls", RecentCalls)
      .def("set_timeout",
           [](Self& self, double seconds) {
             self.handle().GetAlone().set_timeout(absl::Seconds(seconds));
           })
      .def("abort", [](Self& self, nb::handle reason) {
        self.handle().Get().Abort(absl::AbortedError(BytesOfText(reason)));
      });
  BindCallsOnArrays(module, bound);
  module.def("connect", Connect, nb::arg().none(), nb::arg());
}

std::span<float> FloatsOf(const ArrayView& view) {
  if (view.array().type != DataType::kFloat32) {
    Raise(absl::InvalidArgumentError(absl::StrCat(
        "the array has elements of type ", NameOf(view.array().type), "; ExactSum takes float32")));
  }
  return {static_cast<float*>(view.array().data), view.array().count};
}

int GetSums(PyObject* self, Py_buffer* view, int flags) {
  if (!nb::inst_ready(self)) {
    PyErr_SetString(PyExc_BufferError, "the sum has not been initialized");
    return -1;
  }
  const Array sums = nb::inst_ptr<ExactSum>(self)->array();
  return PyBuffer_FillInfo(view, self, sums.data, static_cast<Py_ssize_t>(sums.bytes()), 0, flags);
}

// Its calls keep the interpreter lock: they never wait, and it is not thread-safe.
void BindExactSum(nb::module_& module) {
  static const std::array<PyType_Slot, 2> slots = {
      {{Py_bf_getbuffer, reinterpret_cast<void*>(GetSums)}, {}}};
  nb::class_<ExactSum>(module, "ExactSum", nb::type_slots(slots.data()))
      .def_prop_ro("limit", &ExactSum::limit)
      .def("view", [](nb::handle self) { return nb::memoryview(self); })
      .def("clear", &ExactSum::Clear)
      .def("add",
           [](ExactSum& sum, nb::handle values, std::size_t offset) {
             Unwrap(sum.Add(FloatsOf(ArrayView(values, Access::kRead, "the array")), offset));
           })
      .def("read", [](const ExactSum& sum, nb::handle values, std::size_t offset) {
        Unwrap(sum.Read(FloatsOf(ArrayView(values, Access::kWrite, "the array")), offset));
      });
  module.def("create_exact_sum", [](const nb::dict& given) {
    ExactSum::Options options;
    const OptionReader read(given);
    read("size", options.size)("max_terms", options.max_terms);
    read("fraction_bits", options.fraction_bits);
    return Unwrap(ExactSum::Create(options));
  });
}

template <typename Vector>
Memory MemoryOf(const std::shared_ptr<Vector>& elements) {
  return {*elements, elements};
}

void BindScaledSum(nb::module_& module) {
  nb::class_<ScaledSum>(module, "ScaledSum")
      .def("clear", &ScaledSum::Clear)
      .def("add",
           [](ScaledSum& sum, std::size_t tensor, nb::handle values) {
             Unwrap(sum.Add(tensor, FloatsOf(ArrayView(values, Access::kRead, "the array"))));
           })
      .def("scales", [](const ScaledSum& sum) { return MemoryOf(sum.scales()); })
      .def("aligned_sums",
           [](ScaledSum& sum) {
             sum.Align();
             return MemoryOf(sum.sums());
           })
      .def("read", [](const ScaledSum& sum, nb::handle values, double divisor) {
        Unwrap(sum.Read(ArrayView(values, Access::kWrite, "the array").array(), divisor));
      });
  module.def("create_scaled_sum",
             [](const std::vector<std::size_t>& sizes, std::int64_t max_terms) {
               return Unwrap(ScaledSum::Create(sizes, max_terms, SharedMemoryResource()));
             });
}

}  // namespace

void BindCollectives(nb::module_& module) {
  BindHandle<Listener>(module, "Listener").def_prop_ro("address", [](const Handle<Listener>& self) {
    return self.Get().address();
  });
  module.def("bind", Bind);
  module.def("allocate_shared", [](std::size_t bytes) {
    std::byte* const memory = Unwrap(AllocateShared(bytes));
    return Memory{{memory, bytes, DataType::kUint8}, {memory, FreeShared}};
  });
  BindCommunicator(module);
  BindExactSum(module);
  BindScaledSum(module);
}

}  // namespace muster::python
