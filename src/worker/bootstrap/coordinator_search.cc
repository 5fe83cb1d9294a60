#include "worker/bootstrap/coordinator_search.h"

#include <algorithm>
#include <string>
#include <utility>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include "base/status.h"
#include "base/time.h"
#include "base/wait.h"
#include "net/socket.h"
#include "rpc/client/probe.h"
#include "rpc/stream/client_stream.h"

namespace muster {
namespace {

// Long enough for one lost SYN to be sent again.
constexpr absl::Duration kConnectTimeout = absl::Seconds(2);

struct Attempt {
  const HostPort* candidate;
  SocketAddress number;
  UniqueFd socket;
};

std::vector<Attempt> StartAttempts(const std::vector<HostPort>& candidates,
                                   std::vector<std::string>& failures) {
  std::vector<Attempt> attempts;
  for (const HostPort& candidate : candidates) {
    const absl::StatusOr<std::vector<SocketAddress>> addresses = Resolve(candidate);
    if (!addresses.ok()) {
      failures.emplace_back(addresses.status().message());
      continue;
    }
    for (const SocketAddress& address : *addresses) {
      absl::StatusOr<UniqueFd> socket = StartConnect(address);
      if (socket.ok()) {
        attempts.push_back({&candidate, address, *std::move(socket)});
      } else {
        failures.push_back(absl::StrCat(address.host_port().host, ": ", socket.status().message()));
      }
    }
  }
  return attempts;
}

// The position of an attempt that has ended, or the end at the deadline.
std::vector<Attempt>::iterator AwaitAny(std::vector<Attempt>& attempts, absl::Time deadline) {
  std::vector<pollfd> fds;
  fds.reserve(attempts.size());
  for (const Attempt& attempt : attempts) fds.push_back({attempt.socket.get(), POLLOUT, 0});
  WaitReadyUninterruptibly(fds, deadline);
  const auto ended = std::ranges::find_if(fds, [](const pollfd& fd) { return fd.revents != 0; });
  return attempts.begin() + (ended - fds.begin());
}

absl::StatusOr<ProbeResult> Identify(Attempt& attempt, absl::Duration timeout) {
  MUSTER_RETURN_IF_ERROR(ConnectError(attempt.socket.get()));
  attempt.socket.Reset();
  MUSTER_ASSIGN_OR_RETURN(const Reading reading, Probe(attempt.number, timeout));
  return ProbeResult{*attempt.candidate, reading.report.standalone};
}

}  // namespace

absl::StatusOr<ProbeResult> LookForCoordinator(const std::vector<HostPort>& candidates,
                                               absl::Duration timeout) {
  std::vector<std::string> failures;
  std::vector<Attempt> attempts = StartAttempts(candidates, failures);
  const absl::Time deadline = MonotonicNow() + std::min(timeout, kConnectTimeout);
  absl::Status refusal;
  while (!attempts.empty()) {
    const auto attempt = AwaitAny(attempts, deadline);
    if (attempt == attempts.end()) break;
    absl::StatusOr<ProbeResult> probed = Identify(*attempt, timeout);
    if (probed.ok()) return probed;
    if (IsRefusal(probed.status())) refusal = probed.status();
    failures.push_back(
        absl::StrCat(attempt->number.host_port().host, ": ", probed.status().message()));
    attempts.erase(attempt);
  }
  MUSTER_RETURN_IF_ERROR(refusal);
  for (const Attempt& attempt : attempts)
    failures.push_back(attempt.number.host_port().host + ": no answer");
  return absl::UnavailableError(absl::StrJoin(failures, "; "));
}

bool ListensOnAllInterfaces(const HostPort& loopback) {
  // All of 127.0.0.0/8 is this host, and only a listener on every address has a second one of them.
  const std::vector<HostPort> other = {
      {loopback.host == "127.0.0.2" ? "127.0.0.3" : "127.0.0.2", loopback.port}};
  std::vector<std::string> failures;
  std::vector<Attempt> attempts = StartAttempts(other, failures);
  return !attempts.empty() &&
         AwaitAny(attempts, MonotonicNow() + kConnectTimeout) != attempts.end() &&
         ConnectError(attempts.front().socket.get()).ok();
}

}  // namespace muster
