// TPU slices, and the kinds of Kubernetes job.

#include <algorithm>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_split.h>

#include "base/status.h"
#include "base/text.h"
#include "placement/detectors.h"

namespace muster::placement {
namespace {

using HostList = Sourced<std::vector<std::string>>;

constexpr std::int64_t kTpuPort = 8482;  // As in JAX, so the same firewall rules serve.

std::optional<std::string> HostWithoutPort(absl::string_view text) {
  if (std::optional<std::string> host = ParseHost(text)) return host;
  const std::size_t colon = text.rfind(':');
  if (colon == absl::string_view::npos || !ParsePort(text.substr(colon + 1))) return std::nullopt;
  return ParseHost(text.substr(0, colon));
}

// An error unless `index` is below `count`.
absl::Status CheckBelow(const Sourced<std::int64_t>& index, std::int64_t count,
                        absl::string_view what) {
  if (index.value < count) return absl::OkStatus();
  return Malformed(index.variables.front(), absl::StrCat(index.value),
                   absl::StrCat("is not below ", count, ", ", what));
}

Hosts TpuWorkers(const Environment& environment) {
  const char* name =
      environment.Has("TPU_PROCESS_ADDRESSES") ? "TPU_PROCESS_ADDRESSES" : "TPU_WORKER_HOSTNAMES";
  MUSTER_ASSIGN_OR_RETURN(const auto list, ReadText(environment, name));
  HostList workers = {{}, list.variables};
  for (const absl::string_view entry : absl::StrSplit(list.value, ',')) {
    const std::optional<std::string> host = HostWithoutPort(Trim(entry));
    if (!host) return Malformed(list, absl::StrCat("lists ", Quoted(entry), " as a host"));
    workers.value.push_back(*host);
  }
  return workers;
}

Number TpuSlices(const Environment& environment) {
  Number slices = ReadCountOr(environment, "MEGASCALE_NUM_SLICES", 1);
  if (!slices.ok() || slices->value > 0) return slices;
  return Malformed("MEGASCALE_NUM_SLICES", "0", "is not at least 1");
}

Number TpuWorkerId(const Environment& environment, const Hosts& workers) {
  MUSTER_RETURN_IF_ERROR(workers.status());
  MUSTER_ASSIGN_OR_RETURN(auto id, ReadNumber(environment, "TPU_WORKER_ID"));
  MUSTER_RETURN_IF_ERROR(
      CheckBelow(id, std::ssize(workers->value), "the number in " + workers->variables.front()));
  return id;
}

Number TpuRank(const Environment& environment, const ExplicitPlacement& known,
               const Hosts& workers) {
  MUSTER_ASSIGN_OR_RETURN(const auto id, TpuWorkerId(environment, workers));
  MUSTER_ASSIGN_OR_RETURN(const auto slice, ReadCountOr(environment, "MEGASCALE_SLICE_ID", 0));
  if (!known.world_size) {
    MUSTER_ASSIGN_OR_RETURN(const auto slices, TpuSlices(environment));
    MUSTER_RETURN_IF_ERROR(
        CheckBelow(slice, slices.value, "the number of slices (MEGASCALE_NUM_SLICES)"));
  }
  return Sourced<std::int64_t>{slice.value * std::ssize(workers->value) + id.value,
                               Joined(id.variables, slice.variables)};
}

Number TpuWorldSize(const Environment& environment, const Hosts& workers) {
  MUSTER_RETURN_IF_ERROR(workers.status());
  MUSTER_ASSIGN_OR_RETURN(const auto slices, TpuSlices(environment));
  return Sourced<std::int64_t>{slices.value * std::ssize(workers->value),
                               Joined(workers->variables, slices.variables)};
}

Hosts TpuHost(const Environment& environment, const Hosts& workers) {
  if (const Text address = ReadText(environment, "MEGASCALE_COORDINATOR_ADDRESS"); address.ok()) {
    const std::optional<std::string> host = HostWithoutPort(address->value);
    if (!host) return Malformed(*address, "is neither HOST nor HOST:PORT");
    return HostList{{*host}, address->variables};
  }
  MUSTER_RETURN_IF_ERROR(workers.status());
  return HostList{{workers->value.front()}, workers->variables};
}

// The completion index starts at 0 in every Job of a JobSet.
Number IndexedRank(const Environment& environment) {
  MUSTER_ASSIGN_OR_RETURN(auto pod, ReadCount(environment, "JOB_COMPLETION_INDEX"));
  if (!environment.Has("MUSTER_JOB_INDEX")) return pod;
  MUSTER_ASSIGN_OR_RETURN(const auto job, ReadCount(environment, "MUSTER_JOB_INDEX"));
  MUSTER_ASSIGN_OR_RETURN(const auto pods, ReadCount(environment, "MUSTER_PODS_PER_JOB"));
  MUSTER_RETURN_IF_ERROR(CheckBelow(pod, pods.value, "the value of MUSTER_PODS_PER_JOB"));
  return Sourced<std::int64_t>{pod.value + job.value * pods.value,
                               Joined(Joined(pod.variables, job.variables), pods.variables)};
}

}  // namespace

LauncherReading ReadTpu(const Environment& environment, const ExplicitPlacement& known) {
  const Hosts workers = TpuWorkers(environment);
  LauncherReading reading = {.rank = TpuRank(environment, known, workers),
                             .world_size = TpuWorldSize(environment, workers),
                             .hosts = TpuHost(environment, workers),
                             .port = Sourced<std::int64_t>{kTpuPort, {}}};
  if (const Number id = TpuWorkerId(environment, workers); id.ok()) {
    const std::vector<std::string>& hosts = workers->value;
    const auto own = hosts.begin() + id->value;
    reading.local_rank = Sourced<std::int64_t>{std::count(hosts.begin(), own, *own),
                                               Joined(id->variables, workers->variables)};
    reading.local_size = std::ranges::count(hosts, *own);
  }
  return reading;
}

LauncherReading ReadPyTorchJob(const Environment& environment, const ExplicitPlacement& known) {
  LauncherReading reading = ReadTorchrun(environment, known);
  reading.local_rank.reset();
  reading.local_size.reset();
  // RANK counts pods, but WORLD_SIZE may count the processes that torchrun would start in them.
  // An elastic job has a range here.
  if (IsDigits(environment.Get("PET_NNODES").value_or(""))) {
    reading.world_size = ReadNumber(environment, "PET_NNODES");
  }
  return reading;
}

LauncherReading ReadIndexedJob(const Environment& environment, const ExplicitPlacement& /*known*/) {
  return {.rank = IndexedRank(environment),
          .hosts = Hosts(absl::InvalidArgumentError("an Indexed Job gives its pods no address"))};
}

}  // namespace muster::placement
