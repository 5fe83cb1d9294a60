#pragma once

#include <map>
#include <string>
#include <vector>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_split.h>
#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include "example/idx_files.h"
#include "support/process.h"
#include "support/temp_dir.h"

namespace muster::test {

using nlohmann::json;
using Words = std::vector<std::string>;

inline std::vector<json> Events(const Process& process, const std::string& kind) {
  const Words lines = absl::StrSplit(process.out(), '\n', absl::SkipEmpty());
  std::vector<json> events;
  for (const std::string& line : lines) {
    if (json event = json::parse(line); event.at("event") == kind) events.push_back(event);
  }
  return events;
}

// The digest of each worker that finished.
inline Words Finish(Process& job) {
  EXPECT_EQ(job.Wait(), 0) << job.err();
  Words digests;
  for (const json& done : Events(job, "done")) digests.push_back(done.at("digest"));
  EXPECT_FALSE(digests.empty()) << job.err();
  return digests;
}

// Each worker's process id, by rank, once all of them have committed a step.
inline std::map<int, pid_t> AwaitWorkers(Process& job, std::size_t workers) {
  std::map<int, pid_t> pids;
  job.AwaitOut([&](const std::string& line) {
    const json event = json::parse(line);
    if (event.at("event") == "commit") pids[event.at("rank")] = event.at("pid");
    return pids.size() == workers;
  });
  return pids;
}

class ExampleTest : public testing::Test {
 protected:
  ExampleTest() { WriteSmallDataset(data_); }

  Words Example(int steps, const Words& flags = {"--json"}) const {
    Words command = {FASHION_MNIST_PATH, "--steps", absl::StrCat(steps), "--data", data_.path()};
    command.insert(command.end(), flags.begin(), flags.end());
    return command;
  }

  std::string DigestAlone(int steps, const Words& flags = {"--json"}) const {
    Process alone(Example(steps, flags));
    return Finish(alone).at(0);
  }

  TempDir data_;
};

}  // namespace muster::test
