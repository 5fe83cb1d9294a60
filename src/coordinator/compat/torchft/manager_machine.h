#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "coordinator/compat/torchft/codec.h"
#include "muster/torchft.h"

namespace muster::torchft {

// Gathers the calls of one replica's ranks. A round is just the calls that are still waiting, so
// one that was given up counts toward none. It has no socket, thread or clock.
class ManagerMachine {
 public:
  using CallId = std::uint64_t;

  // What to ask the Lighthouse.
  struct Question {
    std::uint64_t number = 0;  // An answer to an earlier one is dropped.
    QuorumMember member;
    absl::Time deadline;  // The earliest rank's, with which the round would end.
  };

  struct Tally {
    std::vector<CallId> calls;
    bool commit = false;
    std::string disagreement;  // If the ranks voted on different steps.
  };

  using Answers = std::vector<std::pair<CallId, absl::StatusOr<QuorumResult>>>;

  // `self` has the replica's id, addresses and number of ranks.
  explicit ManagerMachine(QuorumMember self) : self_(std::move(self)) {}

  // An error leaves the machine as it was.
  absl::Status Arrive(CallId call, RankRequest request, absl::Time deadline);
  absl::Status Cast(CallId call, const Vote& vote);
  void Abandon(CallId call);

  // Set while every rank is waiting for a quorum.
  const std::optional<Question>& question() const { return question_; }
  // DeadlineExceeded is an answer only for the ranks whose own time is up.
  Answers Answer(std::uint64_t question, const absl::StatusOr<Quorum>& quorum);
  std::optional<Tally> TakeTally();

  absl::StatusOr<std::string> CheckpointMetadata(std::int64_t rank) const;

  // In words. Each is empty if there is nothing to say.
  std::string StepsThatDiffer() const;
  std::string MissingFromQuorum() const;
  std::string MissingFromVote() const;

 private:
  struct Arrival {
    RankRequest request;
    absl::Time deadline;
  };

  // A rank's later call speaks for it, should it have two.
  using Steps = std::map<std::int64_t, std::int64_t>;
  Steps ArrivedSteps() const;
  Steps VotedSteps() const;

  absl::Status CheckRoom(std::int64_t rank, std::size_t entries) const;
  void Reconsider();
  Answers TimeOut(const absl::Status& error);
  std::string Missing(const Steps& steps) const;

  const QuorumMember self_;
  std::map<CallId, Arrival> arrivals_;
  std::map<std::int64_t, int> arrived_ranks_;  // How many calls each has.
  std::map<CallId, Vote> votes_;
  std::map<std::int64_t, int> voted_ranks_;
  std::map<std::int64_t, std::string> metadata_;
  std::optional<Question> question_;
  std::uint64_t questions_ = 0;
  std::string last_timeout_;  // Why a rank left this round, for those that are still in it.
};

}  // namespace muster::torchft
