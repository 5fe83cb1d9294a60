// What happens to each gradient of a torch model on the CPU. A backward pass makes thousands, and
// Python would take longer over a small one than torch does. The interpreter lock guards the
// buckets.

#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <absl/container/flat_hash_map.h>

#include "arrays.h"
#include "bindings.h"
#include "collective/kernels/accumulate.h"
#include "collective/kernels/scaled_sum.h"

namespace muster::python {
namespace {

using Access = ArrayView::Access;

template <typename T>
std::span<T> SpanOf(const ArrayView& view) {
  return {static_cast<T*>(view.array().data), view.array().count};
}

// A bucket's parameters, and the sum of each one's gradients. `used` and `awaited` are the
// Bucket's.
class Slots {
 public:
  Slots(std::vector<std::size_t> sizes, nb::handle used, nb::handle awaited)
      : sizes_(std::move(sizes)),
        used_(used, Access::kWrite, "used"),
        awaited_(awaited, Access::kWrite, "awaited") {
    for (std::size_t start = 0; const std::size_t size : sizes_) {
      starts_.push_back(std::exchange(start, start + size));
      total_ = start;
    }
    if (used_.array().type != DataType::kInt64 || used_.array().count != sizes_.size() ||
        awaited_.array().bytes() != sizes_.size()) {
      throw nb::value_error("each slot needs a count and a flag");
    }
  }

  // Gradients of more than `most` elements are left to torch, which may have several threads.
  void AddToFloats(nb::handle sums, std::size_t most) {
    if (floats_.emplace(sums, Access::kWrite, "the sums").array().count != total_) {
      floats_.reset();
      throw nb::value_error("the sums do not have the slots' size");
    }
    most_ = most;
  }
  void AddToExact(nb::object sum) { exact_ = std::move(sum); }

  // False if the caller must do it. `count` is the number of micro-batches in the whole step.
  bool Add(std::size_t slot, nb::handle gradient, int count) {
    const std::optional<Array> values = PlainTensor(gradient);
    if (sealed || !values || values->count != sizes_.at(slot)) return false;
    std::int64_t& used = SpanOf<std::int64_t>(used_)[slot];
    if (!(floats_ ? AddFloats(slot, *values, used == 0, count) : AddExactly(slot, *values))) {
      return false;
    }
    ++used;
    return true;
  }

  // Returns whether no other gradient is awaited.
  bool StopAwaiting(std::size_t slot) const {
    const std::span<std::uint8_t> awaited = SpanOf<std::uint8_t>(awaited_);
    awaited[slot] = 0;
    return std::memchr(awaited.data(), 1, awaited.size()) == nullptr;
  }

  bool sealed = false;

 private:
  bool AddFloats(std::size_t slot, ConstArray values, bool first, int count) const {
    const Array all = floats_->array();
    const Array sums(static_cast<std::byte*>(all.data) + (starts_[slot] * SizeOf(all.type)),
                     values.count, all.type);
    // A wider sum is divided only at the end.
    const double factor = values.type == all.type ? 1.0 / count : 1.0;
    return values.count <= most_ && Accumulate(values, factor, first, sums);
  }

  bool AddExactly(std::size_t slot, ConstArray values) const {
    if (exact_.is_none() || values.type != DataType::kFloat32) return false;
    Unwrap(nb::cast<ScaledSum&>(exact_).Add(
        slot, {static_cast<const float*>(values.data), values.count}));
    return true;
  }

  std::vector<std::size_t> sizes_;
  std::vector<std::size_t> starts_;
  std::size_t total_ = 0;
  ArrayView used_;
  ArrayView awaited_;
  std::optional<ArrayView> floats_;
  std::size_t most_ = 0;
  nb::object exact_ = nb::none();
};

// Where the gradient of each parameter goes. The caller keeps the parameters alive.
class Places {
 public:
  struct Place {
    nb::object owner;
    Slots* slots;
    std::size_t slot;
  };

  void Add(nb::handle parameter, nb::object slots, std::size_t slot) {
    Slots& own = nb::cast<Slots&>(slots);
    places_.insert_or_assign(parameter.ptr(), Place{std::move(slots), &own, slot});
  }

  const Place* Find(nb::handle parameter) const {
    const auto found = places_.find(parameter.ptr());
    return found != places_.end() ? &found->second : nullptr;
  }

 private:
  absl::flat_hash_map<PyObject*, Place> places_;
};

// While it is open, it takes the gradients that need nothing but to be added.
class Collector {
 public:
  // `last`: no further micro-batch follows, so a bucket can be reduced once it is full.
  void Open(nb::object places, int count, bool last) {
    places_ = &nb::cast<const Places&>(places);
    owner_ = std::move(places);
    count_ = count;
    last_ = last;
  }

  void Close() {
    places_ = nullptr;
    owner_.reset();
  }

  // The hook of every parameter. The callbacks are arguments, so that no cycle hides in here.
  void Collect(nb::handle otherwise, nb::handle on_full, nb::handle parameter) const {
    const nb::object keep = owner_;  // torch may let another thread close this.
    const Places::Place* const place = places_ != nullptr ? places_->Find(parameter) : nullptr;
    if (place == nullptr ||
        !place->slots->Add(place->slot, nb::getattr(parameter, grad_), count_)) {
      otherwise(parameter);
      return;
    }
    const bool full = last_ && place->slots->StopAwaiting(place->slot);
    nb::setattr(parameter, grad_, nb::none());
    if (full) on_full();
  }

 private:
  const nb::object grad_ = nb::steal(PyUnicode_InternFromString("grad"));
  nb::object owner_;
  const Places* places_ = nullptr;
  int count_ = 1;
  bool last_ = false;
};

}  // namespace

void BindGradients(nb::module_& module) {
  nb::class_<Slots>(module, "Slots")
      .def(nb::init<std::vector<std::size_t>, nb::handle, nb::handle>())
      .def("add_to_floats", &Slots::AddToFloats)
      .def("add_to_exact", &Slots::AddToExact, nb::arg().none())
      .def("add", &Slots::Add)
      .def_rw("sealed", &Slots::sealed);
  nb::class_<Places>(module, "Places").def(nb::init<>()).def("add", &Places::Add);
  nb::class_<Collector>(module, "Collector")
      .def(nb::init<>())
      .def("open", &Collector::Open)
      .def("close", &Collector::Close)
      .def("collect", &Collector::Collect);
}

}  // namespace muster::python
