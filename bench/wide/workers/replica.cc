// One replica, whose steps reduce four numbers and leave its state alone.
//
//   muster run -n N -- replica_native --way=C++|C --arrays=N --count=ELEMENTS --holders=N --steps=N
//   --hash-interval=N
//
// The first `holders` ranks begin with the state of step 1, and the others must get it. Each rank
// prints its seconds until the first step, for the median step, and after the last; and how far
// its peak memory rose.

#include "muster/replica.h"

#include <algorithm>
#include <array>
#include <functional>
#include <string>
#include <vector>

#include <absl/strings/str_format.h>
#include <absl/time/clock.h>

#include "checks.h"
#include "muster/job.h"

namespace muster::bench {
namespace {

struct Loop {
  State state;
  std::int64_t initial_step = 0;
  std::int64_t total_steps = 0;
  std::int64_t hash_interval = 0;
  std::function<void()> on_step;  // At the start of each.
};

void RunInCxx(const Loop& loop) {
  Replica replica = ValueOf(Replica::Create(loop.state, {.initial_step = loop.initial_step,
                                                         .hash_interval = loop.hash_interval,
                                                         .heal_in_background = false}));
  while (Step* step = ValueOf(replica.Next(loop.total_steps))) {
    loop.on_step();
    std::array<float, 4> gradient = {};
    step->Allreduce(gradient);
    if (!step->Commit()) Fail("a step did not commit");
  }
}

void RunInC(const Loop& loop) {
  std::vector<muster_buffer> state;
  for (const StateBuffer& each : loop.state) {
    state.push_back({each.name.c_str(), each.array.data, each.array.count, MUSTER_FLOAT32});
  }
  muster_replica_options options;
  muster_replica_options_init(&options, sizeof options);
  options.initial_step = loop.initial_step;
  options.hash_interval = loop.hash_interval;
  options.heal_in_background = 0;
  muster_replica* replica = nullptr;
  Check(muster_replica_create(state.data(), state.size(), &options, &replica));
  while (true) {
    std::int64_t number = 0;
    Check(muster_replica_next(replica, loop.total_steps, &number));
    if (number < 0) break;
    loop.on_step();
    std::array<float, 4> gradient = {};
    int committed = 0;
    Check(muster_step_allreduce(replica, gradient.data(), 4, MUSTER_FLOAT32, MUSTER_SUM));
    Check(muster_step_commit(replica, &committed));
    if (committed == 0) Fail("a step did not commit");
  }
  muster_replica_free(replica);
}

void Run(const Arguments& arguments) {
  const Job job = ValueOf(Job::Initialize());
  const bool holds = job.rank() < arguments.Number("--holders");
  std::vector<absl::Time> times;
  Loop loop = {.initial_step = holds ? 1 : 0,
               .total_steps = arguments.Number("--steps"),
               .hash_interval = arguments.Number("--hash-interval"),
               .on_step = [&] { times.push_back(absl::Now()); }};
  std::vector arrays(arguments.Number("--arrays"), std::vector<float>(arguments.Number("--count")));
  for (std::vector<float>& array : arrays) {
    cli::Pattern(holds ? 1 : -1).Fill(array);
    loop.state.push_back({.name = std::to_string(loop.state.size()), .array = array});
  }

  const double before = ResidentBytes("VmRSS:");
  Check(job.Barrier("ready", absl::Minutes(1)));
  const absl::Time began = absl::Now();
  (arguments.Text("--way") == "C" ? RunInC : RunInCxx)(loop);
  const absl::Duration last = absl::Now() - times.back();

  for (const std::vector<float>& array : arrays) {
    if (!cli::Pattern(1).Equals(array)) Fail("the state is wrong");
  }
  std::vector<absl::Duration> steps;
  for (std::size_t i = 1; i < times.size(); ++i) steps.push_back(times[i] - times[i - 1]);
  std::ranges::sort(steps);
  absl::PrintF("{\"rank\":%d,\"first\":%g,\"step\":%g,\"last\":%g,\"extra\":%.0f}\n", job.rank(),
               absl::ToDoubleSeconds(times.front() - began),
               absl::ToDoubleSeconds(steps.at(steps.size() / 2)), absl::ToDoubleSeconds(last),
               ResidentBytes("VmHWM:") - before);
}

}  // namespace
}  // namespace muster::bench

int main(int argc, char** argv) { muster::bench::Run({argc, argv}); }
