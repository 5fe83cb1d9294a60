#pragma once

#include <nanobind/ndarray.h>

#include <optional>

#include "call.h"

namespace muster::python {

// How a torch.Tensor or a Parameter lies in memory, in tens of nanoseconds. It is valid until the
// tensor changes. Empty for anything else, and for a contiguous one whose memory does not hold its
// values.
std::optional<nb::dlpack::dltensor> DescribeTensor(nb::handle object);

}  // namespace muster::python
