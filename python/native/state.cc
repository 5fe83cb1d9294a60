#include "state.h"

#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "base/text.h"
#include "bindings.h"

namespace muster::python {
namespace {

using Numbers = std::vector<std::int64_t>;

DataType TypeNamed(nb::handle name, const std::string& what) {
  const auto* type = std::ranges::find(kDataTypes, BytesOfText(name), &DataTypeInfo::name);
  if (type == kDataTypes.end()) Raise(absl::InvalidArgumentError(what + " is no array"));
  return static_cast<DataType>(type - kDataTypes.begin());
}

StateBuffer BorrowOne(const std::string& name, nb::handle value, ArrayView::Access access,
                      std::deque<ArrayView>& views) {
  const std::string what = "the state's " + Quoted(name);
  const bool is_lent = nb::isinstance<nb::tuple>(value);
  const nb::object array = is_lent ? nb::object(value.attr("array")) : nb::borrow(value);
  StateBuffer buffer = {name};
  if (is_lent && !value.attr("device").is_none()) {
    // NOLINTNEXTLINE(*-int-to-ptr): only the device's driver reads it.
    auto* address = reinterpret_cast<void*>(nb::cast<std::uintptr_t>(array.attr("data_ptr")()));
    buffer.array = {address, nb::cast<std::size_t>(array.attr("numel")()),
                    TypeNamed(value.attr("type"), what)};
    buffer.shape = nb::cast<Numbers>(array.attr("shape"));
    buffer.device = nb::cast<int>(value.attr("device"));
    views.emplace_back(array, buffer.array);
  } else {
    const ArrayView& view = views.emplace_back(array, access, what, ArrayView::Alignment::kAny);
    buffer.array = view.array();
    buffer.shape = view.shape();
    if (is_lent && !value.attr("type").is_none())
      buffer.array.type = TypeNamed(value.attr("type"), what);
    if (buffer.array.bytes() != view.array().bytes())
      Raise(absl::InvalidArgumentError(what + " is no array"));
  }
  buffer.scalar = buffer.shape.empty();
  if (!is_lent) return buffer;
  buffer.global_shape = nb::cast<Numbers>(value.attr("global_shape"));
  buffer.offset = nb::cast<Numbers>(value.attr("offset"));
  buffer.changes_in_step = nb::cast<bool>(value.attr("changes_in_step"));
  return buffer;
}

// Whether `container` has the very objects of the tuple `contents`: a mapping's keys and values by
// turns, or a sequence's items.
bool Holds(nb::handle container, nb::handle contents) {
  const Py_ssize_t size = PyTuple_Size(contents.ptr());
  if (size < 0) throw nb::python_error();
  Py_ssize_t seen = 0;
  const auto is_next = [&](PyObject* object) {
    return seen < size && PyTuple_GetItem(contents.ptr(), seen++) == object;
  };
  if (PyDict_CheckExact(container.ptr())) {
    // This way reads none of the objects, each of which would be a cache miss.
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t at = 0; PyDict_Next(container.ptr(), &at, &key, &value) != 0;) {
      if (!is_next(key) || !is_next(value)) return false;
    }
  } else if (PyList_Check(container.ptr()) || PyTuple_Check(container.ptr())) {
    for (const nb::handle item : container) {
      if (!is_next(item.ptr())) return false;
    }
  } else {
    for (const nb::handle pair : container.attr("items")()) {
      for (const nb::handle item : pair) {
        if (!is_next(item.ptr())) return false;
      }
    }
  }
  return seen == size;
}

bool HoldSame(const nb::list& containers, const nb::list& contents) {
  for (std::size_t i = 0; i < containers.size(); ++i) {
    if (!Holds(nb::object(containers[i]), nb::object(contents[i]))) return false;
  }
  return true;
}

}  // namespace

void BindState(nb::module_& module) { module.def("hold_same", HoldSame); }

State Borrow(const nb::dict& arrays, ArrayView::Access access, std::deque<ArrayView>& views) {
  State state;
  for (const auto [name, value] : arrays)
    state.push_back(BorrowOne(BytesOfText(name), value, access, views));
  return state;
}

nb::dict BuffersOf(const ReceivedState& received) {
  nb::dict buffers;
  for (const StateBuffer& buffer : received.state) {
    const bool on_host =
        !buffer.device && (buffer.array.data != nullptr || buffer.array.count == 0);
    buffers[TextOf(buffer.name)] =
        nb::make_tuple(on_host ? nb::cast(Memory{buffer.array, received.memory}) : nb::none(),
                       NameOf(buffer.array.type), buffer.shape, buffer.global_shape, buffer.offset);
  }
  return buffers;
}

}  // namespace muster::python
