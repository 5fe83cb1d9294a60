#include "worker/bootstrap/bootstrap.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_split.h>

#include "base/log.h"
#include "base/random.h"
#include "base/status.h"
#include "base/time.h"
#include "coordinator/server/coordinator_daemon.h"
#include "net/this_host.h"
#include "placement/port_agreement.h"
#include "rpc/client/probe.h"
#include "rpc/stream/client_stream.h"
#include "worker/bootstrap/coordinator_search.h"
#include "worker/bootstrap/retry_deadline.h"

namespace muster {
namespace {

constexpr const char* kAnotherPort =
    "give this job another port with MUSTER_COORDINATOR=:PORT (or HOST:PORT)";

// For a coordinator to say what it is. Only a listener that is something else takes this long.
constexpr absl::Duration kAnswerTimeout = absl::Seconds(5);

absl::Duration AnswerTimeout(const RetryDeadline& retry) {
  return std::clamp(retry.left(), absl::Milliseconds(100), kAnswerTimeout);
}

// Between two attempts: every wait for the coordinator to appear goes through here.
absl::Status KeepWaiting(RetryDeadline& retry, int rank, const std::string& awaited) {
  if (retry.ShouldReport()) {
    LogWarning(absl::StrFormat("rank %d is waiting for %s", rank, awaited));
  }
  if (retry.Pause()) return absl::OkStatus();
  MUSTER_RETURN_IF_ERROR(CheckInterrupt());
  return absl::DeadlineExceededError(absl::StrFormat("rank %d has waited %s for %s", rank,
                                                     HumanDuration(retry.timeout()), awaited));
}

struct JobBootstrap {
  std::mutex mutex;
  std::shared_ptr<const Bootstrap> bootstrap;
};

// Never destroyed: a process that exits on an error should not wait for the others.
JobBootstrap& TheJobBootstrap() {
  static auto* const slot = new JobBootstrap;
  return *slot;
}

}  // namespace

std::shared_ptr<const Bootstrap> CurrentJobBootstrap() {
  const std::lock_guard lock(TheJobBootstrap().mutex);
  return TheJobBootstrap().bootstrap;
}

void SetCurrentJobBootstrap(std::shared_ptr<const Bootstrap> bootstrap) {
  // The last one goes after the lock, as that may take long.
  const std::lock_guard lock(TheJobBootstrap().mutex);
  TheJobBootstrap().bootstrap.swap(bootstrap);
}

absl::StatusOr<std::shared_ptr<const Bootstrap>> Bootstrap::Open(const BootstrapOptions& options) {
  const Environment environment = Environment::OfProcess();
  MUSTER_ASSIGN_OR_RETURN(BootstrapConfig settings, ReadBootstrapConfig(options, environment));
  std::shared_ptr<Bootstrap> bootstrap(new Bootstrap(std::move(settings)));
  RetryDeadline retry(options.timeout);
  MUSTER_RETURN_IF_ERROR(bootstrap->Establish(environment, retry));
  if (options.user == BootstrapUser::kJob) MUSTER_RETURN_IF_ERROR(bootstrap->AwaitVacancy(retry));
  bootstrap->searched_for_ = absl::Floor(retry.waited(), absl::Seconds(1));
  return std::shared_ptr<const Bootstrap>(std::move(bootstrap));
}

Bootstrap::Bootstrap(BootstrapConfig settings) : settings_(std::move(settings)) {}

absl::Status Bootstrap::Establish(const Environment& environment, RetryDeadline& retry) {
  const bool provided = settings_.hosting == Hosting::kProvided;
  if (provided && settings_.addresses.empty()) {
    return absl::InvalidArgumentError(
        "the coordinator is to be provided, but has no address; set MUSTER_COORDINATOR=HOST:PORT");
  }
  if (settings_.elected()) {
    standalone_ = true;
    return absl::OkStatus();
  }
  if (settings_.alone()) return Host({.host = kLoopback});
  if (placement().port_to_be_agreed) return AgreeOnPort(environment);
  if (provided && settings_.addresses.size() == 1 && placement().job_id.empty()) {
    address_ = settings_.addresses.front();
    return absl::OkStatus();
  }
  return placement().hosts_coordinator ? HostOrJoin(retry) : Find(retry);
}

absl::Status Bootstrap::AgreeOnPort(const Environment& environment) {
  absl::Status hosting;
  std::string text = "failed";
  if (placement().hosts_coordinator) {
    settings_.placement.job_id = RandomToken();
    hosting = Host({.host = kLoopback});
    if (hosting.ok()) text = absl::StrCat(address_.ToString(), " ", placement().job_id);
  }
  // Even after a failure, since the others are waiting.
  const absl::StatusOr<std::string> shared =
      ShareFromHostingRank(placement(), environment, text, settings_.timeout);
  MUSTER_RETURN_IF_ERROR(hosting);
  MUSTER_RETURN_IF_ERROR(shared.status());
  const std::vector<std::string> words = absl::StrSplit(*shared, ' ');
  if (words.size() != 2) {
    return absl::FailedPreconditionError("rank 0 could not host the coordinator; see its error");
  }
  MUSTER_ASSIGN_OR_RETURN(address_, HostPort::Parse(words[0]));
  settings_.placement.job_id = words[1];
  standalone_ = false;
  return absl::OkStatus();
}

absl::Status Bootstrap::HostOrJoin(RetryDeadline& retry) {
  bool own = true;
  if (settings_.hosting == Hosting::kAuto && !settings_.bind) {
    MUSTER_ASSIGN_OR_RETURN(own, AwaitIsOwnHost(retry));
  }
  const auto choice = ChooseToHost(settings_.hosting, own, !placement().coordinator_host_given);
  if (choice == HostingChoice::kJoin) return Find(retry);
  if (choice == HostingChoice::kWrongNode) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "rank %d is to host the coordinator, but the address that %s gives, %s, is another "
        "host's; set MUSTER_COORDINATOR=HOST:PORT to the host of rank %d",
        placement().rank, placement().launcher, JoinAddresses(settings_.addresses, " or "),
        placement().rank));
  }

  // Even a loopback address may be only this rank's way to say "here".
  HostPort address = settings_.addresses.front();
  if (!placement().single_host || !IsLoopbackHost(address.host)) {
    address.host = placement().world_size == 1 ? kLoopback : "";
  }
  absl::Status hosting = Host(address);
  if (!absl::IsAlreadyExists(hosting)) return hosting;

  if (choice == HostingChoice::kHostUnlessProvided) {
    const absl::StatusOr<ProbeResult> owner = LookForCoordinator(Candidates(), kAnswerTimeout);
    // Find() also reports a coordinator of another release.
    if (owner.ok() ? owner->standalone : absl::IsFailedPrecondition(owner.status()))
      return Find(retry);
  }
  if (HostedCoordinator::AnyInThisProcess()) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "%s. A Replica of this process hosts one already; initialize the Job before creating the "
        "Replica, which then shares its coordinator",
        hosting.message()));
  }
  return absl::FailedPreconditionError(absl::StrFormat(
      "%s. Another job or program has that port; %s", hosting.message(), kAnotherPort));
}

absl::StatusOr<bool> Bootstrap::AwaitIsOwnHost(RetryDeadline& retry) const {
  const std::vector<HostPort>& addresses = settings_.addresses;
  if (addresses.size() > 1) {
    // Every node may have some of them, such as a container bridge's, so one proves little.
    return placement().single_host ? std::ranges::any_of(addresses, IsKnownToBeOwnHost)
                                   : std::ranges::all_of(addresses, IsKnownToBeOwnHost);
  }
  while (true) {
    absl::StatusOr<bool> own = IsOwnHost(addresses.front());
    if (own.ok()) return own;
    MUSTER_RETURN_IF_ERROR(
        KeepWaiting(retry, placement().rank,
                    absl::StrCat("the coordinator's name (", own.status().message(),
                                 "); MUSTER_COORDINATOR=HOST:PORT replaces it")));
  }
}

absl::Status Bootstrap::Host(const HostPort& address) {
  auto hosted = HostedCoordinator::Start(BindAddressFor(address, settings_.bind), credential().job,
                                         settings_);
  MUSTER_RETURN_IF_ERROR(WithContext(
      hosted.status(), absl::StrFormat("rank %d cannot host the coordinator", placement().rank)));
  hosted_ = *std::move(hosted);
  address_ = LocalAddressOf(hosted_->daemon());
  standalone_ = false;
  return absl::OkStatus();
}

absl::Status Bootstrap::Find(RetryDeadline& retry) {
  const std::vector<HostPort> candidates = Candidates();
  const bool awaits_rank =
      settings_.hosting != Hosting::kProvided && !placement().hosts_coordinator;
  const std::string awaited =
      absl::StrCat(awaits_rank ? "rank 0 to start " : "", "the coordinator at ",
                   JoinAddresses(settings_.addresses, " or "));
  const char* hint = placement().hosts_coordinator
                         ? "; if this rank should host it, set MUSTER_HOSTING=hosted"
                         : "";
  while (true) {
    const absl::StatusOr<ProbeResult> probed = LookForCoordinator(candidates, AnswerTimeout(retry));
    if (probed.ok()) {
      address_ = probed->address;
      standalone_ = probed->standalone;
      break;
    }
    if (IsRefusal(probed.status()))
      return WithContext(
          probed.status(),
          absl::StrFormat("rank %d cannot join the coordinator at %s", placement().rank,
                          JoinAddresses(settings_.addresses, " or ")));
    MUSTER_RETURN_IF_ERROR(
        KeepWaiting(retry, placement().rank,
                    absl::StrCat(awaited, " (", probed.status().message(), ")", hint)));
  }
  if (!*standalone_) return absl::OkStatus();
  if (settings_.hosting != Hosting::kHosted) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrFormat("rank %d expects rank 0 to host the coordinator at %s, but a standalone one "
                      "has that port; %s",
                      placement().rank, address_.ToString(), kAnotherPort));
}

// To register with a job that has started is to restart one of its ranks, which would fail it.
absl::Status Bootstrap::AwaitVacancy(RetryDeadline& retry) const {
  if (hosted_here() || standalone_.value_or(false) || settings_.launch != LaunchId{}) {
    return absl::OkStatus();
  }
  while (true) {
    const auto reading = FetchReport({address_}, settings_.token, AnswerTimeout(retry));
    if (!reading.ok() || reading->report.standalone) return absl::OkStatus();
    const store::Summary& job = reading->report.store;
    // A rank that has shut down is starting the next job, while the others end the last.
    const bool running = job.failure.ok() && job.connected > 0 &&
                         std::ranges::count(job.shut_down, ReplicaId{placement().rank}) == 0;
    if (!job.started || (running && settings_.hosted.recoverable)) return absl::OkStatus();
    if (running) {
      return absl::FailedPreconditionError(absl::StrFormat(
          "rank %d cannot join the coordinator at %s: its job has started already. If that is "
          "another job, %s. If this rank was restarted, the job must be recoverable",
          placement().rank, address_.ToString(), kAnotherPort));
    }
    const std::string awaited = absl::StrFormat(
        "rank 0 to start a new coordinator at %s, where the last job has %s", address_.ToString(),
        job.failure.ok() ? "ended" : absl::StrCat("failed (", job.failure.message(), ")"));
    MUSTER_RETURN_IF_ERROR(KeepWaiting(retry, placement().rank, awaited));
  }
}

std::vector<HostPort> Bootstrap::Candidates() const {
  std::vector<HostPort> candidates = settings_.addresses;
  const HostPort loopback = {kLoopback, candidates.front().port};
  const bool bound_everywhere = settings_.hosting != Hosting::kProvided &&
                                !placement().coordinator_host_given && !settings_.bind;
  if (candidates.size() == 1) {
    // This machine's own name may resolve to anything, or not at all.
    const std::string& host = candidates.front().host;
    if (IsLoopbackHost(host) || !IsOwnHostName(host)) return candidates;
    if (bound_everywhere) candidates.clear();
    candidates.push_back(loopback);
  } else if (std::ranges::all_of(candidates, IsKnownToBeOwnHost)) {
    // Any other choice would be advertised, and might be an address that every node has.
    if (bound_everywhere && !IsLoopbackHost(candidates.front().host)) candidates = {loopback};
  } else if (!placement().single_host) {
    std::erase_if(candidates, IsKnownToBeOwnHost);
  }
  return candidates;
}

// One user's jobs share a token. With no id, the size is all that may tell those of the user's own
// token apart.
Credential Bootstrap::credential() const {
  if (!placement().job_id.empty()) return {settings_.token, placement().job_id};
  if (settings_.token_given) return {settings_.token, settings_.job};
  return {settings_.token, absl::StrCat(placement().world_size)};
}

absl::Duration Bootstrap::Left(absl::Duration timeout) const {
  return std::max(timeout - searched_for_, std::min(timeout, absl::Seconds(1)));
}

bool Bootstrap::LivesInARank() const {
  if (standalone_) return !*standalone_;
  if (settings_.launch != LaunchId{}) return false;
  const absl::StatusOr<ProbeResult> probed = LookForCoordinator({address_}, kAnswerTimeout);
  return probed.ok() && !probed->standalone;
}

std::string Bootstrap::Name() const {
  const bool in_rank_zero =
      !standalone_.value_or(true) && placement().hosts_coordinator == (placement().rank == 0);
  return in_rank_zero ? "rank 0's coordinator" : "the coordinator";
}

absl::Status Bootstrap::Explain(const absl::Status& error) const {
  const std::string context = absl::StrFormat("rank %d cannot join the coordinator at %s",
                                              placement().rank, JoinAddresses(addresses()));
  const bool refused = absl::IsUnauthenticated(error) || absl::IsPermissionDenied(error);
  if (!refused || !LivesInARank()) return WithContext(error, context);
  return absl::FailedPreconditionError(absl::StrFormat("%s: %s. If another job has that port, %s",
                                                       context, error.message(), kAnotherPort));
}

}  // namespace muster
