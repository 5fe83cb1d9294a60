#pragma once

namespace muster {

// Sets a connected TCP socket up for much data. What the kernel refuses stays as it is.
void TuneForBulk(int socket);

}  // namespace muster
