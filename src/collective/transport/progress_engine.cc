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

bool IsFault(Io io) { return io == Io::kClosed || io == Io::kDamaged || io == Io::kMismatch; }

}  // namespace

ProgressEngine::ProgressEngine(std::shared_ptr<const Settings> settings,
                               std::shared_ptr<Cancellation> abort, std::vector<Channels> opened)
    : peer_table_(std::move(settings), std::move(abort), std::move(opened)),
      context_{.name = peer_table_.settings().NameOf(peer_table_.settings().rank)} {
  set_timeout(peer_table_.settings().timeout);
  in_call_.reserve(peer_table_.peers().size());
}

ProgressEngine::~ProgressEngine() {
  Check().IgnoreError();
  SendCloseReasons({});
}

absl::Status ProgressEngine::Check() {
  if (!failure_.ok()) return failure_;
  const Cancellation* cancelled = peer_table_.Cancelled();
  return cancelled != nullptr ? GiveUp(cancelled->reason()) : absl::OkStatus();
}

absl::Status ProgressEngine::CheckPeers() {
  MUSTER_RETURN_IF_ERROR(Check());
  const Peer* const gone = peer_table_.FindHungUp();
  if (gone == nullptr) return absl::OkStatus();
  MUSTER_RETURN_IF_ERROR(Begin({.operation = Operation::kBarrier}, Algorithm::kDirect));
  return Fail(StallDiagnoser(peer_table_, context_, timeout()).OnDeparture(*gone));
}

absl::Status ProgressEngine::BeginSend(int to, ConstArray array) {
  Peer& peer = Use(to);
  context_.call = context_.send = {.number = peer.sends++,
                                   .operation = Operation::kSend,
                                   .type = array.type,
                                   .detail = static_cast<std::uint32_t>(peer.name),
                                   .count = array.count};
  recorder_.Begin({context_.call, 0}, Algorithm::kDirect);
  if (peer.ended()) return Fail(Departure(context_, peer, peer_table_.peers()));
  Relabel(context_.call);
  Send(to, {static_cast<const std::byte*>(array.data), array.bytes()});
  return absl::OkStatus();
}

void ProgressEngine::BeginReceive(int from, Array array) {
  Peer& peer = Use(from);
  Call send = {.number = peer.receives++,
               .operation = Operation::kSend,
               .type = array.type,
               .detail = static_cast<std::uint32_t>(context_.name),
               .count = array.count};
  context_.call = send;
  context_.call.operation = Operation::kReceive;
  context_.call.detail = static_cast<std::uint32_t>(peer.name);
  recorder_.Begin({context_.call, 0}, Algorithm::kDirect);
  Relabel(send);
  Receive(from, {static_cast<std::byte*>(array.data), array.bytes()});
}

void ProgressEngine::Queue(int to, std::span<const std::byte> payload, bool cut) {
  Peer& peer = Use(to);
  // Most frames go at once. Await() repeats one that does not, and so finds a closed link too.
  Link* link = peer.link.get();
  const bool sent = link != nullptr && peer.queue.unsent() == 0 &&
                    (!cut || payload.size() <= link->stride()) &&
                    link->Send(label_, payload) == Io::kDone;
  if (!sent) peer.queue.Post(label_, payload, cut);
}

absl::Status ProgressEngine::Await(std::size_t unsent) {
  spin_wait_.Reset();
  while (true) {
    if (const Cancellation* cancelled = peer_table_.Cancelled()) return GiveUp(cancelled->reason());
    Pass pass = Pump(unsent);
    if (!pass.moved && !pass.complete && !Pause(unsent)) {
      MUSTER_RETURN_IF_ERROR(Sleep(unsent, pass));
    }
    if (pass.fault == Io::kMismatch) return Fail(WrongFrame(context_, *pass.faulty));
    if (pass.fault == Io::kDamaged) return Fail(Damaged(context_, *pass.faulty));
    if (pass.fault == Io::kClosed) {
      return Fail(StallDiagnoser(peer_table_, context_, timeout()).OnDeparture(*pass.faulty));
    }
    if (pass.complete) return absl::OkStatus();
    if (pass.moved) spin_wait_.Reset();
  }
}

void ProgressEngine::Release() {
  for (Peer* peer : in_call_) {
    if (peer->queue.TakeLoan()) peer->link->Release();
  }
}

absl::Status ProgressEngine::Finish() {
  if (std::ranges::any_of(in_call_, [](const Peer* peer) { return peer->queue.busy(); })) {
    MUSTER_RETURN_IF_ERROR(Await());
  }
  for (Peer* peer : in_call_) {
    peer->in_call = false;
    peer->queue.Clear();
  }
  in_call_.clear();
  next_call_.store(context_.collectives, std::memory_order_relaxed);
  recorder_.Complete();
  return absl::OkStatus();
}

// A fault counts as movement, so that nobody waits after one.
ProgressEngine::Pass ProgressEngine::Pump(std::size_t unsent) {
  if (awaits_offers_) return LookForOffers();
  Pass pass;
  for (Peer* peer : in_call_) {
    PeerQueue& queue = peer->queue;
    if (peer->link != nullptr) {
      const Io out = queue.PumpOut(*peer->link);
      const Io in = IsFault(out) ? out : queue.PumpIn(*peer->link);
      if (IsFault(in)) return {.moved = true, .complete = false, .fault = in, .faulty = peer};
      pass.moved |= out != Io::kBlocked || in != Io::kBlocked;
    }
    if (queue.busy(unsent)) pass.complete = false;
  }
  return pass;
}

bool ProgressEngine::Pause(std::size_t unsent) {
  if (!spin_wait_.core_is_shared()) return spin_wait_.Pause(/*awaits_other_cores=*/false);
  const int processor = sched_getcpu();
  bool all_apart = true;
  for (Peer* peer : in_call_) {
    const bool apart = peer->link != nullptr && peer->link->RunsApartFrom(processor);
    if (peer->queue.busy(unsent)) all_apart &= apart;
  }
  return spin_wait_.Pause(all_apart);
}

// Returns once a pass has moved something, and leaves that pass in `pass`.
absl::Status ProgressEngine::Sleep(std::size_t unsent, Pass& pass) {
  StallDiagnoser diagnoser(peer_table_, context_, timeout());
  while (!pass.moved) {
    if (std::optional<Failure> failure = diagnoser.Review()) return Fail(*failure);
    for (Peer* peer : in_call_) {
      if (peer->link == nullptr) continue;
      peer->link->Watch(peer->queue.unsent() != 0, peer->queue.expecting(), peer_table_.watched());
    }
    pass = Pump(unsent);
    // Polled even after a move, or wake-ups that were not needed would pile up unread.
    MUSTER_RETURN_IF_ERROR(PollUntil(pass.moved ? absl::InfinitePast() : diagnoser.next_review()));
    for (Peer* peer : in_call_) {
      if (peer->link != nullptr) peer->link->StopWatching();
    }
    if (!pass.moved) pass = Pump(unsent);
  }
  return absl::OkStatus();
}

absl::Status ProgressEngine::PollUntil(absl::Time deadline) {
  peer_table_.Poll(WakeBy(deadline), context_);
  if (const absl::Status interrupt = CheckInterrupt(); !interrupt.ok()) return GiveUp(interrupt);
  return Check();
}

absl::Status ProgressEngine::AwaitLinks(LinkOpener& opener) {
  peer_table_.set_other_opener(&opener);
  const absl::Cleanup clear_opener = [this] { peer_table_.set_other_opener(nullptr); };
  StallDiagnoser diagnoser(peer_table_, context_, timeout());
  while (opener.busy() || !opener.error().ok()) {
    if (std::optional<Failure> failure = diagnoser.Review()) return Fail(*failure);
    MUSTER_RETURN_IF_ERROR(PollUntil(diagnoser.next_review()));
  }
  return absl::OkStatus();
}

absl::Status ProgressEngine::GiveUp(const absl::Status& reason) {
  return Fail(LocalFailure(context_.name, reason));
}

absl::Status ProgressEngine::Reject(int from, absl::string_view what) {
  const Settings& settings = peer_table_.settings();
  Peer culprit;
  culprit.name = settings.NameOf(from);
  culprit.address = settings.addresses[from];
  return Fail(BrokenProtocol(context_, culprit, what));
}

void ProgressEngine::Abort(absl::Status reason) {
  peer_table_.abort().Cancel(std::move(reason));
  SendCloseReasons(LocalFailure(context_.name, peer_table_.abort().reason()).for_peers);
}

absl::Status ProgressEngine::Fail(const Failure& failure) {
  // Peers answer an abort by leaving, and that must not pass for the cause.
  const Cancellation& abort = peer_table_.abort();
  failure_.Update(abort.cancelled() ? abort.reason() : failure.error);
  recorder_.Fail();
  SendCloseReasons(failure.for_peers);
  return failure_;
}

void ProgressEngine::SendCloseReasons(CloseReason close_reason) {
  close_reason.next_call = next_call_.load(std::memory_order_relaxed);
  peer_table_.SendCloseReasons(std::move(close_reason));
}

}  // namespace muster
