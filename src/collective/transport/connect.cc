#include "collective/transport/connect.h"

#include <poll.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <ranges>
#include <span>
#include <string>
#include <utility>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "base/status.h"
#include "base/time.h"
#include "base/wait.h"
#include "collective/diagnosis/failure.h"
#include "collective/transport/kept_connections.h"
#include "collective/transport/shm_handover.h"
#include "collective/transport/shm_link.h"
#include "collective/transport/shm_segment.h"
#include "collective/transport/tcp_link.h"
#include "net/byte_order.h"
#include "net/rendezvous.h"

namespace muster {
namespace {

constexpr absl::Duration kLongestHeartbeatInterval = absl::Seconds(1);

// The answer to a neighbour that has got as far as call 0, and asks where this rank is.
constexpr PeerProgress kConnecting = {.collectives = 1};

KeptConnections::Table TakeKept(const Settings& settings) {
  return settings.kept ? settings.kept->TakeAll() : KeptConnections::Table();
}

// Of each pair of ranks, the later one dials. Unless TCP is asked for, the earlier one then offers
// its fd listener, and the later one delivers a segment there if it can and replies whether it did.
// Pairs that are left dial further connections for their frames, or go on with their last ones.
class Connector {
 public:
  Connector(Listener& listener, const Settings& settings)
      : listener_(listener), settings_(settings), kept_(TakeKept(settings)) {}

  absl::StatusOr<std::vector<Channels>> Run() && {
    if (const absl::Status error = Connect(); !error.ok()) return GiveUp(error);
    std::vector<Channels> opened;
    for (auto& [position, pair] : pairs_) {
      std::unique_ptr<Link> link =
          pair.segment
              ? NewShmLink(std::move(pair.segment), settings_.rank < position, *pair.control)
              : NewTcpLink(std::move(pair.data), KeeperFor(position));
      opened.push_back({position, std::move(pair.control), std::move(link)});
    }
    return opened;
  }

 private:
  struct Pair {
    std::unique_ptr<ControlChannel> control;
    Segment segment;
    std::vector<Connection> data;
  };

  // An fd address, or zeros for none, and then the memory domain.
  using Offer = std::array<std::byte, sizeof(FdAddress) + sizeof(std::uint32_t)>;
  using Flag = std::array<std::byte, 1>;
  static constexpr Flag kNo = {std::byte{0}};
  static constexpr Flag kYes = {std::byte{1}};

  auto earlier() { return std::ranges::subrange(pairs_.begin(), later().begin()); }
  std::ranges::subrange<std::map<int, Pair>::iterator> later() {
    return {pairs_.upper_bound(settings_.rank), pairs_.end()};
  }

  absl::Status Connect() {
    MUSTER_RETURN_IF_ERROR(ConnectControlChannels());
    MUSTER_RETURN_IF_ERROR(AwaitAllRanks());
    if (settings_.transport != Transport::kTcp) MUSTER_RETURN_IF_ERROR(ShareMemory());
    for (int i = 1; i <= settings_.connections; ++i) MUSTER_RETURN_IF_ERROR(ConnectData(i));
    return absl::OkStatus();
  }

  // A rank that left may have said why. For one that was never met, any other may have.
  std::optional<CloseReason> FindCause(const absl::Status& error) {
    if (!absl::IsUnavailable(error) || !Blamed(error)) return std::nullopt;
    const auto is_blamed = [&](const auto& entry) {
      return settings_.NameOf(entry.first) == Blamed(error);
    };
    const bool met = std::ranges::any_of(pairs_, is_blamed);
    for (auto& entry : pairs_) {
      if (met && !is_blamed(entry)) continue;
      ControlChannel& control = *entry.second.control;
      // So many reads get past hours' worth of heartbeats.
      for (int i = 0; i < 64 && !control.ended() && IsReady(control.Watch()); ++i)
        control.Read(kConnecting);
      const std::optional<CloseReason>& close_reason = control.close_reason();
      if (close_reason && close_reason->code != absl::StatusCode::kOk) return close_reason;
    }
    return std::nullopt;
  }

  absl::Status GiveUp(const absl::Status& error) {
    const int name = settings_.NameOf(settings_.rank);
    Failure failure = LocalFailure(name, error);
    if (Blamed(error)) {
      failure.for_peers.code = error.code();
      failure.for_peers.cause = std::string(error.message());
    }
    if (const std::optional<CloseReason> cause = FindCause(error)) {
      failure = Relayed(absl::StrFormat("rank %d cannot connect: %s", name, cause->cause), *cause);
    }
    failure.for_peers.next_call = 0;
    for (const auto& [position, pair] : pairs_) pair.control->Close(failure.for_peers);
    return failure.error;
  }

  // Tells the ranks that are yet to hear from this one that it only waits for others.
  void SendHeartbeat() const {
    for (int distance = unsent_distance_; distance < settings_.size(); distance *= 2) {
      const auto next = pairs_.find((settings_.rank + distance) % settings_.size());
      if (next != pairs_.end()) next->second.control->SendHeartbeat();
    }
  }

  absl::Duration heartbeat_interval() const {
    if (unsent_distance_ >= settings_.size()) return absl::InfiniteDuration();
    return std::min(settings_.timeout / 4, kLongestHeartbeatInterval);
  }

  absl::Status Meet(int connection, std::span<const int> positions, Met met) {
    if (positions.empty()) return absl::OkStatus();
    Rendezvous plan = settings_.PlanFor(connection);
    plan.all_or_nothing = connection == 0;
    plan.partial = connection == 0 && !IsFullMesh(settings_.size());
    plan.heartbeat = [this] { SendHeartbeat(); };
    plan.heartbeat_interval = heartbeat_interval();
    for (const int position : positions) {
      plan.peers.push_back(settings_.PeerAt(position));
      if (connection != 0) plan.peers.back().watched_socket = pairs_[position].control->fd();
    }
    return MeetPeers(listener_, plan, met);
  }

  absl::Status ConnectControlChannels() {
    std::vector<int> positions;
    for (int position = 0; position < settings_.size(); ++position) {
      if (AreNeighbours(settings_.size(), settings_.rank, position)) positions.push_back(position);
    }
    return Meet(0, positions, [&](std::size_t i, Connection met) {
      pairs_[positions[i]].control = std::make_unique<ControlChannel>(std::move(met));
    });
  }

  // A barrier, by doubling distances. A rank that is missing holds up its neighbours, and here they
  // send heartbeats until they can name it. In a later step, others would blame those neighbours.
  absl::Status AwaitAllRanks() {
    const int size = settings_.size();
    while (unsent_distance_ < size) {
      const int distance = std::exchange(unsent_distance_, 2 * unsent_distance_);
      Flag arrived = kYes;
      pairs_[(settings_.rank + distance) % size].control->SendSetup(arrived);
      MUSTER_RETURN_IF_ERROR(Receive((settings_.rank + size - distance) % size, arrived));
    }
    return absl::OkStatus();
  }

  // Those that are yet to get that data connection.
  std::vector<int> Lacking(int connection) const {
    std::vector<int> positions;
    for (const auto& [position, pair] : pairs_) {
      if (!pair.segment && std::ssize(pair.data) < connection) positions.push_back(position);
    }
    return positions;
  }

  absl::Status ConnectData(int connection) {
    if (settings_.kept) MUSTER_RETURN_IF_ERROR(ReuseData(connection));
    const std::vector<int> positions = Lacking(connection);
    return Meet(connection, positions, [&](std::size_t i, Connection met) {
      pairs_[positions[i]].data.push_back(std::move(met));
    });
  }

  // The ends tell each other which connection they have kept and where their bytes on it end, and
  // then whether they have drained it.
  absl::Status ReuseData(int connection) {
    using Claim = std::array<std::uint64_t, 2>;
    const std::vector<int> positions = Lacking(connection);
    std::map<int, Claim> claims;
    std::map<int, Draining> kept;
    for (const int position : positions) {
      if (auto found = kept_.extract({settings_.addresses[position], connection})) {
        const auto entry = kept.emplace(position, std::move(found.mapped().connection)).first;
        claims[position] = {found.mapped().generation, entry->second.own_end};
      }
      pairs_[position].control->SendSetup(std::as_bytes(std::span(claims[position])));
    }
    std::vector<Draining*> agreed;
    for (const int position : positions) {
      Claim claim = {};
      MUSTER_RETURN_IF_ERROR(Receive(position, std::as_writable_bytes(std::span(claim))));
      if (claim[0] != claims[position][0] || claim[1] == 0) kept.erase(position);
      if (!kept.contains(position)) continue;
      agreed.emplace_back(&kept.at(position))->peer_end = claim[1];
    }
    MUSTER_RETURN_IF_ERROR(Drain(agreed, settings_.cancellation.get()));
    for (const auto& [position, one] : kept)
      pairs_[position].control->SendSetup(one.done() ? kYes : kNo);
    for (auto& [position, one] : kept) {
      Flag drained = {};
      MUSTER_RETURN_IF_ERROR(Receive(position, drained));
      if (drained != kYes || !one.done()) continue;
      pairs_[position].data.push_back(std::move(one.connection));
      settings_.kept->NoteReuse();
    }
    return absl::OkStatus();
  }

  KeepConnections KeeperFor(int position) const {
    if (!settings_.kept) return {};
    return std::bind_front(&KeptConnections::Keep, settings_.kept, settings_.addresses[position],
                           settings_.generation);
  }

  absl::Status ShareMemory() {
    const bool required = settings_.transport == Transport::kSharedMemory;
    absl::StatusOr<FdListener> fd_listener = FdListener::Open();
    if (required) MUSTER_RETURN_IF_ERROR(fd_listener.status());
    Offer offer = {};
    if (fd_listener.ok()) std::ranges::copy(fd_listener->fd_address(), offer.begin());
    StoreLittleEndian(&offer[sizeof(FdAddress)], settings_.memory_domain);
    for (const auto& [position, pair] : later()) pair.control->SendSetup(offer);
    for (auto& [position, pair] : earlier()) MUSTER_RETURN_IF_ERROR(AnswerOffer(position, pair));

    std::vector<int> senders;
    for (const auto& [position, pair] : later()) {
      Flag delivered = {};
      MUSTER_RETURN_IF_ERROR(Receive(position, delivered));
      if (delivered == kYes) {
        senders.push_back(position);
      } else if (required) {
        return CannotShare(position, "it is on another host, network namespace or memory domain");
      }
    }
    if (senders.empty()) return absl::OkStatus();
    MUSTER_RETURN_IF_ERROR(fd_listener.status());
    return TakeReceivedFds(*fd_listener, senders);
  }

  // The unix socket replaces the TCP one, as it wakes a sleeper at a fraction of the cost.
  absl::Status AnswerOffer(int position, Pair& pair) {
    Offer offer = {};
    MUSTER_RETURN_IF_ERROR(Receive(position, offer));
    absl::StatusOr<SentSegment> sent = SendSegmentToPeer(offer);
    pair.control->SendSetup(sent.ok() ? kYes : kNo);
    if (sent.ok()) {
      pair.control = std::make_unique<ControlChannel>(std::move(sent->socket));
      pair.segment = std::move(sent->segment);
    } else if (settings_.transport == Transport::kSharedMemory) {
      return CannotShare(position, sent.status().message());
    }
    return absl::OkStatus();
  }

  absl::StatusOr<SentSegment> SendSegmentToPeer(const Offer& offer) const {
    if (LoadLittleEndian<std::uint32_t>(&offer[sizeof(FdAddress)]) != settings_.memory_domain) {
      return absl::UnavailableError("it is in another memory domain");
    }
    FdAddress fd_address = {};
    std::copy_n(offer.begin(), fd_address.size(), fd_address.begin());
    if (fd_address == FdAddress{}) return absl::UnavailableError("it has no unix socket");
    return SendSegment(fd_address, settings_.rank, ShmSegmentBytes());
  }

  absl::Status TakeReceivedFds(FdListener& fd_listener, std::span<const int> senders) {
    MUSTER_ASSIGN_OR_RETURN(std::vector<ReceivedFd> received_fds, fd_listener.Collect());
    for (const int position : senders) {
      const auto received_fd = std::ranges::find(received_fds, position, &ReceivedFd::from);
      if (received_fd == received_fds.end())
        return CannotShare(position, "its segment did not arrive");
      absl::StatusOr<Segment> segment = MapSegment(received_fd->file, ShmSegmentBytes());
      if (!segment.ok()) return CannotShare(position, segment.status().message());
      Pair& pair = pairs_[position];
      pair.control = std::make_unique<ControlChannel>(std::move(received_fd->socket));
      pair.segment = *std::move(segment);
    }
    return absl::OkStatus();
  }

  absl::Status Receive(int position, std::span<std::byte> message) {
    ControlChannel& channel = *pairs_.at(position).control;
    absl::Time heard = MonotonicNow();
    while (true) {
      if (!channel.ended()) channel.Read(kConnecting);
      if (channel.TakeSetup(message)) return absl::OkStatus();
      if (channel.ended()) break;
      const absl::Time now = MonotonicNow();
      if (channel.TakeHeartbeat()) heard = now;
      if (now >= heard + settings_.timeout) {
        return settings_.CannotConnect(
            position, absl::StatusCode::kDeadlineExceeded,
            absl::StrCat("it has been inactive for ", HumanDuration(settings_.timeout)));
      }
      if (now >= heartbeat_sent_at_ + heartbeat_interval()) {
        heartbeat_sent_at_ = now;
        SendHeartbeat();
      }
      pollfd entry = channel.Watch();
      const absl::Time wake =
          std::min(heard + settings_.timeout, heartbeat_sent_at_ + heartbeat_interval());
      MUSTER_RETURN_IF_ERROR(WaitReady({&entry, 1}, wake, settings_.cancellation.get()).status());
    }
    return settings_.CannotConnect(position, absl::StatusCode::kUnavailable,
                                   "it died or gave up while connecting");
  }

  absl::Status CannotShare(int position, absl::string_view why) const {
    return settings_.CannotConnect(
        position, absl::StatusCode::kFailedPrecondition,
        absl::StrFormat("they cannot share memory (%s); use the transport %s", why,
                        settings_.transport == Transport::kAuto ? "tcp" : "auto or tcp"));
  }

  Listener& listener_;
  const Settings& settings_;
  KeptConnections::Table kept_;
  std::map<int, Pair> pairs_;  // By position.

  // How far away the next rank is that waits for this one in AwaitAllRanks(). A full mesh needs no
  // barrier, as each rank waits for every other itself.
  int unsent_distance_ = IsFullMesh(settings_.size()) ? settings_.size() : 1;
  absl::Time heartbeat_sent_at_ = MonotonicNow();
};

}  // namespace

absl::StatusOr<std::vector<Channels>> ConnectLinks(Listener* listener, const Settings& settings) {
  if (settings.size() == 1) {
    TakeKept(settings);
    return std::vector<Channels>();
  }
  if (listener == nullptr) {
    return absl::InvalidArgumentError("a communicator of several ranks needs a listener");
  }
  return Connector(*listener, settings).Run();
}

}  // namespace muster
