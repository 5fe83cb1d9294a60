// Open MPI 4, Open MPI 5 and MPICH.

#include <arpa/inet.h>

#include <algorithm>

#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include "base/status.h"
#include "placement/detectors.h"

namespace muster::placement {
namespace {

using HostList = Sourced<std::vector<std::string>>;

constexpr const char* kOrteUri = "OMPI_MCA_orte_hnp_uri";
constexpr const char* kOrteForm = "is not of the form 1234.0;tcp://10.0.0.5:4321";
constexpr const char* kPmixForm = "is not of the form prterun-HOST-PID@0.0;tcp4://127.0.0.1:4321";

// Every rank tries them all.
constexpr std::size_t kMaxAddresses = 64;

absl::string_view Before(absl::string_view text, char separator) {
  return text.substr(0, text.find(separator));
}

// The addresses in "name;tcp://a,b:1;tcp6://[c,d]:2", as written. Empty if one is malformed.
std::vector<std::string> AddressesIn(absl::string_view uri) {
  std::vector<std::string> addresses;
  for (absl::string_view part : absl::StrSplit(uri, ';')) {
    absl::string_view list;
    if (absl::ConsumePrefix(&part, "tcp://") || absl::ConsumePrefix(&part, "tcp4://")) {
      if (!absl::StrContains(part, ':')) return {};
      list = Before(part, ':');
    } else if (absl::ConsumePrefix(&part, "tcp6://")) {
      if (!absl::ConsumePrefix(&part, "[") || !absl::StrContains(part, "]:")) return {};
      list = Before(part, ']');
    } else {
      continue;
    }
    for (const absl::string_view text : absl::StrSplit(list, ',')) {
      const std::optional<std::string> address = ParseHost(text);
      if (!address) return {};
      addresses.push_back(*address);
    }
  }
  return addresses;
}

bool IsLoopbackOrLinkLocal(const std::string& address) {
  if (in_addr v4 = {}; inet_pton(AF_INET, address.c_str(), &v4) == 1) {
    return absl::StartsWith(address, "127.") || absl::StartsWith(address, "169.254.");
  }
  in6_addr v6 = {};
  return inet_pton(AF_INET6, std::string(Before(address, '%')).c_str(), &v6) == 1 &&
         (IN6_IS_ADDR_LOOPBACK(&v6) || IN6_IS_ADDR_LINKLOCAL(&v6));
}

Hosts OrteHosts(const Sourced<std::string>& uri) {
  std::vector<std::string> addresses = AddressesIn(uri.value);
  if (addresses.empty()) return Malformed(uri, kOrteForm);
  if (!std::ranges::all_of(addresses, IsLoopbackOrLinkLocal)) {
    std::erase_if(addresses, IsLoopbackOrLinkLocal);
  }
  addresses.resize(std::min(addresses.size(), kMaxAddresses));
  return HostList{addresses, uri.variables};
}

Number OrtePort(const Sourced<std::string>& uri) {
  const std::optional<std::int64_t> id = ParseDigits(Before(uri.value, '.'));
  if (!id) return Malformed(uri, kOrteForm);
  // Real ids are multiples of 65536, so the lower half alone would give every job the same port.
  return Sourced<std::int64_t>{PortFor(*id % kDerivedPorts + *id / 65536), uri.variables};
}

Text ReadPmixUri(const Environment& environment) {
  for (const char* version : {"41", "4", "3", "2", "21"}) {
    Text uri = ReadText(environment, absl::StrCat("PMIX_SERVER_URI", version));
    if (uri.ok()) return uri;
  }
  return absl::InvalidArgumentError(
      absl::StrCat("neither ", kOrteUri, " nor PMIX_SERVER_URI41, 4, 3, 2 or 21 is set"));
}

// Of "prterun-gpu-a01-14324@0.1;...". Each is empty if it is not there.
struct Mpirun {
  absl::string_view host;
  absl::string_view pid;
};

Mpirun MpirunOf(absl::string_view uri) {
  const absl::string_view name = Before(uri, '@');
  const std::size_t first = name.find('-');
  const std::size_t last = name.rfind('-');
  if (name.size() == uri.size() || first == absl::string_view::npos) return {};
  return {.host = first == last ? absl::string_view() : name.substr(first + 1, last - first - 1),
          .pid = name.substr(last + 1)};
}

Hosts PmixHosts(const Environment& environment, const Number& world_size) {
  MUSTER_ASSIGN_OR_RETURN(const auto uri, ReadPmixUri(environment));
  MUSTER_RETURN_IF_ERROR(world_size.status());
  MUSTER_ASSIGN_OR_RETURN(
      const auto local_size,
      ReadCountOr(environment, "OMPI_COMM_WORLD_LOCAL_SIZE", world_size->value));
  std::optional<std::string> host;
  if (local_size.value < world_size->value) {
    // The URI's address is that of each node's own daemon.
    host = ParseHost(MpirunOf(uri.value).host);
  } else if (const std::vector<std::string> own = AddressesIn(uri.value); !own.empty()) {
    host = own.front();
  }
  if (!host) return Malformed(uri, kPmixForm);
  return HostList{{*host}, uri.variables};
}

Number PmixPort(const Environment& environment) {
  MUSTER_ASSIGN_OR_RETURN(const auto uri, ReadPmixUri(environment));
  const std::optional<std::int64_t> pid = ParseDigits(MpirunOf(uri.value).pid);
  if (!pid) return Malformed(uri, kPmixForm);
  return Sourced<std::int64_t>{PortFor(*pid), uri.variables};
}

// The namespace has a number more than the URI, for the jobs of one persistent daemon.
std::string PmixJobId(const Environment& environment) {
  if (const std::optional<std::string> name = environment.Get("PMIX_NAMESPACE")) return *name;
  const Text uri = ReadPmixUri(environment);
  return uri.ok() ? std::string(Before(uri->value, '@')) : "";
}

Number AllocationPort(const Environment& environment) {
  MUSTER_ASSIGN_OR_RETURN(const auto job, ReadNumber(environment, "SLURM_JOB_ID"));
  return Sourced<std::int64_t>{PortFor(job.value), job.variables};
}

}  // namespace

LauncherReading ReadOpenMpi(const Environment& environment, const ExplicitPlacement& known) {
  const Number world_size = WorldSize(environment, known, "OMPI_COMM_WORLD_SIZE");
  LauncherReading reading = {
      .rank = ReadNumber(environment, "OMPI_COMM_WORLD_RANK"),
      .world_size = world_size,
      .local_rank = ReadCountOr(environment, "OMPI_COMM_WORLD_LOCAL_RANK", 0),
      .local_size = ReadHint(environment, "OMPI_COMM_WORLD_LOCAL_SIZE")};
  if (const Text uri = ReadText(environment, kOrteUri); uri.ok()) {
    reading.hosts = OrteHosts(*uri);
    reading.port = OrtePort(*uri);
    // The number in it has only 16 bits that vary; mpirun's own port tells the rest apart.
    reading.job_id = uri->value;
  } else {
    reading.hosts = PmixHosts(environment, world_size);
    reading.port = PmixPort(environment);
    reading.job_id = PmixJobId(environment);
  }
  return reading;
}

LauncherReading ReadMpich(const Environment& environment, const ExplicitPlacement& known) {
  const Number world_size = WorldSize(environment, known, "PMI_SIZE");
  const Number local_size = ReadCountOr(environment, "MPI_LOCALNRANKS", 0);
  LauncherReading reading = {.rank = ReadEither(environment, "PMI_RANK", "PMI_ID"),
                             .world_size = world_size,
                             .local_rank = ReadNumber(environment, "MPI_LOCALRANKID"),
                             .job_id = SlurmJobId(environment),
                             .local_size = ReadHint(environment, "MPI_LOCALNRANKS")};
  if (!local_size.ok()) {
    reading.hosts = local_size.status();
  } else if (world_size.ok() && local_size->value == world_size->value) {
    reading.hosts = HostList{{"127.0.0.1"}, local_size->variables};
    reading.port_to_be_agreed = true;
  } else if (environment.Has("SLURM_JOB_ID")) {
    reading.hosts = FirstSlurmHost(environment, "SLURM_JOB_NODELIST");
    reading.port = AllocationPort(environment);
  }
  return reading;
}

}  // namespace muster::placement
