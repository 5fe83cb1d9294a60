#include "rpc/client/dial.h"

#include <algorithm>
#include <utility>

#include <absl/strings/str_cat.h>

#include "base/time.h"

namespace muster {
namespace {

// Keeps the most telling of the addresses' errors.
void NoteFailure(const ClientStream& stream, Dialed& dialed) {
  const absl::Status& status = stream.status();
  dialed.refused &= stream.refused();
  if (IsRefusal(status) || (absl::IsUnimplemented(status) && !IsRefusal(dialed.status))) {
    dialed.status = status;
  } else if (dialed.status.ok() || (absl::IsUnavailable(dialed.status) && !stream.refused())) {
    dialed.status = absl::UnavailableError(status.message());
  }
}

}  // namespace

absl::StatusOr<std::vector<SocketAddress>> ResolveAll(const std::vector<HostPort>& names) {
  std::vector<SocketAddress> addresses;
  absl::Status unresolved;
  for (const HostPort& name : names) {
    const absl::StatusOr<std::vector<SocketAddress>> found = Resolve(name);
    if (found.ok()) addresses.insert(addresses.end(), found->begin(), found->end());
    unresolved.Update(found.status());
  }
  if (addresses.empty()) return absl::UnavailableError(unresolved.message());
  return addresses;
}

Dialed DialFirst(const std::vector<SocketAddress>& addresses, const ClientStream::Options& options,
                 absl::Duration timeout, const std::function<bool()>& wanted) {
  const absl::Time deadline = MonotonicNow() + timeout;
  std::vector<std::unique_ptr<ClientStream>> streams;
  streams.reserve(addresses.size());
  for (const SocketAddress& address : addresses) {
    streams.push_back(std::make_unique<ClientStream>(address, options));
  }

  Dialed dialed = {.refused = true};
  while (!streams.empty() && MonotonicNow() < deadline && wanted()) {
    // They are looked at in turn.
    const absl::Duration turn = absl::Milliseconds(streams.size() == 1 ? 20 : 2);
    for (std::unique_ptr<ClientStream>& stream : streams) {
      const ClientStream::Event event = stream->Next(std::min(deadline, MonotonicNow() + turn));
      if (event == ClientStream::Event::kMessage) {
        std::string message = stream->TakeMessage();
        return {.stream = std::move(stream), .first_message = std::move(message)};
      }
      if (event != ClientStream::Event::kEnded) continue;
      NoteFailure(*stream, dialed);
      stream.reset();
    }
    std::erase(streams, nullptr);
  }
  dialed.refused &= streams.empty();
  dialed.status.Update(
      absl::UnavailableError(absl::StrCat("no answer came within ", HumanDuration(timeout))));
  return dialed;
}

}  // namespace muster
