#include "cli/coordinator_flags.h"

#include <optional>
#include <utility>

#include "base/posix.h"
#include "base/status.h"

namespace muster::cli {
namespace {

Flag PrefixFlag(EtcdOptions& etcd) {
  Flag flag = TextFlag("--etcd-prefix", "KEY",
                       "The job's place in etcd (default " + etcd.prefix + ")", etcd.prefix);
  flag.read = [&etcd, read = flag.read](absl::string_view text) {
    etcd.prefix_given = true;
    return read(text);
  };
  return flag;
}

}  // namespace

void AddDaemonFlags(std::vector<Flag>& flags, CoordinatorDaemon::Options& options) {
  EtcdOptions& etcd = options.etcd;
  Server::Options& server = options.coordinator.server;
  flags.insert(
      flags.end(),
      {PathFlag("--state-dir", "DIR", "Keep the job's record and store here, to survive a restart",
                options.state_dir),
       {"--etcd", "URLS", "Keep them in this etcd, and elect a leader among the coordinators",
        std::bind_front(&EtcdOptions::ParseUrls, &etcd)},
       PrefixFlag(etcd),
       DurationFlag("--lease", "Depose a silent leader after this", etcd.lease),
       TextFlag("--etcd-ca", "FILE", "The authority behind etcd's certificates",
                etcd.tls.authority.path),
       TextFlag("--etcd-cert", "FILE", "The certificate to show to etcd",
                etcd.tls.certificate.path),
       TextFlag("--etcd-key", "FILE", "Its key", etcd.tls.key.path),
       PathFlag("--event-log", "FILE", "Append the job's events here, as lines of JSON",
                options.event_log),
       ListFlag("--allow", "CIDR", "Admit this range (with a token: its XLA and torchft clients)",
                server.allow, Cidr::Parse),
       SwitchFlag("--allow-only", "Refuse other addresses even if they have the token",
                  server.allow_only)});
}

Flag CoordinatorOperand(std::vector<HostPort>& addresses) {
  return ParsedFlag("coordinator", "HOST:PORT",
                    "The job's coordinator, or a list (default $MUSTER_COORDINATOR)", addresses,
                    ParseAddressList);
}

absl::StatusOr<std::vector<HostPort>> CoordinatorsOrDefault(std::vector<HostPort> addresses) {
  MUSTER_RETURN_IF_ERROR(ClientTlsOfProcess().status());
  if (!addresses.empty()) return addresses;
  const std::optional<std::string> text = GetEnv("MUSTER_COORDINATOR");
  if (!text)
    return absl::InvalidArgumentError("HOST:PORT is required, unless MUSTER_COORDINATOR is set");
  absl::StatusOr<std::vector<HostPort>> listed = ParseAddressList(*text);
  return listed.ok() ? listed : WithContext(listed.status(), "MUSTER_COORDINATOR");
}

}  // namespace muster::cli
