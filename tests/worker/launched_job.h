#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include <gmock/gmock.h>

#include "base/posix.h"
#include "support/process.h"
#include "support/temp_dir.h"

namespace muster::test {

// Keeps one of the ports that launchers' ids lead to from other tests, and lets a coordinator
// listen on it.
class ReservedPort {
 public:
  ReservedPort();

  int number() const { return number_; }
  int id() const;  // A job id that leads to it.
  std::string address() const;

 private:
  UniqueFd holder_;
  int number_ = 0;
};

// What srun would set, with every rank on this host.
Process::Environment SlurmEnvironment(int job_id, int rank, int size);

Process::Environment With(Process::Environment environment, const Process::Environment& changes);

// Starts scripted_worker as the ranks of a job on a port of its own.
class LaunchedJobTest : public testing::Test {
 protected:
  // `script` is the worker's arguments, with spaces between them.
  Process& Start(const std::string& script, const Process::Environment& environment,
                 std::vector<std::string> wrapper = {});
  Process& StartRank(int rank, int size, const std::string& script,
                     const Process::Environment& changes = {});

  // Waits until just so many processes, Jobs or Replicas, are connected to the coordinator.
  [[nodiscard]] bool AwaitConnected(int count) const;

  // A file that workers can await.
  std::string gate() const { return dir_ / "gate"; }
  void OpenGate() const { WriteFile(gate(), ""); }

  const ReservedPort port_;
  const TempDir dir_;
  std::deque<Process> workers_;
};

void ExpectSuccess(Process& worker, const std::string& output);
void ExpectFailure(Process& worker, const testing::Matcher<std::string>& log);

int Occurrences(const std::string& text, const std::string& part);

std::string DigestLine(int steps = 20);

enum class Api : bool { kJob, kReplica };

// For what holds of a Job and of a Replica alike.
class EitherApiTest : public LaunchedJobTest, public testing::WithParamInterface<Api> {
 protected:
  static bool uses_job() { return GetParam() == Api::kJob; }

  // A script that needs every rank, and what each then prints. Variants have different results.
  static std::string Work(int variant = 1);
  static std::string Result(int size, int variant = 1);

  // Of every worker so far.
  void ExpectAllToSucceed(int size);
};

std::string ApiName(const testing::TestParamInfo<Api>& info);

}  // namespace muster::test
