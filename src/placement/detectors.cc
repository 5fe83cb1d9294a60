// The order of the launchers, and the two that need only a few lines: Muster's own and torchrun.

#include "placement/detectors.h"

#include <algorithm>
#include <utility>

#include <absl/strings/str_cat.h>

namespace muster {
namespace placement {
namespace {

std::function<bool(const Environment&)> AllSet(std::vector<std::string> names) {
  return [names = std::move(names)](const Environment& environment) {
    return std::ranges::all_of(names, [&](const auto& name) { return environment.Has(name); });
  };
}

bool OnTpu(const Environment& environment) {
  return environment.Has("TPU_PROCESS_ADDRESSES") || environment.Has("TPU_WORKER_HOSTNAMES");
}

// Detect reads the other MUSTER_ variables itself, as they apply under any launcher.
LauncherReading ReadMuster(const Environment& environment, const ExplicitPlacement& /*known*/) {
  return {.rank = ReadNumber(environment, "MUSTER_RANK")};
}

}  // namespace

LauncherReading ReadTorchrun(const Environment& environment, const ExplicitPlacement& /*known*/) {
  const auto text = [&](const char* name) { return environment.Get(name).value_or(""); };
  return {.rank = ReadNumber(environment, "RANK"),
          .world_size = ReadNumber(environment, "WORLD_SIZE"),
          .local_rank = ReadCountOr(environment, "LOCAL_RANK", 0),
          .hosts = ReadHost(environment, "MASTER_ADDR"),
          .port = PortBeside(environment, "MASTER_PORT"),
          // Not MASTER_ADDR, which is often "localhost" on the first node alone.
          .job_id = absl::StrCat(text("MASTER_PORT"), "/", text("TORCHELASTIC_RUN_ID")),
          .local_size = ReadHint(environment, "LOCAL_WORLD_SIZE")};
}

bool HasSeveralOnAHost(const Environment& environment) {
  for (const char* name : {"OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "PALS_LOCAL_SIZE"}) {
    if (const std::optional<std::int64_t> size = ReadHint(environment, name)) return *size > 1;
  }
  const std::int64_t nodes = ReadHint(environment, "SLURM_STEP_NUM_NODES").value_or(0);
  const Number tasks = SlurmTasks(environment);
  return InSlurmStep(environment) && tasks.ok() && nodes > 0 && nodes < tasks->value;
}

}  // namespace placement

std::vector<Detector> DefaultDetectors() {
  using placement::AllSet;
  return {
      {"muster", AllSet({"MUSTER_RANK"}), placement::ReadMuster},
      {"torchrun", AllSet({"TORCHELASTIC_RUN_ID"}), placement::ReadTorchrun},
      {"openmpi", AllSet({"OMPI_COMM_WORLD_RANK"}), placement::ReadOpenMpi},
      // Not PMI_RANK, which `srun --mpi=pmi2` sets too.
      {"mpich", AllSet({"MPI_LOCALRANKID"}), placement::ReadMpich},
      {"slurm", placement::InSlurmStep, placement::ReadSlurm},
      {"tpu", placement::OnTpu, placement::ReadTpu},
      {"kubernetes", AllSet({"KUBERNETES_SERVICE_HOST", "RANK", "WORLD_SIZE"}),
       placement::ReadPyTorchJob},
      {"kubernetes", placement::InKubeflowPod, placement::ReadKubeflow},
      {"kubernetes", AllSet({"JOB_COMPLETION_INDEX"}), placement::ReadIndexedJob},
      // torchrun's variables, set by hand.
      {"torchrun",
       [](const Environment& environment) {
         return environment.Has("RANK") && environment.Has("WORLD_SIZE");
       },
       placement::ReadTorchrun},
      // After those, since a wrapper that sets them makes up for what PALS does not give.
      {"pals", placement::UnderPals, placement::ReadPals},
  };
}

}  // namespace muster
