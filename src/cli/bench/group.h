#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "method.h"
#include "muster/communicator.h"

namespace muster::cli {

struct Timing {
  std::size_t bytes = 0;
  double microseconds = 0;
  Algorithm algorithm = Algorithm::kAuto;
};

// A communicator, as the benchmarks call it.
class MusterGroup final : public BenchGroup {
 public:
  explicit MusterGroup(Communicator& communicator, ReduceOrder order = ReduceOrder::kFixed)
      : communicator_(communicator), order_(order) {}

  absl::StatusOr<Timing> Time(const BenchCase& what) {
    Workload workload(what, communicator_.rank(), communicator_.world_size());
    const std::optional<double> median = MedianMicroseconds(*this, workload);
    if (!median) return Failure();
    // After the last call of the case comes only the one that agrees on its check.
    const std::vector<CallRecord> calls = communicator_.RecentCalls();
    return Timing{workload.bytes(), *median, calls.at(calls.size() - 2).algorithm};
  }

  // Why a workload failed.
  absl::Status Failure() {
    // A failure sticks, so if a call failed, this one tells why.
    const absl::Status status = communicator_.Barrier();
    return status.ok() ? absl::DataLossError("a call gave the wrong result") : status;
  }

  bool Max(double& value) override {
    return communicator_.Allreduce(std::span(&value, 1), ReduceOp::kMax).ok();
  }
  bool Sum(Floats data) override { return communicator_.Allreduce(data, {.order = order_}).ok(); }
  bool QuantizedAverage(Floats data) override {
    const ReduceOptions options = {ReduceOp::kAverage, order_, true};
    return communicator_.Allreduce(data, options).ok();
  }
  bool Broadcast(Floats data, int root) override {
    return communicator_.Broadcast(data, root).ok();
  }
  bool Allgather(Floats input, Floats output) override {
    return communicator_.Allgather(input, output).ok();
  }
  bool ReduceScatter(Floats input, Floats output) override {
    return communicator_.ReduceScatter(input, output).ok();
  }
  bool AllToAll(Floats input, Floats output) override {
    return communicator_.AllToAll(input, output).ok();
  }

 private:
  Communicator& communicator_;
  const ReduceOrder order_;
};

}  // namespace muster::cli
