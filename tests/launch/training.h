#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "helpers.h"

namespace muster::test {

class TrainingTest : public testing::Test {
 protected:
  TrainingTest() {
    std::filesystem::create_symlink(std::filesystem::absolute(COUNTING_WORKER_PATH),
                                    dir_ / "train");
  }

  // In `script`, $TRAIN runs 3,000 steps, which are slow until Hurry().
  Process Start(const std::string& flags, const std::string& script = "exec $TRAIN") const {
    std::vector<std::string> command = RunScript(flags, script);
    command[0] = std::filesystem::absolute(command[0]);
    // A job that does not end cleanly leaves its checkpoints in its working folder.
    command.insert(command.begin(), {"env", "-C", dir_.path()});
    return Process(command, {{"DIR", dir_.path()},
                             {"HANG_FILE", dir_ / "hang"},
                             {"TRAIN", "./train 3000 " + dir_ / "hurry"}});
  }
  void Hurry() const { WriteFile(dir_ / "hurry", ""); }

  void ExpectAllFinish(Process& job, int workers) const {
    Hurry();
    EXPECT_EQ(job.Wait(), 0) << job.err();
    EXPECT_THAT(Lines(job.out()), testing::Contains(testing::EndsWith("done 36000")).Times(workers))
        << job.err();
  }

  TempDir dir_;
};

}  // namespace muster::test
