// `muster env`, on environments that real launchers made.

#include <fstream>
#include <string>
#include <vector>

#include <absl/strings/str_cat.h>
#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include "support/process.h"

namespace muster {
namespace {

using Json = nlohmann::json;
using test::Process;
using testing::HasSubstr;

Process MusterEnv(std::vector<std::string> command, const std::vector<std::string>& flags = {}) {
  command.insert(command.begin(), {"env", "-i"});
  command.insert(command.end(), {MUSTER_CLI_PATH, "env"});
  command.insert(command.end(), flags.begin(), flags.end());
  return Process(command);
}

void Check(const Json& example) {
  std::vector<std::string> variables;
  for (const auto& [name, value] : example.at("env").items()) {
    variables.push_back(absl::StrCat(name, "=", value.get<std::string>()));
  }
  Process env = MusterEnv(variables, {"--json"});
  if (example.contains("expect_error")) {
    EXPECT_EQ(env.Wait(), 2);
    EXPECT_THAT(env.err(), HasSubstr(example.at("expect_error").get<std::string>()));
    EXPECT_EQ(env.out(), "");
    return;
  }
  ASSERT_EQ(env.Wait(), 0) << env.err();
  const Json printed = Json::parse(env.out());
  for (const auto& [key, value] : example.at("expect").items()) {
    EXPECT_EQ(printed.at(key).dump(), value.dump()) << key;
  }
}

TEST(EnvCommandTest, GivesTheExpectedResultInEveryLauncherCase) {
  const Json cases = Json::parse(std::ifstream("launcher_cases.json")).at("cases");
  ASSERT_FALSE(cases.empty());
  for (const Json& example : cases) {
    SCOPED_TRACE(example.at("name").get<std::string>());
    Check(example);
  }
}

TEST(EnvCommandTest, ShowsEachValuesSourceAndTheLaunchersThatLost) {
  Process env = MusterEnv({"TORCHELASTIC_RUN_ID=none", "RANK=1", "MUSTER_WORLD_SIZE=2",
                           "MASTER_ADDR=head", "MASTER_PORT=29500", "SLURM_STEP_NODELIST=n1"});
  ASSERT_EQ(env.Wait(), 0) << env.err();
  EXPECT_EQ(env.out(), R"(launcher           torchrun
rank               1  (RANK)
world_size         2  (MUSTER_WORLD_SIZE)
local_rank         0
coordinator        head:62269  (MASTER_ADDR, MASTER_PORT)
hosts_coordinator  no
job_id             torchrun:29500/none
also_matched       slurm
)");
}

TEST(EnvCommandTest, WarnsOnStderrInAnAllocationWithoutSrun) {
  Process env = MusterEnv({"SLURM_JOB_ID=7"}, {"--json"});
  ASSERT_EQ(env.Wait(), 0);
  EXPECT_THAT(env.err(), HasSubstr("srun was not used"));
  EXPECT_TRUE(Json::parse(env.out()).at("coordinator").is_null());
}

TEST(EnvCommandTest, PrintsValidJsonWhateverAVariableHoldsAndNeverTheToken) {
  Process env = MusterEnv({"TORCHELASTIC_RUN_ID=\"\xff\n\x1b", "RANK=0", "WORLD_SIZE=1",
                           "MASTER_ADDR=a", "MASTER_PORT=1", "MUSTER_TOKEN=secret"},
                          {"--json"});
  ASSERT_EQ(env.Wait(), 0) << env.err();
  EXPECT_TRUE(Json::accept(env.out())) << env.out();
  EXPECT_THAT(env.out(), testing::Not(HasSubstr("secret")));
}

TEST(EnvCommandTest, LeavesMpichsDescriptorUntouched) {
  // The descriptor is stdout, so a request on it, or closing it, would show.
  Process env =
      MusterEnv({"PMI_FD=1", "PMI_RANK=1", "PMI_SIZE=2", "MPI_LOCALRANKID=1", "MPI_LOCALNRANKS=2"},
                {"--json"});
  ASSERT_EQ(env.Wait(), 0) << env.err();
  EXPECT_EQ(Json::parse(env.out()).at("port_to_be_agreed"), true);
}

}  // namespace
}  // namespace muster
