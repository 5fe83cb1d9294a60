// Plays a whole job against a coordinator, each process on a connection of its own and with its
// heartbeats. Prints a JSON line for each phase, and then goes on until it is killed.
//
//   scale_load HOST:PORT nodes COUNT     connects, and passes barriers
//   scale_load HOST:PORT members COUNT   forms a quorum, and again after each loss of a member

#include <cstdint>
#include <functional>
#include <iostream>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>

#include "base/posix.h"
#include "base/status.h"
#include "base/time.h"
#include "muster/v1/coordinator.pb.h"
#include "protocol/quorum/member_machine.h"
#include "rpc/codec/methods.h"
#include "rpc/codec/quorum_codec.h"
#include "rpc/codec/session.h"
#include "streams.h"

namespace muster {
namespace {

constexpr int kRepeats = 5;
constexpr absl::Duration kIdleTime = absl::Seconds(3);

// The clients of one kind, and the phases that they go through together.
class Load : public Streams::Handler {
 public:
  Load(const SocketAddress& address, const char* method, int count)
      : count_(count), streams_(address, method, count, *this) {}

  absl::Status Play() {
    MUSTER_RETURN_IF_ERROR(Time("start", [] {}));
    for (int repeat = 0; repeat < kRepeats; ++repeat) {
      MUSTER_RETURN_IF_ERROR(Time("again", [&] { Again(repeat); }));
    }
    const absl::Time began = MonotonicNow();
    MUSTER_RETURN_IF_ERROR(streams_.Run([&] { return MonotonicNow() >= began + kIdleTime; }));
    Print("idle", began);
    return streams_.Run([] { return false; });
  }

 protected:
  virtual void Again(int repeat) = 0;

  int count() const { return count_; }
  Streams& streams() { return streams_; }
  void Arrive() { ++arrived_; }
  void Lose(int client) {
    streams_.Cut(client);
    --count_;
  }

 private:
  absl::Status Time(const char* phase, const std::function<void()>& begin) {
    const absl::Time began = MonotonicNow();
    arrived_ = 0;
    begin();
    MUSTER_RETURN_IF_ERROR(streams_.Run([&] { return arrived_ == count_; }));
    Print(phase, began);
    return absl::OkStatus();
  }

  static void Print(const char* phase, absl::Time began) {
    std::cout << absl::StrFormat("{\"phase\": \"%s\", \"seconds\": %.6f}\n", phase,
                                 absl::ToDoubleSeconds(MonotonicNow() - began))
              << std::flush;
  }

  int count_;
  int arrived_ = 0;
  Streams streams_;
};

// Each registers, and then goes to a barrier.
class StoreClients final : public Load {
 public:
  StoreClients(const SocketAddress& address, int count)
      : Load(address, kSessionMethod, count), answers_(count) {}

 private:
  static constexpr std::uint64_t kRegistration = session::kHeartbeatId + 1;

  void Send(int rank, session::Call call) {
    call.answers_read = answers_[rank];
    for (const absl::Cord& message : Encode(call)) streams().Send(rank, message);
  }

  void GoToBarrier(int rank) {
    const auto round = static_cast<std::int64_t>(answers_[rank] - 1);
    Send(rank, {kRegistration + answers_[rank], store::Barrier{"load", round, absl::Minutes(2)}});
  }

  void Again(int /*repeat*/) override {
    for (int rank = 0; rank < count(); ++rank) GoToBarrier(rank);
  }

  void OnOpened(int /*rank*/) override {}

  absl::Status OnMessage(int rank, std::string bytes) override {
    MUSTER_ASSIGN_OR_RETURN(const auto whole,
                            session::Reader<session::ServiceMessage>().Add(std::move(bytes)));
    if (!whole) return session::Malformed();
    const session::ServiceMessage& message = *whole;
    if (const auto* register_response = std::get_if<session::HelloResponse>(&message)) {
      interval_ = register_response->heartbeat_timeout / 5;
      Send(rank, {.body = session::Hello{{rank, Incarnation{1}}, /*attempt=*/1}});
      OnTime(rank);
      Send(rank, {kRegistration, store::Register{.ranks = count()}});
    }
    const auto* answer = std::get_if<session::Answer>(&message);
    if (answer == nullptr) return absl::OkStatus();
    MUSTER_RETURN_IF_ERROR(answer->reply.status);
    if (answer->id == session::kHeartbeatId) return absl::OkStatus();
    ++answers_[rank];
    if (answer->id == kRegistration) {
      GoToBarrier(rank);
    } else {
      Arrive();
    }
    return absl::OkStatus();
  }

  void OnTime(int rank) override {
    Send(rank, {session::kHeartbeatId, store::Heartbeat{}});
    streams().WakeAt(rank, MonotonicNow() + interval_);
  }

  std::vector<std::uint64_t> answers_;
  absl::Duration interval_;
};

// Each runs the state machine that replicas do, with nothing to train or transfer.
class Members final : public Load {
 public:
  Members(const SocketAddress& address, int count) : Load(address, kParticipateMethod, count) {
    machines_.reserve(count);
    for (int rank = 0; rank < count; ++rank) {
      const std::string host = absl::StrFormat("gpu-%05d.cluster.invalid", rank / 8);
      machines_
          .emplace_back(MonotonicNow(), MemberMachine::Options{.replica = ReplicaId{rank},
                                                               .incarnation = Incarnation(rank + 1),
                                                               .world_size = count,
                                                               .host = host})
          .set_address(host + ":40123");
    }
  }

 private:
  // Its neighbour sees a link close, and the others hear of it from the coordinator.
  void Again(int /*repeat*/) override {
    const int last = count() - 1;
    Lose(last);
    machines_[last - 1].Fail(MonotonicNow(), {Fault::Kind::kLinkClosed, ReplicaId{last}, "closed"});
    Drive(last - 1);
  }

  void OnOpened(int rank) override {
    machines_[rank].Connected(MonotonicNow());
    Drive(rank);
  }

  absl::Status OnMessage(int rank, std::string bytes) override {
    v1::CoordinatorMessage wire;
    if (!wire.ParseFromString(bytes)) return absl::DataLossError("a message is malformed");
    MUSTER_ASSIGN_OR_RETURN(const CoordinatorMessage message, Decode(wire));
    machines_[rank].Receive(MonotonicNow(), message);
    if (wire.has_announcement()) {
      const auto& relay_parent = machines_[rank].relay_parent();
      const auto size = relay_parent ? relay_parent->members : wire.announcement().members_size();
      if (size != count())
        return absl::AbortedError(absl::StrFormat("a quorum of %d formed", size));
    }
    Drive(rank);
    return machines_[rank].end_status();
  }

  void OnTime(int rank) override {
    machines_[rank].Tick(MonotonicNow());
    Drive(rank);
  }

  void Drive(int rank) {
    MemberMachine& machine = machines_[rank];
    if (machine.Advance(MonotonicNow(), /*total_steps=*/1000) == MemberMachine::Directive::kEnter) {
      if (machine.heals()) machine.Healed(MonotonicNow(), {});
      machine.Entered();
      Arrive();
    }
    for (const MemberMessage& message : machine.TakeOutbox().send) {
      streams().Send(rank, absl::Cord(Encode(message).SerializeAsString()));
    }
    streams().WakeAt(rank, machine.wake_at());
  }

  std::vector<MemberMachine> machines_;
};

absl::Status Run(const std::string& text, bool members, int count) {
  RaiseOpenFileLimit();
  MUSTER_ASSIGN_OR_RETURN(const HostPort name, HostPort::Parse(text));
  MUSTER_ASSIGN_OR_RETURN(const std::vector<SocketAddress> addresses, Resolve(name));
  return members ? Members(addresses.front(), count).Play()
                 : StoreClients(addresses.front(), count).Play();
}

}  // namespace
}  // namespace muster

int main(int argc, char** argv) {
  const std::string kind = argc == 4 ? argv[2] : "";
  int count = 0;
  if ((kind != "nodes" && kind != "members") || !absl::SimpleAtoi(argv[3], &count) || count < 8) {
    std::cerr << "usage: scale_load HOST:PORT nodes|members COUNT (from 8)\n";
    return 2;
  }
  std::cerr << muster::Run(argv[1], kind == "members", count).message() << "\n";
  return 1;
}
