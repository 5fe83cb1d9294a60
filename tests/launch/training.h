#pragma once

#include <string>

#include "helpers.h"

namespace muster::test {

class TrainingTest : public testing::Test {
 protected:
  // In `script`, $TRAIN runs 3,000 steps, which are slow until Hurry().
  Process Start(const std::string& flags, const std::string& script = "exec $TRAIN") const {
    return Process(RunScript(flags, script),
                   {{"DIR", dir_.path()},
                    {"HANG_FILE", dir_ / "hang"},
                    {"TRAIN", COUNTING_WORKER_PATH " 3000 " + dir_ / "hurry"}});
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
