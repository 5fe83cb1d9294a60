// One rank of Muster, for what `muster bench` cannot measure: ranks on other hosts, memory and CPU
// time. Start it once for each rank, with an empty folder to meet in.
//
//   muster_rank --rank=R --ranks=N --folder=DIR --host=IP --transport=auto|tcp|shm CASE...
//   muster_rank ... [--quantized] [--shared] [--fast] CASE...
//   muster_rank ... --round-us=T --mbit=M --ranks-per-host=N CASE...
//   muster_rank ... --memory CASE
//   muster_rank ... --connect
//   muster_rank ... --wait-seconds=S

#include <algorithm>
#include <array>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>
#include <utility>

#include <absl/strings/str_format.h>
#include <absl/time/clock.h>

#include "cli/bench/group.h"
#include "collective/algorithms/cost_model.h"
#include "muster/communicator.h"
#include "muster/shared_array.h"
#include "rank_program.h"

namespace muster::bench {
namespace {

void Check(const absl::Status& status) {
  if (!status.ok()) Fail(status.ToString());
}

std::string AwaitAddress(const std::filesystem::path& file) {
  const absl::Time deadline = absl::Now() + absl::Minutes(1);
  std::string address;
  while (!(std::ifstream(file) >> address)) {
    if (absl::Now() > deadline) Fail("no rank wrote " + file.string());
    absl::SleepFor(absl::Milliseconds(5));
  }
  return address;
}

Listener Listen(const Arguments& arguments) {
  absl::StatusOr<Listener> listener = Listener::Bind({.host = arguments.Text("--host")});
  Check(listener.status());
  return *std::move(listener);
}

Communicator::Options Meet(const Arguments& arguments, const Listener& listener) {
  const std::filesystem::path folder = arguments.Text("--folder");
  const std::filesystem::path temporary = folder / (arguments.Text("--rank") + ".new");
  std::ofstream(temporary) << listener.address();
  std::filesystem::rename(temporary, folder / arguments.Text("--rank"));

  const std::map<std::string, Transport> transports = {
      {"auto", Transport::kAuto}, {"tcp", Transport::kTcp}, {"shm", Transport::kSharedMemory}};
  Communicator::Options options = {.rank = arguments.Number("--rank"),
                                   .transport = transports.at(arguments.Text("--transport"))};
  for (int rank = 0; rank < arguments.Number("--ranks"); ++rank) {
    options.addresses.push_back(AwaitAddress(folder / std::to_string(rank)));
  }
  return options;
}

Communicator Connect(Listener& listener, const Communicator::Options& options) {
  absl::StatusOr<Communicator> communicator = Communicator::Connect(&listener, options);
  Check(communicator.status());
  return *std::move(communicator);
}

Communicator Connect(const Arguments& arguments) {
  Listener listener = Listen(arguments);
  return Connect(listener, Meet(arguments, listener));
}

// What each change of members costs.
void MeasureConnecting(const Arguments& arguments) {
  Listener listener = Listen(arguments);
  Communicator::Options options = Meet(arguments, listener);
  Communicator first = Connect(listener, options);
  std::array<double, 101> microseconds = {};
  for (double& each : microseconds) {
    ++options.generation;
    Check(first.Barrier());
    const absl::Time began = absl::Now();
    const Communicator next = Connect(listener, options);
    each = absl::ToDoubleMicroseconds(absl::Now() - began);
  }
  Check(first.Allreduce(microseconds, ReduceOp::kMax));
  std::ranges::sort(microseconds);
  if (options.rank == 0)
    absl::PrintF("{\"median_us\":%f}\n", microseconds[microseconds.size() / 2]);
}

void MeasureMemory(const Arguments& arguments, int rank, int ranks) {
  // A page is resident once it is touched, so small calls are repeated to go round every ring.
  constexpr std::size_t kBytesToMove = 64 << 20;
  cli::Workload workload(arguments.cases().at(0), rank, ranks);
  const double before = ResidentBytes("VmRSS:");
  Communicator communicator = Connect(arguments);
  cli::MusterGroup group(communicator);
  const std::size_t calls = std::min<std::size_t>(kBytesToMove / workload.bytes(), 1 << 14);
  bool right = true;
  for (std::size_t call = 0; right && call < calls + ranks; ++call) right = workload.Call(group);
  if (!right || !workload.CallAndCheck(group)) Fail(group.Failure().ToString());
  std::array extra = {ResidentBytes("VmHWM:") - before};
  Check(communicator.Allreduce(extra, ReduceOp::kMax));
  if (rank == 0) absl::PrintF("{\"extra_bytes\":%.0f}\n", extra[0]);
}

// Of all threads.
double CpuSeconds() { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

void MeasureWaiting(const Arguments& arguments) {
  const absl::Duration wait = absl::Seconds(arguments.Number("--wait-seconds"));
  Communicator communicator = Connect(arguments);
  std::array<float, 1024> data = {};
  // So that the communicator's own thread exists, and is measured too.
  Check(communicator.AllreduceAsync(data).Wait());

  const double began = CpuSeconds();
  absl::SleepFor(wait);
  const double idle = CpuSeconds() - began;

  Check(communicator.Barrier());
  const double met = CpuSeconds();
  if (communicator.rank() == 0) absl::SleepFor(wait);
  Check(communicator.Allreduce(data));
  std::array seconds = {idle, CpuSeconds() - met};

  Check(communicator.Allreduce(seconds, ReduceOp::kMax));
  if (communicator.rank() != 0) return;
  absl::PrintF("{\"idle_seconds\":%f,\"waiting_seconds\":%f}\n", seconds[0], seconds[1]);
}

// In nanoseconds, on the network that the arguments describe.
double Predicted(const Arguments& arguments, const cli::BenchCase& what, Algorithm algorithm) {
  const int ranks = arguments.Number("--ranks");
  const int per_host = arguments.Number("--ranks-per-host");
  Topology topology = {ranks, LinkKind::kNetwork, ranks / per_host, per_host};
  topology.network.round = 1e3 * arguments.Number("--round-us");
  topology.network.byte = 8e3 / arguments.Number("--mbit");
  const Task task = {.operation = Operation::kAllreduce,
                     .bytes = what.bytes,
                     .any_order = arguments.Has("--fast"),
                     .quantized = what.quantized};
  return Cost(topology, task, algorithm).value_or(0);
}

void MeasureTime(const Arguments& arguments, int rank, int ranks) {
  Communicator communicator = Connect(arguments);
  cli::MusterGroup group(communicator,
                         arguments.Has("--fast") ? ReduceOrder::kFast : ReduceOrder::kFixed);
  for (cli::BenchCase what : arguments.cases()) {
    if (arguments.Has("--shared")) what.memory = SharedMemoryResource();
    const absl::StatusOr<cli::Timing> timing = group.Time(what);
    Check(timing.status());
    if (rank != 0) continue;
    absl::PrintF("{\"bytes\":%d,\"ranks\":%d,\"median_us\":%f,\"algorithm\":\"%s\"", timing->bytes,
                 ranks, timing->microseconds, NameOf(timing->algorithm));
    if (arguments.Has("--round-us")) {
      absl::PrintF(",\"predicted_us\":%f", Predicted(arguments, what, timing->algorithm) / 1000);
    }
    absl::PrintF("}\n");
  }
}

void Run(const Arguments& arguments) {
  const int rank = arguments.Number("--rank");
  const int ranks = arguments.Number("--ranks");
  cli::BindToProcessor(rank, ranks);
  if (arguments.Has("--memory")) {
    MeasureMemory(arguments, rank, ranks);
  } else if (arguments.Has("--connect")) {
    MeasureConnecting(arguments);
  } else if (arguments.Has("--wait-seconds")) {
    MeasureWaiting(arguments);
  } else {
    MeasureTime(arguments, rank, ranks);
  }
}

}  // namespace
}  // namespace muster::bench

int main(int argc, char** argv) { muster::bench::Run({argc, argv}); }
