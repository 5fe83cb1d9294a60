#include "cli/doctor/local_checks.h"

#include <sys/resource.h>

#include <algorithm>
#include <cstring>
#include <string>
#include <vector>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "base/posix.h"
#include "base/status.h"
#include "collective/transport/shm_segment.h"
#include "net/address.h"
#include "net/encryption.h"
#include "net/this_host.h"

namespace muster::doctor {
namespace {

void CheckLauncher(const Placement& placement, std::vector<Finding>& found) {
  found.push_back(
      {Level::kOk, "launcher",
       absl::StrFormat("%s, with a world size of %d", placement.launcher, placement.world_size)});
  for (const std::string& warning : placement.warnings) {
    const std::size_t split = warning.find("; ");
    found.push_back({Level::kWarning, "launcher", warning.substr(0, split),
                     split == std::string::npos ? "see `muster env`" : warning.substr(split + 2)});
  }
  if (placement.launcher == "none" && placement.warnings.empty()) {
    found.push_back({Level::kWarning, "launcher", "none was found, so there is no link to check",
                     "start `muster doctor` as you start your program: with srun, mpirun, torchrun "
                     "or `muster run`"});
  }
  if (!placement.single_host && EncryptionOfProcess() == Encryption::kOff) {
    found.push_back({Level::kWarning, "encryption", "traffic between hosts is not encrypted",
                     "unset MUSTER_ENCRYPTION, unless you trust all who can reach the network"});
  }
}

void CheckNames(const Placement& placement, std::vector<Finding>& found) {
  std::vector<std::string> coordinators = placement.other_addresses;
  if (placement.coordinator) coordinators.insert(coordinators.begin(), *placement.coordinator);
  for (const std::string& text : coordinators) {
    const HostPort address = HostPort::Parse(text).value_or(HostPort());
    const absl::StatusOr<std::vector<SocketAddress>> numbers = Resolve(address);
    if (numbers.ok()) {
      found.push_back(
          {Level::kOk, "names",
           absl::StrCat("the coordinator ", text, " is at ", numbers->front().host_port().host)});
    } else {
      found.push_back({IsOwnHostName(address.host) ? Level::kWarning : Level::kProblem, "names",
                       std::string(numbers.status().message()),
                       "add it to DNS or /etc/hosts, or set MUSTER_COORDINATOR=ADDRESS:PORT"});
    }
  }
  const absl::StatusOr<std::vector<SocketAddress>> own = Resolve({OwnHostName()});
  if (placement.single_host ||
      (own.ok() && !std::ranges::all_of(*own, &SocketAddress::is_loopback)))
    return;
  found.push_back(
      {Level::kWarning, "names",
       absl::StrCat("the host's own name ", own.ok() ? "leads to loopback" : "does not resolve",
                    ", which Muster does not mind, but Gloo does"),
       "list it in /etc/hosts with the address that other hosts reach, or set GLOO_SOCKET_IFNAME"});
}

absl::Status TrySharedMemory() {
  constexpr std::size_t kBytes = std::size_t{8} << 20U;
  MUSTER_ASSIGN_OR_RETURN(const UniqueFd file, CreateSegmentFile(kBytes));
  MUSTER_ASSIGN_OR_RETURN(const Segment segment, MapSegment(file, kBytes));
  std::memset(segment.get(), 1, kBytes);
  return absl::OkStatus();
}

Finding CheckSharedMemory() {
  const absl::Status status = TrySharedMemory();
  if (status.ok()) return {Level::kOk, "memory", "shared memory can be made"};
  return {Level::kProblem, "memory", std::string(status.message()),
          "allow memfd_create in the container's seccomp profile, raise ulimit -f and -v, or set "
          "MUSTER_TRANSPORT=tcp"};
}

Finding CheckDescriptors(const Placement& placement) {
  // A link has two connections, and an all-to-all links every pair. A coordinator has two for each
  // rank.
  const auto ranks = static_cast<rlim_t>(placement.world_size);
  const rlim_t needed = 128 + 4 * ranks;
  rlimit limit = {};
  getrlimit(RLIMIT_NOFILE, &limit);
  const std::string text = absl::StrFormat("the limit on open files is %d, and %d may be needed",
                                           limit.rlim_cur, needed);
  if (limit.rlim_cur >= needed) return {Level::kOk, "descriptors", text};
  const rlim_t advised = std::max<rlim_t>(4 * needed, 4096);
  if (limit.rlim_max >= needed) {
    return {
        Level::kWarning, "descriptors", text,
        absl::StrCat("run `ulimit -n ", std::min(advised, limit.rlim_max), "` before the program")};
  }
  return {Level::kProblem, "descriptors", text,
          absl::StrCat("raise the hard limit to ", advised,
                       ": LimitNOFILE under systemd, --ulimit nofile under Docker, or "
                       "/etc/security/limits.conf")};
}

}  // namespace

Findings CheckThisHost(const Placement& placement) {
  std::vector<Finding> found;
  CheckLauncher(placement, found);
  CheckNames(placement, found);
  found.push_back(CheckSharedMemory());
  found.push_back(CheckDescriptors(placement));
  for (Finding& finding : found) finding.ranks = {ReplicaId{placement.rank}};
  return {found};
}

}  // namespace muster::doctor
