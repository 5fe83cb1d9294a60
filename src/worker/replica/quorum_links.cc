#include "worker/replica/quorum_links.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <limits>
#include <utility>

#include <absl/container/inlined_vector.h>
#include <absl/strings/match.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_split.h>

#include "base/status.h"
#include "net/rendezvous.h"
#include "protocol/quorum/recovery_plan.h"
#include "state/transfer/transfer.h"

namespace muster {
namespace {

constexpr std::int64_t kNeutral = std::numeric_limits<std::int64_t>::min();

// Under a maximum, a value beside its complement shows whether all who gave one gave the same.
bool AllAgree(std::int64_t value, std::int64_t complement) {
  return value == ~complement || (value == kNeutral && complement == kNeutral);
}

// The maximum of each over the members, who must all be at the same `step`. `more` rides along.
template <std::size_t kCount>
absl::StatusOr<std::array<std::int64_t, kCount>> Most(Communicator& communicator, std::int64_t step,
                                                      std::array<std::int64_t, kCount> values,
                                                      std::span<std::int64_t> more = {}) {
  // The high bit tells this from a reduction of the program's that happens to have its length.
  const std::int64_t tag = (std::int64_t{1} << 62) + step;
  absl::InlinedVector<std::int64_t, 16> joined = {tag, ~tag};
  joined.insert(joined.end(), values.begin(), values.end());
  joined.insert(joined.end(), more.begin(), more.end());
  const std::span all(joined);
  MUSTER_RETURN_IF_ERROR(communicator.Allreduce(all, ReduceOp::kMax));
  if (!AllAgree(all[0], all[1])) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "out of step: this member voted on step %d while another made a different call", step));
  }
  std::ranges::copy(all.subspan(2, kCount), values.begin());
  std::ranges::copy(all.subspan(2 + kCount), more.begin());
  return values;
}

std::int64_t Flag(bool set) { return set ? 1 : 0; }

}  // namespace

absl::StatusOr<QuorumLinks> QuorumLinks::Connect(Listener& listener, const Options& options,
                                                 std::shared_ptr<const Quorum> quorum, int position,
                                                 std::shared_ptr<Cancellation> cancellation) {
  Communicator::Options wanted = {.rank = position,
                                  .token = options.token,
                                  .generation = GenerationOf(*quorum),
                                  .timeout = options.timeout,
                                  .transport = options.transport,
                                  .cancellation = cancellation,
                                  .peers_idle_for = options.members_idle_for,
                                  .kept = options.kept};
  for (const Quorum::Member& member : quorum->members) {
    wanted.addresses.push_back(options.peers->ToDial(member.address));
    wanted.rank_names.push_back(Raw(member.replica));
  }
  MUSTER_ASSIGN_OR_RETURN(Communicator communicator, Communicator::Connect(&listener, wanted));
  return QuorumLinks(listener, options, std::move(quorum), std::move(cancellation),
                     std::move(communicator));
}

QuorumLinks::QuorumLinks(Listener& listener, Options options, std::shared_ptr<const Quorum> quorum,
                         std::shared_ptr<Cancellation> cancellation, Communicator communicator)
    : listener_(&listener),
      options_(std::move(options)),
      quorum_(std::move(quorum)),
      cancellation_(std::move(cancellation)),
      communicator_(std::move(communicator)),
      partners_(TransferPartners(*quorum_, position())) {}

int QuorumLinks::active() const {
  return quorum_->active > 0 ? std::min(quorum_->active, size()) : size();
}

std::uint64_t QuorumLinks::generation() const { return GenerationOf(*quorum_); }

absl::StatusOr<std::vector<std::string>> QuorumLinks::ExchangeLines(const std::string& lines,
                                                                    std::size_t count) {
  MUSTER_ASSIGN_OR_RETURN(const auto parts,
                          communicator_.AllgatherBytes(std::as_bytes(std::span(lines))));
  std::vector<std::string> all;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const absl::string_view text(reinterpret_cast<const char*>(parts[i].data()), parts[i].size());
    if (std::cmp_not_equal(std::ranges::count(text, '\n'), count) || !absl::EndsWith(text, "\n")) {
      const int rank = Raw(quorum_->members[i].replica);
      return Blame(
          absl::DataLossError(absl::StrFormat("rank %d did not give %d addresses", rank, count)),
          rank);
    }
    for (const absl::string_view line : absl::StrSplit(text.substr(0, text.size() - 1), '\n')) {
      all.emplace_back(line);
    }
  }
  return all;
}

absl::StatusOr<std::vector<std::int64_t>> QuorumLinks::GatherNumbers(std::int64_t own) {
  std::vector<std::int64_t> all(size());
  MUSTER_RETURN_IF_ERROR(communicator_.Allgather(std::span(&own, 1), all));
  return all;
}

void QuorumLinks::Excuse(std::span<const int> positions) {
  partners_ = TransferPartners(*quorum_, position(), positions);
}

std::vector<ReplicaId> QuorumLinks::Partners() const {
  std::vector<ReplicaId> ranks;
  ranks.reserve(partners_.size());
  for (const int partner : partners_) ranks.push_back(quorum_->members[partner].replica);
  return ranks;
}

int QuorumLinks::holders() const {
  return static_cast<int>(std::ranges::count(quorum_->members, false, &Quorum::Member::heals));
}

absl::StatusOr<std::uint64_t> QuorumLinks::FetchState(ReplicaState& state,
                                                      TransferProgress progress) {
  MUSTER_ASSIGN_OR_RETURN(const std::vector<TransferPeer> sources, MeetPartners());
  return state.Fetch(sources, {.timeout = options_.timeout,
                               .cancellation = cancellation_.get(),
                               .progress = std::move(progress)});
}

absl::Status QuorumLinks::ServeState(const StateImage& state) {
  if (partners_.empty()) return absl::OkStatus();
  MUSTER_ASSIGN_OR_RETURN(const std::vector<TransferPeer> healers, MeetPartners());
  return muster::ServeState(state, healers, {options_.timeout, cancellation_.get()});
}

absl::StatusOr<std::vector<TransferPeer>> QuorumLinks::MeetPartners() {
  const Quorum::Member& self = quorum_->members[position()];
  Rendezvous rendezvous = {.token = options_.token,
                           .purpose = Purpose::kHealing,
                           .generation = GenerationOf(*quorum_),
                           .rank = Raw(self.replica),
                           .timeout = options_.timeout,
                           .cancellation = cancellation_.get()};
  for (const int partner : partners_) {
    const Quorum::Member& member = quorum_->members[partner];
    rendezvous.peers.push_back(
        {Raw(member.replica), options_.peers->ToDial(member.address), /*dial=*/self.heals});
  }
  return ConnectForTransfer(*listener_, rendezvous);
}

absl::StatusOr<QuorumLinks::Entry> QuorumLinks::AwaitAll(std::uint64_t state_bytes,
                                                         const Entry& own) {
  // A member with no part in the transfers cannot see them move, so it allows for a slow network.
  // Those that do take part still notice a stall in the usual time, and close their links.
  constexpr double kSlowestBytesPerSecond = 1e6;
  const int healers = size() - holders();
  const double bytes = static_cast<double>(state_bytes) * static_cast<double>(healers);
  communicator_.set_timeout(options_.timeout + absl::Seconds(bytes / kSlowestBytesPerSecond));
  std::array any = {Flag(own.skip), Flag(own.resumes), Flag(own.has_cost)};
  MUSTER_RETURN_IF_ERROR(communicator_.Allreduce(any, ReduceOp::kMax));
  communicator_.set_timeout(options_.timeout);
  return Entry{any[0] != 0, any[1] != 0, any[2] != 0};
}

absl::StatusOr<QuorumLinks::Ballot> QuorumLinks::Vote(std::int64_t step, const Ballot& own) {
  std::vector<std::int64_t> survey = own.survey;
  MUSTER_ASSIGN_OR_RETURN(
      const auto all,
      Most(communicator_, step,
           std::array{Flag(own.vote.change), Flag(own.vote.skip), Flag(own.vote.stop),
                      ~own.vote.feed_serial, Flag(own.compare), Flag(own.save), Flag(own.writing),
                      Flag(own.stays), Flag(own.wants_survey)},
           survey));
  const auto [change, skip, stop, feed_serial, compare, save, writing, stays, wants_survey] = all;
  return Ballot{{change != 0, skip != 0, stop != 0, ~feed_serial},
                compare != 0,
                save != 0,
                writing != 0,
                stays != 0,
                wants_survey != 0,
                std::move(survey)};
}

absl::StatusOr<QuorumLinks::Comparison> QuorumLinks::Compare(std::int64_t step,
                                                             const Comparison& own) {
  const auto hash = std::bit_cast<std::int64_t>(own.hash.value_or(0));
  const CheckpointPlan::Proposal& proposal = own.proposal;
  MUSTER_ASSIGN_OR_RETURN(
      const auto all,
      Most(
          communicator_, step,
          std::array{own.hash ? hash : kNeutral, own.hash ? ~hash : kNeutral, Flag(proposal.needed),
                     proposal.priority, proposal.failures, absl::ToInt64Microseconds(proposal.cost),
                     absl::ToInt64Microseconds(proposal.since_last), ~proposal.most_writers}));
  const auto [high, low, needed, priority, failures, cost, since_last, writers] = all;
  return Comparison{
      .hash = std::bit_cast<std::uint64_t>(high),
      .differ = !AllAgree(high, low),
      .proposal = {needed != 0, priority, failures, absl::Microseconds(cost),
                   absl::Microseconds(since_last), std::clamp<std::int64_t>(~writers, 1, size())}};
}

absl::StatusOr<std::vector<std::size_t>> QuorumLinks::FindDifferences(
    std::span<const std::uint64_t> hashes) {
  constexpr std::int64_t kMostCompared = 1 << 20;
  MUSTER_ASSIGN_OR_RETURN(const auto longest,
                          Most(communicator_, 0, std::array<std::int64_t, 1>{std::ssize(hashes)}));
  const auto count =
      static_cast<std::size_t>(std::clamp<std::int64_t>(longest[0], 0, kMostCompared));
  std::vector<std::int64_t> all(2 * count, kNeutral);
  for (std::size_t i = 0; i < count && !hashes.empty(); ++i) {
    all[2 * i] = i < hashes.size() ? std::bit_cast<std::int64_t>(hashes[i]) : 0;
    all[2 * i + 1] = ~all[2 * i];
  }
  MUSTER_RETURN_IF_ERROR(communicator_.Allreduce(all, ReduceOp::kMax));
  // The first to leave ends the quorum for all, so none may before all have the answer.
  communicator_.Barrier().IgnoreError();
  std::vector<std::size_t> positions;
  for (std::size_t i = 0; i < std::min(count, hashes.size()); ++i) {
    if (!AllAgree(all[2 * i], all[2 * i + 1])) positions.push_back(i);
  }
  return positions;
}

std::uint64_t GenerationOf(const Quorum& quorum) {
  return quorum.header.origin + Raw(quorum.header.id);
}

absl::StatusOr<std::vector<TransferPeer>> ConnectForTransfer(Listener& listener,
                                                             const Rendezvous& rendezvous) {
  MUSTER_ASSIGN_OR_RETURN(std::vector<Connection> met, ConnectPeers(listener, rendezvous));

  std::vector<TransferPeer> peers;
  peers.reserve(met.size());
  for (std::size_t i = 0; i < met.size(); ++i) {
    met[i].TuneForBulk();
    peers.push_back({rendezvous.peers[i].rank, std::move(met[i])});
  }
  return peers;
}

Fault FaultOf(const absl::Status& error) {
  Fault fault = {.kind = Fault::Kind::kLocal, .reason = std::string(error.message())};
  const std::optional<int> peer = Blamed(error);
  if (absl::IsCancelled(error)) {
    fault.kind = Fault::Kind::kInterrupted;
  } else if (absl::IsFailedPrecondition(error) || absl::IsInvalidArgument(error)) {
    fault.kind = Fault::Kind::kVeto;  // The program would only make the same calls again.
  } else if (peer) {
    fault.kind =
        absl::IsDeadlineExceeded(error) ? Fault::Kind::kLinkTimeout : Fault::Kind::kLinkClosed;
  }
  if (peer) fault.peer = ReplicaId{*peer};
  return fault;
}

}  // namespace muster
