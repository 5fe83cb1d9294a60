#include <memory>
#include <string>
#include <vector>

#include <absl/strings/str_format.h>

#include "base/status.h"
#include "cli/command.h"
#include "cli/job_choice.h"
#include "coordinator/http/access.h"
#include "net/certificates.h"
#include "net/this_host.h"
#include "net/token.h"
#include "rpc/client/probe.h"

namespace muster::cli {
namespace {

constexpr const char* kFooter = R"(Examples:
  muster dashboard
  muster dashboard head:29510
  (umask 077 && muster dashboard --key >page-key) && muster dashboard --certificate >muster.pem

The link has the job's page key, with which anyone can watch the job and drain its replicas.
With no job on this host, --key and --certificate are for any job that has your token.
)";

struct Arguments {
  std::vector<HostPort> addresses;
  bool key = false;
  bool certificate = false;
};

// A key that the job would refuse is worse than none.
absl::Status CheckToken(const ChosenJob& job) {
  if (!job.label.empty()) return absl::OkStatus();  // It has told its token itself.
  return FetchReport(job.addresses, job.token, absl::Seconds(5)).status();
}

absl::StatusOr<std::string> ChooseToken(const std::vector<HostPort>& addresses) {
  MUSTER_ASSIGN_OR_RETURN(const Token own, FindToken());
  if (addresses.empty() && (own.given() || !ChooseJobs({}).ok())) return own.secret;
  MUSTER_ASSIGN_OR_RETURN(const ChosenJob job, ChooseJob(addresses));
  MUSTER_RETURN_IF_ERROR(CheckToken(job));
  return job.token;
}

absl::Status Show(const Arguments& arguments) {
  if (arguments.key && arguments.certificate) {
    return absl::InvalidArgumentError("give either --key or --certificate");
  }
  if (arguments.key || arguments.certificate) {
    MUSTER_ASSIGN_OR_RETURN(const std::string token, ChooseToken(arguments.addresses));
    return PrintResult(arguments.key ? PageKeyOf(token) + "\n" : AuthorityOf(token));
  }
  MUSTER_ASSIGN_OR_RETURN(const std::vector<ChosenJob> jobs, ChooseJobs(arguments.addresses));
  std::string text;
  for (const ChosenJob& job : jobs) {
    MUSTER_RETURN_IF_ERROR(CheckToken(job));
    if (jobs.size() > 1) absl::StrAppendFormat(&text, "%s:\n", job.label);
    for (const HostPort& address : job.addresses) {
      const bool plain =
          job.is_plain && address == job.addresses.front() && IsLoopbackHost(address.host);
      text += DashboardLink(address, !plain, job.token) + "\n";
    }
  }
  return PrintResult(text);
}

}  // namespace

Command DashboardCommand() {
  const auto arguments = std::make_shared<Arguments>();
  return {.name = "dashboard",
          .summary = "Print the link to a job's dashboard",
          .footer = kFooter,
          .flags = {CoordinatorOperand(arguments->addresses),
                    SwitchFlag("--key", "Print only the page key, for curl or Prometheus",
                               arguments->key),
                    SwitchFlag("--certificate", "Print the authority that they should trust",
                               arguments->certificate)},
          .run = [arguments] { return ExitStatus(Show(*arguments)); }};
}

}  // namespace muster::cli
