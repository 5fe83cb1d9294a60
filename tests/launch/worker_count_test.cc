#include "launch/worker_count.h"

#include <fstream>
#include <optional>
#include <string>

#include "support/status.h"
#include "support/temp_dir.h"

namespace muster::launch {
namespace {

using testing::AllOf;
using testing::HasSubstr;

absl::StatusOr<int> Count(const std::string& text, const Devices& devices) {
  return DefaultWorkerCount(Environment(Environment::Variables{{"PET_NPROC_PER_NODE", text}}),
                            devices);
}

TEST(WorkerCountTest, TakesTheValuesThatTorchrunDoes) {
  const Devices with_gpus = {.cpus = 16, .gpus = 4};
  EXPECT_EQ(Count("3", with_gpus).value(), 3);
  EXPECT_EQ(Count("cpu", with_gpus).value(), 16);
  EXPECT_EQ(Count("gpu", with_gpus).value(), 4);
  EXPECT_EQ(Count("auto", with_gpus).value(), 4);
  EXPECT_EQ(Count("auto", {.cpus = 16}).value(), 16);
}

TEST(WorkerCountTest, AsksForTheFlagRatherThanGuess) {
  const auto refused = test::StatusIs(absl::StatusCode::kInvalidArgument,
                                      AllOf(HasSubstr("PET_NPROC_PER_NODE"), HasSubstr("-n N")));
  for (const char* text : {"gpu", "xpu", "0", "-1", "1025", "2.0"}) {
    EXPECT_THAT(Count(text, {}), refused) << text;
  }
  EXPECT_THAT(Count("auto", {.cpus = 16, .other_accelerators = true}), refused);
}

TEST(WorkerCountTest, CountsTheGpusThatCudaWouldShow) {
  const test::TempDir folder;
  const std::string path = folder.path();
  for (const char* name : {"nvidia2", "nvidia5", "nvidia10", "nvidiactl", "nvidia-uvm", "null"}) {
    std::ofstream(path + "/" + name).put('\n');
  }
  EXPECT_EQ(Devices::Find(path, std::nullopt).gpus, 3);
  EXPECT_EQ(Devices::Find(path, "2,0").gpus, 2);
  EXPECT_EQ(Devices::Find(path, "GPU-8932f937").gpus, 1);
  EXPECT_EQ(Devices::Find(path, "0,-1,1").gpus, 1);
  EXPECT_EQ(Devices::Find(path, "").gpus, 0);
  EXPECT_FALSE(Devices::Find(path, std::nullopt).other_accelerators);
  std::ofstream(path + "/kfd").put('\n');
  EXPECT_TRUE(Devices::Find(path, std::nullopt).other_accelerators);
}

}  // namespace
}  // namespace muster::launch
