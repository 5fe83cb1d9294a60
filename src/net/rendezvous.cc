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
#include "base/interrupt.h"
#include "base/status.h"
#include "base/text.h"
#include "base/time.h"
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
class Meeting {
 public:
  Meeting(Listener& listener, const Rendezvous& rendezvous, Met met)
      : listener_(listener),
        rendezvous_(rendezvous),
        met_(met),
        wrong_tokens_before_(listener.acceptor().wrong_tokens()) {}

  absl::Status Run() {
    MUSTER_RETURN_IF_ERROR(Start());
    while (!std::ranges::all_of(seats_, &Seat::settled)) {
      if (absl::Status status = Step(); !status.ok()) {
        return disagreement_.ok() ? status : disagreement_;
      }
    }
    return disagreement_;
  }

 private:
  struct Seat {
    const Rendezvous::Peer* peer = nullptr;
    std::optional<Dialer> dialer;  // While this rank dials.
    int socket = -1;
    bool settled = false;  // Connected, or known to disagree.
    bool left = false;     // Its lifeline has closed.
  };

  absl::Status Start() {
    if (rendezvous_.terms.size() > kMaxTermsBytes) {
      return absl::InvalidArgumentError("the terms of a rendezvous are too long");
    }
    MUSTER_ASSIGN_OR_RETURN(
        usher_, Usher::Create(listener_.shared_acceptor(),
                              {.token = rendezvous_.token, .peers = rendezvous_.peers.size()}));
    for (const Rendezvous::Peer& peer : rendezvous_.peers) {
      Seat& seat = seats_.emplace_back(Seat{.peer = &peer});
      if (peer.dial)
        MUSTER_RETURN_IF_ERROR(Bear(seat, seat.dialer.emplace(rendezvous_, peer).Start()));
    }
    NoteActivity();
    return Serve(0);
  }

  absl::Status Step() {
    const absl::Time now = MonotonicNow();
    const bool doomed = !disagreement_.ok() || Deserter() != nullptr;
    linger_deadline_ = doomed ? std::min(linger_deadline_, now + kLinger) : absl::InfiniteFuture();
    const absl::Time deadline = std::min(idle_deadline_, linger_deadline_);
    if (now >= deadline) return MissingError();
    MUSTER_RETURN_IF_ERROR(CheckInterrupt());
    if (rendezvous_.pulse && now >= pulsed_ + rendezvous_.pulse_interval) {
      pulsed_ = now;
      rendezvous_.pulse();
    }
    return Serve(PollTimeout(WakeBy(std::min(deadline, pulsed_ + rendezvous_.pulse_interval))));
  }

  absl::Status Serve(int timeout_ms) {
    const Cancellation* cancellation = rendezvous_.cancellation;
    fds_.clear();
    for (const Seat& seat : seats_) {
      fds_.push_back(seat.dialer ? seat.dialer->Watch() : pollfd{.fd = -1});
      fds_.push_back({.fd = Lifeline(seat), .events = POLLRDHUP});
    }
    fds_.push_back({.fd = cancellation != nullptr ? cancellation->fd() : -1, .events = POLLIN});
    usher_->Watch(fds_);
    if (poll(fds_.data(), fds_.size(), timeout_ms) < 0 && errno != EINTR) {
      return ErrnoError("cannot wait for peers");
    }
    if (cancellation != nullptr && cancellation->cancelled()) return cancellation->reason();

    for (std::size_t i = 0; i < seats_.size(); ++i) {
      if (fds_[2 * i].revents != 0) MUSTER_RETURN_IF_ERROR(Advance(seats_[i]));
      seats_[i].left |= fds_[(2 * i) + 1].revents != 0;
    }
    MUSTER_ASSIGN_OR_RETURN(std::vector<Caller> callers,
                            usher_->Serve([this](const Hello& hello) { return Concerns(hello); }));
    for (Caller& caller : callers) Admit(std::move(caller));
    return absl::OkStatus();
  }

  bool Concerns(const Hello& hello) const {
    if (hello.purpose != rendezvous_.purpose || hello.generation != rendezvous_.generation) {
      return false;
    }
    return !rendezvous_.partial || hello.to != rendezvous_.rank ||
           hello.terms != rendezvous_.terms ||
           std::ranges::count(rendezvous_.peers, hello.from, &Rendezvous::Peer::rank) != 0;
  }

  int Lifeline(const Seat& seat) const {
    if (seat.left) return -1;
    if (!seat.settled) return seat.peer->lifeline;
    return rendezvous_.all_or_nothing ? seat.socket : -1;
  }

  // A peer that has left, and that this rank cannot do without.
  const Seat* Deserter() const {
    const auto seat = std::ranges::find_if(seats_, [this](const Seat& each) {
      return each.left && (!each.settled || rendezvous_.all_or_nothing);
    });
    return seat == seats_.end() ? nullptr : &*seat;
  }

  absl::Status Advance(Seat& seat) {
    NoteActivity();
    absl::StatusOr<UniqueFd> socket = seat.dialer->Advance();
    if (!socket.ok()) return Bear(seat, socket.status());
    if (socket->valid()) Settle(seat, {*std::move(socket), seat.dialer->peer_revision()});
    return absl::OkStatus();
  }

  // Returns a dialler's error, unless the other peers could not find it out for themselves.
  absl::Status Bear(Seat& seat, const absl::Status& error) {
    if (error.ok() || !(absl::IsFailedPrecondition(error) || rendezvous_.partial)) return error;
    Disagree(seat, error);
    return absl::OkStatus();
  }

  void Admit(Caller caller) {
    const Hello& hello = caller.hello;
    const auto seat = std::ranges::find_if(seats_, [&hello](const Seat& each) {
      return each.peer->rank == hello.from && !each.peer->dial && !each.settled;
    });
    Answer answer = {
        .rank = rendezvous_.rank, .terms = rendezvous_.terms, .revision = rendezvous_.revision};
    if (hello.to != rendezvous_.rank) {
      answer.verdict = HandshakeVerdict::kWrongRank;
    } else if (hello.terms != rendezvous_.terms) {
      answer.verdict = HandshakeVerdict::kOtherTerms;
    } else if (seat == seats_.end()) {
      answer.verdict = HandshakeVerdict::kUnexpected;
    }
    const bool sent =
        SendWhole(caller.socket.get(), EncodeAnswer(answer, rendezvous_.token, caller.transcript));
    if (seat == seats_.end()) return;
    if (answer.verdict == HandshakeVerdict::kOtherTerms) {
      Disagree(*seat, OtherTermsError(rendezvous_, hello.from, hello.terms));
    } else if (answer.verdict == HandshakeVerdict::kWelcome && sent) {
      Settle(*seat, {std::move(caller.socket), hello.revision});
    }
  }

  void Settle(Seat& seat, PeerSocket peer) {
    seat.dialer.reset();
    seat.socket = peer.socket.get();
    if (peer.socket.valid()) met_(static_cast<std::size_t>(&seat - seats_.data()), std::move(peer));
    seat.settled = true;
    NoteActivity();
  }

  void Disagree(Seat& seat, const absl::Status& error) {
    Settle(seat, {});
    disagreement_.Update(error);
  }

  void NoteActivity() { idle_deadline_ = MonotonicNow() + rendezvous_.timeout; }

  static const char* Symptom(const Seat& seat) {
    if (!seat.dialer) return "has not dialled this rank";
    if (seat.dialer->connected()) return "has not answered";
    return "cannot be reached, and may have to advertise another host and port "
           "(MUSTER_ADVERTISED_HOST and MUSTER_ADVERTISED_PORT)";
  }

  absl::Status MissingError() const {
    std::vector<ReplicaId> missing;
    for (const Seat& seat : seats_) {
      if (!seat.settled) missing.push_back(ReplicaId{seat.peer->rank});
    }
    std::ranges::sort(missing);
    const Seat* deserter = Deserter();
    const Seat& first = *std::ranges::find(seats_, false, &Seat::settled);
    std::string message = absl::StrFormat(
        "rank %d (%s) waited for %s %s: rank %d (%s) %s", rendezvous_.rank, listener_.address(),
        HumanRanks(missing),
        deserter != nullptr ? absl::StrCat("until rank ", deserter->peer->rank, " left")
                            : absl::StrCat("for ", HumanDuration(rendezvous_.timeout)),
        first.peer->rank, Printable(first.peer->address), Symptom(first));
    const std::size_t refused = listener_.acceptor().wrong_tokens() - wrong_tokens_before_;
    if (refused > 0) {
      absl::StrAppend(&message, "; connections refused for a wrong token: ", refused);
    }
    return Blame(deserter != nullptr ? absl::UnavailableError(message)
                                     : absl::DeadlineExceededError(message),
                 first.peer->rank);
  }

  Listener& listener_;
  const Rendezvous& rendezvous_;
  const Met met_;
  const std::size_t wrong_tokens_before_;
  std::unique_ptr<Usher> usher_;
  std::vector<Seat> seats_;
  std::vector<pollfd> fds_;
  absl::Time pulsed_ = MonotonicNow();
  absl::Time idle_deadline_;
  absl::Time linger_deadline_ = absl::InfiniteFuture();
  absl::Status disagreement_;
};

}  // namespace

absl::Status MeetPeers(Listener& listener, const Rendezvous& rendezvous, Met met) {
  listener.acceptor().KeepFromChildren();
  return Meeting(listener, rendezvous, met).Run();
}

absl::StatusOr<std::vector<UniqueFd>> ConnectPeers(Listener& listener,
                                                   const Rendezvous& rendezvous) {
  std::vector<UniqueFd> sockets(rendezvous.peers.size());
  MUSTER_RETURN_IF_ERROR(MeetPeers(
      listener, rendezvous,
      [&sockets](std::size_t i, PeerSocket peer) { sockets[i] = std::move(peer.socket); }));
  return sockets;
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
