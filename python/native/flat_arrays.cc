#include <cstddef>
#include <cstring>
#include <deque>
#include <vector>

#include "arrays.h"
#include "bindings.h"
#include "collective/kernels/reduce.h"

namespace muster::python {
namespace {

using Access = ArrayView::Access;

// Each term is a list of arrays, which would fill `flat` if they lay end to end. Adds the terms in
// their order, in one pass.
void SumInto(nb::handle flat, const nb::list& terms) {
  const ArrayView out(flat, Access::kWrite, "the flat array");
  CheckReducible(out, "the flat array");
  const DataType type = out.array().type;
  const auto check = [](bool fits) {
    if (!fits) Raise(absl::InvalidArgumentError("the terms' arrays do not fit the flat array"));
  };

  check(!terms.empty());
  const std::size_t parts = nb::len(nb::object(terms[0]));
  std::deque<ArrayView> views;  // By term, and then by part.
  for (const nb::handle term : terms) {
    std::size_t part = 0;
    std::size_t count = 0;
    for (const nb::handle each : term) {
      const Array array = views.emplace_back(each, Access::kRead, "a term's array").array();
      check(array.type == type && array.count == views[part++].array().count);
      count += array.count;
    }
    check(part == parts && count == out.array().count);
  }

  std::vector<const std::byte*> operands(parts == 0 ? 0 : views.size() / parts);
  RunUnlocked([&] {
    auto* result = static_cast<std::byte*>(out.array().data);
    for (std::size_t part = 0; part < parts; ++part) {
      const Array first = views[part].array();
      for (std::size_t term = 0; term < operands.size(); ++term)
        operands[term] = static_cast<const std::byte*>(views[term * parts + part].array().data);
      if (operands.size() > 1) {
        ReduceElements({.type = type}, operands, result, 0, first.count);
      } else if (first.count != 0) {
        std::memcpy(result, first.data, first.bytes());
      }
      result += first.bytes();
    }
  });
}

}  // namespace

void BindFlatArrays(nb::module_& module) { module.def("sum_into", SumInto); }

}  // namespace muster::python
