#pragma once

#include <cstddef>
#include <cstring>
#include <span>
#include <utility>
#include <vector>

#include <absl/status/status.h>

#include "collective/algorithms/cost_model.h"
#include "collective/kernels/aligned_bytes.h"
#include "collective/transport/progress_engine.h"

namespace muster {

using Bytes = std::span<std::byte>;
using ConstBytes = std::span<const std::byte>;

// Does nothing if `from` is `to` already.
inline void Copy(ConstBytes from, std::byte* to) {
  if (!from.empty() && from.data() != to) std::memcpy(to, from.data(), from.size());
}

// Memory that grows to the most that was ever asked of it, and keeps nothing when it does.
class Scratch {
 public:
  std::byte* Take(std::size_t bytes) {
    if (bytes > size_ || memory_ == nullptr) {
      memory_.reset();
      memory_ = AllocateAligned(bytes);
      size_ = bytes;
      // Padding travels, and must not show what the process once kept here.
      std::memset(memory_.get(), 0, bytes);
    }
    return memory_.get();
  }

 private:
  AlignedBytes memory_;
  std::size_t size_ = 0;
};

// The ranks that run an algorithm together, numbered from zero: all of a communicator's, or one
// host's, or one from each host. Its methods are the engine's, in those numbers.
class Subgroup {
 public:
  Subgroup(ProgressEngine& engine, Scratch& scratch, std::vector<int> positions, int rank,
           const Topology& topology)
      : engine_(engine),
        scratch_(scratch),
        positions_(std::move(positions)),
        size_(static_cast<int>(positions_.size())),
        rank_(rank),
        operands_(2 * positions_.size()) {
    for (int step = 1; step < size_; ++step) others_.push_back(After(step));
    set_topology(topology);
  }

  int size() const { return size_; }
  int rank() const { return rank_; }
  const Tuning& tuning() const { return tuning_; }
  bool shares_memory() const { return topology_.link_kind == LinkKind::kSharedMemory; }

  void set_topology(const Topology& topology) {
    topology_ = topology;
    tuning_ = Tuning::For(size_, topology.link_kind);
    last_choice_ = Algorithm::kAuto;
  }

  // The ranks that many steps around the ring, from zero to size().
  int After(int steps) const { return rank_ + steps - (rank_ + steps >= size_ ? size_ : 0); }
  int Before(int steps) const { return After(size_ - steps); }

  // Starting after this one, so that ranks do not all turn to the same peer.
  std::span<const int> others() const { return others_; }

  // A training loop repeats its calls, so the last choice is kept.
  Algorithm Choose(const Task& task) {
    if (last_choice_ == Algorithm::kAuto || task != last_task_) {
      last_task_ = task;
      last_choice_ = muster::Choose(topology_, task, engine_.peer_table().settings().algorithm);
    }
    return last_choice_;
  }

  void Post(int to, ConstBytes payload) { engine_.Post(positions_[to], payload); }
  void Expect(int from, std::size_t bytes) { engine_.Expect(positions_[from], bytes); }
  void Expect(int from, Bytes payload) { engine_.Expect(positions_[from], payload); }
  void Send(int to, ConstBytes payload) { engine_.Send(positions_[to], payload); }
  void Receive(int from, Bytes payload) { engine_.Receive(positions_[from], payload); }
  absl::Status Await(std::size_t unsent = 0) { return engine_.Await(unsent); }
  const std::byte* payload(int from) const { return engine_.payload(positions_[from]); }
  void Release() { engine_.Release(); }

  // For one algorithm at a time, which must have sent all of it before it returns.
  std::byte* Stage(std::size_t bytes) { return scratch_.Take(bytes); }

  // Each rank's values for a fold, and the same in the order that starts with rank `first`.
  void SetOperand(int rank, const std::byte* values) {
    operands_[rank] = operands_[rank + size_] = values;
  }
  std::span<const std::byte* const> OperandsFrom(int first) const {
    return std::span(operands_).subspan(first, size_);
  }

 private:
  ProgressEngine& engine_;
  Scratch& scratch_;
  const std::vector<int> positions_;
  const int size_;
  const int rank_;
  std::vector<int> others_;
  std::vector<const std::byte*> operands_;  // Twice over, so that each rotation is contiguous.
  Topology topology_;
  Tuning tuning_;
  Task last_task_;
  Algorithm last_choice_ = Algorithm::kAuto;
};

}  // namespace muster
