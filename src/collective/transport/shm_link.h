#pragma once

#include <cstddef>
#include <memory>

#include "collective/transport/control_channel.h"
#include "collective/transport/link.h"
#include "collective/transport/shm_segment.h"

namespace muster {

std::size_t ShmSegmentBytes();

// Exactly one end of the segment is `first`. `control` wakes the peer and tells of its death, and
// must outlive the link.
std::unique_ptr<Link> NewShmLink(Segment segment, bool first, const ControlChannel& control);

}  // namespace muster
