// How the ranks of one host find each other's shared arrays.

#include <algorithm>
#include <atomic>
#include <optional>
#include <utility>

#include "base/status.h"
#include "base/wait.h"
#include "collective/diagnosis/stall_diagnoser.h"
#include "collective/transport/progress_engine.h"

namespace muster {

// A rank that cannot pass its heap on acts as if its array were ordinary.
bool ProgressEngine::CanOffer() {
  return std::ranges::all_of(peer_table_.peers(), [](Peer* peer) {
    peer->has_own_heap = peer->has_own_heap || peer->control->SendHeap(HeapFile());
    return peer->has_own_heap;
  });
}

absl::StatusOr<bool> ProgressEngine::ExchangeOffers(HeapPlace own, std::size_t bytes) {
  if (!CanOffer()) {
    DeclineOffers();
    return false;
  }
  for (Peer* peer : peer_table_.peers()) {
    peer->link->Offer(label_, own);
    Expect(peer->position, 0);  // So that a stall is blamed on those that have not offered.
  }
  awaits_offers_ = true;
  const absl::Status awaited = Await();
  awaits_offers_ = false;
  bool all_offered = true;
  for (Peer* peer : in_call_) {
    all_offered &= !peer->queue.expecting();
    peer->queue.StopExpecting();
  }
  MUSTER_RETURN_IF_ERROR(awaited);
  if (!all_offered) return false;
  for (Peer* peer : in_call_) MUSTER_RETURN_IF_ERROR(MapOffer(*peer, bytes));
  recorder_.Amend(Algorithm::kShared);
  return true;
}

void ProgressEngine::DeclineOffers() {
  for (Peer* peer : peer_table_.peers()) peer->link->Decline(label_);
}

// Every rank hears of a refusal at first hand, so all come to the same end.
ProgressEngine::Pass ProgressEngine::LookForOffers() {
  Pass pass;
  for (Peer* peer : in_call_) {
    if (!peer->queue.expecting()) continue;
    if (peer->link->PeerDeclines(label_)) return {.moved = true};
    if (peer->link->PeersOffer(label_)) {
      peer->queue.StopExpecting();
      pass.moved = true;
    } else if (peer->ended()) {
      return {.moved = true, .complete = false, .fault = Io::kClosed, .faulty = peer};
    } else {
      pass.complete = false;
    }
  }
  return pass;
}

absl::Status ProgressEngine::MapOffer(Peer& peer, std::size_t bytes) {
  const std::optional<HeapPlace> place = peer.link->PeersOffer(label_);
  if (!place) return Fail(StallDiagnoser(peer_table_, context_, timeout()).OnDeparture(peer));
  // The file was sent before the offer, so it is in the socket if it has not been read.
  while (!peer.heap.has_file()) {
    if (std::optional<UniqueFd> file = peer.control->TakeHeap()) {
      if (!file->valid()) {
        return GiveUp(ErrnoError("cannot receive a peer's shared arrays (see ulimit -n)", EMFILE));
      }
      peer.heap.set_file(*std::move(file));
    } else if (!peer.ended() && IsReady(peer.control->Watch())) {
      MUSTER_RETURN_IF_ERROR(PollUntil(absl::InfinitePast()));
    } else {
      return Reject(peer.position, "offered a shared array without its memory");
    }
  }
  const absl::StatusOr<std::byte*> elements = peer.heap.Map(place->offset, bytes);
  if (absl::IsDataLoss(elements.status()) ||
      (elements.ok() && place->offset % SizeOf(context_.call.type) != 0)) {
    return Reject(peer.position, "offered a shared array that is not in its memory");
  }
  if (!elements.ok()) return GiveUp(elements.status());
  peer.offered = {*elements, place->whole};
  return absl::OkStatus();
}

absl::Status ProgressEngine::CheckOffers() {
  // As in a sequence lock, the elements must have been read before the offers are.
#ifndef __SANITIZE_THREAD__  // It has no fences.
  std::atomic_thread_fence(std::memory_order_acquire);
#endif
  for (const Peer* peer : in_call_) {
    if (peer->link->PeersOffer(label_)) continue;
    return Fail(StallDiagnoser(peer_table_, context_, timeout()).OnDeparture(*peer));
  }
  return peer_table_.Cancelled() != nullptr ? Check() : absl::OkStatus();
}

void ProgressEngine::WithdrawOffers() {
  for (Peer* peer : peer_table_.peers()) {
    if (peer->link != nullptr) peer->link->WithdrawOffer();
  }
}

}  // namespace muster
