#pragma once

#include <cstddef>
#include <string>

namespace muster {

// An empty string with room for `bytes`. A large one gets huge pages, as faulting in small ones
// takes several times as long as filling them.
std::string StringWithRoomFor(std::size_t bytes);

}  // namespace muster
