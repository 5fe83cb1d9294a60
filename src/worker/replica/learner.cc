#include "worker/replica/learner.h"

#include <pthread.h>

#include <utility>

#include "base/array_bytes.h"
#include "base/memory.h"
#include "base/status.h"
#include "worker/replica/quorum_links.h"

namespace muster {

absl::StatusOr<std::unique_ptr<Learner>> Learner::Meet(Listener& listener, Rendezvous rendezvous,
                                                       std::shared_ptr<Cancellation> cancellation) {
  rendezvous.cancellation = cancellation.get();
  rendezvous.purpose = Purpose::kStepLog;
  MUSTER_ASSIGN_OR_RETURN(auto log_sources, ConnectForTransfer(listener, rendezvous));
  std::unique_ptr<Learner> learner(new Learner(std::move(log_sources), std::move(cancellation)));
  rendezvous.purpose = Purpose::kHealing;
  MUSTER_ASSIGN_OR_RETURN(learner->state_sources_, ConnectForTransfer(listener, rendezvous));
  learner->receiver_ = std::jthread([self = learner.get(), timeout = rendezvous.timeout] {
    pthread_setname_np(pthread_self(), "muster-follow");
    self->log_.Receive({timeout, self->cancellation_.get()});
  });
  MUSTER_ASSIGN_OR_RETURN(const auto first,
                          learner->log_.AwaitFirstAttempt(absl::InfiniteFuture()));
  learner->first_ = *first;
  return learner;
}

Learner::Learner(std::vector<TransferPeer> log_sources, std::shared_ptr<Cancellation> cancellation)
    : cancellation_(std::move(cancellation)),
      log_(std::move(log_sources), std::make_shared<MemoryBudget>(std::max<std::int64_t>(
                                       static_cast<std::int64_t>(AvailableMemory() / 4),
                                       2 * kMaxFeeds * SpillBuffer::kChunkBytes))) {}

Learner::~Learner() { cancellation_->Cancel(absl::CancelledError("it has stopped following")); }

absl::StatusOr<step_log::Attempt> Learner::AwaitAttempt() {
  MUSTER_ASSIGN_OR_RETURN(const auto step, log_.AwaitStep(absl::InfiniteFuture()));
  if (warms_up_ && step->attempt != first_) return absl::AbortedError("that attempt has failed");
  return step->attempt;
}

absl::Status Learner::Allreduce(Array array, const ReduceOptions& options) {
  MUSTER_RETURN_IF_ERROR(AwaitAttempt().status());
  return log_.Take(CallOf(array, options), BytesOf(array));
}

absl::StatusOr<GatheredBytes> Learner::AllgatherBytes() {
  MUSTER_ASSIGN_OR_RETURN(const step_log::Attempt attempt, AwaitAttempt());
  MUSTER_ASSIGN_OR_RETURN(const std::vector<std::byte> bytes, log_.Take(kGatherCall));
  return Separate(bytes, attempt.members);
}

}  // namespace muster
