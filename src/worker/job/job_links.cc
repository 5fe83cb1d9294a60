#include "worker/job/job_links.h"

#include <poll.h>

#include <functional>
#include <memory>
#include <thread>
#include <utility>

#include <absl/cleanup/cleanup.h>

#include "base/interrupt.h"
#include "base/status.h"
#include "net/acceptor.h"
#include "worker/bootstrap/config.h"
#include "worker/job/address_exchange.h"

namespace muster {
namespace {

constexpr int kHealthPollMilliseconds = 250;

// A rank that dies before it has dialled closes no link, so only the coordinator can tell of it.
absl::StatusOr<Communicator> ConnectWhileHealthy(const std::function<absl::Status()>& check,
                                                 Listener& listener,
                                                 Communicator::Options options) {
  MUSTER_ASSIGN_OR_RETURN(options.cancellation, Cancellation::Create());
  MUSTER_ASSIGN_OR_RETURN(const std::shared_ptr<Cancellation> done, Cancellation::Create());
  const std::jthread watcher([&] {
    pollfd entry = {.fd = done->fd(), .events = POLLIN};
    while (poll(&entry, 1, kHealthPollMilliseconds) <= 0) {
      if (const absl::Status health = check(); !health.ok()) {
        options.cancellation->Cancel(health);
        return;
      }
    }
  });
  const absl::Cleanup stop_watching = [&] { done->Cancel(absl::CancelledError()); };
  return Communicator::Connect(&listener, options);
}

}  // namespace

absl::StatusOr<Communicator> LinkAllRanks(const LinkSetting& job,
                                          const Job::CommunicatorOptions& options,
                                          std::int64_t& last_round) {
  MUSTER_RETURN_IF_ERROR(CheckTimeouts({{"timeout", options.timeout}}));
  Communicator::Options wanted = {.rank = job.placement.rank,
                                  .token = job.token,
                                  .timeout = options.timeout,
                                  .transport = options.transport};
  MUSTER_RETURN_IF_ERROR(job.health());
  if (job.placement.world_size == 1) {
    wanted.addresses = {""};
    return Communicator::Connect(nullptr, wanted);
  }

  MUSTER_ASSIGN_OR_RETURN(Listener listener, job.peers.Listen());
  listener.acceptor().KeepFromChildren();
  const Store store = job.store.WithPrefix(".muster/addresses");
  const absl::Status restarted = absl::AbortedError("a rank was restarted");
  while (true) {
    MUSTER_ASSIGN_OR_RETURN(const AddressBook book,
                            ExchangeAddresses(store, job.placement.rank, job.placement.world_size,
                                              listener.address(), options.timeout, last_round));
    last_round = book.round;
    wanted.generation = book.generation;
    wanted.addresses.clear();
    for (const std::string& address : book.addresses)
      wanted.addresses.push_back(job.peers.ToDial(address));
    const auto check = [&] { return IsStale(store, book) ? restarted : job.health(); };
    absl::StatusOr<Communicator> communicator = ConnectWhileHealthy(check, listener, wanted);
    if (communicator.ok() || !PastInterrupt().ok() || !IsStale(store, book)) return communicator;
  }
}

}  // namespace muster
