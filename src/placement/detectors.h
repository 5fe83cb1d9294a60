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
LauncherReading ReadKubeflow(const Environment& environment, const ExplicitPlacement& known);
LauncherReading ReadPals(const Environment& environment, const ExplicitPlacement& known);

bool UnderPals(const Environment& environment);
bool InKubeflowPod(const Environment& environment);

// PET_NNODES. The two differ in an elastic job.
struct PodRange {
  int fewest = 1;
  int most = 1;
};
absl::StatusOr<PodRange> ReadPodRange(const Environment& environment);

// Whether torchrun's variables are those that `muster run` sets for its workers.
inline constexpr const char* kOwnRunIdPrefix = "muster-";
inline bool IsMusterRunsOwn(const Environment& environment) {
  return environment.Get("TORCHELASTIC_RUN_ID").value_or("").starts_with(kOwnRunIdPrefix);
}

// Whether Slurm or an MPI launcher says that it has started more than one process on some host.
bool HasSeveralOnAHost(const Environment& environment);

// Whether this process is one of the tasks that srun started, or is run by one. A batch script is
// not, and neither is a command in the shell of salloc or of `srun --pty`.
bool InSlurmStep(const Environment& environment);
bool InPtyShell(const Environment& environment);

// Whether it counts as a task, but may be a command that was detached from the shell of `srun
// --pty`.
bool MayHaveLeftPtyShell(const Environment& environment);

Number SlurmTasks(const Environment& environment);

// The first host of the Slurm host list in the variable `name`.
Hosts FirstSlurmHost(const Environment& environment, const std::string& name);

// "job.step", or empty outside Slurm.
std::string SlurmJobId(const Environment& environment);

}  // namespace muster::placement
