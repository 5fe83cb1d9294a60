#include "coordinator/server/coordinator_daemon.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/time/clock.h>

#include "base/status.h"
#include "base/text.h"
#include "base/time.h"
#include "coordinator/storage/state_directory.h"
#include "net/socket.h"
#include "net/this_host.h"
#include "protocol/status/json.h"

namespace muster {
namespace {

// How often a standby looks for a vacancy, and a leader at its own health.
constexpr std::chrono::milliseconds kLookInterval(50);

// How long etcd may take to remove a key whose lease has run out.
constexpr absl::Duration kTimeToExpire = absl::Seconds(2);

// Otherwise the rest of a job that is refused would wait minutes for a coordinator.
constexpr absl::Duration kTimeToTellClients = absl::Seconds(5);

}  // namespace

Keeper::Keeper(UniqueFd listener, Options options)
    : listener_(std::move(listener)), options_(std::move(options)) {}

absl::StatusOr<std::unique_ptr<Keeper>> Keeper::Start(UniqueFd listener, Options options) {
  std::unique_ptr<Keeper> keeper(new Keeper(std::move(listener), std::move(options)));
  MUSTER_RETURN_IF_ERROR(keeper->Prepare());
  const Options& own = keeper->options_;
  if (!own.etcd.members.empty()) {
    MUSTER_ASSIGN_OR_RETURN(keeper->election_, Election::Create(own.etcd, own.address));
    const std::string& prefix = keeper->election_->prefix();
    keeper->OwnPlace("the etcd prefix " + Quoted(prefix), "--etcd-prefix",
                     "the key " + Quoted(prefix + "/owner"));
    MUSTER_RETURN_IF_ERROR(keeper->StandBy());
    keeper->thread_ = std::thread(&Keeper::RunElections, keeper.get());
    return keeper;
  }
  std::shared_ptr<Storage> storage;
  if (!own.state_dir.empty()) {
    MUSTER_ASSIGN_OR_RETURN(storage, OpenStateDirectory(own.state_dir));
    keeper->OwnPlace("the state directory " + Quoted(own.state_dir), "--state-dir",
                     storage->NameOf(Storage::Part::kOwner));
  }
  absl::Status status = keeper->Lead(storage);
  if (status.ok()) return keeper;
  storage.reset();  // Its own job may want the lock.
  keeper->TellClients(status);
  return status;
}

void Keeper::OwnPlace(std::string place, std::string flag, std::string record) {
  const Server::Options& server = options_.host.server;
  // A launcher's job id differs for each srun, mpirun or torchrun of one Slurm job.
  const std::string allocation =
      server.is_guarded_by_job_id() ? GetEnv("SLURM_JOB_ID").value_or("") : "";
  ownership_.emplace(Ownership::Options{server.token, allocation, std::move(place), std::move(flag),
                                        std::move(record)});
}

void Keeper::TellClients(const absl::Status& why) {
  if (!absl::IsAlreadyExists(why)) return;
  options_.on_news(true, "refusing its clients, as its state is another job's");
  standby_.reset();
  auto server = Server::StartRefusing(
      options_.host.server, absl::StrCat("its state belongs to another job; give this job its own ",
                                         election_ ? "--etcd-prefix" : "--state-dir"));
  if (!server.ok()) return;
  standby_ = *std::move(server);
  refusing_until_ = MonotonicNow() + kTimeToTellClients;
}

absl::Status Keeper::Prepare() {
  CoordinatorHost::Options& host = options_.host;
  MUSTER_RETURN_IF_ERROR(host.coordinator.quorum.Validate());
  MUSTER_RETURN_IF_ERROR(host.hub.Validate());
  if (host.server.allow_only && host.server.allow.empty()) {
    return absl::InvalidArgumentError("--allow-only needs --allow");
  }
  if (!options_.etcd.members.empty()) {
    if (!options_.state_dir.empty()) {
      return absl::InvalidArgumentError(
          "the state is kept either in --state-dir or in --etcd; give one");
    }
    host.hub.coordination.max_store_bytes = kMaxStoreBytesInEtcd;
  }
  MUSTER_ASSIGN_OR_RETURN(const SocketAddress bound, LocalAddress(listener_.get()));
  host.server.listener = listener_.get();
  host.server.bind.port = bound.host_port().port;
  if (host.server.bind.host.empty()) host.server.bind.host = bound.host_port().host;
  if (options_.address.empty()) {
    options_.address =
        HostPort{bound.is_unspecified() ? OwnHostName() : address().host, address().port}
            .ToString();
  }
  if (options_.event_log.empty()) return absl::OkStatus();
  MUSTER_RETURN_IF_ERROR(WithContext(Appender::Prepare(options_.event_log), "--event-log"));
  events_.emplace();
  host.coordinator.on_event = [this, next = host.coordinator.on_event](absl::Time time,
                                                                       const Event& event) {
    events_->Append(options_.event_log, monitor::JsonOf(time, event));
    if (next) next(time, event);
  };
  return absl::OkStatus();
}

Keeper::~Keeper() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  if (thread_.joinable()) thread_.join();
  absl::SleepFor(refusing_until_ - MonotonicNow());
  standby_.reset();
  leading_.reset();
}

std::shared_ptr<CoordinatorHost> Keeper::leading() const {
  const std::lock_guard lock(mutex_);
  return leading_;
}

absl::Status Keeper::health() const {
  if (!election_) return leading()->health();
  const std::lock_guard lock(mutex_);
  return health_;
}

absl::Status Keeper::Lead(const std::shared_ptr<Storage>& storage) {
  if (storage) MUSTER_RETURN_IF_ERROR(ownership_->Claim(storage, seen_alive_));
  seen_alive_ = true;
  CoordinatorHost::Options options = options_.host;
  options.coordinator.storage = options.hub.storage = storage;
  MUSTER_ASSIGN_OR_RETURN(std::shared_ptr<CoordinatorHost> host,
                          CoordinatorHost::Start(std::move(options)));
  if (const JobStatus job = host->coordinator().status(); job.finished || !job.failure.ok()) {
    options_.on_news(true,
                     "keeping a job that has already ended; another job needs another "
                     "--state-dir or --etcd-prefix");
  }
  const std::lock_guard lock(mutex_);
  leading_ = std::move(host);
  return absl::OkStatus();
}

absl::Status Keeper::StandBy() {
  const auto why = [this] {
    const std::lock_guard lock(mutex_);
    return "this coordinator stands by: " + standing_;
  };
  MUSTER_ASSIGN_OR_RETURN(standby_, Server::StartStandby(options_.host.server, why));
  return absl::OkStatus();
}

// Null once it is to stop.
absl::StatusOr<std::shared_ptr<Storage>> Keeper::AwaitElection() {
  std::optional<std::string> told;
  std::optional<Ownership::Match> match;
  do {
    // Before it stands, so that it never keeps another job's standby from leading.
    absl::StatusOr<std::optional<std::string>> owner = std::nullopt;
    if (!match) owner = election_->Owner();
    if (owner.ok() && *owner) {
      MUSTER_ASSIGN_OR_RETURN(match, ownership_->Compare(**owner));
    }
    const absl::StatusOr<Election::Result> result =
        owner.ok() ? election_->Stand() : owner.status();
    if (result.ok() && result->storage) return result->storage;
    if (result.ok() && match) MUSTER_RETURN_IF_ERROR(CheckLeader(*match, result->leader));
    const std::string standing = result.ok() ? absl::StrCat(Printable(result->leader), " leads")
                                             : std::string(result.status().message());
    // Which member of etcd was tried last is no news.
    const std::string gist = result.ok() ? standing : "";
    if (std::exchange(told, gist) != gist)
      options_.on_news(!result.ok(), "standing by: " + standing);
    const std::lock_guard lock(mutex_);
    standing_ = standing;
  } while (Pause());
  return nullptr;
}

// A coordinator stands by only for a leader that is known to be of its own job.
absl::Status Keeper::CheckLeader(Ownership::Match match, const std::string& leader) {
  const bool named = options_.host.server.token.empty() && options_.etcd.prefix_given;
  if (match == Ownership::Match::kSame || named) seen_alive_ = true;
  if (seen_alive_) return absl::OkStatus();
  // The key of a leader that has died goes with its lease.
  doubted_since_ = std::min(doubted_since_, MonotonicNow());
  if (MonotonicNow() - doubted_since_ < options_.etcd.lease + kTimeToExpire)
    return absl::OkStatus();
  return absl::AlreadyExistsError(
      absl::StrFormat("%s leads at the etcd prefix %s, and may be another job's; give each job its "
                      "own --etcd-prefix, or all of one job's coordinators the same MUSTER_TOKEN",
                      Printable(leader), Quoted(election_->prefix())));
}

// Returns why it has stopped leading, which is OK if it was told to.
absl::Status Keeper::Serve(const std::shared_ptr<Storage>& storage) {
  // That ends the streams that clients hold here, and their next ones wait on the port.
  standby_.reset();
  MUSTER_RETURN_IF_ERROR(Lead(storage));
  options_.on_news(false, absl::StrCat("leading, in term ", storage->term()));
  std::shared_ptr<CoordinatorHost> host = leading();
  absl::Status health;
  while (health.ok() && Pause()) health = host->health();
  const std::lock_guard lock(mutex_);
  leading_.reset();  // It stops after the lock has gone, with `host`.
  standing_ = std::string(health.message());
  return health;
}

void Keeper::RunElections() {
  absl::Status fatal;
  while (fatal.ok()) {
    absl::StatusOr<std::shared_ptr<Storage>> storage = AwaitElection();
    const absl::Status why = storage.ok() && *storage ? Serve(*storage) : storage.status();
    if (why.ok()) return;
    storage = nullptr;
    if (absl::IsDataLoss(why) || absl::IsFailedPrecondition(why) || absl::IsAlreadyExists(why)) {
      fatal = why;  // Another term would end alike.
    } else {
      options_.on_news(true, absl::StrCat("no longer leading: ", why.message()));
      fatal = StandBy();
      if (!Pause()) return;
    }
  }
  TellClients(fatal);
  const std::lock_guard lock(mutex_);
  health_ = fatal;
}

bool Keeper::Pause() {
  std::unique_lock lock(mutex_);
  return !changed_.wait_for(lock, kLookInterval, [&] { return stopping_; });
}

}  // namespace muster
