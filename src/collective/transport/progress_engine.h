#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "base/spin_wait.h"
#include "collective/diagnosis/failure.h"
#include "collective/diagnosis/flight_recorder.h"
#include "collective/settings.h"
#include "collective/transport/frame.h"
#include "collective/transport/link_opener.h"
#include "collective/transport/peer.h"
#include "collective/transport/peer_table.h"
#include "muster/cancellation.h"

namespace muster {

// Moves the frames of one call after another between this rank and its peers, and makes the first
// failure stick. Algorithms see only positions, payloads and Await().
//
// Every frame names its call. So an algorithm must let no rank finish before it has heard, at first
// or second hand, from every other: then no collective succeeds unless all ranks agree on it. Not
// thread-safe, except for Abort(), the timeout and the recorder.
class ProgressEngine {
 public:
  // How many messages to one peer may be posted and not yet sent.
  static constexpr std::size_t kMaxUnsent = PeerQueue::kMaxUnsent;

  ProgressEngine(std::shared_ptr<const Settings> settings, std::shared_ptr<Cancellation> abort,
                 std::vector<Channels> opened);
  ProgressEngine(const ProgressEngine&) = delete;
  ProgressEngine& operator=(const ProgressEngine&) = delete;
  ~ProgressEngine();

  PeerTable& peer_table() { return peer_table_; }
  const PeerTable& peer_table() const { return peer_table_; }
  const FlightRecorder& recorder() const { return recorder_; }
  const Call& call() const { return context_.call; }
  absl::Duration timeout() const { return absl::Nanoseconds(timeout_nanoseconds_.load()); }
  void set_timeout(absl::Duration timeout) {
    timeout_nanoseconds_ = absl::ToInt64Nanoseconds(timeout);
  }

  // After an error from any method, every later call fails with that error.
  absl::Status Check();
  absl::Status CheckPeers();  // Between calls. It also fails if a peer has left.

  // Numbers a collective, and labels what is posted or expected from now on.
  absl::Status Begin(const Call& call, Algorithm algorithm) {
    if (!failure_.ok() || peer_table_.Cancelled() != nullptr) return Check();
    Call numbered = call;
    numbered.number = context_.collectives++;
    Relabel(numbered);
    recorder_.Begin(label_, algorithm);
    context_.call = numbered;
    return absl::OkStatus();
  }
  void Relabel(const Call& call) { label_ = FrameHeader(call, 0); }

  // These begin a message, after Check(). A call may have one of each.
  absl::Status BeginSend(int to, ConstArray array);
  void BeginReceive(int from, Array array);

  // One frame, of up to the link's capacity. `payload` must stay as it is until it has been sent.
  void Post(int to, std::span<const std::byte> payload) { Queue(to, payload, false); }

  // What a peer posts, one for each Await(). With no destination, the payload is lent.
  void Expect(int from, std::size_t bytes) { Use(from).queue.Borrow(label_, bytes); }
  void Expect(int from, std::span<std::byte> payload) {
    Use(from).queue.Expect(label_, payload, false);
  }

  // The same two, for any length.
  void Send(int to, std::span<const std::byte> payload) { Queue(to, payload, true); }
  void Receive(int from, std::span<std::byte> payload) {
    Use(from).queue.Expect(label_, payload, true);
  }

  // Returns when all that is expected has come and no peer has more than `unsent` messages to go.
  absl::Status Await(std::size_t unsent = 0);

  const std::byte* payload(int from) const {
    return peer_table_.Find(from)->queue.incoming().payload;
  }
  void Release();  // Gives back every lent payload.

  // Among ranks that are all linked through shared memory.
  // Offers every other rank an array of this process's heap, and waits for theirs. False if any
  // declines: nothing has then been posted or taken, and the call can go on by frames.
  absl::StatusOr<bool> ExchangeOffers(HeapPlace own, std::size_t bytes);
  void DeclineOffers();  // In its place, for an ordinary array. It does not wait.
  const OfferedArray& offered(int by) const { return peer_table_.Find(by)->offered; }
  // Fails unless all that has been read from the peers' arrays so far was theirs.
  absl::Status CheckOffers();
  void WithdrawOffers();

  // Returns when another communicator's links are open, and fails like Await().
  absl::Status AwaitLinks(LinkOpener& opener);

  // Sends what is left, and counts the call as completed.
  absl::Status Finish();

  // These fail the engine: for a fault of this rank, and for a payload that makes no sense.
  absl::Status GiveUp(const absl::Status& reason);
  absl::Status Reject(int from, absl::string_view what);

  void Abort(absl::Status reason);

 private:
  // What one pass over the queues came to.
  struct Pass {
    bool moved = false;
    bool complete = true;
    Io fault = Io::kDone;  // Or kClosed or kMismatch, with `faulty`.
    const Peer* faulty = nullptr;
  };

  Peer& Use(int position) {
    Peer& peer = peer_table_.At(position);
    if (!peer.in_call) {
      peer.in_call = true;
      in_call_.push_back(&peer);
    }
    return peer;
  }

  void Queue(int to, std::span<const std::byte> payload, bool cut);
  Pass Pump(std::size_t unsent);
  bool CanOffer();
  Pass LookForOffers();
  absl::Status MapOffer(Peer& peer, std::size_t bytes);
  bool Pause(std::size_t unsent);
  absl::Status Sleep(std::size_t unsent, Pass& pass);
  absl::Status PollUntil(absl::Time deadline);
  absl::Status Fail(const Failure& failure);
  void SendCloseReasons(CloseReason close_reason);

  PeerTable peer_table_;
  CallContext context_;
  FrameHeader label_;
  std::vector<Peer*> in_call_;
  bool awaits_offers_ = false;
  SpinWait spin_wait_;
  std::atomic<std::int64_t> timeout_nanoseconds_ = 0;
  absl::Status failure_;
  std::atomic<std::uint64_t> next_call_ = 0;  // The first collective that is not completed.
  FlightRecorder recorder_;
};

}  // namespace muster
