// Trains a classifier on any number of workers. They may die at any time, and the weights still
// come out bit for bit the same:
//
//   muster run -n 4 --drill kill -- fashion-mnist --steps 3000

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include <absl/status/status.h>
#include <absl/strings/str_cat.h>

#include "dataset.h"
#include "flags.h"
#include "model.h"
#include "muster/exact_sum.h"
#include "muster/replica.h"
#include "reporter.h"

namespace fashion_mnist {
namespace {

absl::Status Train(const Flags& flags) {
  // Load before joining: the other workers wait for a member, but not for a process that starts.
  const absl::StatusOr<Dataset> data = LoadDataset(flags.data);
  if (!data.ok()) return data.status();

  muster::Replica::Options options = {.checkpoint_dir = flags.checkpoint_dir};
  if (flags.checkpoint_dir) options.checkpoint_every = flags.checkpoint_every;

  // Muster overwrites this state with a live member's when the worker is new or has restarted.
  Model model(flags.seed);
  absl::StatusOr<muster::Replica> replica =
      muster::Replica::Create({{.name = "weights", .array = model.weights()},
                               {.name = "momentum", .array = model.momentum()}},
                              options);
  if (!replica.ok()) return replica.status();

  // The gradient, then the loss. An exact sum is the same whoever computed which micro-batch.
  std::vector<float> totals(kParameters + 1);
  absl::StatusOr<muster::ExactSum> sum =
      muster::ExactSum::Create({.size = totals.size(), .max_terms = kMicroBatches});
  if (!sum.ok()) return sum.status();

  Reporter reporter(flags, replica->rank());
  absl::Status trained = replica->Run(flags.steps, [&](muster::Step& step) {
    sum->Clear();
    absl::Status added;
    for (const std::int64_t index : step.Share(kMicroBatches)) {
      const auto [loss, gradient] = model.Differentiate(
          data->train, ChooseMicroBatch(flags.seed, step.number(), index, data->train.size()));
      added.Update(sum->Add(gradient));
      added.Update(sum->Add({&loss, 1}, kParameters));
    }
    step.Allreduce(sum->array());  // Every member takes part, even one that will skip.

    if (absl::IsOutOfRange(added)) {
      Note(absl::StrCat("skipping step ", step.number(), ": ", added.message()));
      step.Skip();
      return absl::OkStatus();
    }
    if (!added.ok()) return added;
    if (!step.Commit()) return absl::OkStatus();  // The state is untouched, so a retry is safe.

    if (absl::Status read = sum->Read(totals); !read.ok()) return read;
    model.Update(step.number(), {totals.data(), kParameters});
    reporter.Committed(step, totals.back() / (kMicroBatches * kMicroBatchSize));
    return absl::OkStatus();
  });
  if (!trained.ok()) return trained;
  return reporter.Done(model.Digest(), model.Accuracy(data->test));
}

}  // namespace
}  // namespace fashion_mnist

int main(int argc, char** argv) {
  const auto flags = fashion_mnist::ParseFlags(argc, argv);
  if (const int* exit_status = std::get_if<int>(&flags)) return *exit_status;

  const absl::Status status = fashion_mnist::Train(std::get<fashion_mnist::Flags>(flags));
  if (status.ok()) return 0;
  fashion_mnist::Note(std::string(status.message()));
  // The other workers have the result, or go on without this one, which was drained.
  if (muster::IsJobFinished(status) || muster::IsLeft(status)) return 0;
  return absl::IsInvalidArgument(status) ? fashion_mnist::kExitUsage : fashion_mnist::kExitFailure;
}
