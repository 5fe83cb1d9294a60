#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "muster/communicator.h"
#include "net/rendezvous.h"
#include "protocol/quorum/member_machine.h"
#include "state/replica_state.h"
#include "worker/bootstrap/peer_addresses.h"
#include "worker/replica/checkpoint_plan.h"

namespace muster {

// What the members of one quorum do among themselves: link up, pass the state on, reduce and vote.
// Destroying it closes the links, which is how the others learn that this member has left.
class QuorumLinks {
 public:
  struct Options {
    std::string token;
    Transport transport = Transport::kAuto;
    absl::Duration timeout;
    const PeerAddresses* peers = nullptr;  // Must outlive the links.
    std::function<absl::Duration()> members_idle_for;
    std::shared_ptr<KeptConnections> kept;
  };

  // A vote, and the tally of all, which is their "or".
  struct Ballot {
    MemberMachine::Vote vote;
    bool compare = false;  // The members are to compare their states after this step,
    bool save = false;     // and then one may write a checkpoint.
    bool writing = false;
    bool stays = false;  // After this step.
    bool wants_survey = false;
    std::vector<std::int64_t> survey;  // As ShareBalancer has it.
  };

  // What members tell each other last when they enter. The result has the "or" of each.
  struct Entry {
    bool skip = false;
    bool resumes = false;
    bool has_cost = false;  // Other than the usual one.
  };

  // What members tell each other when they compare. The result has the most of each.
  struct Comparison {
    std::optional<std::uint64_t> hash;
    bool differ = false;  // In the result.
    CheckpointPlan::Proposal proposal;
  };

  // `listener` must outlive the links.
  static absl::StatusOr<QuorumLinks> Connect(Listener& listener, const Options& options,
                                             std::shared_ptr<const Quorum> quorum, int position,
                                             std::shared_ptr<Cancellation> cancellation);

  int size() const { return communicator_.world_size(); }
  int position() const { return communicator_.rank(); }
  int active() const;  // How many of the first members share the work.
  std::uint64_t generation() const;
  std::shared_ptr<const Cancellation> cancellation() const { return cancellation_; }
  Communicator& communicator() { return communicator_; }

  // Every member's lines, member by member. Each must give `count`, and end each in a newline.
  absl::StatusOr<std::vector<std::string>> ExchangeLines(const std::string& lines,
                                                         std::size_t count);

  absl::StatusOr<std::vector<std::int64_t>> GatherNumbers(std::int64_t own);  // By position.

  // Those at these positions neither fetch the state nor serve it.
  void Excuse(std::span<const int> positions);
  // The ranks that this member heals from, or serves.
  std::vector<ReplicaId> Partners() const;
  int holders() const;  // The members that do not heal.
  bool anyone_heals() const { return holders() < size(); }
  bool heals() const { return quorum_->members[position()].heals; }
  // Gives the bytes that did not have to travel.
  absl::StatusOr<std::uint64_t> FetchState(ReplicaState& state, TransferProgress progress);
  absl::Status ServeState(const StateImage& state);

  // Waits for every transfer of a state that large.
  absl::StatusOr<Entry> AwaitAll(std::uint64_t state_bytes, const Entry& own);

  absl::StatusOr<Ballot> Vote(std::int64_t step, const Ballot& own);
  absl::StatusOr<Comparison> Compare(std::int64_t step, const Comparison& own);
  // The positions at which the members' lists differ. One with no list takes no part in that.
  absl::StatusOr<std::vector<std::size_t>> FindDifferences(std::span<const std::uint64_t> hashes);

 private:
  QuorumLinks(Listener& listener, Options options, std::shared_ptr<const Quorum> quorum,
              std::shared_ptr<Cancellation> cancellation, Communicator communicator);

  absl::StatusOr<std::vector<TransferPeer>> MeetPartners();

  Listener* listener_;
  Options options_;
  std::shared_ptr<const Quorum> quorum_;
  std::shared_ptr<Cancellation> cancellation_;
  Communicator communicator_;
  std::vector<int> partners_;  // Positions.
};

// What tells the connections of one quorum from those of another.
std::uint64_t GenerationOf(const Quorum& quorum);

absl::StatusOr<std::vector<TransferPeer>> ConnectForTransfer(Listener& listener,
                                                             const Rendezvous& rendezvous);

// What an error of the links means for the next quorum.
Fault FaultOf(const absl::Status& error);

}  // namespace muster
