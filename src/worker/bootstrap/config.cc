#include "worker/bootstrap/config.h"

#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <mutex>
#include <set>

#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include "base/limits.h"
#include "base/log.h"
#include "base/random.h"
#include "base/status.h"
#include "base/text.h"
#include "net/this_host.h"
#include "net/tls.h"

namespace muster {
namespace {

// Zero if the variable is not set.
absl::StatusOr<std::uint64_t> ReadUpTo(const Environment& environment, const char* name,
                                       std::uint64_t most) {
  const std::string text = environment.Get(name).value_or("0");
  std::uint64_t number = 0;
  if (absl::SimpleAtoi(text, &number) && number <= most) return number;
  return absl::InvalidArgumentError(absl::StrFormat(
      "%s is %s, which is not a whole number from 0 to %d", name, Quoted(text), most));
}

// "host:port", "host" or ":port".
absl::StatusOr<HostPort> ParseBindAddress(absl::string_view text) {
  text = Trim(text);
  const auto colons = std::ranges::count(text, ':');
  if (colons == 0 || absl::EndsWith(text, "]")) return HostPort::Parse(absl::StrCat(text, ":0"));
  if (colons > 1 || !absl::StartsWith(text, ":")) return HostPort::Parse(text);
  MUSTER_ASSIGN_OR_RETURN(const HostPort parsed, HostPort::Parse(absl::StrCat("0.0.0.0", text)));
  return HostPort{.port = parsed.port};
}

absl::StatusOr<std::optional<HostPort>> ReadBindAddress(const BootstrapOptions& options,
                                                        const Environment& environment) {
  constexpr const char* kName = "MUSTER_COORDINATOR_BIND_ADDRESS";
  const auto text = options.bind_address ? options.bind_address : environment.Get(kName);
  if (!text) return std::nullopt;
  absl::StatusOr<HostPort> address = ParseBindAddress(*text);
  if (address.ok()) return *std::move(address);
  return WithContext(address.status(), options.bind_address ? "bind_address" : kName);
}

absl::StatusOr<Hosting> ChooseHosting(const BootstrapOptions& options,
                                      const BootstrapConfig& settings,
                                      const Environment& environment) {
  if (options.hosting != Hosting::kAuto) return options.hosting;
  MUSTER_ASSIGN_OR_RETURN(const Hosting wanted, ReadHosting(environment));
  if (wanted != Hosting::kAuto || !settings.placement.coordinator_host_given) return wanted;
  if (settings.elected()) return Hosting::kProvided;
  // The others dial `muster run`, so a second coordinator would split the job.
  if (settings.launch != LaunchId{} && !options.placement.coordinator) return Hosting::kProvided;
  const std::string& launcher = settings.placement.launcher;
  // A replica that is placed by hand is meant to outlive any rank, so it waits for `muster serve`.
  const bool by_hand =
      options.placement.coordinator || options.placement.rank || launcher == "none";
  const bool expected =
      launcher == "muster" || (options.user == BootstrapUser::kReplica && by_hand);
  return expected && !settings.bind ? Hosting::kProvided : Hosting::kAuto;
}

absl::StatusOr<Listener::Options> ReadListener(const Environment& environment) {
  MUSTER_ASSIGN_OR_RETURN(const auto port, ReadUpTo(environment, "MUSTER_LISTEN_PORT", UINT16_MAX));
  MUSTER_ASSIGN_OR_RETURN(const auto advertised_port,
                          ReadUpTo(environment, "MUSTER_ADVERTISED_PORT", UINT16_MAX));
  return Listener::Options{
      .host = environment.Get("MUSTER_LISTEN_HOST").value_or(""),
      .port = static_cast<std::uint16_t>(port),
      .advertised_host = environment.Get("MUSTER_ADVERTISED_HOST").value_or(""),
      .advertised_port = static_cast<std::uint16_t>(advertised_port)};
}

absl::Status ChooseToken(const BootstrapOptions& options, BootstrapConfig& settings) {
  const Placement& placement = settings.placement;
  const std::string argument = options.token.value_or("");
  settings.is_private = settings.alone() && !IsTokenGiven(argument);
  MUSTER_ASSIGN_OR_RETURN(const Token token,
                          FindToken(settings.is_private ? RandomToken() : argument));
  settings.token = token.secret;
  settings.token_given = token.given();
  const auto is_loopback = [](const HostPort& address) { return IsLoopbackHost(address.host); };
  if (placement.single_host || std::ranges::all_of(settings.addresses, is_loopback)) {
    return absl::OkStatus();
  }
  return CheckSharedBy(placement.launcher, token);
}

// Names only: a proxy's URL may hold a password.
void WarnOfProxies() {
  std::set<std::string> names;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const absl::string_view variable = *entry;
    const absl::string_view name = variable.substr(0, variable.find('='));
    if (absl::EndsWithIgnoreCase(name, "_proxy") && !absl::EndsWithIgnoreCase(name, "no_proxy") &&
        !absl::StartsWithIgnoreCase(name, "no_") && variable.size() > name.size() + 1) {
      names.emplace(name);
    }
  }
  if (names.empty()) return;
  WarnOnce(absl::StrFormat("ignoring %s: Muster connects directly, never through a proxy",
                           absl::StrJoin(names, ", ")));
}

}  // namespace

absl::StatusOr<BootstrapConfig> ReadBootstrapConfig(const BootstrapOptions& options,
                                                    const Environment& environment) {
  BootstrapConfig settings = {.timeout = options.timeout, .hosted = options.hosted};
  MUSTER_ASSIGN_OR_RETURN(settings.placement,
                          Detect(environment, options.placement, options.detectors));
  MUSTER_ASSIGN_OR_RETURN(settings.addresses, CoordinatorsOf(settings.placement));
  MUSTER_ASSIGN_OR_RETURN(const auto launch, ReadUpTo(environment, "MUSTER_LAUNCH_ID", UINT64_MAX));
  settings.launch = LaunchId{launch};
  if (constexpr const char* kName = "MUSTER_RANKS_PER_REPLICA"; environment.Get(kName)) {
    MUSTER_ASSIGN_OR_RETURN(const auto ranks, ReadUpTo(environment, kName, kMaxRanks));
    settings.ranks_per_replica = static_cast<int>(ranks);
  }
  MUSTER_ASSIGN_OR_RETURN(settings.bind, ReadBindAddress(options, environment));
  MUSTER_ASSIGN_OR_RETURN(settings.hosting, ChooseHosting(options, settings, environment));
  if (settings.elected() && settings.hosting == Hosting::kHosted) {
    return absl::InvalidArgumentError(
        "a coordinator that a rank hosts has one address, and not a list");
  }
  MUSTER_RETURN_IF_ERROR(ChooseToken(options, settings));
  MUSTER_ASSIGN_OR_RETURN(settings.listener, ReadListener(environment));
  MUSTER_RETURN_IF_ERROR(ClientTlsOfProcess().status());
  settings.job = environment.Get("MUSTER_JOB").value_or("");
  settings.name = environment.GetExact("MUSTER_REPLICA_NAME").value_or("");
  for (const std::string& warning : settings.placement.warnings) WarnOnce(warning);
  WarnOfProxies();
  return settings;
}

absl::StatusOr<Hosting> ReadHosting(const Environment& environment) {
  const std::string text = environment.Get("MUSTER_HOSTING").value_or("auto");
  if (absl::EqualsIgnoreCase(text, "hosted")) return Hosting::kHosted;
  if (absl::EqualsIgnoreCase(text, "provided")) return Hosting::kProvided;
  if (absl::EqualsIgnoreCase(text, "auto")) return Hosting::kAuto;
  return absl::InvalidArgumentError(
      absl::StrFormat("MUSTER_HOSTING is %s; set it to hosted, provided or auto", Quoted(text)));
}

absl::StatusOr<std::vector<HostPort>> CoordinatorsOf(const Placement& placement) {
  std::vector<HostPort> addresses;
  if (!placement.coordinator) return addresses;
  MUSTER_ASSIGN_OR_RETURN(addresses.emplace_back(), HostPort::Parse(*placement.coordinator));
  for (const std::string& other : placement.other_addresses) {
    MUSTER_ASSIGN_OR_RETURN(addresses.emplace_back(), HostPort::Parse(other));
  }
  return addresses;
}

absl::Status CheckSharedBy(const std::string& launcher, const Token& token) {
  if (token.given() || (launcher != "kubernetes" && launcher != "tpu")) return token.on_other_hosts;
  return absl::InvalidArgumentError(absl::StrFormat(
      "the job has no token, and under %s its hosts share no home folder that could hold one; %s",
      launcher, kSetTokenAdvice));
}

absl::StatusOr<std::vector<Detector>> ChooseDetectors(const std::vector<Detector>& detectors,
                                                      const std::optional<std::string>& launcher) {
  if (!launcher) return detectors;
  const absl::string_view name = Trim(*launcher);
  std::vector<Detector> chosen;
  if (absl::EqualsIgnoreCase(name, "none")) return chosen;

  std::set<std::string> known = {"none"};
  for (const Detector& detector : detectors) {
    known.insert(detector.name);
    if (absl::EqualsIgnoreCase(detector.name, name)) chosen.push_back(detector);
  }
  if (chosen.empty()) {
    return absl::InvalidArgumentError(absl::StrFormat("launcher is %s, which is not one of: %s",
                                                      Quoted(name), absl::StrJoin(known, ", ")));
  }
  const Environment environment = Environment::OfProcess();
  // Detect() reports a detector that is incomplete.
  const auto matches = [&](const Detector& each) {
    return !each.matches || each.matches(environment);
  };
  if (std::ranges::any_of(chosen, matches)) return chosen;
  return absl::InvalidArgumentError(absl::StrFormat(
      "launcher is %s, but its variables are not set; `muster env` shows what started this process",
      Quoted(name)));
}

void WarnOnce(const std::string& text) {
  static std::mutex mutex;
  static auto* const logged = new std::set<std::string>;
  const std::lock_guard lock(mutex);
  if (logged->insert(text).second) LogWarning(text);
}

}  // namespace muster
