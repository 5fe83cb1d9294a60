#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include <absl/status/statusor.h>

#include "net/rendezvous.h"
#include "state/transfer/step_log.h"
#include "worker/replica/step_record.h"

namespace muster {

// With more results than this waiting, a new copy of the state would be the shorter way.
inline std::uint64_t MostBacklog(std::uint64_t state_bytes) {
  return std::max(std::uint64_t{256} << 20U, 3 * state_bytes);
}

// One rank's end of its feeds. A thread takes in the results as they come, and the program's calls
// are answered from those.
class Learner {
 public:
  // Waits for the sources of `rendezvous`, which call once their members' step has ended. Its
  // cancellation, which this keeps, ends every later wait too.
  static absl::StatusOr<std::unique_ptr<Learner>> Meet(Listener& listener, Rendezvous rendezvous,
                                                       std::shared_ptr<Cancellation> cancellation);
  Learner(const Learner&) = delete;
  Learner& operator=(const Learner&) = delete;
  ~Learner();

  // The attempt that starts from the state which the sources send over those connections.
  const step_log::Attempt& first() const { return first_; }
  std::vector<TransferPeer> TakeStateSources() { return std::move(state_sources_); }
  std::shared_ptr<const Cancellation> cancellation() const { return cancellation_; }
  step_log::Reader& log() { return log_; }

  // A warm-up begins before its attempt is known to be the one that commits.
  void set_warms_up(bool warms_up) { warms_up_ = warms_up; }

  // These wait until the step is whole.
  absl::Status Allreduce(Array array, const ReduceOptions& options);
  absl::StatusOr<GatheredBytes> AllgatherBytes();

 private:
  Learner(std::vector<TransferPeer> log_sources, std::shared_ptr<Cancellation> cancellation);

  absl::StatusOr<step_log::Attempt> AwaitAttempt();

  const std::shared_ptr<Cancellation> cancellation_;
  bool warms_up_ = false;
  std::vector<TransferPeer> state_sources_;
  step_log::Attempt first_;
  step_log::Reader log_;
  std::jthread receiver_;
};

}  // namespace muster
