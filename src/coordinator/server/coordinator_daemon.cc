#include "coordinator/server/coordinator_daemon.h"

#include <algorithm>
#include <utility>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/time/clock.h>

#include "base/status.h"
#include "base/text.h"
#include "base/time.h"
#include "base/wait.h"
#include "coordinator/http/coordinator_pages.h"
#include "coordinator/server/health_service.h"
#include "coordinator/server/native_methods.h"
#include "coordinator/storage/state_directory.h"
#include "net/socket.h"
#include "net/this_host.h"
#include "protocol/status/json.h"

namespace muster {
namespace {

// How often a standby looks for a vacancy, and a leader at its own health.
constexpr absl::Duration kLookInterval = absl::Milliseconds(50);

// How long etcd may take to remove a key whose lease has run out.
constexpr absl::Duration kTimeToExpire = absl::Seconds(2);

// Otherwise the rest of a job that is refused would wait minutes for a coordinator.
constexpr absl::Duration kTimeToTellClients = absl::Seconds(5);

}  // namespace

CoordinatorDaemon::CoordinatorDaemon(UniqueFd listener, Options options)
    : listener_(std::move(listener)), options_(std::move(options)) {}

absl::StatusOr<std::unique_ptr<CoordinatorDaemon>> CoordinatorDaemon::Start(UniqueFd listener,
                                                                            Options options) {
  std::unique_ptr<CoordinatorDaemon> daemon(
      new CoordinatorDaemon(std::move(listener), std::move(options)));
  MUSTER_RETURN_IF_ERROR(daemon->Prepare());
  const Options& own = daemon->options_;
  if (!own.etcd.members.empty()) {
    MUSTER_ASSIGN_OR_RETURN(daemon->election_, Election::Create(own.etcd, own.address));
    const std::string& prefix = daemon->election_->prefix();
    daemon->OwnPlace("the etcd prefix " + Quoted(prefix), "--etcd-prefix",
                     "the key " + Quoted(prefix + "/owner"));
    MUSTER_RETURN_IF_ERROR(daemon->StandBy());
    daemon->thread_ = std::thread(&CoordinatorDaemon::RunElections, daemon.get());
    return daemon;
  }
  std::shared_ptr<Storage> storage;
  if (!own.state_dir.empty()) {
    MUSTER_ASSIGN_OR_RETURN(storage, OpenStateDirectory(own.state_dir));
    daemon->OwnPlace("the state directory " + Quoted(own.state_dir), "--state-dir",
                     storage->NameOf(Storage::Part::kOwner));
  }
  absl::Status status = daemon->Lead(storage);
  if (status.ok()) return daemon;
  storage.reset();  // Its own job may want the lock.
  daemon->TellClients(status);
  return status;
}

void CoordinatorDaemon::OwnPlace(std::string place, std::string flag, std::string record) {
  const ServerOptions& server = options_.coordinator.server;
  // A launcher's job id differs for each srun, mpirun or torchrun of one Slurm job.
  const std::string allocation =
      !server.owner.value_or("").empty() ? GetEnv("SLURM_JOB_ID").value_or("") : "";
  ownership_.emplace(Ownership::Options{server.owner.value_or(server.token), allocation,
                                        std::move(place), std::move(flag), std::move(record)});
}

void CoordinatorDaemon::TellClients(const absl::Status& why) {
  if (!absl::IsAlreadyExists(why)) return;
  options_.on_log(true, "refusing its clients, as its state is another job's");
  standby_.reset();
  // Anyone may read this.
  std::string text = absl::StrCat("its state belongs to another job; give this job its own ",
                                  election_ ? "--etcd-prefix" : "--state-dir");
  const auto refusal = [text](const SocketAddress& /*peer*/) {
    return absl::PermissionDeniedError(text);
  };
  ServerOptions server = options_.coordinator.server;
  auto port =
      OpenPort(server, Port::Refusing(refusal, StandbyPages(server, [text] { return text; })));
  if (!port.ok()) return;
  standby_ = *std::move(port);
  refusing_until_ = MonotonicNow() + kTimeToTellClients;
}

absl::Status CoordinatorDaemon::Prepare() {
  CoordinatorServer::Options& coordinator = options_.coordinator;
  MUSTER_RETURN_IF_ERROR(coordinator.quorum_service.quorum.Validate());
  MUSTER_RETURN_IF_ERROR(coordinator.store_service.Validate());
  if (coordinator.server.allow_only && coordinator.server.allow.empty()) {
    return absl::InvalidArgumentError("--allow-only needs --allow");
  }
  if (!options_.etcd.members.empty()) {
    if (!options_.state_dir.empty()) {
      return absl::InvalidArgumentError(
          "the state is kept either in --state-dir or in --etcd; give one");
    }
    coordinator.store_service.store.max_store_bytes = kMaxStoreBytesInEtcd;
  }
  MUSTER_ASSIGN_OR_RETURN(const SocketAddress bound, LocalAddress(listener_.get()));
  coordinator.server.listener = listener_.get();
  coordinator.server.bind.port = bound.host_port().port;
  if (coordinator.server.bind.host.empty()) coordinator.server.bind.host = bound.host_port().host;
  MUSTER_RETURN_IF_ERROR(coordinator.server.Complete());
  if (options_.address.empty()) {
    options_.address =
        HostPort{bound.is_unspecified() ? OwnHostName() : address().host, address().port}
            .ToString();
  }
  if (options_.event_log.empty()) return absl::OkStatus();
  MUSTER_RETURN_IF_ERROR(WithContext(LogAppender::Prepare(options_.event_log), "--event-log"));
  events_.emplace();
  coordinator.quorum_service.on_event = [this, next = coordinator.quorum_service.on_event](
                                            absl::Time time, const Event& event) {
    events_->Append(options_.event_log, status::JsonOf(time, event));
    if (next) next(time, event);
  };
  return absl::OkStatus();
}

CoordinatorDaemon::~CoordinatorDaemon() {
  stop_.request_stop();
  if (thread_.joinable()) thread_.join();
  absl::SleepFor(refusing_until_ - MonotonicNow());
  standby_.reset();
  leading_.reset();
}

std::shared_ptr<CoordinatorServer> CoordinatorDaemon::leading() const {
  const std::lock_guard lock(mutex_);
  return leading_;
}

absl::Status CoordinatorDaemon::health() const {
  if (!election_) return leading()->health();
  const std::lock_guard lock(mutex_);
  return health_;
}

absl::Status CoordinatorDaemon::Lead(const std::shared_ptr<Storage>& storage) {
  if (storage) MUSTER_RETURN_IF_ERROR(ownership_->Claim(storage, seen_alive_));
  seen_alive_ = true;
  CoordinatorServer::Options options = options_.coordinator;
  options.quorum_service.storage = options.store_service.storage = storage;
  MUSTER_ASSIGN_OR_RETURN(std::shared_ptr<CoordinatorServer> coordinator,
                          CoordinatorServer::Start(std::move(options)));
  if (const JobStatus job = coordinator->quorum_service().status();
      job.finished || !job.failure.ok()) {
    options_.on_log(true,
                    "keeping a job that has already ended; another job needs another "
                    "--state-dir or --etcd-prefix");
  }
  const std::lock_guard lock(mutex_);
  leading_ = std::move(coordinator);
  return absl::OkStatus();
}

absl::Status CoordinatorDaemon::StandBy() {
  const auto why = [this] {
    const std::lock_guard lock(mutex_);
    return "this coordinator stands by: " + standby_reason_;
  };
  ServerOptions server = options_.coordinator.server;
  const auto refusal = [](const SocketAddress& /*peer*/) {
    return absl::UnavailableError("it stands by; give the addresses of all the job's coordinators");
  };
  Port::Services services = Port::Refusing(refusal, StandbyPages(server, why));
  services.rpc.push_back(HealthService([] { return false; }));
  AddStandbyMethods(server, *services.streams);
  MUSTER_ASSIGN_OR_RETURN(standby_, OpenPort(server, std::move(services)));
  return absl::OkStatus();
}

// Null once it is to stop.
absl::StatusOr<std::shared_ptr<Storage>> CoordinatorDaemon::AwaitElection() {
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
      options_.on_log(!result.ok(), "standing by: " + standing);
    const std::lock_guard lock(mutex_);
    standby_reason_ = standing;
  } while (Pause());
  return nullptr;
}

// A coordinator stands by only for a leader that is known to be of its own job.
absl::Status CoordinatorDaemon::CheckLeader(Ownership::Match match, const std::string& leader) {
  const bool named = options_.coordinator.server.owner == "" && options_.etcd.prefix_given;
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
absl::Status CoordinatorDaemon::Serve(const std::shared_ptr<Storage>& storage) {
  // That ends the streams that clients hold here, and their next ones wait on the port.
  standby_.reset();
  MUSTER_RETURN_IF_ERROR(Lead(storage));
  options_.on_log(false, absl::StrCat("leading, in term ", storage->term()));
  std::shared_ptr<CoordinatorServer> coordinator = leading();
  absl::Status health;
  while (health.ok() && Pause()) health = coordinator->health();
  const std::lock_guard lock(mutex_);
  leading_.reset();  // It stops after the lock has gone, with `coordinator`.
  standby_reason_ = std::string(health.message());
  return health;
}

void CoordinatorDaemon::RunElections() {
  absl::Status fatal;
  while (fatal.ok()) {
    absl::StatusOr<std::shared_ptr<Storage>> storage = AwaitElection();
    const absl::Status why = storage.ok() && *storage ? Serve(*storage) : storage.status();
    if (why.ok()) return;
    storage = nullptr;
    if (absl::IsDataLoss(why) || absl::IsFailedPrecondition(why) || absl::IsAlreadyExists(why)) {
      fatal = why;  // Another term would end alike.
    } else {
      options_.on_log(true, absl::StrCat("no longer leading: ", why.message()));
      fatal = StandBy();
      if (!Pause()) return;
    }
  }
  TellClients(fatal);
  const std::lock_guard lock(mutex_);
  health_ = fatal;
}

bool CoordinatorDaemon::Pause() { return SleepUnlessStopped(stop_.get_token(), kLookInterval); }

}  // namespace muster
