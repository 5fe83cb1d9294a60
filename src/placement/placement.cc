// Detect: chooses a detector, lays the explicit values over what it read, and checks the result.

#include "muster/placement.h"

#include <algorithm>

#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <xxhash.h>

#include "base/checks.h"
#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"
#include "net/address.h"
#include "placement/detectors.h"
#include "placement/signs.h"

namespace muster {
namespace {

using placement::Malformed;
using placement::Number;
using Count = Sourced<std::int64_t>;

constexpr const char* kArgument = "argument";
constexpr std::size_t kMaxJobIdBytes = 200;

// A coordinator that the user named. The host is empty in ":port".
using NamedCoordinator = Sourced<HostPort>;

// What arguments and MUSTER_ variables say.
struct Overrides {
  std::optional<Count> rank;
  std::optional<Count> world_size;
  std::optional<Count> local_rank;
  std::optional<NamedCoordinator> coordinator;
  std::vector<std::string> standbys;  // The rest of a list of them.
};

absl::Status WithRemedy(const absl::Status& status, absl::string_view remedy) {
  return {status.code(), absl::StrCat(status.message(), "; ", remedy)};
}

absl::StatusOr<int> InRange(const Count& count, absl::string_view what, int lowest, int highest) {
  const std::string source =
      count.variables.empty() ? "" : absl::StrCat(" (", absl::StrJoin(count.variables, ", "), ")");
  MUSTER_RETURN_IF_ERROR(
      CheckRange(absl::StrCat("the ", what, source), count.value, lowest, highest));
  return static_cast<int>(count.value);
}

absl::StatusOr<std::optional<Count>> ReadOverride(std::optional<int> given, const std::string& name,
                                                  const Environment& environment) {
  if (given) return Count{*given, {kArgument}};
  if (!environment.Has(name)) return std::nullopt;
  MUSTER_ASSIGN_OR_RETURN(Count count, placement::ReadCount(environment, name));
  return count;
}

absl::StatusOr<HostPort> ParseCoordinator(absl::string_view name, absl::string_view text) {
  const auto malformed = [&](absl::string_view why) {
    return WithRemedy(Malformed(name, text, why),
                      "write HOST:PORT, such as node1:7000 or [::1]:7000, or :PORT to keep the "
                      "detected host");
  };
  if (absl::StrContains(text, "://")) return malformed("starts with a scheme");
  const std::size_t colon = text.rfind(':');
  if (colon == absl::string_view::npos || text.back() == ']') return malformed("has no port");
  const std::optional<std::uint16_t> port = placement::ParsePort(text.substr(colon + 1));
  if (!port) return malformed("has no port from 1 to 65535");
  if (colon == 0) return HostPort{.port = *port};
  if (text.find(':') < colon && text.front() != '[') return malformed("lacks IPv6's brackets");
  const std::optional<std::string> host = placement::ParseHost(text.substr(0, colon));
  if (!host) return malformed("starts with neither a host name nor an IP address");
  return HostPort{.host = *host, .port = *port};
}

absl::Status ReadCoordinators(absl::string_view name, absl::string_view text,
                              const std::vector<std::string>& variables, Overrides& overrides) {
  std::vector<absl::string_view> parts = absl::StrSplit(text, ',', absl::SkipWhitespace());
  if (parts.empty()) parts.push_back(text);
  if (parts.size() > kMaxListedAddresses) {
    return Malformed(name, text, absl::StrCat("has more than ", kMaxListedAddresses, " addresses"));
  }
  for (const absl::string_view part : parts) {
    MUSTER_ASSIGN_OR_RETURN(const HostPort address, ParseCoordinator(name, Trim(part)));
    if (address.host.empty() && parts.size() > 1)
      return Malformed(name, text, "lists an address without a host");
    if (overrides.coordinator) {
      overrides.standbys.push_back(address.ToString());
    } else {
      overrides.coordinator = NamedCoordinator{address, variables};
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Overrides> ReadOverrides(const Environment& environment,
                                        const ExplicitPlacement& given) {
  Overrides overrides;
  // MUSTER_RANK is no override: it chooses a launcher.
  if (given.rank) overrides.rank = Count{*given.rank, {kArgument}};
  MUSTER_ASSIGN_OR_RETURN(overrides.world_size,
                          ReadOverride(given.world_size, "MUSTER_WORLD_SIZE", environment));
  MUSTER_ASSIGN_OR_RETURN(overrides.local_rank,
                          ReadOverride(given.local_rank, "MUSTER_LOCAL_RANK", environment));
  if (given.coordinator) {
    MUSTER_RETURN_IF_ERROR(
        ReadCoordinators("the coordinator argument", *given.coordinator, {kArgument}, overrides));
  } else if (const auto text = placement::ReadText(environment, "MUSTER_COORDINATOR"); text.ok()) {
    MUSTER_RETURN_IF_ERROR(
        ReadCoordinators("MUSTER_COORDINATOR", text->value, text->variables, overrides));
  }
  return overrides;
}

ExplicitPlacement Known(const Overrides& overrides) {
  const auto value = [](const std::optional<Count>& count) {
    return count ? std::optional(static_cast<int>(count->value)) : std::nullopt;
  };
  ExplicitPlacement known = {.rank = value(overrides.rank),
                             .world_size = value(overrides.world_size),
                             .local_rank = value(overrides.local_rank)};
  if (overrides.coordinator) known.coordinator = overrides.coordinator->value.ToString();
  return known;
}

// What a process that no launcher started is taken for. Half a place never makes a world of one.
LauncherReading Alone(const Overrides& overrides) {
  if (overrides.rank && (overrides.rank->value != 0 || overrides.coordinator)) return {};
  return {.world_size = Count{1, {}}};
}

Number Choose(const std::optional<Count>& replacement,
              const LauncherReading::Part<std::int64_t>& read, const Number& otherwise) {
  if (replacement) return *replacement;
  return read ? *read : otherwise;
}

absl::Status Needs(absl::string_view name, absl::string_view what) {
  return WithRemedy(placement::NotSet(name),
                    absl::StrCat("no launcher gives it, so set it to ", what));
}

absl::Status PlaceRanks(const LauncherReading& reading, const Overrides& overrides,
                        Placement& placement) {
  const Count zero = {0, {}};
  const Number no_size = Needs("MUSTER_WORLD_SIZE", "the number of processes");
  if (!overrides.world_size && reading.world_size && !reading.world_size->ok()) {
    return WithRemedy(reading.world_size->status(), "MUSTER_WORLD_SIZE replaces it");
  }
  MUSTER_ASSIGN_OR_RETURN(const Count size,
                          Choose(overrides.world_size, reading.world_size, no_size));
  MUSTER_ASSIGN_OR_RETURN(placement.world_size, InRange(size, "world size", 1, kMaxRanks));
  const Number no_rank =
      size.value == 1 ? Number(zero) : Needs("MUSTER_RANK", "this process's number, from 0");
  MUSTER_ASSIGN_OR_RETURN(const Count rank, Choose(overrides.rank, reading.rank, no_rank));
  MUSTER_ASSIGN_OR_RETURN(placement.rank, InRange(rank, "rank", 0, placement.world_size - 1));
  MUSTER_ASSIGN_OR_RETURN(const Count local,
                          Choose(overrides.local_rank, reading.local_rank, zero));
  MUSTER_ASSIGN_OR_RETURN(placement.local_rank, InRange(local, "local rank", 0, kMaxRanks - 1));
  placement.sources = {
      .rank = rank.variables, .world_size = size.variables, .local_rank = local.variables};

  placement.single_host = size.value == 1 || reading.local_size == size.value;
  // A program that numbers its ranks itself may have several of them in one of the launcher's.
  const bool by_rank = overrides.rank || size.value == 1 || !reading.hosts_coordinator;
  placement.hosts_coordinator = by_rank ? placement.rank == 0 : *reading.hosts_coordinator;
  return absl::OkStatus();
}

absl::Status SetAddresses(const Sourced<std::vector<std::string>>& hosts, const Count& port,
                          Placement& placement) {
  MUSTER_ASSIGN_OR_RETURN(const int number, InRange(port, "coordinator's port", 1, 65535));
  for (const std::string& text : hosts.value) {
    const std::optional<std::string> host = placement::ParseHost(text);
    if (!host) return Malformed("the coordinator's host", text, "is no host name or IP address");
    std::string address = HostPort{*host, static_cast<std::uint16_t>(number)}.ToString();
    if (placement.coordinator) {
      placement.other_addresses.push_back(std::move(address));
    } else {
      placement.coordinator = std::move(address);
    }
  }
  placement.sources.coordinator = hosts.variables;
  if (port.variables != hosts.variables) {
    placement.sources.coordinator = placement::Joined(hosts.variables, port.variables);
  }
  return absl::OkStatus();
}

absl::Status PlaceCoordinator(const LauncherReading& reading,
                              const std::optional<NamedCoordinator>& named, Placement& placement) {
  constexpr const char* kReplaceIt = "MUSTER_COORDINATOR=HOST:PORT replaces it";
  std::optional<Count> named_port;
  if (named) named_port = Count{named->value.port, named->variables};
  if (named && !named->value.host.empty()) {
    placement.coordinator_host_given = true;
    return SetAddresses({{named->value.host}, named->variables}, *named_port, placement);
  }

  if (reading.hosts && !reading.hosts->ok()) return WithRemedy(reading.hosts->status(), kReplaceIt);
  if (!reading.hosts || (*reading.hosts)->value.empty()) {
    if (named) {
      return Malformed(absl::StrCat("the coordinator (", named->variables.front(), ")"),
                       named->value.ToString(), "has no host, and the launcher gives none");
    }
    return placement.world_size == 1
               ? absl::OkStatus()
               : Needs("MUSTER_COORDINATOR",
                       "HOST:PORT on the host of rank 0, or of `muster serve`");
  }
  if (!named && reading.port_to_be_agreed) {
    placement.port_to_be_agreed = true;
    placement.sources.coordinator = (*reading.hosts)->variables;
    return absl::OkStatus();
  }
  const Number port =
      Choose(named_port, reading.port, absl::InvalidArgumentError("the launcher gives no port"));
  if (!port.ok()) return WithRemedy(port.status(), kReplaceIt);
  return SetAddresses(**reading.hosts, *port, placement);
}

// Short enough for any handshake, and still different for different jobs.
std::string JobId(const std::string& launcher, const std::string& id) {
  if (id.empty()) return "";
  std::string whole = Printable(absl::StrCat(launcher, ":", id));
  if (whole.size() <= kMaxJobIdBytes) return whole;
  return absl::StrFormat("hash:%016x", XXH3_64bits(whole.data(), whole.size()));
}

// The first that matches, if any. It and the rest are noted in `placement`.
absl::StatusOr<const Detector*> ChooseDetector(const Environment& environment,
                                               const std::vector<Detector>& detectors,
                                               Placement& placement) {
  const Detector* chosen = nullptr;
  for (const Detector& detector : detectors) {
    if (!detector.matches || !detector.read) {
      return absl::InvalidArgumentError(
          absl::StrCat("the detector ", Quoted(detector.name), " needs both `matches` and `read`"));
    }
    if (!detector.matches(environment)) continue;
    if (chosen != nullptr && detector.name == "torchrun" && placement::IsMusterRunsOwn(environment))
      continue;
    if (chosen == nullptr) {
      chosen = &detector;
      placement.launcher = detector.name;
    } else if (detector.name != chosen->name &&
               std::ranges::count(placement.also_matched, detector.name) == 0) {
      placement.also_matched.push_back(detector.name);
    }
  }
  return chosen;
}

// Slurm and a TPU slice start one process on a node that may then start several, in a way that
// only those processes' variables show. Any other launcher has the last word.
absl::Status CheckWorldOfOne(const Environment& environment, const std::vector<Detector>& detectors,
                             const Placement& placement) {
  const bool unplaced = placement.launcher == "none";
  if (detectors.empty() ||
      !(unplaced || placement.launcher == "slurm" || placement.launcher == "tpu")) {
    return absl::OkStatus();
  }
  const absl::Status alone = placement::CheckAlone(
      environment, {.by_hand = std::ranges::count(detectors, "torchrun", &Detector::name) > 0,
                    .first_rank = unplaced});
  if (alone.ok()) return absl::OkStatus();
  return WithRemedy(alone,
                    "set MUSTER_RANK, MUSTER_WORLD_SIZE and MUSTER_COORDINATOR for each process, "
                    "or MUSTER_WORLD_SIZE=1 to run this one alone");
}

void WarnOfBeingAlone(const Environment& environment, const Overrides& overrides,
                      Placement& placement) {
  if (environment.Has("SLURM_JOB_ID") && !placement::InSlurmStep(environment)) {
    const bool in_shell = placement::InPtyShell(environment);
    if (in_shell && placement::ReadHint(environment, "SLURM_STEP_NUM_TASKS") == 1) return;
    placement.warnings.push_back(absl::StrCat(
        "this is a Slurm allocation, but srun was not used for this program, so it runs alone as "
        "rank 0 of 1; to use every task, start it with srun",
        in_shell ? " --overlap" : ""));
  } else if (overrides.coordinator && !overrides.world_size) {
    placement.warnings.emplace_back(
        "a coordinator is given, but no launcher was found, so the program is rank 0 of 1; for a "
        "larger job, set MUSTER_RANK and MUSTER_WORLD_SIZE");
  }
}

}  // namespace

absl::StatusOr<Placement> Detect(const Environment& environment, const ExplicitPlacement& given,
                                 const std::vector<Detector>& detectors) {
  Placement placement;
  MUSTER_ASSIGN_OR_RETURN(const Overrides overrides, ReadOverrides(environment, given));
  MUSTER_ASSIGN_OR_RETURN(const Detector* const detector,
                          ChooseDetector(environment, detectors, placement));
  const LauncherReading reading =
      detector != nullptr ? detector->read(environment, Known(overrides)) : Alone(overrides);

  absl::Status status = PlaceRanks(reading, overrides, placement);
  if (status.ok()) status = PlaceCoordinator(reading, overrides.coordinator, placement);
  if (!status.ok()) {
    return detector != nullptr ? WithContext(status, "launcher " + detector->name) : status;
  }
  if (placement.world_size == 1 && !overrides.world_size) {
    MUSTER_RETURN_IF_ERROR(CheckWorldOfOne(environment, detectors, placement));
  }
  if (!overrides.standbys.empty()) placement.other_addresses = overrides.standbys;
  placement.job_id = JobId(placement.launcher, reading.job_id);
  if (detector == nullptr && !overrides.rank) WarnOfBeingAlone(environment, overrides, placement);
  if (placement.launcher == "slurm" && placement.world_size > 1 &&
      placement::MayHaveLeftPtyShell(environment)) {
    placement.warnings.emplace_back(
        "if this program was started from the shell of `srun --pty` without srun, the other tasks "
        "will never come; set MUSTER_WORLD_SIZE=1 to run it alone");
  }
  return placement;
}

}  // namespace muster
