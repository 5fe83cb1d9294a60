#include "cli/coordinator_flags.h"

#include <utility>

#include "base/limits.h"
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

// Has `flag` refuse to follow one that has set `rival_seen`.
Flag SizeFlag(Flag flag, const std::shared_ptr<bool>& seen,
              const std::shared_ptr<bool>& rival_seen) {
  flag.read = [seen, rival_seen, read = std::move(flag.read)](absl::string_view text) {
    *seen = true;
    return *rival_seen ? absl::InvalidArgumentError(
                             "--fixed-size stands for both --min-replicas and --max-replicas, so "
                             "give either it or those")
                       : read(text);
  };
  return flag;
}

void AddSizeFlags(std::vector<Flag>& flags, QuorumOptions& options) {
  Flag min = IntFlag("--min-replicas", "M", "Train only with at least this many (default 1)",
                     options.min_replicas, 1, kMaxRanks);
  Flag max = IntFlag("--max-replicas", "M", "Keep any more than this many as hot spares",
                     options.max_replicas, 1, kMaxRanks);
  Flag both = {.names = "--fixed-size",
               .value_name = "M",
               .help = "Short for --min-replicas M --max-replicas M",
               .read = [first = min.read, second = max.read](absl::string_view text) {
                 const absl::Status status = first(text);
                 return status.ok() ? second(text) : status;
               }};
  const auto ranged = std::make_shared<bool>();
  const auto fixed = std::make_shared<bool>();
  flags.push_back(SizeFlag(std::move(min), ranged, fixed));
  flags.push_back(SizeFlag(std::move(max), ranged, fixed));
  flags.push_back(SizeFlag(std::move(both), fixed, ranged));
  flags.push_back(SwitchFlag("--shrink-only", "Let no new process in after the first quorum",
                             options.shrink_only));
}

}  // namespace

void AddQuorumFlags(std::vector<Flag>& flags, QuorumOptions& options) {
  AddSizeFlags(flags, options);
  flags.push_back(DurationFlag("--heartbeat-timeout", "Give up on a frozen worker after this",
                               options.heartbeat_timeout));
  flags.push_back(DurationFlag("--join-timeout", "Form a quorum without a late member after this",
                               options.join_timeout));
  flags.push_back(DurationFlag("--step-timeout", "Give up on a worker stuck in one step after this",
                               options.step_timeout));
  flags.push_back(DurationFlag("--rollback-after",
                               "Give up on the last holders of the state after this",
                               options.rollback_after));
}

void AddDaemonFlags(std::vector<Flag>& flags, CoordinatorDaemon::Options& options) {
  EtcdOptions& etcd = options.etcd;
  ServerOptions& server = options.coordinator.server;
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
       ListFlag("--allow", "CIDR", "Admit JAX's and torchft's own clients from this range",
                server.allow, Cidr::Parse),
       SwitchFlag("--allow-only", "Refuse other addresses even if they have the token",
                  server.allow_only)});
}

}  // namespace muster::cli
