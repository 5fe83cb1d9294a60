#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <gtest/gtest.h>

#include "protocol/store/store_machine.h"

namespace muster::store {

inline Value Text(std::string text) { return std::make_shared<const std::string>(std::move(text)); }

// A machine with a clock of its own, which keeps every reply.
class Harness {
 public:
  static constexpr absl::Duration kHeartbeatTimeout = absl::Seconds(100);

  explicit Harness(const Options& options) : machine_(StoreMachine::Create(options).value()) {}

  // The process that rank `id` has after `restarts`.
  static Caller Rank(int id, int restarts = 0) {
    return {id, Incarnation{static_cast<std::uint64_t>(1 + id + 1000 * restarts)}};
  }

  CallId Call(const Caller& caller, Request request) {
    const CallId call{++last_call_};
    Keep(machine_.Call(now_, call, caller, std::move(request)));
    return call;
  }

  CallId Connect(const Caller& caller) { return Call(caller, Register{0, kHeartbeatTimeout}); }

  void ConnectAll() {
    const int ranks = machine_.summary().ranks;
    for (int id = 0; id < ranks; ++id) Connect(Rank(id));
  }

  void Lose(const Caller& caller, absl::Duration grace = absl::ZeroDuration()) {
    Keep(machine_.Lost(now_, caller, grace));
  }

  void NotePhase(int rank, Phase phase) { Keep(machine_.NotePhase(now_, rank, 1, phase)); }

  void Wait(absl::Duration duration) {
    const absl::Time end = now_ + duration;
    while (now_ < end) Jump(std::min(end, machine_.wake_at()) - now_);
  }

  // As if the service's process had been stopped for that long.
  void Jump(absl::Duration duration) {
    now_ += duration;
    Keep(machine_.Tick(now_));
  }

  bool waiting(CallId call) const { return !replies_.contains(call); }
  Reply operator[](CallId call) const {
    return waiting(call) ? Reply{absl::UnknownError("still waiting")} : replies_.at(call);
  }
  Reply Ask(const Caller& caller, Request request) {
    return (*this)[Call(caller, std::move(request))];
  }

  StoreMachine& machine() { return machine_; }
  const std::vector<std::string>& trouble() const { return trouble_; }

 private:
  void Keep(const Outbox& outbox) {
    for (const auto& [call, reply] : outbox.replies) {
      EXPECT_TRUE(replies_.emplace(call, reply).second) << "a call was answered twice";
    }
    trouble_.insert(trouble_.end(), outbox.trouble.begin(), outbox.trouble.end());
  }

  StoreMachine machine_;
  absl::Time now_ = absl::UnixEpoch();
  std::uint64_t last_call_ = 0;
  std::map<CallId, Reply> replies_;
  std::vector<std::string> trouble_;
};

}  // namespace muster::store
