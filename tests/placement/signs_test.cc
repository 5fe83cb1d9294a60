// Processes of launchers that have no detector.

#include <string>
#include <utility>
#include <vector>

#include <absl/strings/str_split.h>

#include "muster/placement.h"
#include "support/status.h"

namespace muster {
namespace {

using testing::AllOf;
using testing::HasSubstr;

// "A=1 B=2".
Environment Of(const std::string& assignments) {
  Environment::Variables variables;
  for (const absl::string_view each : absl::StrSplit(assignments, ' ')) {
    variables.insert(std::pair<std::string, std::string>(absl::StrSplit(each, '=')));
  }
  return Environment(std::move(variables));
}

// The error must name the first variable of each.
std::vector<std::string> OneOfSeveral() {
  return {"PMI_SIZE=8 PMI_RANK=0",
          "PMI_RANK=5 PBS_JOBID=7",
          "PMI_ID=0",
          "PMIX_RANK=0 SLURM_JOB_ID=7",
          "MV2_COMM_WORLD_SIZE=2 MV2_COMM_WORLD_RANK=0",
          "MPIRUN_NPROCS=2 MPIRUN_RANK=0",
          "JSM_NAMESPACE_SIZE=6 JSM_NAMESPACE_RANK=0 LSB_JOBID=7",
          "FLUX_JOB_SIZE=4 FLUX_TASK_RANK=0 FLUX_URI=local",
          "ALPS_APP_PE=0",
          "MP_PROCS=2 MP_CHILD=0",
          "HOROVOD_SIZE=2 HOROVOD_RANK=0",
          "LSF_PM_TASKID=2 LSB_JOBID=7",
          "PBS_VNODENUM=1",
          "PBS_NODENUM=1",
          "SLURM_PROCID=3 SLURM_JOB_ID=7",
          "TPU_WORKER_ID=1",
          "AWS_BATCH_JOB_NUM_NODES=2 AWS_BATCH_JOB_NODE_INDEX=0",
          "SKYPILOT_NUM_NODES=2 SKYPILOT_NODE_RANK=0",
          "RANK=3",
          "RANK=0",
          "WORLD_SIZE=4",
          "LOCAL_RANK=1",
          "NNODES=2 NODE_RANK=0",
          "JAX_NUM_PROCESSES=2 JAX_PROCESS_ID=0",
          R"(SM_HOSTS=["algo-1","algo-2"])",
          R"(TF_CONFIG={"cluster":{"chief":["a:1"],"worker":["[::1]:1"]},"task":{"index":0}})",
          R"(CLUSTER_SPEC={"task":{"index":0},"cluster":{"workerpool0":["a:1","b:1"]}})"};
}

auto RefusedFor(const std::string& name) {
  return test::StatusIs(absl::StatusCode::kInvalidArgument,
                        AllOf(HasSubstr(name + "="), HasSubstr("MUSTER_RANK")));
}

TEST(SignsTest, OneOfSeveralIsRefusedWithItsVariablesAndTheRemedy) {
  for (const std::string& variables : OneOfSeveral()) {
    const std::string name = variables.substr(0, variables.find('='));
    EXPECT_THAT(Detect(Of(variables)), RefusedFor(name));
    EXPECT_THAT(Detect(Of(variables + " MUSTER_COORDINATOR=head:1")), RefusedFor(name));
    EXPECT_THAT(Detect(Of(variables), {.rank = 0}), RefusedFor(name));
  }
}

TEST(SignsTest, EachRemedyWorks) {
  for (const std::string& variables : OneOfSeveral()) {
    SCOPED_TRACE(variables);
    EXPECT_OK(Detect(Of(variables + " MUSTER_WORLD_SIZE=1")));
    EXPECT_OK(Detect(Of(variables), {.world_size = 1}));
    EXPECT_OK(Detect(Of(variables), {}, {}));
    EXPECT_OK(Detect(Of(variables + " MUSTER_RANK=1 MUSTER_WORLD_SIZE=2 MUSTER_COORDINATOR=a:1")));
  }
}

TEST(SignsTest, ABatchScriptOrALoneProcessIsAWorldOfOne) {
  for (const char* variables :
       {"PBS_JOBID=7 PBS_NODENUM=0 PBS_VNODENUM=0 PBS_NP=8 PBS_NODEFILE=/nodes",
        "LSB_JOBID=7 LSB_DJOB_NUMPROC=8 LSF_PM_TASKID=1", "FLUX_URI=local",
        "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=8 WORLD_SIZE=8 NNODES=2 MASTER_ADDR=n1",
        "SLURM_JOB_ID=7 SLURM_ARRAY_TASK_ID=3", "AWS_BATCH_JOB_ARRAY_INDEX=3",
        "PMI_RANK=0 PMI_SIZE=1", "JSM_NAMESPACE_RANK=0 JSM_NAMESPACE_SIZE=1 PMIX_RANK=0",
        "AWS_BATCH_JOB_NUM_NODES=1 AWS_BATCH_JOB_NODE_INDEX=0", "WORLD_SIZE=1", "LOCAL_RANK=0",
        "LOCAL_RANK=-1 RANK=-1", R"(SM_HOSTS=["algo-1"])", "TF_CONFIG={}",
        R"(TF_CONFIG={"cluster":{"chief":["a:1"]},"job":{"args":["gs://a","gs://b"]}})"}) {
    SCOPED_TRACE(variables);
    ASSERT_OK_AND_ASSIGN(const Placement placement, Detect(Of(variables)));
    EXPECT_EQ(placement.world_size, 1);
  }
}

TEST(SignsTest, ASchedulersOneTaskDoesNotHideTheProcessesThatItStarted) {
  for (const std::string task :
       {"SLURM_JOB_ID=7 SLURM_STEP_NODELIST=n1 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1",
        "TPU_WORKER_HOSTNAMES=localhost TPU_WORKER_ID=0"}) {
    EXPECT_THAT(Detect(Of(task + " RANK=0 WORLD_SIZE=4")), RefusedFor("WORLD_SIZE"));
    EXPECT_THAT(Detect(Of(task + " HOROVOD_RANK=1")), RefusedFor("HOROVOD_RANK"));
    EXPECT_OK(Detect(Of(task + " PMIX_RANK=0 RANK=0")));
  }
}

TEST(SignsTest, AnInnerLauncherOfOneProcessHasTheLastWord) {
  EXPECT_OK(Detect(
      Of("TORCHELASTIC_RUN_ID=x RANK=0 WORLD_SIZE=1 MASTER_ADDR=a MASTER_PORT=1 PMI_RANK=3")));
}

}  // namespace
}  // namespace muster
