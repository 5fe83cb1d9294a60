#pragma once

#include <deque>

#include "arrays.h"
#include "call.h"
#include "muster/state.h"

// A state on its way between Python and Muster. python/muster/_state_buffers.py has the other side.
namespace muster::python {

// From arrays or `Lent` tuples, by name. The memory stays where it is while `views` lives.
State Borrow(const nb::dict& arrays, ArrayView::Access access, std::deque<ArrayView>& views);

// By name, the fields of a `Received`.
nb::dict BuffersOf(const ReceivedState& received);

}  // namespace muster::python
