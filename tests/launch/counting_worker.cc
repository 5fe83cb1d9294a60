// The smallest program with a step loop: its state is one number, and each step adds 12 to it.
//
//   counting-worker STEPS [END_FILE]
//
// It prints "rank R pid P members M" when the size of its quorum changes, and "rank R done SUM" at
// the end. With END_FILE, steps take a while until that file exists. Its variables:
//
//   VETO                    It vetoes every step.
//   HANG_FILE               It hangs in a step once it has removed this file.
//   CRASH_AFTER_CONNECTING  It dies before its first step.
//   KILL_BEFORE_COMMIT      It dies in this step, after the reduction.
//   SHOW_SHARES             It prints each micro-batch that it has committed.
//   BALLAST_MIB             More state, of which the first half is different in each process.
//   LEAVE_TIMEOUT           The option of that name.

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdint>
#include <iostream>
#include <span>
#include <string>
#include <vector>

#include <absl/strings/str_cat.h>
#include <absl/time/clock.h>

#include "base/posix.h"
#include "base/status.h"
#include "base/time.h"
#include "muster/replica.h"

namespace muster {
namespace {

template <typename... Parts>
void Say(const Parts&... parts) {
  std::cout << absl::StrCat(parts..., "\n") << std::flush;
}

int Number(const char* variable, int fallback) {
  return std::stoi(GetEnv(variable).value_or(std::to_string(fallback)));
}

absl::Status Train(std::int64_t steps, const std::string& end_file) {
  std::int64_t sum = 0;
  std::vector<std::int32_t> ballast(static_cast<std::size_t>(Number("BALLAST_MIB", 0)) << 18U);
  std::fill_n(ballast.begin(), ballast.size() / 2, getpid());
  MUSTER_ASSIGN_OR_RETURN(const absl::Duration leave_timeout,
                          ParseDuration(GetEnv("LEAVE_TIMEOUT").value_or("10m")));
  MUSTER_ASSIGN_OR_RETURN(Replica replica,
                          Replica::Create({{"sum", std::span(&sum, 1)}, {"ballast", ballast}},
                                          {.leave_timeout = leave_timeout}));
  if (GetEnv("CRASH_AFTER_CONNECTING")) kill(getpid(), SIGKILL);

  const std::string hang_file = GetEnv("HANG_FILE").value_or("");
  int members = 0;
  MUSTER_RETURN_IF_ERROR(replica.Run(steps, [&](Step& step) {
    if (!end_file.empty() && access(end_file.c_str(), F_OK) != 0) {
      absl::SleepFor(absl::Milliseconds(50));
    }
    if (unlink(hang_file.c_str()) == 0) absl::SleepFor(absl::InfiniteDuration());
    const auto share = step.Share(12);
    auto part = static_cast<std::int64_t>(share.size());
    step.Allreduce(std::span(&part, 1));
    if (step.number() == Number("KILL_BEFORE_COMMIT", -1)) kill(getpid(), SIGKILL);
    if (GetEnv("VETO")) {
      step.Veto("bad batch");
    } else if (step.Commit()) {
      sum += part;
      if (GetEnv("SHOW_SHARES")) {
        for (const std::int64_t index : share) Say("step ", step.number(), " micro-batch ", index);
      }
      if (std::exchange(members, step.members()) != step.members()) {
        Say("rank ", replica.rank(), " pid ", getpid(), " members ", members);
      }
    } else if (!step.learner()) {
      Say("rank ", replica.rank(), " redoes step ", step.number());
    }
    return absl::OkStatus();
  }));
  Say("rank ", replica.rank(), " done ", sum);
  return absl::OkStatus();
}

}  // namespace
}  // namespace muster

int main(int argc, char** argv) {
  if (argc < 2) return 2;
  const absl::Status status = muster::Train(std::stoll(argv[1]), argc > 2 ? argv[2] : "");
  if (!status.ok()) std::cerr << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
