#include "rpc/client/first_shard_lookup.h"

#include <variant>

#include <absl/strings/str_cat.h>

#include "base/interrupt.h"
#include "base/status.h"
#include "base/time.h"
#include "rpc/codec/methods.h"
#include "rpc/codec/quorum_codec.h"

namespace muster {

FirstShardLookup::FirstShardLookup(const std::vector<HostPort>& coordinators,
                                   const Credential& credential, LookupRequest lookup)
    : lookup_(lookup), link_(coordinators, {kParticipateMethod, credential}, *this) {
  link_.Start();
}

FirstShardLookup::~FirstShardLookup() { link_.Stop(); }

absl::StatusOr<FirstShardLookup::Result> FirstShardLookup::Next(absl::Time deadline) {
  std::unique_lock lock(mutex_);
  while (!fresh_ && refusal_.ok()) {
    if (MonotonicNow() >= deadline) {
      return absl::DeadlineExceededError(
          outage_.ok() ? "the coordinator has not heard from it"
                       : absl::StrCat("the coordinator is out of reach: ", outage_.message()));
    }
    MUSTER_RETURN_IF_ERROR(WaitInterruptibly(changed_, lock, deadline));
  }
  MUSTER_RETURN_IF_ERROR(refusal_);
  fresh_ = false;
  MUSTER_ASSIGN_OR_RETURN(outdated_, Cancellation::Create());
  return Result{*first_shard_, *coordinator_, outdated_};
}

void FirstShardLookup::OnConnected(const SocketAddress& coordinator) {
  {
    const std::lock_guard lock(mutex_);
    coordinator_ = coordinator;
    outage_ = absl::OkStatus();
  }
  link_.Send(Serialize(lookup_));
}

absl::StatusOr<bool> FirstShardLookup::OnBytes(const std::string& bytes) {
  MUSTER_ASSIGN_OR_RETURN(const CoordinatorMessage message, ParseCoordinatorMessage(bytes));
  const std::lock_guard lock(mutex_);
  if (const auto* first_shard = std::get_if<LookupResponse>(&message)) {
    if (first_shard_ && first_shard_->incarnation == first_shard->incarnation) return false;
    first_shard_ = *first_shard;
    fresh_ = true;
    Announce();
  } else if (const auto* refusal = std::get_if<Refusal>(&message)) {
    (absl::IsUnavailable(refusal->error) ? outage_ : refusal_) = refusal->error;
    if (!refusal_.ok()) Announce();
  }
  return false;
}

bool FirstShardLookup::OnDisconnected(const absl::Status& why) {
  const std::lock_guard lock(mutex_);
  outage_.Update(why);
  if (IsRefusal(why) || absl::IsUnimplemented(why)) {
    refusal_.Update(why);
    Announce();
  }
  return refusal_.ok();
}

void FirstShardLookup::Announce() {
  if (outdated_)
    outdated_->Cancel(absl::CancelledError("the coordinator has news of the replica's first rank"));
  changed_.notify_all();
}

}  // namespace muster
