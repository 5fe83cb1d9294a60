#include "coordinator/storage/election.h"

#include <algorithm>
#include <optional>
#include <utility>

#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "base/time.h"
#include "coordinator/storage/etcd_client.h"
#include "coordinator/storage/etcd_storage.h"

namespace muster {

absl::Status EtcdOptions::ParseUrls(absl::string_view urls) {
  for (absl::string_view url : absl::StrSplit(urls, ',', absl::SkipWhitespace())) {
    url = absl::StripSuffix(Trim(url), "/");
    const bool https = absl::StartsWithIgnoreCase(url, "https://");
    if (https || absl::StartsWithIgnoreCase(url, "http://")) url.remove_prefix(url.find("//") + 2);
    if (!members.empty() && https != secure) {
      return absl::InvalidArgumentError("give all of etcd's members https://, or none");
    }
    secure = https;
    MUSTER_ASSIGN_OR_RETURN(members.emplace_back(), HostPort::Parse(url));
  }
  return members.empty() ? absl::InvalidArgumentError("the value is empty") : absl::OkStatus();
}

absl::StatusOr<Election> Election::Create(const EtcdOptions& options, std::string address) {
  const absl::Duration lease = options.lease;
  if (lease < absl::Seconds(2) || lease > absl::Hours(1) ||
      lease % absl::Seconds(1) != absl::ZeroDuration()) {
    return absl::InvalidArgumentError(absl::StrCat("--lease is ", HumanDuration(lease),
                                                   "; etcd needs whole seconds, from 2s to 1h"));
  }
  std::optional<ClientTls> tls;
  if (options.secure) {
    MUSTER_ASSIGN_OR_RETURN(tls, ReadClientTls(options.tls));
  } else if (!options.tls.authority.path.empty() || !options.tls.certificate.path.empty()) {
    return absl::InvalidArgumentError("--etcd-ca and --etcd-cert need https:// in --etcd");
  }
  Election election;
  election.options_ = options;
  election.options_.prefix = std::string(absl::StripSuffix(options.prefix, "/"));
  election.address_ = std::move(address);
  election.client_ =
      std::make_shared<etcd::Client>(options.members, tls, std::min(lease / 4, absl::Seconds(2)));
  return election;
}

absl::StatusOr<std::optional<std::string>> Election::Owner() const {
  return ReadOwner(*client_, options_.prefix, MonotonicNow() + absl::Seconds(2));
}

absl::StatusOr<Election::Result> Election::Stand() const {
  etcd::Range leader_key;
  leader_key.set_key(LeaderKey(options_.prefix));
  MUSTER_ASSIGN_OR_RETURN(const etcd::Found holder,
                          client_->Read(leader_key, MonotonicNow() + absl::Seconds(2)));
  if (holder.pairs_size() > 0) return Result{.leader = holder.pairs(0).value()};

  const absl::Time asked = MonotonicNow();
  const absl::Time deadline = asked + std::min(options_.lease / 2, absl::Seconds(4));
  MUSTER_ASSIGN_OR_RETURN(const etcd::Lease lease, client_->Grant(options_.lease, deadline));
  etcd::Transaction claim = etcd::IfCreatedAt(leader_key.key(), 0);
  etcd::Put& put = *claim.add_then()->mutable_put();
  put.set_key(leader_key.key());
  put.set_value(address_);
  put.set_lease(lease.id());
  // The key itself tells who has won, also if the claim was sent twice.
  *claim.add_then()->mutable_read() = *claim.add_otherwise()->mutable_read() = leader_key;
  const absl::StatusOr<etcd::Outcome> outcome = client_->Transact(claim, deadline);
  etcd::Pair winner;
  for (int i = 0; outcome.ok() && i < outcome->results_size(); ++i) {
    for (const etcd::Pair& pair : outcome->results(i).found().pairs()) winner = pair;
  }
  if (winner.lease() == lease.id()) {
    // etcd grants no lease that is shorter than one and a half of its own election timeouts.
    const absl::Duration length = absl::Seconds(lease.seconds());
    if (length != options_.lease) {
      LogWarning(absl::StrCat("etcd has granted a lease of ", HumanDuration(length), ", not ",
                              HumanDuration(options_.lease),
                              ", and a failover takes that long; see its --election-timeout"));
    }
    return Result{MakeEtcdStorage(
        client_, {options_.prefix, winner.create_revision(), lease.id(), length, asked})};
  }
  client_->Revoke(lease.id(), MonotonicNow() + absl::Seconds(1));
  MUSTER_RETURN_IF_ERROR(outcome.status());
  return Result{.leader = winner.value()};
}

}  // namespace muster
