#include "cli/job_choice.h"

#include <algorithm>
#include <fstream>
#include <iterator>
#include <optional>
#include <utility>

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include "base/posix.h"
#include "base/status.h"
#include "base/text.h"
#include "net/local_jobs.h"
#include "net/tls.h"
#include "net/token.h"

namespace muster::cli {
namespace {

std::string LabelOf(const LocalJob& job) {
  std::ifstream file(absl::StrFormat("/proc/%d/cmdline", job.process));
  std::string command(std::istreambuf_iterator<char>(file), {});
  command.erase(0, command.substr(0, command.find('\0')).rfind('/') + 1);
  std::ranges::replace(command, '\0', ' ');
  return absl::StrFormat("%s (process %d, %s)", JoinAddresses(job.addresses), job.process,
                         Quoted(Trim(command)));
}

absl::StatusOr<ChosenJob> JobAt(std::vector<HostPort> addresses) {
  ChosenJob chosen = {.addresses = std::move(addresses)};
  for (const SocketAddress& number :
       Resolve(chosen.addresses.front()).value_or(std::vector<SocketAddress>())) {
    if (std::optional<LocalJob> job = FindLocalJob(number)) {
      chosen.is_plain = job->is_plain;
      // One that `muster run` made up is the only one that can be meant.
      if (!IsTokenGiven() || job->is_private) chosen.token = std::move(job->token);
    }
  }
  MUSTER_ASSIGN_OR_RETURN(const Token token, FindToken(chosen.token));
  chosen.token = token.secret;
  return chosen;
}

}  // namespace

Flag CoordinatorOperand(std::vector<HostPort>& addresses) {
  return ParsedFlag("coordinator", "HOST:PORT",
                    "The coordinator, or a list (default $MUSTER_COORDINATOR, or your job here)",
                    addresses, ParseAddressList);
}

absl::StatusOr<std::vector<ChosenJob>> ChooseJobs(std::vector<HostPort> addresses) {
  MUSTER_RETURN_IF_ERROR(ClientTlsOfProcess().status());
  if (const auto text = GetEnv("MUSTER_COORDINATOR"); text && addresses.empty()) {
    absl::StatusOr<std::vector<HostPort>> listed = ParseAddressList(*text);
    if (!listed.ok()) return WithContext(listed.status(), "MUSTER_COORDINATOR");
    addresses = *std::move(listed);
  }
  std::vector<ChosenJob> chosen;
  if (!addresses.empty()) {
    MUSTER_ASSIGN_OR_RETURN(chosen.emplace_back(), JobAt(std::move(addresses)));
    return chosen;
  }
  for (const LocalJob& job : FindLocalJobs())
    chosen.push_back({job.addresses, job.token, job.is_plain, LabelOf(job)});
  if (!chosen.empty()) return chosen;
  return absl::InvalidArgumentError(
      "no job of yours runs on this host; give its coordinator's HOST:PORT, or set "
      "MUSTER_COORDINATOR");
}

absl::StatusOr<ChosenJob> ChooseJob(std::vector<HostPort> addresses) {
  MUSTER_ASSIGN_OR_RETURN(std::vector<ChosenJob> jobs, ChooseJobs(std::move(addresses)));
  if (jobs.size() == 1) return std::move(jobs.front());
  const auto label = [](std::string* text, const ChosenJob& job) { *text += job.label; };
  return absl::InvalidArgumentError(
      absl::StrFormat("%d jobs of yours run on this host, so give the address of one: %s",
                      jobs.size(), absl::StrJoin(jobs, ", ", label)));
}

}  // namespace muster::cli
