#include "coordinator/storage/etcd_client.h"

#include <algorithm>

#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/time/clock.h>

#include "base/time.h"

namespace muster::etcd {
namespace {

std::string Naming(std::int64_t lease) {
  LeaseId id;
  id.set_id(lease);
  return id.SerializeAsString();
}

// As opposed to an answer that every member would give. FailedPrecondition is how later releases
// of etcd say that a member is still a learner, and Unimplemented comes from what is not etcd.
bool MayPass(const absl::Status& error) {
  if (absl::IsFailedPrecondition(error) || absl::IsUnimplemented(error)) return true;
  return absl::IsUnavailable(error) || absl::IsDeadlineExceeded(error) || absl::IsUnknown(error) ||
         absl::IsCancelled(error) || absl::IsInternal(error) || absl::IsResourceExhausted(error);
}

std::string Explain(const absl::Status& error, const HostPort& member, bool secure) {
  std::string text = absl::StrCat("etcd at ", member.ToString(), ": ", error.message());
  if (absl::StrContains(text, "space exceeded")) {
    text +=
        "; compact and defragment it, disarm its alarm, and give it --auto-compaction-retention";
  } else if (secure && absl::IsUnavailable(error)) {
    text += "; if it is up, check --etcd-ca and --etcd-cert";
  }
  return text;
}

}  // namespace

Client::Client(const std::vector<HostPort>& members, const std::optional<ClientTls>& tls,
               absl::Duration attempt_timeout)
    : attempt_timeout_(attempt_timeout), secure_(tls.has_value()) {
  for (const HostPort& member : members) members_.emplace_back(member, tls);
}

template <typename Reply>
absl::StatusOr<Reply> Client::Call(const char* method, const std::string& request,
                                   absl::Time deadline) {
  constexpr absl::Duration kPause = absl::Milliseconds(50);
  std::string text;
  for (std::size_t tries = 1;; ++tries) {
    std::size_t turn = preferred_;
    UnaryClient& member = members_[turn % members_.size()];
    const absl::StatusOr<std::string> bytes =
        member.Call(method, request, std::min(attempt_timeout_, deadline - MonotonicNow()));
    if (Reply reply; bytes.ok() && reply.ParseFromString(*bytes)) return reply;
    const absl::Status error =
        bytes.ok() ? absl::UnavailableError("its answer is malformed") : bytes.status();
    // The last try has only what is left of the time, so its timeout would hide the cause.
    if (text.empty() || !absl::IsDeadlineExceeded(error)) {
      text = Explain(error, member.address(), secure_);
    }
    if (!MayPass(error)) return absl::FailedPreconditionError(text);
    member.Disconnect();
    preferred_.compare_exchange_strong(turn, turn + 1);
    if (MonotonicNow() + kPause >= deadline) return absl::UnavailableError(text);
    if (tries % members_.size() == 0) absl::SleepFor(kPause);
  }
}

absl::StatusOr<Found> Client::Read(const Range& range, absl::Time deadline) {
  return Call<Found>("/etcdserverpb.KV/Range", range.SerializeAsString(), deadline);
}

absl::StatusOr<Outcome> Client::Transact(const Transaction& transaction, absl::Time deadline) {
  return Call<Outcome>("/etcdserverpb.KV/Txn", transaction.SerializeAsString(), deadline);
}

absl::StatusOr<Lease> Client::Grant(absl::Duration length, absl::Time deadline) {
  LeaseWish wish;
  wish.set_seconds(absl::ToInt64Seconds(length));
  return Call<Lease>("/etcdserverpb.Lease/LeaseGrant", wish.SerializeAsString(), deadline);
}

// It is a stream, but one with a single message each way looks like a unary call.
absl::StatusOr<Lease> Client::Renew(std::int64_t lease, absl::Time deadline) {
  return Call<Lease>("/etcdserverpb.Lease/LeaseKeepAlive", Naming(lease), deadline);
}

void Client::Revoke(std::int64_t lease, absl::Time deadline) {
  // Otherwise it runs out.
  Call<Lease>("/etcdserverpb.Lease/LeaseRevoke", Naming(lease), deadline).IgnoreError();
}

Transaction IfCreatedAt(const std::string& key, std::int64_t revision) {
  Transaction transaction;
  Transaction::Condition& condition = *transaction.add_conditions();
  condition.set_target(1);
  condition.set_key(key);
  condition.set_create_revision(revision);
  return transaction;
}

Transaction IfStillHeld(const std::string& key, std::int64_t revision, std::int64_t lease) {
  Transaction transaction = IfCreatedAt(key, revision);
  Transaction::Condition& condition = *transaction.add_conditions();
  condition.set_target(4);
  condition.set_key(key);
  condition.set_lease(lease);
  return transaction;
}

}  // namespace muster::etcd
