#include "muster/job.h"

#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <exception>
#include <mutex>
#include <set>
#include <thread>
#include <tuple>
#include <utility>

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include "base/checks.h"
#include "base/interrupt.h"
#include "base/log.h"
#include "base/random.h"
#include "base/status.h"
#include "base/wait.h"
#include "net/acceptor.h"
#include "rpc/client/xla_runtime.h"
#include "rpc/stream/fork_check.h"
#include "worker/bootstrap/bootstrap.h"
#include "worker/bootstrap/peer_addresses.h"
#include "worker/job/address_exchange.h"

namespace muster {
namespace {

// A hosted coordinator's own deadline comes first, as that tells every rank who is missing.
constexpr absl::Duration kHostsExtraTimeout = absl::Seconds(5);
constexpr absl::Duration kHealthInterval = absl::Milliseconds(250);

enum class Phase : std::uint8_t { kNoJob, kStarting, kInitialized };
std::atomic<Phase> process_phase = Phase::kNoJob;

absl::Status CheckDeviceIds(const std::vector<int>& ids) {
  const std::set<int> distinct(ids.begin(), ids.end());
  if (distinct.size() == ids.size() && (ids.empty() || *distinct.begin() >= 0)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrFormat(
      "local_device_ids is [%s]; none may be negative or come twice", absl::StrJoin(ids, ", ")));
}

absl::StatusOr<std::shared_ptr<const Bootstrap>> OpenBootstrap(const Job::Options& options) {
  MUSTER_RETURN_IF_ERROR(CheckTimeouts({{"initialization_timeout", options.initialization_timeout},
                                        {"shutdown_timeout", options.shutdown_timeout}}));
  if (options.heartbeat_timeout < absl::Milliseconds(50) ||
      options.heartbeat_timeout > absl::Hours(24)) {
    return absl::InvalidArgumentError("heartbeat_timeout must be from 50ms to 24h");
  }
  if (options.local_device_ids) MUSTER_RETURN_IF_ERROR(CheckDeviceIds(*options.local_device_ids));
  MUSTER_ASSIGN_OR_RETURN(std::vector<Detector> detectors,
                          ChooseDetectors(options.detectors, options.launcher));
  return Bootstrap::Open(
      {.placement = {options.coordinator, options.rank, options.world_size, options.local_rank},
       .detectors = std::move(detectors),
       .token = options.token,
       .bind_address = options.bind_address,
       .hosting = options.hosting,
       .user = BootstrapUser::kJob,
       .timeout = options.initialization_timeout,
       .hosted = {.recoverable = options.recoverable,
                  .heartbeat_timeout = options.heartbeat_timeout,
                  .shutdown_timeout = options.shutdown_timeout}});
}

absl::StatusOr<CoordinationClient> ConnectTo(const Bootstrap& bootstrap) {
  const BootstrapConfig& settings = bootstrap.settings();
  MUSTER_ASSIGN_OR_RETURN(
      CoordinationClient client,
      CoordinationClient::Create(
          {.address = JoinAddresses(bootstrap.addresses()),
           .node_id = settings.placement.rank,
           .node_count = settings.placement.world_size,
           .token = settings.token,
           .init_timeout = bootstrap.Left(settings.timeout) +
                           (bootstrap.hosted_here() ? kHostsExtraTimeout : absl::ZeroDuration()),
           .shutdown_timeout = settings.hosted.shutdown_timeout,
           // Rank 0 is held to the same limit as the others. A provided one may take longer.
           .heartbeat_timeout = bootstrap.known_to_be_in_another_rank()
                                    ? *settings.hosted.heartbeat_timeout
                                    : CoordinationClient::Options().heartbeat_timeout,
           .shutdown_on_destruction = false,
           .service_name = bootstrap.Name(),
           .job_id = bootstrap.credential().job}));
  if (const absl::Status error = client.Connect(); !error.ok()) return bootstrap.Explain(error);
  return client;
}

// A rank that dies before it has dialled closes no link, so only the coordinator can tell of it.
absl::StatusOr<Communicator> ConnectWhileHealthy(const std::function<absl::Status()>& check,
                                                 Listener& listener,
                                                 Communicator::Options options) {
  MUSTER_ASSIGN_OR_RETURN(options.cancellation, Cancellation::Create());
  const std::jthread watcher([&](const std::stop_token& stop) {
    while (SleepUnlessStopped(stop, kHealthInterval)) {
      if (const absl::Status health = check(); !health.ok()) {
        options.cancellation->Cancel(health);
        return;
      }
    }
  });
  return Communicator::Connect(&listener, options);
}

}  // namespace

class Job::Impl {
 public:
  static absl::StatusOr<std::unique_ptr<Impl>> Start(const Options& options) {
    MUSTER_ASSIGN_OR_RETURN(std::shared_ptr<const Bootstrap> bootstrap, OpenBootstrap(options));
    MUSTER_ASSIGN_OR_RETURN(CoordinationClient client, ConnectTo(*bootstrap));
    MUSTER_ASSIGN_OR_RETURN(const HostPort coordinator, HostPort::Parse(client.service_address()));
    MUSTER_ASSIGN_OR_RETURN(PeerAddresses peers,
                            PeerAddresses::Create(bootstrap->settings(), coordinator));
    return std::make_unique<Impl>(options, std::move(bootstrap), std::move(client),
                                  std::move(peers));
  }

  Impl(const Options& options, std::shared_ptr<const Bootstrap> bootstrap,
       CoordinationClient client, PeerAddresses peers)
      : placement_(bootstrap->placement()),
        local_device_ids_(options.local_device_ids.value_or(std::vector{placement_.local_rank})),
        credential_(bootstrap->credential()),
        coordinators_(bootstrap->addresses()),
        peers_(std::move(peers)),
        bootstrap_(std::move(bootstrap)),
        client_(std::move(client)) {
    SetCurrentJobBootstrap(bootstrap_);
  }

  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;

  ~Impl() {
    if (std::uncaught_exceptions() > exceptions_at_start_) Abandon();
    const bool news = !ended_ && client_.health().ok();
    if (const absl::Status error = Shutdown(); !error.ok() && news) {
      LogWarning(absl::StrFormat("rank %d: %s", placement_.rank, error.message()));
    }
  }

  absl::Status Shutdown() {
    const std::lock_guard lock(ending_);
    if (ended_) return result_;
    result_ = client_.Shutdown();
    client_.Disconnect();
    ended_ = true;
    SetCurrentJobBootstrap(nullptr);
    bootstrap_.reset();
    process_phase = Phase::kNoJob;
    return result_;
  }

  // Once disconnected, a shutdown waits for no rank, not even one that another thread has begun.
  void Abandon() {
    client_.Disconnect();
    Shutdown().IgnoreError();
  }

  absl::StatusOr<Communicator> NewCommunicator(const CommunicatorOptions& options) {
    const std::lock_guard lock(linking_);
    MUSTER_RETURN_IF_ERROR(CheckTimeouts({{"timeout", options.timeout}}));
    MUSTER_RETURN_IF_ERROR(CheckUsable());
    Communicator::Options wanted = {.rank = placement_.rank,
                                    .addresses = {""},
                                    .token = credential_.token,
                                    .timeout = options.timeout,
                                    .transport = options.transport};
    if (placement_.world_size == 1) return Communicator::Connect(nullptr, wanted);

    MUSTER_ASSIGN_OR_RETURN(Listener listener, peers_.Listen());
    listener.acceptor().KeepFromChildren();
    const Store store = client_.store().WithPrefix(".muster/addresses");
    const absl::Status restarted = absl::AbortedError("a rank was restarted");
    while (true) {
      MUSTER_ASSIGN_OR_RETURN(const AddressBook book,
                              ExchangeAddresses(store, placement_.rank, placement_.world_size,
                                                listener.address(), options.timeout, last_round_));
      last_round_ = book.round;
      wanted.generation = book.generation;
      wanted.addresses = book.addresses;
      for (std::string& address : wanted.addresses) address = peers_.ToDial(address);
      const auto check = [&] { return IsStale(store, book) ? restarted : CheckUsable(); };
      absl::StatusOr<Communicator> communicator = ConnectWhileHealthy(check, listener, wanted);
      if (communicator.ok() || !PastInterrupt().ok() || !IsStale(store, book)) return communicator;
    }
  }

  // Where it answers now, with the name under which it was dialled.
  absl::StatusOr<SocketAddress> Coordinator() const {
    const std::string answering = client_.service_address();
    for (const HostPort& name : coordinators_) {
      for (const SocketAddress& number : Resolve(name).value_or(std::vector<SocketAddress>())) {
        if (number.host_port().ToString() == answering) return number;
      }
    }
    MUSTER_ASSIGN_OR_RETURN(const HostPort number, HostPort::Parse(answering));
    MUSTER_ASSIGN_OR_RETURN(const std::vector<SocketAddress> numbers, Resolve(number));
    return numbers.front();
  }

  bool inherited() const { return getpid() != pid_; }
  const Placement& placement() const { return placement_; }
  const std::vector<int>& local_device_ids() const { return local_device_ids_; }
  const Credential& credential() const { return credential_; }
  const CoordinationClient& client() const { return client_; }

 private:
  absl::Status CheckUsable() const {
    return ended_ ? absl::FailedPreconditionError("this Job has ended") : client_.health();
  }

  const pid_t pid_ = getpid();
  const int exceptions_at_start_ = std::uncaught_exceptions();
  const Placement placement_;
  const std::vector<int> local_device_ids_;
  const Credential credential_;
  const std::vector<HostPort> coordinators_;
  const PeerAddresses peers_;

  std::mutex linking_;  // Guards the next.
  std::int64_t last_round_ = 0;
  std::mutex ending_;  // Guards the next two.
  std::shared_ptr<const Bootstrap> bootstrap_;
  absl::Status result_;
  std::atomic<bool> ended_ = false;
  CoordinationClient client_;
};

absl::StatusOr<Job> Job::Initialize(const Options& options) {
  MUSTER_RETURN_IF_ERROR(CheckNotForked());
  if (Phase none = Phase::kNoJob; !process_phase.compare_exchange_strong(none, Phase::kStarting)) {
    return absl::FailedPreconditionError(
        "this process has a Job already; use that one, or shut it down first");
  }
  absl::StatusOr<std::unique_ptr<Impl>> impl = Impl::Start(options);
  process_phase = impl.ok() ? Phase::kInitialized : Phase::kNoJob;
  MUSTER_RETURN_IF_ERROR(impl.status());
  return Job(*std::move(impl));
}

absl::StatusOr<Job> Job::Initialize() { return Initialize({}); }

bool Job::IsInitialized() { return process_phase == Phase::kInitialized; }

Job::Job(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Job::Job(Job&&) noexcept = default;
Job& Job::operator=(Job&&) noexcept = default;

Job::~Job() {
  // A forked child has the parent's sockets, and none of the threads that serve them.
  if (impl_ && impl_->inherited()) std::ignore = impl_.release();
}

absl::Status Job::Shutdown() {
  return impl_->inherited() ? absl::FailedPreconditionError("this Job is the parent process's")
                            : impl_->Shutdown();
}

void Job::Abandon() {
  if (!impl_->inherited()) impl_->Abandon();
}

const std::vector<int>& Job::local_device_ids() const { return impl_->local_device_ids(); }

const Placement& Job::placement() const { return impl_->placement(); }

absl::Status Job::health() const { return impl_->client().health(); }

Store Job::store() const { return impl_->client().store(); }

absl::Status Job::Barrier(const std::string& name, absl::Duration timeout,
                          const std::vector<int>& ranks) const {
  return impl_->client().Barrier(name, timeout, ranks);
}

absl::StatusOr<std::vector<Job::Node>> Job::LiveNodes(absl::Duration timeout,
                                                      const std::vector<int>& ranks) const {
  return impl_->client().LiveNodes(timeout, ranks);
}

absl::StatusOr<Communicator> Job::NewCommunicator(const CommunicatorOptions& options) const {
  absl::StatusOr<Communicator> communicator = impl_->NewCommunicator(options);
  if (communicator.ok()) return communicator;
  return WithContext(communicator.status(),
                     absl::StrFormat("rank %d cannot make a communicator", rank()));
}

absl::StatusOr<Communicator> Job::NewCommunicator() const { return NewCommunicator({}); }

absl::StatusOr<std::string> Job::NewXlaRuntime(const XlaOptions& options) const {
  MUSTER_ASSIGN_OR_RETURN(
      Communicator all,
      NewCommunicator({.timeout = options.initialization_timeout, .transport = Transport::kTcp}));
  std::array<std::uint64_t, 1> round = {RandomId()};
  MUSTER_RETURN_IF_ERROR(all.Broadcast(round, 0));
  MUSTER_ASSIGN_OR_RETURN(const SocketAddress coordinator, impl_->Coordinator());
  const absl::StatusOr<HostPort> address =
      OpenXlaRuntime(coordinator, impl_->credential(),
                     {round[0], world_size(), options.heartbeat_timeout,
                      options.initialization_timeout, options.shutdown_timeout});
  if (address.ok()) return address->ToString();
  return WithContext(address.status(), "cannot get a runtime for XLA");
}

}  // namespace muster
