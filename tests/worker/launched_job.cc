#include "worker/launched_job.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <utility>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_split.h>

#include "base/random.h"
#include "net/token.h"
#include "rpc/client/probe.h"
#include "support/wait.h"
#include "worker/toy_training.h"

namespace muster::test {
namespace {

constexpr int kFirstDerivedPort = 61440;
constexpr int kDerivedPorts = 4096;

}  // namespace

ReservedPort::ReservedPort() : holder_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  EXPECT_TRUE(Eventually([&] {
    number_ = kFirstDerivedPort + static_cast<int>(RandomId() % kDerivedPorts);
    const sockaddr_in address = {.sin_family = AF_INET,
                                 .sin_port = htons(static_cast<std::uint16_t>(number_))};
    return bind(holder_.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0;
  }));
  // Only now, so that two tests never hold the same one.
  const int on = 1;
  setsockopt(holder_.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
}

int ReservedPort::id() const { return number_ - kFirstDerivedPort + kDerivedPorts; }

std::string ReservedPort::address() const { return absl::StrCat("127.0.0.1:", number_); }

Process::Environment SlurmEnvironment(int job_id, int rank, int size) {
  return {{"SLURM_JOB_ID", absl::StrCat(job_id)},       {"SLURM_STEP_ID", "0"},
          {"SLURM_STEP_NODELIST", "localhost"},         {"SLURM_STEP_NUM_NODES", "1"},
          {"SLURM_STEP_NUM_TASKS", absl::StrCat(size)}, {"SLURM_PROCID", absl::StrCat(rank)},
          {"SLURM_LOCALID", absl::StrCat(rank)}};
}

Process::Environment With(Process::Environment environment, const Process::Environment& changes) {
  for (const auto& [name, value] : changes) environment[name] = value;
  return environment;
}

Process& LaunchedJobTest::Start(const std::string& script, const Process::Environment& environment,
                                std::vector<std::string> wrapper) {
  wrapper.emplace_back(SCRIPTED_WORKER_PATH);
  for (const absl::string_view word : absl::StrSplit(script, ' ')) wrapper.emplace_back(word);
  return workers_.emplace_back(std::move(wrapper), environment);
}

Process& LaunchedJobTest::StartRank(int rank, int size, const std::string& script,
                                    const Process::Environment& changes) {
  return Start(script, With(SlurmEnvironment(port_.id(), rank, size), changes));
}

bool LaunchedJobTest::AwaitConnected(int count) const {
  return Eventually([&] {
    const auto report =
        FetchReport({*HostPort::Parse(port_.address())}, FindToken()->secret, kWaitTimeout);
    if (!report.ok()) return false;
    const auto replicas =
        std::ranges::count_if(report->report.job.replicas, &ReplicaStatus::connected);
    return report->report.store.connected + replicas == count;
  });
}

void ExpectSuccess(Process& worker, const std::string& output) {
  EXPECT_EQ(worker.Wait(), 0) << worker.err();
  EXPECT_THAT(worker.out(), testing::HasSubstr(output)) << worker.err();
}

void ExpectFailure(Process& worker, const testing::Matcher<std::string>& log) {
  EXPECT_EQ(worker.Wait(), 1) << worker.out() << worker.err();
  EXPECT_THAT(worker.err(), log);
}

int Occurrences(const std::string& text, const std::string& part) {
  const std::vector<absl::string_view> pieces = absl::StrSplit(text, part);
  return static_cast<int>(pieces.size()) - 1;
}

std::string DigestLine(int steps) {
  return absl::StrCat("has digest ", ToyModel::DigestAfter(steps), "\n");
}

std::string EitherApiTest::Work(int variant) {
  return uses_job() ? absl::StrCat("init sum:", variant)
                    : absl::StrCat("steps=", 20 * variant, " train");
}

std::string EitherApiTest::Result(int size, int variant) {
  return uses_job() ? absl::StrCat("sum ", variant * size * (size + 1) / 2, "\n")
                    : absl::StrCat("of ", size, " ", DigestLine(20 * variant));
}

void EitherApiTest::ExpectAllToSucceed(int size) {
  for (Process& worker : workers_) ExpectSuccess(worker, Result(size));
}

std::string ApiName(const testing::TestParamInfo<Api>& info) {
  return info.param == Api::kJob ? "Job" : "Replica";
}

}  // namespace muster::test
