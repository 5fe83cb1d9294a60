#pragma once

namespace muster {

// From now on, a SIGABRT from another process first prints the calling thread's stack to stderr.
// It then takes the course that it would have, such as that of Python's faulthandler.
void PrintStackOnAbort();

}  // namespace muster
