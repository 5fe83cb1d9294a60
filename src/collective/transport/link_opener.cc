#include "collective/transport/link_opener.h"

#include <algorithm>

#include "base/status.h"
#include "base/wait.h"
#include "collective/transport/shm_link.h"
#include "collective/transport/tcp_link.h"
#include "net/handshake.h"

namespace muster {

absl::StatusOr<std::unique_ptr<LinkOpener>> LinkOpener::Create(Options options) {
  const Settings& settings = *options.settings;
  MUSTER_ASSIGN_OR_RETURN(
      std::unique_ptr<AcceptorHandle> handle,
      AcceptorHandle::Create(
          options.acceptor,
          {.token = settings.token,
           .peers = settings.addresses.size() * static_cast<std::size_t>(settings.connections),
           .refuse_other_tokens = false}));
  return std::unique_ptr<LinkOpener>(new LinkOpener(std::move(options), std::move(handle)));
}

LinkOpener::LinkOpener(Options options, std::unique_ptr<AcceptorHandle> handle)
    : options_(std::move(options)),
      settings_(*options_.settings),
      acceptor_handle_(std::move(handle)) {
  for (int connection = 0; connection <= settings_.connections; ++connection) {
    plans_.push_back(settings_.PlanFor(connection));
    plans_.back().generation = options_.id;
  }
  options_.linked.insert(settings_.rank);
}

bool LinkOpener::Dials(int position, int connection) const {
  return (connection == 0) == (position < settings_.rank);
}

void LinkOpener::Want(int position) {
  if (error_.ok() && options_.linked.insert(position).second) {
    error_ = Start(position, attempts_[position]);
  }
}

absl::Status LinkOpener::Start(int position, Attempt& attempt) {
  attempt.peer = settings_.PeerAt(position);
  if (const auto fd_address = options_.fd_addresses.find(position);
      fd_address != options_.fd_addresses.end()) {
    absl::StatusOr<SentSegment> sent =
        SendSegment(fd_address->second, settings_.rank, ShmSegmentBytes());
    if (absl::IsResourceExhausted(sent.status())) return sent.status();
    if (!sent.ok()) {
      return settings_.CannotConnect(position, absl::StatusCode::kUnavailable,
                                     "it died, or closed its communicator");
    }
    attempt.sent = *std::move(sent);
    return absl::OkStatus();
  }
  attempt.connections.resize(plans_.size());
  for (int connection = 0; connection < std::ssize(plans_); ++connection) {
    if (!Dials(position, connection)) continue;
    Dialer& dialer =
        attempt.dialers.try_emplace(connection, plans_[connection], attempt.peer).first->second;
    MUSTER_RETURN_IF_ERROR(dialer.Start());
  }
  return absl::OkStatus();
}

int LinkOpener::WatchedSocket(const Attempt& attempt) {
  if (attempt.connections.empty()) return attempt.sent.socket.get();
  const auto open = std::ranges::find_if(attempt.connections, &Connection::valid);
  return attempt.dialers.empty() && open != attempt.connections.end() ? open->fd() : -1;
}

bool LinkOpener::IsWhole(const Attempt& attempt) {
  if (attempt.connections.empty()) return attempt.received.has_value();
  return std::ranges::all_of(attempt.connections, &Connection::valid);
}

void LinkOpener::Watch(std::vector<pollfd>& fds) const {
  if (!error_.ok()) return;
  acceptor_handle_->Watch(fds);
  if (options_.fd_listener) options_.fd_listener->Watch(fds);
  for (const auto& [position, attempt] : attempts_) {
    for (const auto& [connection, dialer] : attempt.dialers) fds.push_back(dialer.Watch());
    fds.push_back({.fd = WatchedSocket(attempt), .events = POLLRDHUP});
  }
}

void LinkOpener::Serve() {
  // A peer may do its part and leave, so only what had ended before this look counts.
  std::vector<int> gone;
  for (const auto& [position, attempt] : attempts_) {
    if (IsReady({.fd = WatchedSocket(attempt), .events = POLLRDHUP})) gone.push_back(position);
  }
  if (error_.ok()) error_.Update(ServeCallers());
  if (error_.ok() && options_.fd_listener) error_.Update(ServeFdListener());
  for (auto entry = attempts_.begin(); entry != attempts_.end() && error_.ok();) {
    auto& [position, attempt] = *entry;
    error_ = ServeDialers(attempt);
    if (IsWhole(attempt)) {
      error_ = Complete(position, attempt);
      entry = attempts_.erase(entry);
      continue;
    }
    if (std::ranges::count(gone, position) != 0) {
      error_.Update(settings_.CannotConnect(position, absl::StatusCode::kUnavailable,
                                            "it died or gave up while connecting"));
    }
    ++entry;
  }
}

absl::Status LinkOpener::ServeCallers() {
  MUSTER_ASSIGN_OR_RETURN(std::vector<Caller> callers,
                          acceptor_handle_->Serve([this](const Hello& hello) {
                            return hello.generation == options_.id;
                          }));
  for (Caller& caller : callers) {
    const Hello& hello = caller.hello;
    const std::vector<int>& names = settings_.rank_names;
    const int position =
        names.empty() ? hello.from
                      : static_cast<int>(std::ranges::find(names, hello.from) - names.begin());
    const auto connection = static_cast<int>(
        std::ranges::find(plans_, hello.purpose, &Rendezvous::purpose) - plans_.begin());
    if (position >= 0 && position < settings_.size()) Want(position);

    const auto attempt = attempts_.find(position);
    const bool due = attempt != attempts_.end() &&
                     connection < std::ssize(attempt->second.connections) &&
                     !Dials(position, connection);
    const Answer answer = {
        .verdict = due ? HandshakeVerdict::kAccepted : HandshakeVerdict::kUnexpected,
        .rank = plans_[0].rank,
        .terms = plans_[0].terms};
    if (caller.Reply(answer, plans_[0].encryption) && due) {
      attempt->second.connections[connection] = std::move(caller.connection);
    }
  }
  return absl::OkStatus();
}

absl::Status LinkOpener::ServeFdListener() {
  MUSTER_ASSIGN_OR_RETURN(std::vector<ReceivedFd> received_fds, options_.fd_listener->Collect());
  for (ReceivedFd& received_fd : received_fds) {
    if (!options_.fd_addresses.contains(received_fd.from)) continue;
    Want(received_fd.from);
    const auto attempt = attempts_.find(received_fd.from);
    if (attempt != attempts_.end()) attempt->second.received = std::move(received_fd);
  }
  return absl::OkStatus();
}

absl::Status LinkOpener::ServeDialers(Attempt& attempt) {
  for (auto entry = attempt.dialers.begin(); entry != attempt.dialers.end();) {
    auto& [connection, dialer] = *entry;
    if (IsReady(dialer.Watch())) {
      MUSTER_ASSIGN_OR_RETURN(attempt.connections[connection], dialer.Advance());
    }
    entry =
        attempt.connections[connection].valid() ? attempt.dialers.erase(entry) : std::next(entry);
  }
  return absl::OkStatus();
}

absl::Status LinkOpener::Complete(int position, Attempt& attempt) {
  Channels channels = {.position = position};
  if (attempt.received) {
    const bool first = settings_.rank < position;
    if (first) {
      MUSTER_ASSIGN_OR_RETURN(attempt.sent.segment,
                              MapSegment(attempt.received->file, ShmSegmentBytes()));
    }
    channels.control = std::make_unique<ControlChannel>(
        std::move(first ? attempt.received->socket : attempt.sent.socket));
    channels.link = NewShmLink(std::move(attempt.sent.segment), first, *channels.control);
  } else {
    channels.control = std::make_unique<ControlChannel>(std::move(attempt.connections.front()));
    attempt.connections.erase(attempt.connections.begin());
    channels.link = NewTcpLink(std::move(attempt.connections));
  }
  opened_.push_back(std::move(channels));
  return absl::OkStatus();
}

}  // namespace muster
