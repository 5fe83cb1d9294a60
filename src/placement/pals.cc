// HPE's Parallel Application Launch Service: the mpiexec and aprun of Cray systems with PBS.

#include <xxhash.h>

#include "base/status.h"
#include "placement/detectors.h"

namespace muster::placement {
namespace {

// The application's id is text, such as a UUID.
Number ApplicationPort(const Environment& environment) {
  MUSTER_ASSIGN_OR_RETURN(const auto id, ReadText(environment, "PALS_APID"));
  const XXH64_hash_t hash = XXH3_64bits(id.value.data(), id.value.size());
  return Sourced<std::int64_t>{PortFor(static_cast<std::int64_t>(hash % kDerivedPorts)),
                               id.variables};
}

}  // namespace

// Slurm's plugin for Cray's MPI sets PALS_RANKID too.
bool UnderPals(const Environment& environment) {
  return environment.Has("PALS_RANKID") && !environment.Has("SLURM_STEP_NODELIST");
}

LauncherReading ReadPals(const Environment& environment, const ExplicitPlacement& known) {
  // PALS has no variable for the size. Cray's PMI has one, and PMIx has none.
  const Number size = WorldSize(environment, known, "PMI_SIZE");
  LauncherReading reading = {.rank = ReadNumber(environment, "PALS_RANKID"),
                             .world_size = size,
                             .local_rank = ReadCountOr(environment, "PALS_LOCAL_RANKID", 0),
                             .port = ApplicationPort(environment),
                             .job_id = environment.Get("PALS_APID").value_or(""),
                             .local_size = ReadHint(environment, "PALS_LOCAL_SIZE")};
  if (size.ok() && reading.local_size == size->value) {
    reading.hosts = Sourced<std::vector<std::string>>{{"127.0.0.1"}, {"PALS_LOCAL_SIZE"}};
  } else if (environment.Has("MASTER_ADDR")) {
    reading.hosts = ReadHost(environment, "MASTER_ADDR");
  }
  return reading;
}

}  // namespace muster::placement
