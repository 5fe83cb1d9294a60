#pragma once

#include <cstddef>
#include <memory>

#include "collective/transport/control_channel.h"
#include "collective/transport/link.h"
#include "collective/transport/shm_segment.h"

namespace muster {

// The size of the segment for payloads of up to `capacity` bytes.
std::size_t ShmSegmentBytes(std::size_t capacity);

// Exactly one end of the segment is `first`. `control` wakes the peer and tells of its death, and
// must outlive the link.
std::unique_ptr<Link> NewShmLink(Segment segment, bool first, const ControlChannel& control);

// In revision 0 the capacity depends on the number of ranks, and each slot keeps its buffer.
std::unique_ptr<Link> NewFirstRevisionShmLink(Segment segment, std::size_t capacity, bool first,
                                              const ControlChannel& control);

}  // namespace muster
