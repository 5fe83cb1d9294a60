#include <memory>
#include <string>
#include <vector>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <nlohmann/json.hpp>

#include "base/log.h"
#include "base/status.h"
#include "cli/command.h"
#include "muster/placement.h"

namespace muster::cli {
namespace {

constexpr const char* kFooter = R"(Examples:
  srun -N2 -n4 muster env
  mpirun -n 2 muster env --json

It reads environment variables and nothing else. MUSTER_WORLD_SIZE, MUSTER_LOCAL_RANK and
MUSTER_COORDINATOR (HOST:PORT, or :PORT) each replace one value under any launcher.
)";

std::string AsJson(const Placement& placement) {
  using Json = nlohmann::ordered_json;
  const Placement::Sources& sources = placement.sources;
  const Json object = {
      {"launcher", placement.launcher},
      {"rank", placement.rank},
      {"world_size", placement.world_size},
      {"local_rank", placement.local_rank},
      {"coordinator", placement.coordinator ? Json(*placement.coordinator) : Json()},
      {"other_addresses", placement.other_addresses},
      {"port_to_be_agreed", placement.port_to_be_agreed},
      {"hosts_coordinator", placement.hosts_coordinator},
      {"single_host", placement.single_host},
      {"job_id", placement.job_id},
      {"sources",
       {{"rank", sources.rank},
        {"world_size", sources.world_size},
        {"local_rank", sources.local_rank},
        {"coordinator", sources.coordinator}}},
      {"also_matched", placement.also_matched},
      {"warnings", placement.warnings}};
  return object.dump() + "\n";
}

std::string AsText(const Placement& placement) {
  std::string text;
  const auto row = [&](const char* name, const absl::AlphaNum& value,
                       const std::vector<std::string>& sources = {}) {
    if (value.size() == 0) return;
    absl::StrAppendFormat(&text, "%-19s%s", name, value.Piece());
    if (!sources.empty()) absl::StrAppend(&text, "  (", absl::StrJoin(sources, ", "), ")");
    text += '\n';
  };
  row("launcher", placement.launcher);
  row("rank", placement.rank, placement.sources.rank);
  row("world_size", placement.world_size, placement.sources.world_size);
  row("local_rank", placement.local_rank, placement.sources.local_rank);
  row("coordinator",
      placement.coordinator.value_or(
          placement.port_to_be_agreed ? "127.0.0.1, on a port agreed at the start" : "none"),
      placement.sources.coordinator);
  row("other_addresses", absl::StrJoin(placement.other_addresses, ", "));
  row("hosts_coordinator", placement.hosts_coordinator ? "yes" : "no");
  row("job_id", placement.job_id);
  row("also_matched", absl::StrJoin(placement.also_matched, ", "));
  return text;
}

absl::Status ShowPlacement(bool json) {
  MUSTER_ASSIGN_OR_RETURN(const Placement placement, Detect(Environment::OfProcess()));
  for (const std::string& warning : placement.warnings) LogWarning(warning);
  return PrintResult(json ? AsJson(placement) : AsText(placement));
}

}  // namespace

Command EnvCommand() {
  const auto json = std::make_shared<bool>(false);
  return {.name = "env",
          .summary = "Show the rank, world size and coordinator that the launcher gives",
          .footer = kFooter,
          .flags = {SwitchFlag("--json", "Print one line of JSON", *json)},
          .run = [json] { return ExitStatus(ShowPlacement(*json)); }};
}

}  // namespace muster::cli
