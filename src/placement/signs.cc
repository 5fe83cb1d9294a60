// The variables of launchers that have no detector. Without this check, each process of such a job
// would train alone, and all would write to one checkpoint folder.

#include "placement/signs.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include "base/text.h"
#include "placement/variables.h"

namespace muster::placement {
namespace {

// A pair of variables by which a launcher numbers its processes or nodes. Either may be empty.
struct Numbering {
  const char* rank;
  const char* size;
  bool per_process = false;  // A batch script's shell or a lone process never has this rank.
  bool by_hand = false;
  bool from_srun = false;  // srun's MPI plugins set it too.
  int first = 0;
};

constexpr auto kNumberings = std::to_array<Numbering>({
    {.rank = "PMI_RANK", .size = "PMI_SIZE", .per_process = true, .from_srun = true},
    {.rank = "PMI_ID", .size = "", .per_process = true},
    {.rank = "PMIX_RANK", .size = "", .per_process = true, .from_srun = true},
    {.rank = "MV2_COMM_WORLD_RANK", .size = "MV2_COMM_WORLD_SIZE", .per_process = true},
    {.rank = "MPIRUN_RANK", .size = "MPIRUN_NPROCS", .per_process = true},
    {.rank = "JSM_NAMESPACE_RANK", .size = "JSM_NAMESPACE_SIZE", .per_process = true},
    {.rank = "FLUX_TASK_RANK", .size = "FLUX_JOB_SIZE", .per_process = true},
    {.rank = "ALPS_APP_PE", .size = "", .per_process = true},
    {.rank = "MP_CHILD", .size = "MP_PROCS", .per_process = true},
    {.rank = "HOROVOD_RANK", .size = "HOROVOD_SIZE", .per_process = true},
    {.rank = "LSF_PM_TASKID", .size = "", .first = 1},
    {.rank = "PBS_VNODENUM", .size = ""},
    {.rank = "PBS_NODENUM", .size = ""},
    {.rank = "SLURM_PROCID", .size = ""},
    {.rank = "TPU_WORKER_ID", .size = ""},
    {.rank = "AWS_BATCH_JOB_NODE_INDEX", .size = "AWS_BATCH_JOB_NUM_NODES"},
    {.rank = "SKYPILOT_NODE_RANK", .size = "SKYPILOT_NUM_NODES"},
    {.rank = "RANK", .size = "WORLD_SIZE", .per_process = true, .by_hand = true},
    {.rank = "LOCAL_RANK", .size = "LOCAL_WORLD_SIZE", .by_hand = true},
    {.rank = "NODE_RANK", .size = "NNODES", .by_hand = true},
    {.rank = "JAX_PROCESS_ID", .size = "JAX_NUM_PROCESSES", .by_hand = true},
});

// What is no number is no sign: LOCAL_RANK=-1 is a common way to say that there is no job.
std::optional<std::int64_t> NumberIn(const Environment& environment, const char* name) {
  return ParseDigits(environment.Get(name).value_or(""));
}

bool InAllocation(const Environment& environment) {
  return std::ranges::any_of(std::array{"SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "FLUX_URI"},
                             [&](const char* name) { return environment.Has(name); });
}

bool IsSign(const Environment& environment, const Numbering& numbering, const SignRules& rules) {
  if (numbering.by_hand && !rules.by_hand) return false;
  const std::optional<std::int64_t> rank = NumberIn(environment, numbering.rank);
  const std::optional<std::int64_t> size = NumberIn(environment, numbering.size);
  // A batch script often exports a size for the launcher that it is about to start.
  if (!rank) return size > 1 && !InAllocation(environment);
  if (*rank > numbering.first) return true;
  // An interactive shell keeps those of the step that it is the first task of.
  if (numbering.from_srun && environment.Has("SLURM_STEP_NODELIST")) return false;
  return size ? *size > 1 : numbering.per_process && rules.first_rank;
}

// The addresses in {"cluster": {"chief": ["a:1"], "worker": ["b:1", "c:1"]}, "task": ...}.
int TasksOfCluster(absl::string_view json) {
  const std::size_t start = json.find("\"cluster\"");
  if (start == absl::string_view::npos) return 0;
  int tasks = 0;
  bool quoted = false;
  for (const absl::string_view piece :
       absl::StrSplit(json.substr(start, json.find('}', start) - start), '"')) {
    if (quoted && absl::StrContains(piece, ':')) ++tasks;
    quoted = !quoted;
  }
  return tasks;
}

}  // namespace

absl::Status CheckAlone(const Environment& environment, const SignRules& rules) {
  std::vector<std::string> signs;
  const auto note = [&](const char* name) {
    if (const auto value = environment.Get(name))
      signs.push_back(absl::StrCat(name, "=", Quoted(*value)));
  };
  // One launcher sets several of these, as jsrun does PMIX_RANK, and one size speaks for all.
  SignRules own = rules;
  own.first_rank &= std::ranges::none_of(kNumberings, [&](const Numbering& each) {
    return each.per_process && NumberIn(environment, each.size) == 1;
  });
  for (const Numbering& numbering : kNumberings) {
    if (!IsSign(environment, numbering, own)) continue;
    note(numbering.rank);
    note(numbering.size);
  }
  // SageMaker's is a list such as ["algo-1","algo-2"].
  if (absl::StrContains(environment.Get("SM_HOSTS").value_or(""), ',')) note("SM_HOSTS");
  for (const char* name : {"TF_CONFIG", "CLUSTER_SPEC"}) {
    if (TasksOfCluster(environment.Get(name).value_or("")) > 1) note(name);
  }
  if (signs.empty()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("this process has signs of a larger job (",
                                                 absl::StrJoin(signs, ", "),
                                                 "), in which no detector can place it"));
}

}  // namespace muster::placement
