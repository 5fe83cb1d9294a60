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
    const absl::StatusOr<CoordinatorMessage> message = ParseCoordinatorMessage(list_);
    if (const auto* announcement = message.ok() ? std::get_if<Announcement>(&*message) : nullptr) {
      quorum_ = announcement->quorum;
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

absl::StatusOr<std::shared_ptr<const Quorum>> Fetch(Listener& listener, Rendezvous rendezvous,
                                                    const QuorumLinks::Options& options,
                                                    const RelayOptions& relay) {
  const RelayParent& parent = *relay.relay_parent;
  // The further down, the longer the wait, so that the one next to a fault reports it first.
  for (int above = parent.position; above > 0; above = RelaySourceOf(above)) {
    rendezvous.timeout += options.timeout / 2;
  }
  rendezvous.peers = {{Raw(parent.source), options.peers->ToDial(parent.source_address), true}};
  MUSTER_ASSIGN_OR_RETURN(const auto source, ConnectForTransfer(listener, rendezvous));
  Receiving receiving(source.front(), relay);
  MUSTER_RETURN_IF_ERROR(transfer::RunAll({&receiving}, "getting the list of members from",
                                          {rendezvous.timeout, relay.cancellation}, [] {}));
  return receiving.quorum();
}

absl::Status PassOn(Listener& listener, Rendezvous rendezvous,
                    const std::shared_ptr<const Quorum>& quorum, int position) {
  const int first = position * kRelayFanOut + 1;
  const int end = std::min(first + kRelayFanOut, static_cast<int>(quorum->members.size()));
  if (first >= end) return absl::OkStatus();
  for (int next = first; next < end; ++next) {
    rendezvous.peers.push_back({Raw(quorum->members[next].replica), quorum->members[next].address});
  }
  // The shortest wait of all, or those that wait for this member would blame it first.
  rendezvous.timeout /= 2;
  MUSTER_ASSIGN_OR_RETURN(const auto peers, ConnectForTransfer(listener, rendezvous));
  std::string list = Encode(Announcement{.quorum = quorum}).SerializeAsString();
  std::deque<Sending> sendings;
  std::vector<transfer::TransferStream*> open;
  open.reserve(peers.size());
  for (const TransferPeer& peer : peers) open.push_back(&sendings.emplace_back(peer, list));
  return transfer::RunAll(std::move(open), "passing the list of members to",
                          {rendezvous.timeout, rendezvous.cancellation}, [] {});
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Quorum>> RelayMemberList(Listener& listener,
                                                              const QuorumLinks::Options& options,
                                                              const RelayOptions& relay) {
  const Rendezvous rendezvous = {.token = options.token,
                                 .purpose = Purpose::kMemberList,
                                 .generation = GenerationOf(*relay.announced),
                                 .rank = Raw(relay.self),
                                 .timeout = options.timeout,
                                 .cancellation = relay.cancellation,
                                 .partial = true};
  std::shared_ptr<const Quorum> quorum = relay.announced;
  if (relay.relay_parent) {
    MUSTER_ASSIGN_OR_RETURN(quorum, Fetch(listener, rendezvous, options, relay));
  }
  const int position = relay.relay_parent ? relay.relay_parent->position : 0;
  MUSTER_RETURN_IF_ERROR(PassOn(listener, rendezvous, quorum, position));
  return quorum;
}

}  // namespace muster
