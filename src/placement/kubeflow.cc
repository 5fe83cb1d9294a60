// The PET_ variables, which stand for torchrun's flags. Kubeflow sets them in a job's pods.

#include <absl/strings/str_cat.h>

#include "base/limits.h"
#include "base/status.h"
#include "placement/detectors.h"

namespace muster::placement {
namespace {

constexpr std::int64_t kDefaultMasterPort = 29500;
constexpr std::int64_t kDefaultRendezvousPort = 29400;

Number FixedPods(const Environment& environment) {
  MUSTER_ASSIGN_OR_RETURN(const PodRange pods, ReadPodRange(environment));
  if (pods.fewest == pods.most) return Sourced<std::int64_t>{pods.most, {"PET_NNODES"}};
  return Malformed("PET_NNODES", absl::StrCat(pods.fewest, ":", pods.most),
                   "is the range of an elastic job; start the program with `muster run`");
}

Number PodRank(const Environment& environment, const Number& pods) {
  if (environment.Has("PET_NODE_RANK")) return ReadNumber(environment, "PET_NODE_RANK");
  if (pods.ok() && pods->value == 1) return Sourced<std::int64_t>{0, {}};
  return absl::InvalidArgumentError(
      "PET_NODE_RANK is not set; start the program with `muster run`, which numbers the pods");
}

// HOST or HOST:PORT.
void ReadEndpoint(const Sourced<std::string>& endpoint, LauncherReading& reading) {
  std::optional<std::string> host = ParseHost(endpoint.value);
  std::optional<std::uint16_t> port = kDefaultRendezvousPort;
  if (const std::size_t colon = endpoint.value.rfind(':'); !host && colon != std::string::npos) {
    host = ParseHost(endpoint.value.substr(0, colon));
    port = ParsePort(endpoint.value.substr(colon + 1));
  }
  if (!host || !port) {
    reading.hosts = Malformed(endpoint, "is neither HOST nor HOST:PORT");
    return;
  }
  reading.hosts = Sourced<std::vector<std::string>>{{*host}, endpoint.variables};
  reading.port = Sourced<std::int64_t>{PortFor(*port + 1), endpoint.variables};
}

}  // namespace

// The PET_ variables number the pods of one Job, so they are wrong for a JobSet of several. RANK
// and WORLD_SIZE are a PyTorchJob's, or those of a launcher within the pod.
bool InKubeflowPod(const Environment& environment) {
  return environment.Has("PET_NNODES") && !environment.Has("MUSTER_JOB_INDEX") &&
         !(environment.Has("RANK") && environment.Has("WORLD_SIZE"));
}

absl::StatusOr<PodRange> ReadPodRange(const Environment& environment) {
  MUSTER_ASSIGN_OR_RETURN(const auto text, ReadText(environment, "PET_NNODES"));
  const absl::string_view range = text.value;
  const std::size_t colon = range.find(':');
  const std::int64_t fewest = ParseDigits(range.substr(0, colon)).value_or(0);
  const std::int64_t most =
      colon == absl::string_view::npos ? fewest : ParseDigits(range.substr(colon + 1)).value_or(0);
  if (fewest < 1 || most < fewest || most > kMaxRanks) {
    return Malformed(text, absl::StrCat("is neither N nor MIN:MAX, from 1 to ", kMaxRanks));
  }
  return PodRange{static_cast<int>(fewest), static_cast<int>(most)};
}

LauncherReading ReadKubeflow(const Environment& environment, const ExplicitPlacement& known) {
  const Number pods =
      known.world_size ? Sourced<std::int64_t>{*known.world_size, {}} : FixedPods(environment);
  LauncherReading reading = {.rank = PodRank(environment, pods), .world_size = pods};
  const auto text = [&](const char* name) { return environment.Get(name).value_or(""); };
  if (const Text endpoint = ReadText(environment, "PET_RDZV_ENDPOINT"); endpoint.ok()) {
    ReadEndpoint(*endpoint, reading);
    reading.job_id = absl::StrCat(endpoint->value, "/", text("PET_RDZV_ID"));
  } else if (environment.Has("PET_MASTER_ADDR")) {
    reading.hosts = ReadHost(environment, "PET_MASTER_ADDR");
    reading.port = environment.Has("PET_MASTER_PORT")
                       ? PortBeside(environment, "PET_MASTER_PORT")
                       : Sourced<std::int64_t>{PortFor(kDefaultMasterPort + 1), {}};
    reading.job_id = absl::StrCat(text("PET_MASTER_ADDR"), ":", text("PET_MASTER_PORT"));
  }
  return reading;
}

}  // namespace muster::placement
