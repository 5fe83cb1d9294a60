#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "bindings.h"
#include "communicator.h"

// Each call's `wrap` is that of PythonCommunicator::Perform().
namespace muster::python {
namespace {

using Self = PythonCommunicator;
using Counts = std::optional<std::vector<std::size_t>>;

bool IsRoot(Self& self, int root) { return self.handle().Get().rank() == root; }

// For a call whose one array is written on some ranks, and only read on the others.
Operands OneArray(nb::handle array, bool written, bool reduced) {
  return written ? Operands{.output = array, .reduced = reduced}
                 : Operands{.input = array, .reduced = reduced};
}

nb::object Allreduce(Self& self, nb::handle wrap, nb::handle array, std::uint8_t op,
                     std::uint8_t order, bool quantized) {
  const ReduceOptions options = {ReduceOp{op}, ReduceOrder{order}, quantized};
  return self.Perform(wrap, {.output = array, .reduced = true},
                      [options](Communicator& own, Array /*input*/, Array output) {
                        return own.Allreduce(output, options);
                      });
}

nb::object Reduce(Self& self, nb::handle wrap, nb::handle array, nb::handle given_root,
                  std::uint8_t op) {
  const int root = IntOf(given_root, "root");
  const bool written = IsRoot(self, root);
  return self.Perform(wrap, OneArray(array, written, /*reduced=*/true),
                      [=](Communicator& own, Array input, Array output) {
                        return own.Reduce(written ? output : input, root, ReduceOp{op});
                      });
}

nb::object ReduceScatter(Self& self, nb::handle wrap, nb::handle input, nb::handle output,
                         std::uint8_t op) {
  return self.Perform(wrap, {.input = input, .output = output, .reduced = true},
                      [op](Communicator& own, Array in, Array out) {
                        return own.ReduceScatter(in, out, ReduceOp{op});
                      });
}

nb::object Allgather(Self& self, nb::handle wrap, nb::handle input, nb::handle output,
                     Counts counts) {
  return self.Perform(wrap, {input, output},
                      [counts = std::move(counts)](Communicator& own, Array in, Array out) {
                        return counts ? own.Allgather(in, out, *counts) : own.Allgather(in, out);
                      });
}

nb::object Broadcast(Self& self, nb::handle wrap, nb::handle array, nb::handle given_root) {
  const int root = IntOf(given_root, "root");
  const bool written = !IsRoot(self, root);
  return self.Perform(wrap, OneArray(array, written, /*reduced=*/false),
                      [=](Communicator& own, Array input, Array output) {
                        return own.Broadcast(written ? output : input, root);
                      });
}

nb::object Gather(Self& self, nb::handle wrap, nb::handle input, nb::handle output,
                  nb::handle given_root) {
  const int root = IntOf(given_root, "root");
  return self.Perform(
      wrap, {input, IsRoot(self, root) ? output : nb::handle()},
      [root](Communicator& own, Array in, Array out) { return own.Gather(in, out, root); });
}

nb::object Scatter(Self& self, nb::handle wrap, nb::handle input, nb::handle output,
                   nb::handle given_root) {
  const int root = IntOf(given_root, "root");
  return self.Perform(
      wrap, {IsRoot(self, root) ? input : nb::handle(), output},
      [root](Communicator& own, Array in, Array out) { return own.Scatter(in, out, root); });
}

nb::object AllToAll(Self& self, nb::handle wrap, nb::handle input, nb::handle output, Counts sent,
                    Counts received) {
  if (sent.has_value() != received.has_value()) {
    Raise(absl::InvalidArgumentError("give both input_counts and output_counts, or neither"));
  }
  return self.Perform(wrap, {input, output},
                      [sent = std::move(sent), received = std::move(received)](
                          Communicator& own, Array in, Array out) {
                        return sent && received ? own.AllToAll(in, *sent, out, *received)
                                                : own.AllToAll(in, out);
                      });
}

nb::object Send(Self& self, nb::handle wrap, nb::handle array, nb::handle given_to) {
  const int to = IntOf(given_to, "to");
  return self.Perform(wrap, {.input = array}, [to](Communicator& own, Array in, Array /*out*/) {
    return own.Send(in, to);
  });
}

nb::object Receive(Self& self, nb::handle wrap, nb::handle array, nb::handle given_from) {
  const int from = IntOf(given_from, "source");
  return self.Perform(wrap, {.output = array}, [from](Communicator& own, Array /*in*/, Array out) {
    return own.Receive(out, from);
  });
}

nb::object SendReceive(Self& self, nb::handle wrap, nb::handle input, nb::handle given_to,
                       nb::handle output, nb::handle given_from) {
  const int to = IntOf(given_to, "to");
  const int from = IntOf(given_from, "source");
  return self.Perform(wrap, {input, output}, [to, from](Communicator& own, Array in, Array out) {
    return own.SendReceive(in, to, out, from);
  });
}

}  // namespace

void BindCallsOnArrays(nb::module_& module, nb::class_<PythonCommunicator>& communicator) {
  const auto any = nb::arg().none();
  const auto value = nb::arg();
  communicator.def("allreduce", Allreduce, any, any, value, value, value)
      .def("reduce", Reduce, any, any, any, value)
      .def("reduce_scatter", ReduceScatter, any, any, any, value)
      .def("allgather", Allgather, any, any, any, any)
      .def("broadcast", Broadcast, any, any, any)
      .def("gather", Gather, any, any, any, any)
      .def("scatter", Scatter, any, any, any, any)
      .def("all_to_all", AllToAll, any, any, any, any, any)
      .def("send", Send, any, any, any)
      .def("receive", Receive, any, any, any)
      .def("send_receive", SendReceive, any, any, any, any, any);
  nb::class_<PythonWork>(module, "Work")
      .def("done", [](const PythonWork& self) { return self.call->Done(); })
      .def(
          "wait",
          [](const PythonWork& self, std::optional<double> seconds) {
            return self.call->Wait(seconds);
          },
          any);
  module.def("chunk_of", [](std::size_t count, int ranks, int rank) {
    const Chunk chunk = ChunkOf(count, ranks, rank);
    return nb::make_tuple(chunk.begin, chunk.end);
  });
}

}  // namespace muster::python
