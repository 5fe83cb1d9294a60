#include "rpc/client/stream_link.h"

#include "base/status.h"

namespace muster {

Reconnector::Outcome StreamLink::Attempt() {
  admitted_ = false;
  if (!handler_.OnDisconnected(DialAndFollow())) return Outcome::kGiveUp;
  if (admitted_) return Outcome::kServed;
  ++failures_;
  return Outcome::kFailed;
}

// These two return why the stream ended. The client speaks first, so it tries one address at a
// time.
absl::Status StreamLink::DialAndFollow() {
  MUSTER_ASSIGN_OR_RETURN(const std::vector<SocketAddress> targets, Targets());
  ClientStream stream(targets[failures_ % targets.size()], stream_options_);
  if (!Publish(&stream)) stream.Cancel();
  absl::Status why = Follow(stream);
  Publish(nullptr);
  return why;
}

absl::Status StreamLink::Follow(ClientStream& stream) {
  while (true) {
    const ClientStream::Event event = stream.Next(handler_.OnTick());
    if (event == ClientStream::Event::kEnded) return stream.status();
    if (event == ClientStream::Event::kOpened) handler_.OnConnected(stream.address());
    if (event != ClientStream::Event::kMessage) continue;
    const absl::StatusOr<bool> admits = handler_.OnBytes(stream.TakeMessage());
    if (!admits.ok()) return WithContext(admits.status(), "it sent a bad message");
    admitted_ |= *admits;
  }
}

}  // namespace muster
