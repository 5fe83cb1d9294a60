#include <algorithm>
#include <array>
#include <string>
#include <utility>
#include <vector>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "base/checks.h"
#include "base/posix.h"
#include "base/status.h"
#include "cli/command.h"
#include "cli/doctor/link_probe.h"
#include "cli/doctor/local_checks.h"
#include "muster/job.h"
#include "net/this_host.h"
#include "worker/bootstrap/bootstrap.h"
#include "worker/bootstrap/peer_addresses.h"
#include "worker/job/address_exchange.h"

namespace muster::doctor {
namespace {

constexpr const char* kFooter = R"(Examples:
  srun --nodes 4 --ntasks-per-node 2 muster doctor
  muster run -n 2 --nnodes 3 --node-rank 0 --coordinator host0:29510 -- muster doctor

Run it in place of your program, under the same launcher and with the same variables. Rank 0 prints
the findings of all. The exit status is 1 if any rank has found a problem.
)";

struct Options {
  absl::Duration timeout = absl::Minutes(1);  // For the other ranks to come.
  absl::Duration link_timeout = absl::Seconds(5);
  bool json = false;
};

// Muster's errors end in what to do, after a semicolon.
Finding ProblemOf(const char* topic, const absl::Status& error, const char* otherwise) {
  const std::string text(error.message());
  const std::size_t split = absl::IsDeadlineExceeded(error) ? std::string::npos : text.rfind("; ");
  return {Level::kProblem, topic, text.substr(0, split),
          split == std::string::npos ? otherwise : text.substr(split + 2)};
}

void JudgeLinks(int world_size, Findings& findings) {
  if (findings.links.empty()) return;
  std::vector<double> rates;
  for (const Measurement& link : findings.links) {
    if (!link.same_host) rates.push_back(link.bytes_per_second);
  }
  std::ranges::sort(rates);
  for (const Measurement& link : findings.links) {
    if (link.same_host || 4 * link.bytes_per_second >= rates[rates.size() / 2]) continue;
    findings.Add(
        {Level::kWarning, "link",
         absl::StrFormat("from rank %d to rank %d it carries under a quarter of the median",
                         link.from, link.to),
         "compare the interfaces' speeds with ethtool. MUSTER_LISTEN_HOST chooses another "
         "interface, and "
         "MUSTER_CONNECTIONS helps over a long distance"});
  }
  findings.Add({Level::kOk, "link",
                absl::StrFormat("%d directions of links carry data%s", findings.links.size(),
                                world_size > kMostRanksForAllPairs
                                    ? "; in a job this large, not every pair is tried"
                                    : "")});
}

class DoctorRun {
 public:
  DoctorRun(const Job& job, const Options& options, Findings& findings)
      : job_(job),
        options_(options),
        findings_(findings),
        store_(job.store().WithPrefix(".muster/doctor")) {}

  // Returns whether any rank has found a problem. Rank 0 is left with the findings of all.
  absl::StatusOr<bool> Run() {
    const std::shared_ptr<const Bootstrap> bootstrap = CurrentJobBootstrap();
    MUSTER_ASSIGN_OR_RETURN(
        const PeerAddresses peers,
        PeerAddresses::Create(bootstrap->settings(), bootstrap->addresses().front()));
    {
      MUSTER_ASSIGN_OR_RETURN(Listener listener, peers.Listen());
      MUSTER_ASSIGN_OR_RETURN(const AddressBook book,
                              ExchangeAddresses(store_, job_.rank(), job_.world_size(),
                                                listener.address(), options_.timeout, 0));
      run_ = absl::StrCat("doctor ", book.generation, " ");
      MUSTER_ASSIGN_OR_RETURN(hosts_, Gather("hosts", OwnHostName(), /*wanted=*/true));
      ProbeOptions setting = {.rank = job_.rank(),
                              .hosts = hosts_,
                              .token = bootstrap->settings().token,
                              .generation = book.generation,
                              .timeout = options_.link_timeout,
                              .barrier = std::bind_front(&DoctorRun::Barrier, this)};
      for (const std::string& address : book.addresses)
        setting.addresses.push_back(peers.ToDial(address));
      MUSTER_ASSIGN_OR_RETURN(const Findings links, ProbeLinks(listener, setting));
      findings_.Add(links);
    }
    MUSTER_ASSIGN_OR_RETURN(const bool broken, AnyProblem("links"));
    if (!broken) TryCollective();
    MUSTER_ASSIGN_OR_RETURN(const auto reports,
                            Gather("findings", findings_.AsJson(), job_.rank() == 0));
    for (std::size_t rank = 1; rank < reports.size(); ++rank) {
      MUSTER_ASSIGN_OR_RETURN(const Findings theirs, Findings::FromJson(reports[rank]));
      findings_.Add(theirs);
    }
    JudgeLinks(job_.world_size(), findings_);
    return AnyProblem("all");
  }

  absl::Status Barrier(const std::string& name) const {
    return job_.Barrier(run_ + name, options_.timeout + 4 * options_.link_timeout);
  }

 private:
  // Each rank's text, on those that want them.
  absl::StatusOr<std::vector<std::string>> Gather(const std::string& name, const std::string& own,
                                                  bool wanted) const {
    const Store folder = store_.WithPrefix(run_ + name);
    MUSTER_RETURN_IF_ERROR(folder.Set(absl::StrCat(job_.rank()), own));
    std::vector<std::string> keys;
    for (int rank = 0; wanted && rank < job_.world_size(); ++rank)
      keys.push_back(absl::StrCat(rank));
    return folder.GetMany(keys, options_.timeout + 4 * options_.link_timeout);
  }

  absl::StatusOr<bool> AnyProblem(const std::string& name) const {
    MUSTER_RETURN_IF_ERROR(store_.Add(run_ + name, findings_.has_problem() ? 1 : 0).status());
    MUSTER_RETURN_IF_ERROR(Barrier(name));
    MUSTER_ASSIGN_OR_RETURN(const std::int64_t problems, store_.Add(run_ + name, 0));
    return problems > 0;
  }

  void TryCollective() {
    const std::vector<ReplicaId> self = {ReplicaId{job_.rank()}};
    absl::StatusOr<Communicator> all = job_.NewCommunicator({.timeout = options_.timeout});
    std::array<std::int64_t, 1> count = {1};
    absl::Status status = all.ok() ? all->Allreduce(count) : all.status();
    if (status.ok() && count[0] != job_.world_size())
      status = absl::DataLossError("an allreduce gave a wrong sum");
    if (!status.ok())
      return findings_.Add(ProblemOf("collectives", status, "see docs/troubleshooting.md"));
    findings_.Add({Level::kOk, "collectives", "an allreduce gives the right sum", "", self});
    for (int peer = 0; peer < job_.world_size() && !GetEnv("MUSTER_TRANSPORT"); ++peer) {
      if (peer == job_.rank() || hosts_[peer] != hosts_[job_.rank()] ||
          all->transport_to(peer) != Transport::kTcp)
        continue;
      findings_.Add({Level::kWarning, "memory",
                     "ranks with one host name do not share memory, and use TCP",
                     "run a host's ranks in one container, or in one network namespace", self});
      break;
    }
  }

  const Job& job_;
  const Options& options_;
  Findings& findings_;
  const Store store_;
  std::string run_;  // Tells this run's keys and barriers from an earlier one's.
  std::vector<std::string> hosts_;
};

// Rank 0 prints the findings of all, and a rank that cannot reach the others prints its own.
int RunChecks(const Options& options) {
  const absl::Status valid =
      CheckTimeouts({{"--timeout", options.timeout}, {"--link-timeout", options.link_timeout}});
  if (!valid.ok()) return cli::ExitStatus(valid);
  const auto show = [&](const Findings& findings) {
    return cli::ExitStatus(cli::PrintResult(options.json ? findings.AsJson() : findings.AsText()));
  };
  const auto give_up = [&](Findings findings, Finding problem) {
    findings.Add(std::move(problem));
    show(findings);
    return cli::kExitFailure;
  };
  const absl::StatusOr<Placement> placement = Detect(Environment::OfProcess());
  if (!placement.ok())
    return give_up({}, ProblemOf("launcher", placement.status(), "see `muster env`"));
  Findings findings = CheckThisHost(*placement);
  absl::StatusOr<Job> job = Job::Initialize(
      {.initialization_timeout = options.timeout, .shutdown_timeout = options.timeout});
  if (!job.ok()) {
    return give_up(findings, ProblemOf("coordinator", job.status(),
                                       "start every rank, and let TCP from each through to the "
                                       "coordinator's port; --timeout waits longer"));
  }
  findings.Add({Level::kOk, "coordinator", "it answers, and every rank has come"});
  DoctorRun run(*job, options, findings);
  const absl::StatusOr<bool> ill = run.Run();
  if (!ill.ok()) {
    give_up(findings, ProblemOf("ranks", ill.status(), "see what the other ranks print"));
    job->Abandon();
    return cli::kExitFailure;
  }
  const int shown = job->rank() == 0 ? show(findings) : cli::kExitSuccess;
  // A launcher may kill the rest as soon as one has failed.
  run.Barrier("shown").IgnoreError();
  return *ill ? cli::kExitFailure : shown;
}

}  // namespace
}  // namespace muster::doctor

namespace muster::cli {

Command DoctorCommand() {
  const auto options = std::make_shared<doctor::Options>();
  return {
      .name = "doctor",
      .summary = "Check the launcher, names, limits and every link, and say what to fix",
      .footer = doctor::kFooter,
      .flags = {SwitchFlag("--json", "Print one line of JSON", options->json),
                DurationFlag("--timeout", "How long to wait for the other ranks", options->timeout),
                DurationFlag("--link-timeout", "Give up on a silent link after this",
                             options->link_timeout)},
      .run = [options] { return doctor::RunChecks(*options); }};
}

}  // namespace muster::cli
