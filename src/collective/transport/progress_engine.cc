#include "collective/transport/progress_engine.h"

#include <sched.h>

#include <algorithm>
#include <optional>
#include <utility>

#include <absl/cleanup/cleanup.h>

#include "base/interrupt.h"
#include "base/status.h"
#include "collective/diagnosis/stall_diagnoser.h"

namespace muster {
namespace {

bool IsFault(Io io) { return io == Io::kClosed || io == Io::kMismatch; }

}  // namespace

Mesh::Mesh(std::shared_ptr<const Settings> settings, std::shared_ptr<Cancellation> abort,
           std::vector<Connection> connections)
    : roster_(std::move(settings), std::move(abort), std::move(connections)),
      scene_{.name = roster_.settings().NameOf(roster_.settings().rank)} {
  set_timeout(roster_.settings().timeout);
  in_call_.reserve(roster_.peers().size());
}

Mesh::~Mesh() {
  Check().IgnoreError();
  SayFarewell(nullptr);
}

absl::Status Mesh::Check() {
  if (!failure_.ok()) return failure_;
  const Cancellation* cancelled = roster_.Cancelled();
  return cancelled != nullptr ? GiveUp(cancelled->reason()) : absl::OkStatus();
}

absl::Status Mesh::BeginSend(int to, ConstArray array) {
  Peer& peer = Use(to);
  scene_.call = scene_.send = {.number = peer.sends++,
                               .operation = Operation::kSend,
                               .type = array.type,
                               .detail = static_cast<std::uint32_t>(peer.name),
                               .count = array.count};
  recorder_.Begin({scene_.call, 0}, Algorithm::kDirect);
  if (peer.ended()) return Fail(Departure(scene_, peer, roster_.peers()));
  Relabel(scene_.call);
  Send(to, {static_cast<const std::byte*>(array.data), array.bytes()});
  return absl::OkStatus();
}

void Mesh::BeginReceive(int from, Array array) {
  Peer& peer = Use(from);
  Call send = {.number = peer.receives++,
               .operation = Operation::kSend,
               .type = array.type,
               .detail = static_cast<std::uint32_t>(scene_.name),
               .count = array.count};
  scene_.call = send;
  scene_.call.operation = Operation::kReceive;
  scene_.call.detail = static_cast<std::uint32_t>(peer.name);
  recorder_.Begin({scene_.call, 0}, Algorithm::kDirect);
  Relabel(send);
  Receive(from, {static_cast<std::byte*>(array.data), array.bytes()});
}

void Mesh::Queue(int to, std::span<const std::byte> payload, bool cut) {
  Peer& peer = Use(to);
  // Most frames go at once. Await() repeats one that does not, and so finds a closed link too.
  Link* link = peer.link.get();
  const bool sent = link != nullptr && peer.lane.unsent() == 0 &&
                    (!cut || payload.size() <= link->stride()) &&
                    link->Send(label_, payload) == Io::kDone;
  if (!sent) peer.lane.Post(label_, payload, cut);
}

absl::Status Mesh::Await(std::size_t unsent) {
  backoff_.Reset();
  while (true) {
    if (const Cancellation* cancelled = roster_.Cancelled()) return GiveUp(cancelled->reason());
    Pass pass = Pump(unsent);
    if (!pass.moved && !pass.complete && !Pause(unsent)) {
      MUSTER_RETURN_IF_ERROR(Sleep(unsent, pass));
    }
    if (pass.fault == Io::kMismatch) return Fail(WrongFrame(scene_, *pass.faulty));
    if (pass.fault == Io::kClosed) {
      return Fail(Inquest(roster_, scene_, timeout()).OnDeparture(*pass.faulty));
    }
    if (pass.complete) return absl::OkStatus();
    if (pass.moved) backoff_.Reset();
  }
}

void Mesh::Release() {
  for (Peer* peer : in_call_) {
    if (peer->lane.TakeLoan()) peer->link->Release();
  }
}

absl::Status Mesh::Finish() {
  if (std::ranges::any_of(in_call_, [](const Peer* peer) { return peer->lane.busy(); })) {
    MUSTER_RETURN_IF_ERROR(Await());
  }
  for (Peer* peer : in_call_) {
    peer->in_call = false;
    peer->lane.Clear();
  }
  in_call_.clear();
  next_call_.store(scene_.collectives, std::memory_order_relaxed);
  recorder_.Complete();
  return absl::OkStatus();
}

// A fault counts as movement, so that nobody waits after one.
Mesh::Pass Mesh::Pump(std::size_t unsent) {
  Pass pass;
  for (Peer* peer : in_call_) {
    Lane& lane = peer->lane;
    if (peer->link != nullptr) {
      const Io out = lane.PumpOut(*peer->link);
      const Io in = IsFault(out) ? out : lane.PumpIn(*peer->link);
      if (IsFault(in)) return {.moved = true, .complete = false, .fault = in, .faulty = peer};
      pass.moved |= out != Io::kBlocked || in != Io::kBlocked;
    }
    if (lane.busy(unsent)) pass.complete = false;
  }
  return pass;
}

bool Mesh::Pause(std::size_t unsent) {
  if (!backoff_.core_is_shared()) return backoff_.Pause(/*awaits_other_cores=*/false);
  const int processor = sched_getcpu();
  bool all_apart = true;
  for (Peer* peer : in_call_) {
    const bool apart = peer->link != nullptr && peer->link->RunsApartFrom(processor);
    if (peer->lane.busy(unsent)) all_apart &= apart;
  }
  return backoff_.Pause(all_apart);
}

// Returns once a pass has moved something, and leaves that pass in `pass`.
absl::Status Mesh::Sleep(std::size_t unsent, Pass& pass) {
  Inquest inquest(roster_, scene_, timeout());
  while (!pass.moved) {
    if (std::optional<Failure> failure = inquest.Review()) return Fail(*failure);
    for (Peer* peer : in_call_) {
      if (peer->link == nullptr) continue;
      peer->link->Watch(peer->lane.unsent() != 0, peer->lane.expecting(), roster_.watched());
    }
    pass = Pump(unsent);
    // Polled even after a move, or wake-ups that were not needed would pile up unread.
    MUSTER_RETURN_IF_ERROR(Doze(pass.moved ? absl::InfinitePast() : inquest.next_review()));
    for (Peer* peer : in_call_) {
      if (peer->link != nullptr) peer->link->StopWatching();
    }
    if (!pass.moved) pass = Pump(unsent);
  }
  return absl::OkStatus();
}

absl::Status Mesh::Doze(absl::Time deadline) {
  roster_.Poll(WakeBy(deadline), scene_);
  if (const absl::Status interrupt = CheckInterrupt(); !interrupt.ok()) return GiveUp(interrupt);
  return Check();
}

absl::Status Mesh::AwaitLinks(LinkOpener& opener) {
  roster_.set_guest(&opener);
  const absl::Cleanup dismiss = [this] { roster_.set_guest(nullptr); };
  Inquest inquest(roster_, scene_, timeout());
  while (opener.busy() || !opener.error().ok()) {
    if (std::optional<Failure> failure = inquest.Review()) return Fail(*failure);
    MUSTER_RETURN_IF_ERROR(Doze(inquest.next_review()));
  }
  return absl::OkStatus();
}

absl::Status Mesh::GiveUp(const absl::Status& reason) {
  return Fail(LocalFailure(scene_.name, reason));
}

absl::Status Mesh::Reject(int from, absl::string_view what) {
  const Settings& settings = roster_.settings();
  Peer culprit;
  culprit.name = settings.NameOf(from);
  culprit.address = settings.addresses[from];
  return Fail(BrokenProtocol(scene_, culprit, what));
}

void Mesh::Abort(absl::Status reason) {
  roster_.abort().Cancel(std::move(reason));
  const Failure failure = LocalFailure(scene_.name, roster_.abort().reason());
  SayFarewell(&failure);
}

absl::Status Mesh::Fail(const Failure& failure) {
  // Peers answer an abort by leaving, and that must not pass for the cause.
  const Cancellation& abort = roster_.abort();
  failure_.Update(abort.cancelled() ? abort.reason() : failure.error);
  recorder_.Fail();
  SayFarewell(&failure);
  return failure_;
}

void Mesh::SayFarewell(const Failure* failure) {
  const std::uint64_t next_call = next_call_.load(std::memory_order_relaxed);
  roster_.SayFarewell(failure != nullptr ? failure->AsFarewell(next_call) : Farewell{next_call});
}

}  // namespace muster
