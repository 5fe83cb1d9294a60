#pragma once

#include "muster/data_type.h"

namespace muster {

// Adds `factor` times each value to its sum, or if it is the `first`, replaces the sum by that.
// Both arrays have one length. False, with nothing done, unless both are of f32 or both of f64, or
// the values are of 16-bit floats and the sums of f32.
bool Accumulate(ConstArray values, double factor, bool first, Array sums);

}  // namespace muster
