#include "worker/replica/feeds.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <thread>
#include <utility>

#include <absl/strings/str_format.h>

#include "base/log.h"
#include "base/memory.h"
#include "base/status.h"
#include "base/text.h"
#include "base/time.h"
#include "worker/replica/learner.h"

namespace muster {
namespace {

// The learner is waiting for the call, unless it has asked anew.
constexpr absl::Duration kTimeToDial = absl::Seconds(20);

std::int64_t MemoryFor(std::uint64_t state_bytes) {
  constexpr std::uint64_t kLeast = std::uint64_t{32} << 20U;
  return static_cast<std::int64_t>(
      std::max(kLeast, std::min(state_bytes / 16, AvailableMemory() / 4)));
}

}  // namespace

struct Feeds::Running {
  Running(const Feed& feed, std::uint64_t state_bytes, std::shared_ptr<MemoryBudget> budget)
      : log(feed.stripe, feed.stripes, MostBacklog(state_bytes) / feed.stripes, std::move(budget)) {
  }
  Running(const Running&) = delete;
  Running& operator=(const Running&) = delete;
  ~Running() {
    log.End(absl::CancelledError("it has left the job"));
    if (cancellation) cancellation->Cancel(absl::CancelledError("this rank has left the job"));
  }

  absl::Status Run(Listener& listener, Rendezvous rendezvous, absl::Duration timeout,
                   std::shared_ptr<Snapshot> snapshot) {
    const TransferOptions options = {timeout, cancellation.get()};
    rendezvous.cancellation = cancellation.get();
    rendezvous.purpose = Purpose::kStepLog;
    MUSTER_ASSIGN_OR_RETURN(const auto for_log, ConnectForTransfer(listener, rendezvous));
    rendezvous.purpose = Purpose::kHealing;
    MUSTER_ASSIGN_OR_RETURN(const auto for_state, ConnectForTransfer(listener, rendezvous));
    const std::jthread server([&, state = std::move(snapshot)]() mutable {
      log.End(ServeState(*state, for_state, options));
      state.reset();
    });
    log.Send(for_log[0], options);
    cancellation->Cancel(absl::CancelledError("the learner has stopped following"));
    return absl::OkStatus();
  }

  step_log::Writer log;
  std::shared_ptr<Cancellation> cancellation;
  std::atomic<bool> ended = false;
  std::jthread thread;
};

Feeds::Feeds() = default;
Feeds::~Feeds() = default;

void Feeds::Start(const std::vector<Feed>& feeds, const StateImage& state, absl::Duration within,
                  int rank, int shard, Listener& listener, const QuorumLinks::Options& options) {
  Detach();
  ForgetEnded();
  if (running_.empty()) budget_ = std::make_shared<MemoryBudget>(MemoryFor(state.bytes()));
  const auto snapshot = std::make_shared<Snapshot>(state, budget_);
  snapshot_ = snapshot;
  for (const Feed& feed : feeds) snapshot->Expect(feed.stripe, feed.stripes);
  snapshot->CopyThoseThatChangeInStep();
  snapshot->CopyAhead(within);
  for (const Feed& feed : feeds) {
    absl::StatusOr<std::shared_ptr<Cancellation>> cancellation = Cancellation::Create();
    if (!cancellation.ok() || shard >= std::ssize(feed.addresses)) continue;
    Running& running = running_.emplace_back(feed, state.bytes(), budget_);
    running.cancellation = *std::move(cancellation);
    Rendezvous rendezvous = {
        .token = options.token,
        .generation = feed.ticket,
        .rank = rank,
        .peers = {{Raw(feed.learner) + shard, options.peers->ToDial(feed.addresses[shard]), true}},
        .timeout = std::min(options.timeout, kTimeToDial)};
    running.thread = std::jthread([&running, &listener, rendezvous = std::move(rendezvous),
                                   timeout = options.timeout, state = snapshot]() mutable {
      pthread_setname_np(pthread_self(), "muster-feed");
      const absl::Status error = running.Run(listener, rendezvous, timeout, std::move(state));
      if (!error.ok()) LogDebug(absl::StrFormat("a feed has not begun: %s", error.message()));
      running.log.End(error);
      running.ended = true;
    });
  }
}

void Feeds::Detach() {
  const auto snapshot = std::exchange(snapshot_, {}).lock();
  if (!snapshot) return;
  const absl::Time began = MonotonicNow();
  snapshot->Detach();
  LogDebug(absl::StrFormat("%s of the state are copied for learners, which held the step up for %s",
                           HumanBytes(snapshot->copied_bytes()),
                           HumanDuration(MonotonicNow() - began)));
}

void Feeds::Add(const step_log::Entry& entry, std::span<const std::byte> result) {
  for (Running& running : running_) running.log.Add(entry, result);
}

void Feeds::ForgetEnded() {
  running_.remove_if([](const Running& running) { return running.ended.load(); });
}

void Feeds::EndAll(const absl::Status& why) {
  for (Running& running : running_) running.log.End(why);
  if (const auto snapshot = std::exchange(snapshot_, {}).lock()) snapshot->Abandon(why);
}

}  // namespace muster
