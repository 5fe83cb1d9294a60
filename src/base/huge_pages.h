#pragma once

#include <cstddef>
#include <string>

namespace muster {

// An empty string with room for `bytes`. A large one gets huge pages, as faulting in small ones
// takes several times as long as filling them.
std::string StringWithRoomFor(std::size_t bytes);

// For a string that has been copied, and whose copy will be freed too. malloc would return the two
// to the kernel, and fault them in again for the next. So the process keeps the last such string of
// up to 32 MiB for StringWithRoomFor().
void KeepForReuse(std::string text);

}  // namespace muster
