#include "launch/node_placement.h"

#include <algorithm>
#include <utility>

#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "base/random.h"
#include "base/status.h"
#include "base/text.h"
#include "net/socket.h"
#include "net/this_host.h"
#include "placement/detectors.h"
#include "placement/signs.h"
#include "rpc/client/probe.h"
#include "rpc/stream/client_stream.h"
#include "worker/bootstrap/hosting.h"

namespace muster::launch {
namespace {

// Whether this `muster run` is itself a worker.
bool IsNested(const Environment& environment) {
  return environment.Has("MUSTER_RANK") || environment.Has("TORCHELASTIC_RUN_ID");
}

// Those that start one process on each node.
std::vector<Detector> OuterLaunchers(const Environment& environment) {
  std::vector<Detector> detectors = DefaultDetectors();
  const bool nested = IsNested(environment);
  std::erase_if(detectors, [&](const Detector& detector) {
    return nested || detector.name == "torchrun" || !detector.matches(environment);
  });
  return detectors;
}

absl::StatusOr<NodePlacement> Alone(const NodeOptions& options) {
  NodePlacement result = {.is_alone = true, .is_private = !options.bind};
  // A port that the user has chosen may be meant for other hosts.
  MUSTER_ASSIGN_OR_RETURN(const Token token, FindToken(result.is_private ? RandomToken() : ""));
  result.token = token.secret;
  result.token_file = token.own_file;
  MUSTER_ASSIGN_OR_RETURN(result.listener, ListenTcp(options.bind.value_or(HostPort{kLoopback})));
  return result;
}

// For a `muster run` whose flags name no other node. Several of them on one node are separate
// jobs, such as the runs of a sweep. One on each node of a job that cannot be placed is refused.
absl::StatusOr<NodePlacement> AloneIfMeantToBe(const NodeOptions& options,
                                               const Environment& environment,
                                               const absl::StatusOr<Placement>& placement) {
  std::string doubt;
  if (!placement.ok() && !placement::HasSeveralOnAHost(environment)) {
    return absl::InvalidArgumentError(absl::StrCat(
        placement.status().message(),
        "; give `muster run` --nnodes, --node-rank and --coordinator, or --nnodes 1 to make this "
        "host a job by itself"));
  }
  if (!placement.ok()) {
    doubt = std::string(placement.status().message());
  } else if (placement->world_size > 1) {
    doubt =
        absl::StrFormat("the launcher has started several on one host; --nnodes %d would join them",
                        placement->world_size);
  } else if (environment.Has("MUSTER_COORDINATOR") && !environment.Has("MUSTER_RANK") &&
             !options.nodes && !options.bind) {
    doubt = "to join the job at MUSTER_COORDINATOR, give that as --coordinator";
  }
  MUSTER_ASSIGN_OR_RETURN(NodePlacement result, Alone(options));
  if (!doubt.empty()) {
    result.warnings.push_back(absl::StrCat(
        "this `muster run` is a job by itself, as --nnodes 1 would make it (", doubt, ")"));
  }
  return result;
}

absl::StatusOr<Placement> PlaceByLauncher(const NodeOptions& options,
                                          const Environment& environment) {
  ExplicitPlacement given = {.rank = options.node, .world_size = options.nodes};
  if (!options.coordinator.empty()) {
    given.coordinator = options.coordinator;
  } else if (options.bind && options.bind->port != 0 && !environment.Has("MUSTER_COORDINATOR")) {
    given.coordinator = absl::StrCat(":", options.bind->port);
  }
  MUSTER_ASSIGN_OR_RETURN(Placement placement,
                          Detect(environment, given, OuterLaunchers(environment)));
  if (!placement.port_to_be_agreed || placement.world_size == 1) return placement;
  return absl::InvalidArgumentError(
      "MPICH gives no port for the coordinator; give --coordinator HOST:PORT");
}

absl::Status Adopt(const Placement& placement, NodePlacement& result) {
  result.node = placement.rank;
  result.nodes = placement.world_size;
  if (!placement.coordinator) return absl::InvalidArgumentError("give --coordinator HOST:PORT");
  MUSTER_ASSIGN_OR_RETURN(result.coordinators, CoordinatorsOf(placement));
  if (!placement.coordinator_host_given) result.job_id = placement.job_id;
  return absl::OkStatus();
}

absl::Status PlaceByFlags(const NodeOptions& options, const Environment& environment,
                          NodePlacement& result) {
  result.nodes = options.nodes.value_or(0);
  result.node = options.node.value_or(result.nodes == 1 ? 0 : -1);
  const bool flag = !options.coordinator.empty();
  const std::string text =
      flag ? options.coordinator : environment.Get("MUSTER_COORDINATOR").value_or("");
  if (text.empty()) {
    return absl::InvalidArgumentError(
        "no launcher says where the coordinator is; give --coordinator HOST:PORT, with the host of "
        "--node-rank 0 or of `muster serve`");
  }
  absl::StatusOr<std::vector<HostPort>> addresses = ParseAddressList(text);
  if (!addresses.ok())
    return WithContext(addresses.status(), flag ? "--coordinator" : "MUSTER_COORDINATOR");
  result.coordinators = *std::move(addresses);
  return absl::OkStatus();
}

// On the first of the coordinators' addresses that is this node's, and that none has taken.
absl::Status HostIfVacant(const NodeOptions& options, NodePlacement& result) {
  for (const HostPort& address : result.coordinators) {
    if (!IsKnownToBeOwnHost(address)) continue;
    absl::StatusOr<UniqueFd> listener = ListenAt(BindAddressFor(address, options.bind));
    if (IsPortTaken(listener.status())) continue;
    MUSTER_ASSIGN_OR_RETURN(result.listener, std::move(listener));
    if (options.elected) {
      result.own_candidate = address;
    } else {
      result.node = 0;
    }
    break;
  }
  return absl::OkStatus();
}

absl::Status HostIfOwn(const NodeOptions& options, Hosting hosting, NodePlacement& result) {
  const HostPort address = result.coordinators.front();
  const bool derived = !result.job_id.empty();
  const absl::StatusOr<bool> own =
      result.coordinators.size() > 1 ? std::ranges::any_of(result.coordinators, IsKnownToBeOwnHost)
                                     : IsOwnHost(address);
  const HostingChoice choice = ChooseToHost(hosting, own.value_or(derived), derived);
  if (choice == HostingChoice::kJoin) return absl::OkStatus();
  if (choice == HostingChoice::kWrongNode) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "this host is to run the coordinator, but the launcher's address, %s, is another host's; "
        "give --coordinator HOST:PORT",
        JoinAddresses(result.coordinators, " or ")));
  }
  absl::StatusOr<UniqueFd> listener = ListenAt(BindAddressFor(address, options.bind));
  if (IsPortTaken(listener.status()) && choice == HostingChoice::kHostUnlessProvided) {
    const absl::StatusOr<Reading> owner = Probe(address, absl::Seconds(5));
    if (owner.ok() ? owner->report.standalone : IsRefusal(owner.status())) return absl::OkStatus();
  }
  if (IsPortTaken(listener.status())) {
    return absl::FailedPreconditionError(absl::StrCat(
        listener.status().message(), "; give this job another port with --coordinator HOST:PORT"));
  }
  MUSTER_ASSIGN_OR_RETURN(result.listener, std::move(listener));
  // Of the launcher's several addresses, some may be a bridge's that every node has.
  if (!options.bind && (result.coordinators.size() > 1 || !Resolve(address).ok())) {
    result.coordinators = {{kLoopback, address.port}};
  }
  return absl::OkStatus();
}

absl::Status ChooseHosting(const NodeOptions& options, const Environment& environment, bool first,
                           NodePlacement& result) {
  MUSTER_ASSIGN_OR_RETURN(const Hosting hosting, ReadHosting(environment));
  if (hosting == Hosting::kProvided) return absl::OkStatus();
  const bool listed = result.job_id.empty() && result.coordinators.size() > 1;
  const bool unnumbered_initial = result.node < 0 && result.nodes > 0 && !listed;
  if (options.elected || unnumbered_initial) return HostIfVacant(options, result);
  if (first && !listed)
    return HostIfOwn(options, options.bind ? Hosting::kHosted : hosting, result);
  if (!listed && !std::ranges::all_of(result.coordinators, IsKnownToBeOwnHost)) {
    std::erase_if(result.coordinators, IsKnownToBeOwnHost);
  }
  return absl::OkStatus();
}

// `placement` is null unless a launcher has placed this node.
absl::Status ChooseToken(const Placement* placement, NodePlacement& result) {
  MUSTER_ASSIGN_OR_RETURN(const Token token, FindToken());
  result.token = token.secret;
  result.token_file = token.own_file;
  const Placement launched = placement != nullptr ? *placement : Placement();
  if (!token.given()) result.owner = launched.job_id.empty() ? "" : "job/" + launched.job_id;
  const auto is_loopback = [](const HostPort& address) { return IsLoopbackHost(address.host); };
  return std::ranges::all_of(result.coordinators, is_loopback)
             ? absl::OkStatus()
             : CheckSharedBy(launched.launcher, token);
}

// The pods of an elastic Kubeflow job have no numbers, and meet at a rendezvous.
bool IsElasticPod(const NodeOptions& options, const Environment& environment) {
  return placement::InKubeflowPod(environment) && environment.Has("PET_RDZV_ENDPOINT") &&
         !environment.Has("PET_NODE_RANK") && !IsNested(environment) && !options.node &&
         options.nodes != 1;
}

// The job starts with its fewest pods. The pod that the address names runs the coordinator, which
// numbers the others.
absl::StatusOr<NodePlacement> PlaceElasticPod(NodeOptions options, const Environment& environment) {
  if (!options.nodes) {
    MUSTER_ASSIGN_OR_RETURN(const placement::PodRange pods, placement::ReadPodRange(environment));
    options.nodes = pods.fewest;
  }
  options.node = 0;  // For the address, which is the same on every pod.
  MUSTER_ASSIGN_OR_RETURN(const Placement first, PlaceByLauncher(options, environment));
  NodePlacement result = {.node = -1, .nodes = *options.nodes};
  MUSTER_ASSIGN_OR_RETURN(result.coordinators, CoordinatorsOf(first));
  MUSTER_RETURN_IF_ERROR(ChooseToken(&first, result));
  MUSTER_RETURN_IF_ERROR(ChooseHosting(options, environment, /*first=*/false, result));
  return result;
}

}  // namespace

absl::StatusOr<NodePlacement> FindNodePlacement(const NodeOptions& options,
                                                const Environment& environment) {
  if (IsElasticPod(options, environment)) return PlaceElasticPod(options, environment);
  const bool has_address = !options.coordinator.empty();
  const bool asked = has_address || options.nodes.value_or(1) > 1 || options.node.value_or(0) > 0;
  const bool by_flags =
      options.node && has_address && !absl::StartsWith(Trim(options.coordinator), ":");
  const bool launched =
      !OuterLaunchers(environment).empty() && !by_flags && (asked || options.nodes != 1);
  absl::StatusOr<Placement> placement =
      launched ? PlaceByLauncher(options, environment) : Placement();
  if (!launched && !asked && !options.nodes && !IsNested(environment)) {
    // RANK and WORLD_SIZE that the user has set are meant for the program.
    const absl::Status alone = placement::CheckAlone(environment, {.by_hand = false});
    if (!alone.ok()) placement = alone;
  }
  if (!asked && (!placement.ok() || placement->world_size == 1 ||
                 placement::HasSeveralOnAHost(environment))) {
    return AloneIfMeantToBe(options, environment, placement);
  }
  MUSTER_RETURN_IF_ERROR(placement.status());

  NodePlacement result;
  // A launcher of this one process, such as a lone srun, does not make it the first node.
  const bool placed = launched && (placement->world_size > 1 || !placement->coordinator_host_given);
  MUSTER_RETURN_IF_ERROR(placed ? Adopt(*placement, result)
                                : PlaceByFlags(options, environment, result));
  MUSTER_RETURN_IF_ERROR(ChooseToken(placed ? &*placement : nullptr, result));
  const bool first = placed ? placement->hosts_coordinator : result.node == 0;
  MUSTER_RETURN_IF_ERROR(ChooseHosting(options, environment, first, result));
  return result;
}

}  // namespace muster::launch
