#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdio>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>

#include "base/posix.h"
#include "base/random.h"
#include "base/status.h"
#include "base/text.h"
#include "cli/bench/group.h"
#include "cli/command.h"
#include "launch/process/child_processes.h"
#include "launch/process/signals.h"
#include "muster/listener.h"
#include "muster/shared_array.h"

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

struct Bench {
  BenchCase what;  // Its size is each of `sizes` in turn.
  int ranks = 2;
  std::vector<std::size_t> sizes;  // In bytes.
  Transport transport = Transport::kAuto;
  bool shared = false;
  bool json = false;
};

const char* LinkName(Transport transport) {
  if (transport == Transport::kAuto) return "none";
  return transport == Transport::kTcp ? "tcp" : "shm";
}

absl::Status Report(const Bench& bench, Transport transport, const Timing& timing) {
  if (bench.json) {
    absl::PrintF(R"({"bytes":%d,"ranks":%d,"transport":"%s","median_us":%.4f,)"
                 R"("operation":"%s","algorithm":"%s"})"
                 "\n",
                 timing.bytes, bench.ranks, LinkName(transport), timing.microseconds,
                 NameOf(bench.what.operation), NameOf(timing.algorithm));
  } else {
    const double gigabytes = static_cast<double>(timing.bytes) / timing.microseconds / 1e3;
    absl::PrintF("%10s %6d %10s %12.2f %8.2f  %s\n", HumanBytes(timing.bytes), bench.ranks,
                 LinkName(transport), timing.microseconds, gigabytes, NameOf(timing.algorithm));
  }
  return std::fflush(stdout) == 0 ? absl::OkStatus() : ErrnoError("cannot write the results");
}

absl::Status RunRank(const Bench& bench, Listener& listener, const Communicator::Options& options) {
  BindToProcessor(options.rank, bench.ranks);
  MUSTER_ASSIGN_OR_RETURN(Communicator communicator, Communicator::Connect(&listener, options));
  const Transport transport = bench.ranks > 1 ? communicator.transport_to(1) : bench.transport;
  if (options.rank == 0 && !bench.json) {
    absl::PrintF("%10s %6s %10s %12s %8s  %s\n", "size", "ranks", "transport", "median us", "GB/s",
                 "algorithm");
  }
  MusterGroup group(communicator);
  BenchCase what = bench.what;
  if (bench.shared) what.memory = SharedMemoryResource();
  for (const std::size_t bytes : bench.sizes) {
    what.bytes = bytes;
    MUSTER_ASSIGN_OR_RETURN(const Timing timing, group.Time(what));
    if (options.rank == 0) MUSTER_RETURN_IF_ERROR(Report(bench, transport, timing));
  }
  return absl::OkStatus();
}

absl::Status CheckMemory(const Bench& bench) {
  const auto memory = static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  const std::size_t largest = std::ranges::max(bench.sizes);
  const int buffers = bench.ranks * (Workload::InPlace(bench.what.operation) ? 1 : 2);
  if (largest <= memory / static_cast<std::size_t>(buffers)) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("%d buffers of %s do not fit in this host's %s of memory", buffers,
                      HumanBytes(largest), HumanBytes(memory)));
}

// Forks the ranks, so the process must have no other thread. Prints a line for each size.
absl::Status Run(const Bench& bench) {
  MUSTER_RETURN_IF_ERROR(CheckMemory(bench));
  Communicator::Options options = {.token = RandomToken(), .transport = bench.transport};
  std::vector<Listener> listeners;
  for (int rank = 0; rank < bench.ranks; ++rank) {
    MUSTER_ASSIGN_OR_RETURN(Listener listener, Listener::Bind({}));
    options.addresses.push_back(listener.address());
    listeners.push_back(std::move(listener));
  }
  MUSTER_ASSIGN_OR_RETURN(auto signals, launch::SignalReader::Open(std::array{SIGCHLD}));
  MUSTER_ASSIGN_OR_RETURN(const auto children, launch::ChildProcesses::Create(bench.ranks));
  for (options.rank = 0; options.rank < bench.ranks; ++options.rank) {
    const auto body = [&] { return ExitStatus(RunRank(bench, listeners[options.rank], options)); };
    MUSTER_RETURN_IF_ERROR(children->Fork(ReplicaId{options.rank}, body));
  }
  for (int left = bench.ranks; left > 0;) {
    signals.Next(children->wake_at());
    for (const auto& [rank, kind, exit] : children->Reap()) {
      if (kind == launch::ChildProcesses::Change::Kind::kExited) --left;
      if (exit.signal != 0)
        return absl::AbortedError(absl::StrFormat("signal %d ended a rank", exit.signal));
      if (exit.status == 0) continue;
      constexpr const char* kWhy = "the benchmark did not finish";
      return exit.status == kExitUsage ? absl::InvalidArgumentError(kWhy)
                                       : absl::AbortedError(kWhy);
    }
  }
  return absl::OkStatus();
}

Command OperationCommand(Operation operation, const std::string& summary) {
  auto bench = std::make_shared<Bench>();
  bench->what.operation = operation;
  bench->sizes = *ParseSizes(kDefaultSizes);
  std::vector<Flag> flags = {
      IntFlag("-n,--ranks", "N", "How many processes (default 2)", bench->ranks, 1, kMostRanks),
      ParsedFlag("--bytes", "B[,B...]", absl::StrFormat("Buffer sizes (default %s)", kDefaultSizes),
                 bench->sizes, ParseSizes),
      EitherFlag("--transport", "tcp|shm", "The kind of link (default MUSTER_TRANSPORT, or shm)",
                 bench->transport, Transport::kTcp, Transport::kSharedMemory),
      SwitchFlag("--json", "Print one JSON object for each size", bench->json)};
  if (operation == Operation::kAllreduce) {
    flags.push_back(SwitchFlag("--quantized", "Time an average that sends 8 bits for each element",
                               bench->what.quantized));
    flags.push_back(SwitchFlag("--shared", "Time arrays that Muster allocates in shared memory",
                               bench->shared));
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
