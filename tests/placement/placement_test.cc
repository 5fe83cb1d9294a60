#include "muster/placement.h"

#include <unistd.h>

#include <random>
#include <string>
#include <utility>

#include "base/text.h"
#include "net/address.h"
#include "support/status.h"

namespace muster {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using Variables = Environment::Variables;

absl::StatusOr<Placement> Find(Variables variables, const ExplicitPlacement& given = {}) {
  return Detect(Environment(std::move(variables)), given);
}

auto Refused(const testing::Matcher<std::string>& message) {
  return test::StatusIs(absl::StatusCode::kInvalidArgument, message);
}

// An empty value unsets.
Variables With(const Variables& base, Variables changes) {
  changes.insert(base.begin(), base.end());
  return changes;
}

Variables Worker() {
  return {{"MUSTER_COORDINATOR", "head:29510"}, {"MUSTER_RANK", "2"}, {"MUSTER_WORLD_SIZE", "4"}};
}

Variables Torchrun() {
  return {{"TORCHELASTIC_RUN_ID", "none"},
          {"RANK", "2"},
          {"WORLD_SIZE", "4"},
          {"LOCAL_RANK", "1"},
          {"MASTER_ADDR", "head"},
          {"MASTER_PORT", "29500"}};
}

Variables OpenMpi(const std::string& name, const std::string& uri) {
  return {{"OMPI_COMM_WORLD_RANK", "2"},
          {"OMPI_COMM_WORLD_SIZE", "4"},
          {"OMPI_COMM_WORLD_LOCAL_RANK", "1"},
          {name, uri}};
}

Variables OpenMpi4(const std::string& uri = "65536.0;tcp://10.0.0.5:1;tcp6://[2001:db8::5]:2") {
  return OpenMpi("OMPI_MCA_orte_hnp_uri", uri);
}

Variables OpenMpi5(const std::string& uri = "prterun-gpu-a-7@0.1;tcp4://127.0.0.1:1") {
  return With(OpenMpi("PMIX_SERVER_URI41", uri), {{"OMPI_COMM_WORLD_LOCAL_SIZE", "2"}});
}

Variables Slurm() {
  return {{"SLURM_JOB_ID", "5000"},      {"SLURM_STEP_ID", "0"},
          {"SLURM_PROCID", "2"},         {"SLURM_LOCALID", "1"},
          {"SLURM_STEP_NUM_TASKS", "4"}, {"SLURM_STEP_NODELIST", "n[08-10,12]-ib,m1"}};
}

Variables Mpich() {
  return {{"PMI_RANK", "2"}, {"PMI_SIZE", "4"}, {"MPI_LOCALRANKID", "2"}, {"MPI_LOCALNRANKS", "4"}};
}

Variables Tpu() {
  return {{"TPU_PROCESS_ADDRESSES", "a:1,b:1,b:2,[2001:db8::5]:1"},
          {"TPU_WORKER_ID", "2"},
          {"MEGASCALE_NUM_SLICES", "1"},
          {"MEGASCALE_SLICE_ID", "0"}};
}

Variables JobSet() {
  return {{"JOB_COMPLETION_INDEX", "0"},
          {"MUSTER_JOB_INDEX", "1"},
          {"MUSTER_PODS_PER_JOB", "2"},
          {"MUSTER_WORLD_SIZE", "4"},
          {"MUSTER_COORDINATOR", "head:7000"}};
}

Variables Pals() {
  return {{"PALS_RANKID", "2"},
          {"PALS_LOCAL_RANKID", "0"},
          {"PMI_SIZE", "4"},
          {"MASTER_ADDR", "head"},
          {"PALS_APID", "0a1b"}};
}

Variables Kubeflow() {
  return {{"PET_NNODES", "4"},
          {"PET_NODE_RANK", "2"},
          {"PET_MASTER_ADDR", "head"},
          {"PET_MASTER_PORT", "29500"}};
}

// Rank 2 of 4 under each.
std::vector<Variables> EveryLauncher() {
  return {Worker(), Torchrun(), OpenMpi4(), OpenMpi5(), Mpich(),
          Slurm(),  Tpu(),      JobSet(),   Pals(),     Kubeflow()};
}

TEST(PlacementTest, WithNoVariablesAProcessIsAlone) {
  ASSERT_OK_AND_ASSIGN(const Placement placement, Find({}));
  EXPECT_FALSE(placement.coordinator);
  EXPECT_EQ(placement.world_size, 1);
  EXPECT_TRUE(placement.hosts_coordinator);
  EXPECT_THAT(placement.warnings, IsEmpty());
}

TEST(PlacementTest, AWorkerWithHalfItsPlaceNeverTrainsAlone) {
  for (const auto& [name, value] : Worker()) {
    EXPECT_THAT(Find(With(Worker(), {{name, ""}})), Refused(HasSubstr(name + " is not set")));
  }
  EXPECT_THAT(Find({}, {.rank = 1}), Refused(HasSubstr("MUSTER_WORLD_SIZE")));
  EXPECT_THAT(Find({}, {.world_size = 2}), Refused(HasSubstr("MUSTER_RANK")));
}

TEST(PlacementTest, WarnsAProcessThatIsAloneButMayNotMeanToBe) {
  ASSERT_OK_AND_ASSIGN(const Placement batch, Find({{"SLURM_JOB_ID", "7"}, {"SLURM_NTASKS", "4"}}));
  EXPECT_EQ(batch.world_size, 1);
  EXPECT_THAT(batch.warnings, ElementsAre(HasSubstr("srun was not used")));

  ASSERT_OK_AND_ASSIGN(const Placement stray, Find({{"MUSTER_COORDINATOR", "head:1"}}));
  EXPECT_THAT(stray.warnings, ElementsAre(HasSubstr("MUSTER_RANK")));
}

TEST(PlacementTest, ArgumentsWinOneByOneUnderEveryLauncher) {
  for (const Variables& launcher : EveryLauncher()) {
    const Variables variables = With(launcher, {{"MUSTER_COORDINATOR", "head:1"}});
    ASSERT_OK_AND_ASSIGN(const Placement base, Find(variables));
    const auto values = [&](const ExplicitPlacement& given) {
      const Placement found = Find(variables, given).value_or(Placement());
      EXPECT_EQ(found.launcher, base.launcher);
      return std::tuple(found.rank, found.world_size, found.local_rank,
                        found.coordinator.value_or(""));
    };
    EXPECT_THAT(values({.rank = 3}), testing::FieldsAre(3, 4, base.local_rank, "head:1"));
    EXPECT_THAT(values({.world_size = 9}), testing::FieldsAre(2, 9, base.local_rank, "head:1"));
    EXPECT_THAT(values({.local_rank = 3}), testing::FieldsAre(2, 4, 3, "head:1"));
    EXPECT_THAT(values({.coordinator = "b:2"}), testing::FieldsAre(2, 4, base.local_rank, "b:2"));
  }
}

TEST(PlacementTest, WhatIsReplacedCannotCauseAnError) {
  for (Variables variables : EveryLauncher()) {
    for (auto& [name, value] : variables) value = "?";
    EXPECT_OK(Find(variables, {.coordinator = "a:1", .rank = 1, .world_size = 2, .local_rank = 0}));
  }
  EXPECT_OK(Find(With(Torchrun(), {{"WORLD_SIZE", "?"}, {"MUSTER_WORLD_SIZE", "3"}})));
  EXPECT_OK(Find(With(Torchrun(), {{"LOCAL_RANK", "?"}, {"MUSTER_LOCAL_RANK", "0"}})));
  EXPECT_OK(Find(With(Torchrun(), {{"MASTER_PORT", "?"}, {"MUSTER_COORDINATOR", ":1"}})));
}

TEST(PlacementTest, ABadArgumentIsNamed) {
  for (const ExplicitPlacement& given : std::vector<ExplicitPlacement>{{.coordinator = ""},
                                                                       {.coordinator = ":1"},
                                                                       {.rank = -1},
                                                                       {.rank = 4},
                                                                       {.world_size = 0},
                                                                       {.local_rank = -1}}) {
    EXPECT_THAT(Find(Worker(), given), Refused(HasSubstr("argument")));
  }
}

TEST(PlacementTest, AMalformedValueIsNamedUnderEveryLauncher) {
  const std::string huge(100000, '9');
  for (const Variables& launcher : EveryLauncher()) {
    for (const auto& [name, good] : launcher) {
      if (name == "TORCHELASTIC_RUN_ID" || name == "PALS_APID") continue;  // Any text will do.
      for (const std::string bad : {"+1", "1 2", "\x1b[2J\n\xff", "$(x)", " ", huge.c_str()}) {
        const absl::StatusOr<Placement> placement = Find(With(launcher, {{name, bad}}));
        EXPECT_THAT(placement, Refused(AllOf(HasSubstr(name), testing::SizeIs(testing::Lt(700)))));
        EXPECT_EQ(Printable(placement.status().message()), placement.status().message());
      }
    }
  }
}

TEST(PlacementTest, ANumberIsDigitsAlone) {
  for (const char* bad : {"-1", "0x1", "1.0", "1e0", "two", "4", "4294967297"}) {
    EXPECT_THAT(Find(With(Worker(), {{"MUSTER_RANK", bad}})),
                Refused(AllOf(HasSubstr("MUSTER_RANK"), HasSubstr(bad))));
  }
  EXPECT_THAT(Find(With(Worker(), {{"MUSTER_RANK", "1\r"}})),
              Refused(HasSubstr("carriage return")));
  EXPECT_EQ(Find(With(Worker(), {{"MUSTER_RANK", "003"}})).value_or(Placement()).rank, 3);
}

TEST(PlacementTest, ABadCoordinatorIsShown) {
  for (const char* bad : {"head", "head:0", "head:65536", "head:", "::1:7000", "[::1]", "[head]:1",
                          "tcp://head:1", "he ad:1", ":7000"}) {
    EXPECT_THAT(Find(With(Worker(), {{"MUSTER_COORDINATOR", bad}})),
                Refused(AllOf(HasSubstr("MUSTER_COORDINATOR"), HasSubstr(bad))));
  }
}

TEST(PlacementTest, DamagedValuesGiveAnErrorOrASoundPlacement) {
  std::mt19937 random(1);
  const std::string marks = "0189-,.:;@[]%/a \xff";
  const std::vector<Variables> launchers = EveryLauncher();
  int accepted = 0;
  constexpr int kRounds = 20000;
  for (int round = 0; round < kRounds; ++round) {
    Variables variables = launchers[random() % launchers.size()];
    const auto chosen = static_cast<std::ptrdiff_t>(random() % variables.size());
    std::string& value = std::next(variables.begin(), chosen)->second;
    for (int edits = 1 + round % 3; edits > 0; --edits) {
      const std::size_t at = random() % (value.size() + 1);
      const std::size_t cut = random() % 4;
      value.replace(at, cut, marks, random() % (marks.size() + 1), 1);
    }
    const absl::StatusOr<Placement> placement = Find(variables);
    if (!placement.ok()) {
      ASSERT_EQ(placement.status().code(), absl::StatusCode::kInvalidArgument);
      continue;
    }
    ++accepted;
    ASSERT_TRUE(placement->rank >= 0 && placement->rank < placement->world_size) << value;
    if (placement->coordinator) {
      ASSERT_OK(HostPort::Parse(*placement->coordinator));
    }
  }
  EXPECT_GT(accepted, kRounds / 20);
  EXPECT_LT(accepted, kRounds / 2);
}

TEST(PlacementTest, AUriOfUnknownFormIsShownWithTheWayAroundIt) {
  for (const auto& [name, uri] : {std::pair("OMPI_MCA_orte_hnp_uri", "7.0;quic://head"),
                                  std::pair("PMIX_SERVER_URI41", "next.7;quic://head")}) {
    EXPECT_THAT(Find(OpenMpi(name, uri)),
                Refused(AllOf(HasSubstr(name), HasSubstr(uri),
                              HasSubstr("MUSTER_COORDINATOR=HOST:PORT replaces it"))));
    EXPECT_OK(Find(With(OpenMpi(name, uri), {{"MUSTER_COORDINATOR", "head:1"}})));
  }
}

TEST(PlacementTest, OpenMpi4OffersEveryAddressThatOthersCouldReach) {
  ASSERT_OK_AND_ASSIGN(const Placement placement,
                       Find(OpenMpi4("65536.0;tcp://127.0.0.1,169.254.0.1,172.17.0.1,10.0.0.5:1;"
                                     "tcp6://[fe80::1,2001:db8::5]:2")));
  EXPECT_EQ(placement.coordinator, "172.17.0.1:61441");
  EXPECT_THAT(placement.other_addresses, ElementsAre("10.0.0.5:61441", "[2001:db8::5]:61441"));
}

TEST(PlacementTest, JobsThatShareAPortHaveDifferentIds) {
  const std::string many = std::string(240, 'a');
  for (const auto& [one, other] :
       {std::pair(OpenMpi4("65536.0;tcp://a:1"), OpenMpi4("268500992.0;tcp://a:1")),
        std::pair(OpenMpi5("p-" + many + "-1@0.0;"), OpenMpi5("p-" + many + "-4097@0.0;")),
        std::pair(Slurm(), With(Slurm(), {{"SLURM_JOB_ID", "9096"}})),
        std::pair(Torchrun(), With(Torchrun(), {{"MASTER_PORT", "33596"}}))}) {
    ASSERT_OK_AND_ASSIGN(const Placement first, Find(one));
    ASSERT_OK_AND_ASSIGN(const Placement second, Find(other));
    EXPECT_EQ(first.coordinator, second.coordinator);
    EXPECT_NE(first.job_id, second.job_id);
    EXPECT_LE(first.job_id.size(), 200);
  }
}

TEST(PlacementTest, RanksOfOneJobShareItsIdThoughTheirHostsDiffer) {
  for (const auto& [one, other] :
       {std::pair(Torchrun(), With(Torchrun(), {{"MASTER_ADDR", "localhost"}})),
        std::pair(OpenMpi5(), OpenMpi5("prterun-gpu-a-7@0.2;tcp4://127.0.0.1:2")),
        std::pair(Tpu(), With(Tpu(), {{"TPU_PROCESS_ADDRESSES", "c:1,d:1,e:1"}}))}) {
    ASSERT_OK_AND_ASSIGN(const Placement first, Find(one, {.coordinator = "head:1"}));
    ASSERT_OK_AND_ASSIGN(const Placement second, Find(other, {.coordinator = "head:1"}));
    EXPECT_EQ(first.job_id, second.job_id);
  }
}

TEST(PlacementTest, MpichOnOneHostAgreesOnAPortUnlessItIsGivenOne) {
  ASSERT_OK_AND_ASSIGN(const Placement open, Find(Mpich()));
  EXPECT_TRUE(open.port_to_be_agreed && open.single_host);
  ASSERT_OK_AND_ASSIGN(const Placement fixed, Find(Mpich(), {.coordinator = ":7000"}));
  EXPECT_FALSE(fixed.port_to_be_agreed || fixed.coordinator_host_given);
  EXPECT_EQ(fixed.coordinator, "127.0.0.1:7000");
}

TEST(PlacementTest, UnderSlurmTheFirstTaskOfTheFirstNodeHosts) {
  ASSERT_OK_AND_ASSIGN(const Placement first,
                       Find(With(Slurm(), {{"SLURM_NODEID", "0"}, {"SLURM_LOCALID", "0"}})));
  EXPECT_TRUE(first.hosts_coordinator);
  EXPECT_EQ(first.coordinator, "n08-ib:62344");
  ASSERT_OK_AND_ASSIGN(
      const Placement rank_zero,
      Find(With(Slurm(), {{"SLURM_NODEID", "1"}, {"SLURM_LOCALID", "0"}, {"SLURM_PROCID", "0"}})));
  EXPECT_FALSE(rank_zero.hosts_coordinator);
}

TEST(PlacementTest, ASlurmHostListIsCheckedButNeverExpanded) {
  const auto find = [](const char* list) {
    return Find(With(Slurm(), {{"SLURM_STEP_NODELIST", list}}));
  };
  EXPECT_EQ(find("n[1-99999999999999999999],[").value_or(Placement()).coordinator, "n1:62344");
  for (const char* bad : {"n[]", "n[1-]", "n[a]", "n[1,]", "n1]", "n[[1]]", "n[1-2-3]", ",n1"}) {
    EXPECT_THAT(find(bad), Refused(HasSubstr("SLURM_STEP_NODELIST"))) << bad;
  }
}

TEST(PlacementTest, EachApplicationOfPalsHasItsOwnPortAndId) {
  ASSERT_OK_AND_ASSIGN(const Placement one, Find(Pals()));
  ASSERT_OK_AND_ASSIGN(const Placement peer, Find(With(Pals(), {{"PALS_RANKID", "0"}})));
  ASSERT_OK_AND_ASSIGN(const Placement other, Find(With(Pals(), {{"PALS_APID", "0a1c"}})));
  EXPECT_THAT(one.coordinator.value(), testing::StartsWith("head:6"));
  EXPECT_EQ(std::pair(one.coordinator, one.job_id), std::pair(peer.coordinator, peer.job_id));
  EXPECT_NE(one.coordinator, other.coordinator);
  EXPECT_NE(one.job_id, other.job_id);
}

TEST(PlacementTest, TheFirstTaskOfAStepThatHasOrInheritsAPtyIsNoShell) {
  const Variables first = With(Slurm(), {{"SLURM_PROCID", "0"}, {"SLURM_PTY_PORT", "40001"}});
  ASSERT_OK_AND_ASSIGN(const Placement task,
                       Find(With(first, {{"SLURM_TASK_PID", std::to_string(getpgrp())}})));
  EXPECT_EQ(task.world_size, 4);
  EXPECT_THAT(task.warnings, IsEmpty());

  ASSERT_OK_AND_ASSIGN(const Placement shell, Find(first));
  EXPECT_EQ(shell.world_size, 1);
  EXPECT_THAT(shell.warnings, ElementsAre(HasSubstr("srun --overlap")));
  ASSERT_OK_AND_ASSIGN(const Placement later, Find(With(first, {{"SLURM_PROCID", "1"}})));
  EXPECT_EQ(later.world_size, 4);
}

TEST(PlacementTest, ATpuWorkerCountsEarlierWorkersOnItsHost) {
  ASSERT_OK_AND_ASSIGN(const Placement placement, Find(Tpu()));
  EXPECT_EQ(placement.local_rank, 1);
  EXPECT_EQ(placement.coordinator, "a:8482");
  EXPECT_THAT(Find(With(Tpu(), {{"TPU_WORKER_ID", "4"}, {"MEGASCALE_NUM_SLICES", "2"}})),
              Refused(HasSubstr("TPU_WORKER_ID")));
  EXPECT_THAT(Find(With(Tpu(), {{"MEGASCALE_SLICE_ID", "1"}})),
              Refused(HasSubstr("MEGASCALE_SLICE_ID")));
}

TEST(PlacementTest, ListsTheLaunchersThatMatchedAndLost) {
  ASSERT_OK_AND_ASSIGN(const Placement placement, Find(With(With(Slurm(), Torchrun()), Worker())));
  EXPECT_EQ(placement.launcher, "muster");
  EXPECT_THAT(placement.also_matched, ElementsAre("torchrun", "slurm"));
}

Detector Lsf() {
  return {.name = "lsf",
          .matches = [](const Environment& environment) { return environment.Has("LSF_RANK"); },
          .read =
              [](const Environment& environment, const ExplicitPlacement& /*known*/) {
                return LauncherReading{.rank = ReadNumber(environment, "LSF_RANK"),
                                       .world_size = ReadNumber(environment, "LSF_SIZE"),
                                       .hosts = Sourced<std::vector<std::string>>{{"::1"}, {}},
                                       .port = ReadNumber(environment, "LSF_PORT")};
              }};
}

TEST(DetectorListTest, ACallersDetectorTakesItsPlaceInTheOrder) {
  const Environment environment(
      With(Slurm(), {{"LSF_RANK", "1"}, {"LSF_SIZE", "2"}, {"LSF_PORT", "7"}}));
  std::vector<Detector> detectors = DefaultDetectors();
  detectors.push_back(Lsf());
  ASSERT_OK_AND_ASSIGN(const Placement last, Detect(environment, {}, detectors));
  EXPECT_EQ(last.launcher, "slurm");
  EXPECT_THAT(last.also_matched, ElementsAre("lsf"));

  detectors.insert(detectors.begin(), Lsf());
  ASSERT_OK_AND_ASSIGN(const Placement first, Detect(environment, {}, detectors));
  EXPECT_EQ(first.launcher, "lsf");
  EXPECT_EQ(first.rank, 1);
  EXPECT_EQ(first.coordinator, "[::1]:7");
  EXPECT_THAT(first.sources.rank, ElementsAre("LSF_RANK"));
}

TEST(DetectorListTest, WhatACallersDetectorReadsIsChecked) {
  const Variables good = {{"LSF_RANK", "1"}, {"LSF_SIZE", "2"}, {"LSF_PORT", "7"}};
  for (const auto& [name, value] : good) {
    EXPECT_THAT(Detect(Environment(With(good, {{name, "7000000"}})), {}, {Lsf()}),
                Refused(HasSubstr(name)));
  }
  EXPECT_THAT(Detect(Environment(), {}, {{.name = "half"}}), Refused(HasSubstr("half")));
}

TEST(DetectorListTest, AnEmptyListTurnsDetectionOff) {
  ASSERT_OK_AND_ASSIGN(const Placement placement, Detect(Environment(Slurm()), {}, {}));
  EXPECT_EQ(placement.launcher, "none");
  EXPECT_EQ(placement.world_size, 1);
}

}  // namespace
}  // namespace muster
