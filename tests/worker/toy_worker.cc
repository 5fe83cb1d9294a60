// toy_worker STEPS SIZE [reduce|commit STEP SIGNAL]
//
// Trains a ToyModel, and prints each commit and the digest. With the last three arguments it sends
// itself SIGNAL once, just before it would reduce or commit in STEP.

#include <array>
#include <csignal>
#include <cstdint>
#include <iostream>
#include <string>
#include <utility>
#include <vector>

#include "worker/toy_training.h"

int main(int argc, char** argv) {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  auto pending = arguments.size() == 5 ? arguments[2] + " " + arguments[3] : "";
  const auto pass = [&](const std::string& point, std::int64_t step) {
    if (pending != point + " " + std::to_string(step)) return;
    pending.clear();
    std::raise(std::stoi(arguments[4]));
  };

  muster::test::ToyModel model(/*rank=*/0, std::stoul(arguments.at(1)));
  absl::StatusOr<muster::Replica> replica =
      muster::Replica::Create(model.state(), {.collective_timeout = absl::Minutes(10)});
  absl::Status status = replica.status();
  if (status.ok()) {
    status = replica->Run(std::stoll(arguments.at(0)), [&](muster::Step& step) {
      // Until every member has begun this step, a fault could still cost the last one.
      std::array<std::int64_t, 1> begun = {};
      step.Allreduce(begun);
      pass("reduce", step.number());
      model.Reduce(step);
      pass("commit", step.number());
      if (model.CommitAndApply(step)) {
        std::cout << "commit " << step.number() << " of " << step.members() << "\n" << std::flush;
      }
      return absl::OkStatus();
    });
  }
  if (status.ok()) {
    std::cout << "digest " << model.Digest() << "\n";
  } else {
    std::cerr << status.message() << "\n";
  }
  return status.ok() || muster::IsJobFinished(status) ? 0 : 1;
}
