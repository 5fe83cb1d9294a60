#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_split.h>

#include "base/status.h"
#include "base/text.h"
#include "cli/bench/ranks.h"
#include "cli/command.h"
#include "cli/commands.h"

namespace muster::cli {
namespace {

// The checked sums stay exact in float32 up to here.
constexpr int kMostRanks = 256;

constexpr const char* kDefaultSizes = "8,4KiB,256KiB,4MiB,64MiB";

constexpr absl::string_view kFooter = R"(Example:
  muster bench %s -n 4 --bytes 4KiB,64MiB --transport tcp

Each rank is a process of this host, bound to a processor if there are enough. A size is the longer
of a rank's input and output. The result is checked before and after the timing.
)";

struct Unit {
  absl::string_view name;
  double bytes;
};

constexpr std::array<Unit, 8> kUnits = {{{"", 1},
                                         {"b", 1},
                                         {"k", 0x1p10},
                                         {"kib", 0x1p10},
                                         {"m", 0x1p20},
                                         {"mib", 0x1p20},
                                         {"g", 0x1p30},
                                         {"gib", 0x1p30}}};

absl::StatusOr<std::size_t> ParseSize(absl::string_view text) {
  text = Trim(text);
  const absl::string_view digits = text.substr(0, text.find_first_not_of("0123456789."));
  const std::string unit_name = absl::AsciiStrToLower(Trim(text.substr(digits.size())));
  const auto* unit = std::ranges::find(kUnits, absl::string_view(unit_name), &Unit::name);
  double number = 0;
  if (unit == kUnits.end() || !absl::SimpleAtod(digits, &number)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s is not a size; write bytes, KiB, MiB or GiB, such as 4096 or 64MiB", Quoted(text)));
  }
  const double bytes = number * unit->bytes;
  if (bytes > 0x1p50) {
    return absl::InvalidArgumentError(absl::StrFormat("%s is too large", Quoted(text)));
  }
  if (std::fmod(bytes, sizeof(float)) != 0) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s is not a multiple of 4 bytes, the size of a float32", Quoted(text)));
  }
  return static_cast<std::size_t>(bytes);
}

absl::StatusOr<std::vector<std::size_t>> ParseSizes(absl::string_view text) {
  std::vector<std::size_t> sizes;
  for (const absl::string_view part : absl::StrSplit(text, ',')) {
    MUSTER_ASSIGN_OR_RETURN(const std::size_t size, ParseSize(part));
    sizes.push_back(size);
  }
  return sizes;
}

absl::StatusOr<Transport> ParseTransport(absl::string_view text) {
  if (absl::EqualsIgnoreCase(Trim(text), "tcp")) return Transport::kTcp;
  if (absl::EqualsIgnoreCase(Trim(text), "shm")) return Transport::kSharedMemory;
  return absl::InvalidArgumentError(absl::StrFormat("%s is neither tcp nor shm", Quoted(text)));
}

Command OperationCommand(Operation operation, const std::string& summary) {
  auto bench = std::make_shared<Bench>();
  bench->what.operation = operation;
  bench->sizes = *ParseSizes(kDefaultSizes);
  std::vector<Flag> flags = {
      IntFlag("-n,--ranks", "N", "How many processes (default 2)", bench->ranks, 1, kMostRanks),
      ParsedFlag("--bytes", "B[,B...]", absl::StrFormat("Buffer sizes (default %s)", kDefaultSizes),
                 bench->sizes, ParseSizes),
      ParsedFlag("--transport", "tcp|shm", "The kind of link (default MUSTER_TRANSPORT, or shm)",
                 bench->transport, ParseTransport),
      SwitchFlag("--json", "Print one JSON object for each size", bench->json)};
  if (operation == Operation::kAllreduce) {
    flags.push_back(SwitchFlag("--quantized", "Time an average that sends 8 bits for each element",
                               bench->what.quantized));
  } else if (operation == Operation::kBroadcast) {
    flags.push_back(SwitchFlag("--fixed-root", "Send from rank 0, not from each rank in turn",
                               bench->what.fixed_root));
  }
  return {.name = NameOf(operation),
          .summary = summary,
          .footer = absl::StrFormat(kFooter, NameOf(operation)),
          .flags = std::move(flags),
          .run = [bench] { return ExitStatus(Run(*bench)); }};
}

}  // namespace

Command BenchCommand() {
  return {
      .name = "bench",
      .summary = "Measure the collectives on this host",
      .subcommands = {
          OperationCommand(Operation::kAllreduce, "Time a float32 sum in place"),
          OperationCommand(Operation::kBroadcast, "Time a copy from one rank to all"),
          OperationCommand(Operation::kAllgather, "Time the gathering of all ranks' parts on each"),
          OperationCommand(Operation::kReduceScatter,
                           "Time a float32 sum of which each rank gets a part"),
          OperationCommand(Operation::kAllToAll, "Time an exchange of parts among all ranks")}};
}

}  // namespace muster::cli
