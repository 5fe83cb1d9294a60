#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "collective/transport/control_channel.h"
#include "collective/transport/link.h"
#include "collective/transport/peer_queue.h"
#include "collective/transport/shared_heap.h"

namespace muster {

// The ways to another rank.
struct Channels {
  int position = 0;
  std::unique_ptr<ControlChannel> control;
  std::unique_ptr<Link> link;
};

// A peer's array, as this rank has it mapped.
struct OfferedArray {
  std::byte* elements = nullptr;
  bool writable = false;
};

// Another rank that this one has had to do with. Its channels are null until they have been opened.
struct Peer : Channels {
  int name = 0;  // The rank that errors show.
  std::string address;
  bool opened_late = false;  // By a LinkOpener, and not while connecting.

  // Messages begun, to it and from it.
  std::uint64_t sends = 0;
  std::uint64_t receives = 0;

  bool in_call = false;  // Whether the current call has used the queue.
  PeerQueue queue;

  bool has_own_heap = false;  // This process's has been sent to it.
  PeerHeap heap;
  OfferedArray offered;

  bool ended() const { return control != nullptr && control->ended(); }

  // Whether its end of the connection is known to be up, so that it would have sent a close reason.
  bool confirmed() const { return control != nullptr && (!opened_late || control->heard()); }
};

}  // namespace muster
