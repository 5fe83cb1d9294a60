#pragma once

#include <absl/time/time.h>

namespace muster {

// Has the kernel close a connection whose other host has gone, about two minutes after `silence`
// has passed with nothing received. Not if that is over nine hours, which is the most that it
// takes.
void CloseIfUnreachable(int socket, absl::Duration silence);

}  // namespace muster
