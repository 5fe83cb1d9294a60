#include "worker/replica/member_list.h"

#include <algorithm>
#include <cstdint>
#include <deque>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include <absl/strings/str_cat.h>

#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"
#include "muster/v1/coordinator.pb.h"
#include "net/rendezvous.h"
#include "rpc/codec/quorum_codec.h"
#include "state/transfer/transfer_stream.h"

namespace muster {
namespace {

constexpr std::uint8_t kFormat = 1;

class Sending final : public transfer::TransferStream {
 public:
  Sending(const TransferPeer& peer, std::string& list)
      : TransferStream(peer), header_(kFormat, list.size()) {
    Send(header_.bytes());
    Send(std::as_writable_bytes(std::span(list)));
  }

 private:
  absl::Status Advance() override {
    Finish();
    return absl::OkStatus();
  }

  transfer::Header header_;
};

class Receiving final : public transfer::TransferStream {
 public:
  Receiving(const TransferPeer& peer, const RelayOptions& relay)
      : TransferStream(peer), relay_(relay) {
    Receive(header_.bytes());
  }

  const std::shared_ptr<const Quorum>& quorum() const { return quorum_; }

 private:
  absl::Status Advance() override {
    if (!list_.empty()) {
      Finish();
      return Parse();
    }
    const std::uint64_t most = (relay_.relay_parent->members + 1) * (kMaxAddressBytes + 32);
    if (header_.tag() != kFormat || header_.value() == 0 || header_.value() > most) {
      return absl::DataLossError(
          absl::StrCat("it sent ", HumanBytes(header_.value()), " in format ", header_.tag()));
    }
    list_.resize(header_.value());
    Receive(std::as_writable_bytes(std::span(list_)));
    return absl::OkStatus();
  }

  absl::Status Parse() {
    v1::CoordinatorMessage wire;
    if (wire.ParseFromString(list_) && wire.has_announcement()) {
      const absl::StatusOr<std::optional<CoordinatorMessage>> message = Decode(wire);
      if (message.ok()) quorum_ = std::get<Announcement>(**message).quorum;
    }
    const RelayParent& relay_parent = *relay_.relay_parent;
    if (quorum_ != nullptr && quorum_->header == relay_.announced->header &&
        std::ssize(quorum_->members) == relay_parent.members &&
        quorum_->members[relay_parent.position].replica == relay_.self &&
        quorum_->members[relay_parent.position].heals == relay_parent.heals) {
      return absl::OkStatus();
    }
    return absl::DataLossError("its list is not that of the quorum that was announced");
  }

  const RelayOptions& relay_;
  transfer::Header header_;
  std::string list_;
  std::shared_ptr<const Quorum> quorum_;
};

class MemberListRelay {
 public:
  MemberListRelay(Listener& listener, const QuorumLinks::Options& options,
                  const RelayOptions& relay)
      : listener_(listener), options_(options), relay_(relay) {}

  absl::StatusOr<std::shared_ptr<const Quorum>> Fetch() const {
    const RelayParent& relay_parent = *relay_.relay_parent;
    // The further down, the longer the wait, so that the one next to a fault reports it first.
    absl::Duration timeout = options_.timeout;
    for (int above = relay_parent.position; above > 0; above = RelaySourceOf(above)) {
      timeout += options_.timeout / 2;
    }
    MUSTER_ASSIGN_OR_RETURN(const std::vector<TransferPeer> source,
                            Meet({{Raw(relay_parent.source),
                                   options_.peers->ToDial(relay_parent.source_address), true}},
                                 timeout));
    Receiving receiving(source.front(), relay_);
    MUSTER_RETURN_IF_ERROR(transfer::RunAll({&receiving}, "getting the list of members from",
                                            {timeout, relay_.cancellation}, [] {}));
    return receiving.quorum();
  }

  absl::Status PassOn(const std::shared_ptr<const Quorum>& quorum) const {
    const int first = (relay_.relay_parent ? relay_.relay_parent->position * kRelayFanOut : 0) + 1;
    const int end = std::min(first + kRelayFanOut, static_cast<int>(quorum->members.size()));
    if (first >= end) return absl::OkStatus();
    std::vector<Rendezvous::Peer> next;
    next.reserve(end - first);
    for (int position = first; position < end; ++position) {
      next.push_back({Raw(quorum->members[position].replica), quorum->members[position].address});
    }
    // The shortest wait of all, or those that wait for this member would blame it first.
    const absl::Duration timeout = options_.timeout / 2;
    MUSTER_ASSIGN_OR_RETURN(const std::vector<TransferPeer> peers, Meet(std::move(next), timeout));
    std::string list = Encode(Announcement{.quorum = quorum}).SerializeAsString();
    std::deque<Sending> sendings;
    std::vector<transfer::TransferStream*> open;
    open.reserve(peers.size());
    for (const TransferPeer& peer : peers) open.push_back(&sendings.emplace_back(peer, list));
    return transfer::RunAll(std::move(open), "passing the list of members to",
                            {timeout, relay_.cancellation}, [] {});
  }

 private:
  absl::StatusOr<std::vector<TransferPeer>> Meet(std::vector<Rendezvous::Peer> peers,
                                                 absl::Duration timeout) const {
    return ConnectForTransfer(listener_, {.token = options_.token,
                                          .purpose = Purpose::kMemberList,
                                          .generation = GenerationOf(*relay_.announced),
                                          .rank = Raw(relay_.self),
                                          .peers = std::move(peers),
                                          .timeout = timeout,
                                          .cancellation = relay_.cancellation,
                                          .partial = true});
  }

  Listener& listener_;
  const QuorumLinks::Options& options_;
  const RelayOptions& relay_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<const Quorum>> RelayMemberList(Listener& listener,
                                                              const QuorumLinks::Options& options,
                                                              const RelayOptions& relay) {
  const MemberListRelay member(listener, options, relay);
  std::shared_ptr<const Quorum> quorum = relay.announced;
  if (relay.relay_parent) {
    MUSTER_ASSIGN_OR_RETURN(quorum, member.Fetch());
  }
  MUSTER_RETURN_IF_ERROR(member.PassOn(quorum));
  return quorum;
}

}  // namespace muster
