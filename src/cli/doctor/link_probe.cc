#include "cli/doctor/link_probe.h"

#include <algorithm>
#include <array>
#include <bit>
#include <chrono>
#include <future>
#include <map>
#include <optional>
#include <span>
#include <utility>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "base/status.h"
#include "base/text.h"
#include "base/time.h"
#include "base/wait.h"
#include "net/acceptor.h"
#include "net/dialer.h"
#include "net/token.h"

namespace muster::doctor {
namespace {

constexpr int kPings = 21;
constexpr std::size_t kBlockBytes = std::size_t{256} << 10U;
constexpr absl::Duration kBurst = absl::Milliseconds(150);

// In round k, rank r meets rank r xor k.
std::vector<int> Rounds(int world_size) {
  std::vector<int> rounds;
  const auto span = static_cast<int>(std::bit_ceil(static_cast<unsigned>(world_size)));
  const bool all_pairs = world_size <= kMostRanksForAllPairs;
  for (int k = 1; k < span; k = all_pairs ? k + 1 : 2 * k) rounds.push_back(k);
  return rounds;
}

// A connection that is used in lockstep.
class Wire {
 public:
  Wire(Connection& connection, absl::Duration timeout)
      : connection_(connection), timeout_(timeout) {
    connection.TuneForBulk();
  }

  absl::StatusOr<Measurement> Measure() {
    std::array<absl::Duration, kPings> trips;
    for (absl::Duration& trip : trips) {
      const absl::Time sent = MonotonicNow();
      MUSTER_RETURN_IF_ERROR(Move(POLLOUT, 1));
      MUSTER_RETURN_IF_ERROR(Move(POLLIN, 1));
      trip = MonotonicNow() - sent;
    }
    std::ranges::sort(trips);
    const absl::Time began = MonotonicNow();
    double bytes = 0;
    for (bool last = false; !last; bytes += kBlockBytes) {
      last = MonotonicNow() - began >= kBurst;
      block_[0] = last ? 1 : 0;
      MUSTER_RETURN_IF_ERROR(Move(POLLOUT, kBlockBytes));
    }
    MUSTER_RETURN_IF_ERROR(Move(POLLIN, 1));
    return Measurement{.round_trip = trips[kPings / 2],
                       .bytes_per_second = bytes / absl::ToDoubleSeconds(MonotonicNow() - began)};
  }

  absl::Status Echo() {
    for (int ping = 0; ping < kPings; ++ping) {
      MUSTER_RETURN_IF_ERROR(Move(POLLIN, 1));
      MUSTER_RETURN_IF_ERROR(Move(POLLOUT, 1));
    }
    do {
      MUSTER_RETURN_IF_ERROR(Move(POLLIN, kBlockBytes));
    } while (block_[0] == 0);
    return Move(POLLOUT, 1);
  }

 private:
  // Sends or receives the start of the block.
  absl::Status Move(short direction, std::size_t bytes) {
    for (auto left = std::as_writable_bytes(std::span(block_).first(bytes)); !left.empty();) {
      const Connection::Moved moved =
          direction == POLLOUT ? connection_.Send(left) : connection_.Receive(left);
      if (!moved) return absl::UnavailableError("the connection closed");
      left = left.subspan(*moved);
      if (pollfd ready = connection_.Watch(direction);
          *moved == 0 && !WaitReadyUninterruptibly({&ready, 1}, MonotonicNow() + timeout_)) {
        return absl::DeadlineExceededError("nothing moved for " + HumanDuration(timeout_));
      }
    }
    return absl::OkStatus();
  }

  Connection& connection_;
  const absl::Duration timeout_;
  std::vector<char> block_ = std::vector<char>(kBlockBytes);
};

class LinkProbe {
 public:
  LinkProbe(Listener& listener, const ProbeOptions& setting)
      : listener_(listener),
        setting_(setting),
        rendezvous_{
            .token = setting.token, .generation = setting.generation, .rank = setting.rank} {
    for (const int round : Rounds(size())) {
      const int peer = setting.rank ^ round;
      if (peer < size()) partners_[peer].peer = {peer, setting.addresses[peer], /*dial=*/true};
    }
  }

  absl::StatusOr<Findings> Run() {
    MUSTER_RETURN_IF_ERROR(Connect());
    for (const int round : Rounds(size())) {
      MUSTER_RETURN_IF_ERROR(setting_.barrier(absl::StrCat("round ", round)));
      const auto partner = partners_.find(setting_.rank ^ round);
      if (partner != partners_.end()) Measure(partner->second);
    }
    return std::move(findings_);
  }

 private:
  struct Partner {
    Rendezvous::Peer peer;
    std::optional<Dialer> dialer;
    Connection dialled;
    Connection accepted;
  };

  int size() const { return static_cast<int>(setting_.addresses.size()); }

  // It answers calls until every rank has made its own.
  absl::Status Connect() {
    MUSTER_ASSIGN_OR_RETURN(
        const std::unique_ptr<AcceptorHandle> handle,
        AcceptorHandle::Create(listener_.shared_acceptor(),
                               {.token = setting_.token, .peers = partners_.size()}));
    for (auto& [rank, partner] : partners_)
      Note(partner, partner.dialer.emplace(rendezvous_, partner.peer, /*advise=*/false).Start());
    const absl::Time deadline = MonotonicNow() + setting_.timeout;
    std::future<absl::Status> all_done;
    while (!all_done.valid() ||
           all_done.wait_for(std::chrono::seconds(0)) != std::future_status::ready) {
      const bool dialling = Advance(*handle, deadline);
      MUSTER_ASSIGN_OR_RETURN(std::vector<Caller> callers, handle->Serve([&](const Hello& hello) {
        return hello.generation == setting_.generation;
      }));
      for (Caller& caller : callers) Admit(std::move(caller));
      if (!dialling && !all_done.valid())
        all_done = std::async(std::launch::async, setting_.barrier, "dialled");
    }
    return all_done.get();
  }

  // Returns whether any dial is still under way.
  bool Advance(const AcceptorHandle& handle, absl::Time deadline) {
    constexpr absl::Duration kLookInterval = absl::Milliseconds(20);
    std::vector<pollfd> fds;
    fds.reserve(partners_.size());
    for (const auto& [rank, partner] : partners_)
      fds.push_back(partner.dialer ? partner.dialer->Watch() : pollfd{.fd = -1});
    handle.Watch(fds);
    WaitReadyUninterruptibly(fds, MonotonicNow() + kLookInterval);
    bool dialling = false;
    for (auto fd = fds.begin(); auto& [rank, partner] : partners_) {
      if ((fd++)->revents != 0) {
        absl::StatusOr<Connection> dialled = partner.dialer->Advance();
        Note(partner, dialled.status());
        if (dialled.ok()) partner.dialled = *std::move(dialled);
        if (partner.dialled.valid()) partner.dialer.reset();
      } else if (partner.dialer && MonotonicNow() >= deadline) {
        Note(partner,
             absl::DeadlineExceededError(absl::StrFormat(
                 "rank %d cannot connect to rank %d at %s: no answer within %s", setting_.rank,
                 rank, partner.peer.address, HumanDuration(setting_.timeout))));
      }
      dialling |= partner.dialer.has_value();
    }
    return dialling;
  }

  void Admit(Caller caller) {
    const auto partner = partners_.find(caller.hello.from);
    Answer answer = {.rank = setting_.rank};
    if (partner == partners_.end()) answer.verdict = HandshakeVerdict::kUnexpected;
    if (caller.hello.to != setting_.rank) answer.verdict = HandshakeVerdict::kWrongRank;
    const bool sent = caller.Reply(answer, rendezvous_.encryption);
    if (sent && answer.verdict == HandshakeVerdict::kAccepted)
      partner->second.accepted = std::move(caller.connection);
  }

  void Note(Partner& partner, const absl::Status& error) {
    if (error.ok()) return;
    partner.dialer.reset();
    const int peer = partner.peer.rank;
    const std::string host = Quoted(setting_.hosts[peer]);
    const std::string mapping = absl::StrFormat(
        "rank %d is behind NAT or a port mapping, give it MUSTER_LISTEN_PORT, and "
        "MUSTER_ADVERTISED_HOST and MUSTER_ADVERTISED_PORT for where others reach that",
        peer);
    const std::string firewall = absl::StrFormat(
        "a firewall is in the way, let TCP from %s through to %s; MUSTER_LISTEN_PORT fixes the "
        "port",
        Quoted(setting_.hosts[setting_.rank]), host);
    std::string remedy = absl::StrCat("if ", mapping, ". If ", firewall);
    if (absl::IsDeadlineExceeded(error)) remedy = absl::StrCat("if ", firewall, ". If ", mapping);
    if (absl::IsPermissionDenied(error)) remedy = kSameTokenAdvice;
    findings_.Add({Level::kProblem, "link", std::string(error.message()), remedy});
  }

  void Measure(Partner& partner) {
    const int peer = partner.peer.rank;
    const bool lower = setting_.rank < peer;
    // Both ends take the connection that the lower rank dialled, if there is one.
    Connection& first = lower ? partner.dialled : partner.accepted;
    Connection& second = lower ? partner.accepted : partner.dialled;
    if (!first.valid() && !second.valid()) return;
    Wire wire(first.valid() ? first : second, setting_.timeout);
    if (!lower && !wire.Echo().ok()) return;
    absl::StatusOr<Measurement> measured = wire.Measure();
    if (!measured.ok()) {
      findings_.Add(
          {Level::kProblem, "link",
           absl::StrFormat("rank %d connects to rank %d at %s, but cannot send it data: %s",
                           setting_.rank, peer, partner.peer.address, measured.status().message()),
           "large packets may be dropped: give both hosts an MTU that the path carries, and let "
           "ICMP through"});
      return;
    }
    measured->from = setting_.rank;
    measured->to = peer;
    measured->same_host = setting_.hosts[peer] == setting_.hosts[setting_.rank];
    findings_.links.push_back(*measured);
    if (lower) wire.Echo().IgnoreError();  // The sender reports that.
  }

  Listener& listener_;
  const ProbeOptions& setting_;
  const Rendezvous rendezvous_;
  std::map<int, Partner> partners_;
  Findings findings_;
};

}  // namespace

absl::StatusOr<Findings> ProbeLinks(Listener& listener, const ProbeOptions& setting) {
  return LinkProbe(listener, setting).Run();
}

}  // namespace muster::doctor
