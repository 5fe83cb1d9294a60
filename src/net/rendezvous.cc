#include "net/rendezvous.h"

#include <poll.h>

#include <algorithm>
#include <memory>
#include <utility>

#include <absl/strings/cord.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "base/ids.h"
#include "base/status.h"
#include "base/text.h"
#include "base/time.h"
#include "base/wait.h"
#include "net/acceptor.h"
#include "net/dialer.h"
#include "net/handshake.h"

namespace muster {
namespace {

constexpr absl::string_view kBlameKey = "muster/blamed-rank";

// A rendezvous that is bound to fail goes on for this long at most, so that the ranks still on
// their way learn the cause too, and do not wait out their timeout at a listener that nobody
// serves.
constexpr absl::Duration kLinger = absl::Seconds(1);

// One call of MeetPeers().
class PendingConnect {
 public:
  PendingConnect(Listener& listener, const Rendezvous& rendezvous, Met met)
      : listener_(listener),
        rendezvous_(rendezvous),
        met_(met),
        wrong_tokens_before_(listener.acceptor().wrong_tokens()) {}

  absl::Status Run() {
    MUSTER_RETURN_IF_ERROR(Start());
    while (!std::ranges::all_of(slots_, &Slot::settled)) {
      if (absl::Status status = Step(); !status.ok()) {
        return disagreement_.ok() ? status : disagreement_;
      }
    }
    return disagreement_;
  }

 private:
  struct Slot {
    const Rendezvous::Peer* peer = nullptr;
    std::optional<Dialer> dialer;  // While this rank dials.
    int socket = -1;
    bool settled = false;  // Connected, or known to disagree.
    bool left = false;     // Its watched socket has closed.
  };

  absl::Status Start() {
    if (rendezvous_.terms.size() > kMaxTermsBytes) {
      return absl::InvalidArgumentError("the terms of a rendezvous are too long");
    }
    MUSTER_ASSIGN_OR_RETURN(
        acceptor_handle_,
        AcceptorHandle::Create(listener_.shared_acceptor(),
                               {.token = rendezvous_.token, .peers = rendezvous_.peers.size()}));
    for (const Rendezvous::Peer& peer : rendezvous_.peers) {
      Slot& slot = slots_.emplace_back(Slot{.peer = &peer});
      if (peer.dial)
        MUSTER_RETURN_IF_ERROR(OnDialError(slot, slot.dialer.emplace(rendezvous_, peer).Start()));
    }
    NoteActivity();
    return Serve(absl::InfinitePast());
  }

  absl::Status Step() {
    const absl::Time now = MonotonicNow();
    const bool will_fail = !disagreement_.ok() || FindClosedPeer() != nullptr;
    linger_deadline_ =
        will_fail ? std::min(linger_deadline_, now + kLinger) : absl::InfiniteFuture();
    const absl::Time deadline = std::min(idle_deadline_, linger_deadline_);
    if (now >= deadline) return MissingError();
    if (rendezvous_.heartbeat && now >= heartbeat_sent_at_ + rendezvous_.heartbeat_interval) {
      heartbeat_sent_at_ = now;
      rendezvous_.heartbeat();
    }
    return Serve(std::min(deadline, heartbeat_sent_at_ + rendezvous_.heartbeat_interval));
  }

  absl::Status Serve(absl::Time deadline) {
    fds_.clear();
    for (const Slot& slot : slots_) {
      fds_.push_back(slot.dialer ? slot.dialer->Watch() : pollfd{.fd = -1});
      fds_.push_back({.fd = WatchedSocket(slot), .events = POLLRDHUP});
    }
    acceptor_handle_->Watch(fds_);
    MUSTER_RETURN_IF_ERROR(WaitReady(fds_, deadline, rendezvous_.cancellation).status());

    for (std::size_t i = 0; i < slots_.size(); ++i) {
      if (fds_[2 * i].revents != 0) MUSTER_RETURN_IF_ERROR(Advance(slots_[i]));
      slots_[i].left |= fds_[(2 * i) + 1].revents != 0;
    }
    MUSTER_ASSIGN_OR_RETURN(
        std::vector<Caller> callers,
        acceptor_handle_->Serve([this](const Hello& hello) { return Concerns(hello); }));
    for (Caller& caller : callers) Admit(std::move(caller));
    return absl::OkStatus();
  }

  bool Concerns(const Hello& hello) const {
    if (hello.purpose != rendezvous_.purpose || hello.generation != rendezvous_.generation) {
      return false;
    }
    return !rendezvous_.partial || hello.to != rendezvous_.rank ||
           !CheckTerms(rendezvous_, hello.from, hello.release, hello.terms).ok() ||
           std::ranges::count(rendezvous_.peers, hello.from, &Rendezvous::Peer::rank) != 0;
  }

  int WatchedSocket(const Slot& slot) const {
    if (slot.left) return -1;
    if (!slot.settled) return slot.peer->watched_socket;
    return rendezvous_.all_or_nothing ? slot.socket : -1;
  }

  // A peer that has left, and that this rank cannot do without.
  const Slot* FindClosedPeer() const {
    const auto slot = std::ranges::find_if(slots_, [this](const Slot& each) {
      return each.left && (!each.settled || rendezvous_.all_or_nothing);
    });
    return slot == slots_.end() ? nullptr : &*slot;
  }

  absl::Status Advance(Slot& slot) {
    NoteActivity();
    absl::StatusOr<Connection> connection = slot.dialer->Advance();
    if (!connection.ok()) return OnDialError(slot, connection.status());
    if (connection->valid()) Settle(slot, *std::move(connection));
    return absl::OkStatus();
  }

  // Returns a dialler's error, unless the other peers could not find it out for themselves.
  absl::Status OnDialError(Slot& slot, const absl::Status& error) {
    if (error.ok() || !(absl::IsFailedPrecondition(error) || rendezvous_.partial)) return error;
    Disagree(slot, error);
    return absl::OkStatus();
  }

  void Admit(Caller caller) {
    const Hello& hello = caller.hello;
    const auto slot = std::ranges::find_if(slots_, [&hello](const Slot& each) {
      return each.peer->rank == hello.from && !each.peer->dial && !each.settled;
    });
    const absl::Status terms = CheckTerms(rendezvous_, hello.from, hello.release, hello.terms);
    Answer answer = {.rank = rendezvous_.rank, .terms = rendezvous_.terms};
    if (hello.to != rendezvous_.rank) {
      answer.verdict = HandshakeVerdict::kWrongRank;
    } else if (!terms.ok()) {
      answer.verdict = HandshakeVerdict::kOtherTerms;
    } else if (slot == slots_.end()) {
      answer.verdict = HandshakeVerdict::kUnexpected;
    }
    const bool sent = caller.Reply(answer, rendezvous_.encryption);
    if (slot == slots_.end()) return;
    if (answer.verdict == HandshakeVerdict::kOtherTerms) {
      Disagree(*slot, terms);
    } else if (answer.verdict == HandshakeVerdict::kAccepted && sent) {
      Settle(*slot, std::move(caller.connection));
    }
  }

  void Settle(Slot& slot, Connection connection) {
    slot.dialer.reset();
    slot.socket = connection.fd();
    if (connection.valid())
      met_(static_cast<std::size_t>(&slot - slots_.data()), std::move(connection));
    slot.settled = true;
    NoteActivity();
  }

  void Disagree(Slot& slot, const absl::Status& error) {
    Settle(slot, {});
    disagreement_.Update(error);
  }

  void NoteActivity() { idle_deadline_ = MonotonicNow() + rendezvous_.timeout; }

  static const char* WhyMissing(const Slot& slot) {
    if (!slot.dialer) return "has not dialled this rank";
    if (slot.dialer->connected()) return "has not answered";
    return "cannot be reached, and may have to advertise another host and port "
           "(MUSTER_ADVERTISED_HOST and MUSTER_ADVERTISED_PORT)";
  }

  absl::Status MissingError() const {
    std::vector<ReplicaId> missing;
    for (const Slot& slot : slots_) {
      if (!slot.settled) missing.push_back(ReplicaId{slot.peer->rank});
    }
    std::ranges::sort(missing);
    const Slot* closed = FindClosedPeer();
    const Slot& first = *std::ranges::find(slots_, false, &Slot::settled);
    std::string message = absl::StrFormat(
        "rank %d (%s) waited for %s %s: rank %d (%s) %s", rendezvous_.rank, listener_.address(),
        HumanRanks(missing),
        closed != nullptr ? absl::StrCat("until rank ", closed->peer->rank, " left")
                          : absl::StrCat("for ", HumanDuration(rendezvous_.timeout)),
        first.peer->rank, Printable(first.peer->address), WhyMissing(first));
    const std::size_t refused = listener_.acceptor().wrong_tokens() - wrong_tokens_before_;
    if (refused > 0) {
      absl::StrAppend(&message, "; connections refused for a wrong token: ", refused);
    }
    return Blame(
        closed != nullptr ? absl::UnavailableError(message) : absl::DeadlineExceededError(message),
        first.peer->rank);
  }

  Listener& listener_;
  const Rendezvous& rendezvous_;
  const Met met_;
  const std::size_t wrong_tokens_before_;
  std::unique_ptr<AcceptorHandle> acceptor_handle_;
  std::vector<Slot> slots_;
  std::vector<pollfd> fds_;
  absl::Time heartbeat_sent_at_ = MonotonicNow();
  absl::Time idle_deadline_;
  absl::Time linger_deadline_ = absl::InfiniteFuture();
  absl::Status disagreement_;
};

}  // namespace

absl::Status MeetPeers(Listener& listener, const Rendezvous& rendezvous, Met met) {
  listener.acceptor().KeepFromChildren();
  return PendingConnect(listener, rendezvous, met).Run();
}

absl::StatusOr<std::vector<Connection>> ConnectPeers(Listener& listener,
                                                     const Rendezvous& rendezvous) {
  std::vector<Connection> connections(rendezvous.peers.size());
  MUSTER_RETURN_IF_ERROR(
      MeetPeers(listener, rendezvous, [&connections](std::size_t i, Connection connection) {
        connections[i] = std::move(connection);
      }));
  return connections;
}

absl::Status Blame(absl::Status error, int rank) {
  error.SetPayload(kBlameKey, absl::Cord(absl::StrCat(rank)));
  return error;
}

std::optional<int> Blamed(const absl::Status& error) {
  const auto payload = error.GetPayload(kBlameKey);
  int rank = 0;
  if (!payload || !absl::SimpleAtoi(std::string(*payload), &rank)) return std::nullopt;
  return rank;
}

}  // namespace muster
