#include "collective/connect.h"

#include <poll.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <ranges>
#include <span>
#include <string>
#include <utility>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "base/interrupt.h"
#include "base/status.h"
#include "base/time.h"
#include "collective/failure.h"
#include "collective/shm_handover.h"
#include "collective/shm_link.h"
#include "collective/shm_segment.h"
#include "collective/tcp_link.h"
#include "collective/tuning.h"
#include "net/byte_order.h"
#include "net/handshake.h"
#include "net/rendezvous.h"

namespace muster {
namespace {

// Of each pair of ranks, the later one dials. Unless TCP is asked for, the earlier one then offers
// its mailbox, and the later one delivers a segment there if it can and replies whether it did.
// Pairs that are left dial further connections for their frames.
class Connector {
 public:
  Connector(Listener& listener, const Settings& settings, int revision)
      : listener_(listener), settings_(settings), own_revision_(revision), revision_(revision) {}

  absl::StatusOr<FirstLinks> Run() && {
    MUSTER_RETURN_IF_ERROR(ConnectControlChannels());
    if (own_revision_ != 0 && !IsFullMesh(settings_.size())) {
      MUSTER_RETURN_IF_ERROR(AgreeOnRevision());
    }
    if (revision_ == 0) MUSTER_RETURN_IF_ERROR(ConnectControlChannels());
    if (settings_.transport != Transport::kTcp) MUSTER_RETURN_IF_ERROR(ShareMemory());
    for (int i = 1; i <= settings_.connections; ++i) MUSTER_RETURN_IF_ERROR(ConnectData(i));

    FirstLinks links = {.revision = revision_};
    for (auto& [position, pair] : pairs_) {
      auto control = std::make_unique<ControlChannel>(std::move(pair.control), revision_);
      std::unique_ptr<Link> link = NewLink(pair, settings_.rank < position, *control);
      links.connections.push_back({position, std::move(control), std::move(link)});
    }
    return links;
  }

 private:
  struct Pair {
    int revision = 0;
    UniqueFd control;
    Segment segment;
    std::vector<UniqueFd> data;
  };

  // A ticket, or zeros for none, and then the memory domain.
  using Offer = std::array<std::byte, sizeof(Ticket) + sizeof(std::uint32_t)>;
  using Flag = std::array<std::byte, 1>;
  static constexpr Flag kNo = {std::byte{0}};
  static constexpr Flag kYes = {std::byte{1}};

  auto earlier() { return std::ranges::subrange(pairs_.begin(), later().begin()); }
  std::ranges::subrange<std::map<int, Pair>::iterator> later() {
    return {pairs_.upper_bound(settings_.rank), pairs_.end()};
  }

  std::size_t capacity() const {
    return revision_ == 0 ? Tuning::FirstRevisionCapacity(settings_.size()) : kLinkCapacity;
  }

  std::unique_ptr<Link> NewLink(Pair& pair, bool first, const ControlChannel& control) const {
    if (!pair.segment) return NewTcpLink(std::move(pair.data));
    if (revision_ != 0) return NewShmLink(std::move(pair.segment), first, control);
    return NewFirstRevisionShmLink(std::move(pair.segment), capacity(), first, control);
  }

  absl::StatusOr<std::vector<PeerSocket>> Meet(int connection, std::span<const int> positions) {
    if (positions.empty()) return std::vector<PeerSocket>();
    Rendezvous plan = settings_.PlanFor(connection);
    plan.revision = static_cast<std::uint8_t>(own_revision_);
    plan.all_or_nothing = connection == 0;
    plan.more_to_come = connection == 0 && revision_ != 0 && !IsFullMesh(settings_.size());
    for (const int position : positions) {
      plan.peers.push_back({.rank = settings_.NameOf(position),
                            .address = settings_.addresses[position],
                            .dial = position < settings_.rank,
                            .lifeline = connection == 0 ? -1 : pairs_[position].control.get()});
    }
    return MeetPeers(listener_, plan);
  }

  absl::Status ConnectControlChannels() {
    std::vector<int> positions;
    for (int position = 0; position < settings_.size(); ++position) {
      const bool wanted =
          revision_ == 0 || AreNeighbours(settings_.size(), settings_.rank, position);
      if (wanted && position != settings_.rank && !pairs_.contains(position)) {
        positions.push_back(position);
      }
    }
    MUSTER_ASSIGN_OR_RETURN(std::vector<PeerSocket> sockets, Meet(0, positions));
    for (std::size_t i = 0; i < positions.size(); ++i) {
      pairs_[positions[i]] = {.revision = sockets[i].revision,
                              .control = std::move(sockets[i].socket)};
      if (sockets[i].revision == 0) revision_ = 0;
    }
    return absl::OkStatus();
  }

  // Spreads, by doubling distances, the news that some rank is of revision 0. Such a rank takes no
  // part: whoever would have heard from it knows already.
  absl::Status AgreeOnRevision() {
    const int size = settings_.size();
    for (int distance = 1; distance < size; distance *= 2) {
      const Pair& next = pairs_[(settings_.rank + distance) % size];
      if (next.revision != 0) SendWhole(next.control.get(), revision_ == 0 ? kYes : kNo);
      const int previous = (settings_.rank + size - distance) % size;
      Flag news = kYes;
      if (pairs_[previous].revision != 0) MUSTER_RETURN_IF_ERROR(Receive(previous, news));
      if (news != kNo) revision_ = 0;
    }
    return absl::OkStatus();
  }

  absl::Status ConnectData(int connection) {
    std::vector<int> positions;
    for (const auto& [position, pair] : pairs_) {
      if (!pair.segment) positions.push_back(position);
    }
    MUSTER_ASSIGN_OR_RETURN(std::vector<PeerSocket> sockets, Meet(connection, positions));
    for (std::size_t i = 0; i < positions.size(); ++i) {
      pairs_[positions[i]].data.push_back(std::move(sockets[i].socket));
    }
    return absl::OkStatus();
  }

  absl::Status ShareMemory() {
    const bool required = settings_.transport == Transport::kSharedMemory;
    absl::StatusOr<Mailbox> mailbox = Mailbox::Open();
    if (required) MUSTER_RETURN_IF_ERROR(mailbox.status());
    Offer offer = {};
    if (mailbox.ok()) std::ranges::copy(mailbox->ticket(), offer.begin());
    StoreLittleEndian(&offer[sizeof(Ticket)], settings_.memory_domain);
    // A connection that has ended shows when its reply is read.
    for (const auto& [position, pair] : later()) SendWhole(pair.control.get(), offer);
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
    MUSTER_RETURN_IF_ERROR(mailbox.status());
    return TakeDeliveries(*mailbox, senders);
  }

  // The unix socket replaces the TCP one, as it wakes a sleeper at a fraction of the cost.
  absl::Status AnswerOffer(int position, Pair& pair) {
    Offer offer = {};
    MUSTER_RETURN_IF_ERROR(Receive(position, offer));
    absl::StatusOr<SentSegment> sent = DeliverSegment(offer);
    SendWhole(pair.control.get(), sent.ok() ? kYes : kNo);
    if (sent.ok()) {
      pair.control = std::move(sent->socket);
      pair.segment = std::move(sent->segment);
    } else if (settings_.transport == Transport::kSharedMemory) {
      return CannotShare(position, sent.status().message());
    }
    return absl::OkStatus();
  }

  absl::StatusOr<SentSegment> DeliverSegment(const Offer& offer) const {
    if (LoadLittleEndian<std::uint32_t>(&offer[sizeof(Ticket)]) != settings_.memory_domain) {
      return absl::UnavailableError("it is in another memory domain");
    }
    Ticket ticket = {};
    std::copy_n(offer.begin(), ticket.size(), ticket.begin());
    if (ticket == Ticket{}) return absl::UnavailableError("it has no unix socket");
    return SendSegment(ticket, settings_.rank, ShmSegmentBytes(capacity()));
  }

  absl::Status TakeDeliveries(Mailbox& mailbox, std::span<const int> senders) {
    MUSTER_ASSIGN_OR_RETURN(std::vector<Delivery> deliveries, mailbox.Collect());
    for (const int position : senders) {
      const auto delivery = std::ranges::find(deliveries, position, &Delivery::from);
      if (delivery == deliveries.end()) return CannotShare(position, "its segment did not arrive");
      absl::StatusOr<Segment> segment = MapSegment(delivery->file, ShmSegmentBytes(capacity()));
      if (!segment.ok()) return CannotShare(position, segment.status().message());
      pairs_[position].control = std::move(delivery->socket);
      pairs_[position].segment = *std::move(segment);
    }
    return absl::OkStatus();
  }

  absl::Status Receive(int position, std::span<std::byte> message) const {
    const int socket = pairs_.at(position).control.get();
    const Cancellation* cancellation = settings_.cancellation.get();
    const absl::Time deadline = MonotonicNow() + settings_.timeout;
    std::size_t filled = 0;
    while (ReceiveSome(socket, message, filled)) {
      if (filled == message.size()) return absl::OkStatus();
      if (MonotonicNow() >= deadline) {
        return CannotConnect(
            settings_, position, absl::StatusCode::kDeadlineExceeded,
            absl::StrCat("it has been inactive for ", HumanDuration(settings_.timeout)));
      }
      std::array<pollfd, 2> fds = {
          {{.fd = socket, .events = POLLIN},
           {.fd = cancellation != nullptr ? cancellation->fd() : -1, .events = POLLIN}}};
      MUSTER_RETURN_IF_ERROR(CheckInterrupt());
      poll(fds.data(), fds.size(), PollTimeout(WakeBy(deadline)));
      if (cancellation != nullptr && cancellation->cancelled()) return cancellation->reason();
    }
    return CannotConnect(settings_, position, absl::StatusCode::kUnavailable,
                         "it died or gave up while connecting");
  }

  absl::Status CannotShare(int position, absl::string_view why) const {
    return CannotConnect(
        settings_, position, absl::StatusCode::kFailedPrecondition,
        absl::StrFormat("they cannot share memory (%s); use the transport %s", why,
                        settings_.transport == Transport::kAuto ? "tcp" : "auto or tcp"));
  }

  Listener& listener_;
  const Settings& settings_;
  const int own_revision_;
  int revision_;               // The lowest that this rank knows of.
  std::map<int, Pair> pairs_;  // By position.
};

}  // namespace

absl::StatusOr<FirstLinks> ConnectLinks(Listener* listener, const Settings& settings,
                                        int revision) {
  if (settings.size() == 1) return FirstLinks();
  if (listener == nullptr) {
    return absl::InvalidArgumentError("a communicator of several ranks needs a listener");
  }
  return Connector(*listener, settings, revision).Run();
}

}  // namespace muster
