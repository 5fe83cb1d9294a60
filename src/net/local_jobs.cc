#include "net/local_jobs.h"

#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <set>
#include <utility>

#include <absl/strings/str_cat.h>

#include "base/random.h"
#include "base/time.h"
#include "base/wait.h"
#include "net/fork_guard.h"
#include "net/socket.h"
#include "net/this_host.h"

namespace muster {
namespace {

// The one message has a byte of these, the addresses, a line feed, and the token.
constexpr char kPlain = 1;
constexpr char kPrivate = 2;

constexpr const char* kNode = "node-";
constexpr int kType = SOCK_SEQPACKET | SOCK_NONBLOCK;
constexpr std::size_t kMaxMessageBytes = std::size_t{128} << 10U;
constexpr absl::Duration kAnswerTimeout = absl::Seconds(5);

std::string Prefix() { return absl::StrCat("muster-job/", geteuid(), "/"); }

bool IsThisUser(const UniqueFd& socket) {
  const std::optional<ucred> peer = socket.valid() ? PeerCredentials(socket.get()) : std::nullopt;
  return peer && peer->uid == geteuid();
}

UniqueFd Call(const std::string& name) {
  UniqueFd socket = ConnectUnix(Prefix() + name, kType);
  return IsThisUser(socket) ? std::move(socket) : UniqueFd();
}

UniqueFd CallListenerOf(const SocketAddress& address) {
  const HostPort dialled = address.host_port();
  UniqueFd socket = Call(dialled.ToString());
  if (!socket.valid()) socket = Call(HostPort{"::", dialled.port}.ToString());
  if (!socket.valid() && address.get()->sa_family == AF_INET)
    socket = Call(HostPort{"0.0.0.0", dialled.port}.ToString());
  return socket.valid() && IsOwnAddress(address) ? std::move(socket) : UniqueFd();
}

std::string Encode(const LocalJob& job) {
  const int flags = (job.is_plain ? kPlain : 0) | (job.is_private ? kPrivate : 0);
  return static_cast<char>(flags) + JoinAddresses(job.addresses) + "\n" + job.token;
}

std::optional<LocalJob> Hear(const UniqueFd& socket) {
  pollfd entry = {socket.get(), POLLIN, 0};
  if (!socket.valid() || !WaitReadyUninterruptibly({&entry, 1}, MonotonicNow() + kAnswerTimeout)) {
    return std::nullopt;
  }
  std::string message(kMaxMessageBytes, '\0');
  message.resize(std::max<ssize_t>(recv(socket.get(), message.data(), message.size(), 0), 0));
  std::optional<LocalJob> job = DecodeLocalJob(message);
  if (job) job->process = PeerCredentials(socket.get()).value_or(ucred()).pid;
  return job;
}

bool HasOwnCoordinator(const LocalJob& job) {
  if (job.addresses.size() > 1) return false;  // It may only stand by.
  return std::ranges::any_of(Resolve(job.addresses.front()).value_or(std::vector<SocketAddress>()),
                             IsOwnCoordinator);
}

void Serve(const std::stop_token& stop, int listener, const std::string& message) {
  pthread_setname_np(pthread_self(), "muster-listing");
  while (!stop.stop_requested()) {
    pollfd entry = {listener, POLLIN, 0};
    WaitReadyUninterruptibly({&entry, 1}, absl::InfiniteFuture());
    const UniqueFd caller = OpenUninherited(
        [&] { return accept4(listener, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
    // When descriptors have run out, the listener stays readable.
    if (!caller.valid()) SleepUnlessStopped(stop, absl::Milliseconds(100));
    if (IsThisUser(caller)) send(caller.get(), message.data(), message.size(), MSG_NOSIGNAL);
  }
}

}  // namespace

std::optional<LocalJob> DecodeLocalJob(const std::string& message) {
  const std::size_t end = message.find('\n', 1);
  if (end == std::string::npos) return std::nullopt;
  absl::StatusOr<std::vector<HostPort>> addresses = ParseAddressList(message.substr(1, end - 1));
  if (!addresses.ok()) return std::nullopt;
  return LocalJob{.addresses = *std::move(addresses),
                  .token = message.substr(end + 1),
                  .is_plain = (message[0] & kPlain) != 0,
                  .is_private = (message[0] & kPrivate) != 0};
}

JobListing::JobListing(const LocalJob& job, const std::optional<SocketAddress>& bound)
    : socket_(ListenUnix(
          Prefix() + (bound ? bound->host_port().ToString() : absl::StrCat(kNode, RandomId())),
          kType)) {
  if (socket_.valid()) thread_ = std::jthread(Serve, socket_.get(), Encode(job));
}

JobListing::~JobListing() {
  thread_.request_stop();
  shutdown(socket_.get(), SHUT_RDWR);  // It wakes the thread.
}

bool IsOwnCoordinator(const SocketAddress& address) { return CallListenerOf(address).valid(); }

std::optional<LocalJob> FindLocalJob(const SocketAddress& address) {
  return Hear(CallListenerOf(address));
}

std::vector<LocalJob> FindLocalJobs() {
  // The kernel shows each zero byte of a name as "@", and repeats the name for each connection.
  const std::string prefix = " @" + Prefix();
  std::set<std::string> names;
  std::ifstream table("/proc/net/unix");
  for (std::string line; std::getline(table, line);) {
    if (const std::size_t at = line.find(prefix); at != std::string::npos) {
      line.erase(0, at + prefix.size());
      names.insert(line.substr(0, line.find('@')));
    }
  }
  std::vector<LocalJob> jobs;
  for (const std::string& name : names) {
    std::optional<LocalJob> job = Hear(Call(name));
    if (!job) continue;
    if (name.starts_with(kNode)) {
      if (HasOwnCoordinator(*job)) continue;
      // Names of nodes sort last. One has all the candidates, and so replaces its own.
      std::erase_if(jobs, [&job](const LocalJob& known) {
        return known.process == job->process || known.addresses == job->addresses;
      });
    }
    jobs.push_back(*std::move(job));
  }
  return jobs;
}

}  // namespace muster
