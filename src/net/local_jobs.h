#pragma once

#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "base/posix.h"
#include "net/address.h"

// A job shows itself on each of its hosts by an abstract unix socket, which is named after its
// user. The kernel says whose that is, and it goes with its process, so nothing is ever stored or
// stale.
namespace muster {

struct LocalJob {
  std::vector<HostPort> addresses;  // Where this host reaches its coordinators.
  std::string token;
  bool is_plain = false;    // The first is on this host, and takes calls without TLS.
  bool is_private = false;  // Its token is made up, and not one that the user could give.
  int process = 0;          // Set by those who find it.
};

// Tells this user's processes of a job, on a thread of its own, until it is destroyed. It does
// nothing if another user has taken its name.
class JobListing {
 public:
  // For the coordinator that listens at `bound`, or with none, for a node that dials its job.
  JobListing(const LocalJob& job, const std::optional<SocketAddress>& bound);
  JobListing(const JobListing&) = delete;
  JobListing& operator=(const JobListing&) = delete;
  ~JobListing();

 private:
  const UniqueFd socket_;
  std::jthread thread_;
};

// Whether a connection to `address` reaches a coordinator of this user's on this host. Any other
// listener there may be a forwarder, or another user's.
bool IsOwnCoordinator(const SocketAddress& address);

// These two pass over a job that does not answer within a few seconds.
std::optional<LocalJob> FindLocalJob(const SocketAddress& address);
std::vector<LocalJob> FindLocalJobs();

std::optional<LocalJob> DecodeLocalJob(const std::string& message);

}  // namespace muster
