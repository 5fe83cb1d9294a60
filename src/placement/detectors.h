#pragma once

#include <string>

#include "muster/placement.h"
#include "placement/variables.h"

// The parts of DefaultDetectors() that several files share.
namespace muster::placement {

LauncherReading ReadTorchrun(const Environment& environment, const ExplicitPlacement& known);
LauncherReading ReadOpenMpi(const Environment& environment, const ExplicitPlacement& known);
LauncherReading ReadMpich(const Environment& environment, const ExplicitPlacement& known);
LauncherReading ReadSlurm(const Environment& environment, const ExplicitPlacement& known);
LauncherReading ReadTpu(const Environment& environment, const ExplicitPlacement& known);
LauncherReading ReadPyTorchJob(const Environment& environment, const ExplicitPlacement& known);
LauncherReading ReadIndexedJob(const Environment& environment, const ExplicitPlacement& known);

// Whether torchrun's variables are those that `muster run` sets for its workers.
inline constexpr const char* kOwnRunIdPrefix = "muster-";
inline bool IsMusterRunsOwn(const Environment& environment) {
  return environment.Get("TORCHELASTIC_RUN_ID").value_or("").starts_with(kOwnRunIdPrefix);
}

// Whether Slurm or an MPI launcher says that it has started more than one process on some host.
bool HasSeveralOnAHost(const Environment& environment, const Placement& placement);

// Whether srun started this process, or an ancestor. A batch script or salloc's shell is no step.
bool InSlurmStep(const Environment& environment);

// The first host of the Slurm host list in the variable `name`.
Hosts FirstSlurmHost(const Environment& environment, const std::string& name);

// "job.step", or empty outside Slurm.
std::string SlurmJobId(const Environment& environment);

}  // namespace muster::placement
