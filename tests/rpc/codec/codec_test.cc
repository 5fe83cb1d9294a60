#include <memory>
#include <random>
#include <string>
#include <vector>

#include "base/limits.h"
#include "muster/v1/coordinator.pb.h"
#include "protocol/quorum/quorum_machine.h"
#include "rpc/codec/quorum_codec.h"
#include "support/status.h"

namespace muster {
namespace {

using test::StatusIs;
using testing::HasSubstr;

constexpr Version kVersion = {QuorumId{3}, 40, 0xABCDEF, true};
constexpr QuorumHeader kHeader = {QuorumId{4}, 0x123456, kVersion, 100};

std::vector<MemberMessage> MemberMessages() {
  return {RegisterRequest{ReplicaId{1}, Incarnation{2}, LaunchId{3}, 4, 5, kHeader},
          Heartbeat{absl::FromUnixMicros(99), kVersion, true, 7},
          Join{6, kVersion, kVersion, "host:1", 100, true, QuorumId{4},
               Fault{Fault::Kind::kLinkTimeout, ReplicaId{0}, "\xff not UTF-8"}},
          HealReport{12, {ReplicaId{0}, ReplicaId{2}}, absl::Milliseconds(3)}, Goodbye{"bye"}};
}

Announcement AnnouncementOf(std::vector<Quorum::Member> members) {
  return {6, std::make_shared<Quorum>(Quorum{kHeader, std::move(members), true})};
}

Announcement RelayParentOf(int position, int members) {
  return {6, std::make_shared<Quorum>(Quorum{.header = kHeader, .active = 2, .relayed = true}),
          RelayParent{members, position, true, ReplicaId{3}, "a:1"}};
}

template <typename Message>
void ExpectRoundTrip(const Message& message) {
  const auto wire = Encode(message);
  ASSERT_OK_AND_ASSIGN(const auto decoded, Decode(wire));
  EXPECT_EQ(decoded.index(), message.index());
  EXPECT_EQ(Encode(decoded).SerializeAsString(), wire.SerializeAsString());
}

TEST(CodecTest, EveryMessageSurvivesTheWire) {
  for (const MemberMessage& message : MemberMessages()) ExpectRoundTrip(message);
  for (const CoordinatorMessage& message : std::vector<CoordinatorMessage>{
           RegisterResponse{1, absl::Seconds(5), absl::InfiniteDuration()},
           RegisterResponse{1, absl::Seconds(5), absl::Seconds(30)},
           HeartbeatAck{absl::FromUnixMicros(99)},
           AnnouncementOf({{ReplicaId{0}, "a:1", false}, {ReplicaId{5}, "b:2", true}}),
           RelayParentOf(9, 100), ChangeWanted{QuorumId{4}}, Abort{QuorumId{4}, "why"},
           WaitNotice{"whom"}, Finish{kVersion}, Released{true},
           Refusal{absl::AbortedError("no")}}) {
    ExpectRoundTrip(message);
  }
}

// A round trip alone would not miss a field that neither direction knows.
TEST(CodecTest, WhatAnIrreversibleStepNeedsSurvivesTheWire) {
  for (const bool set : {false, true}) {
    ASSERT_OK_AND_ASSIGN(const MemberMessage join, Decode(Encode(Join{.mid_step = set})));
    EXPECT_EQ(std::get<Join>(join).mid_step, set);

    const auto quorum = std::make_shared<Quorum>(
        Quorum{.header = kHeader, .members = {{ReplicaId{0}, "a:1"}}, .one_step = set});
    ASSERT_OK_AND_ASSIGN(const CoordinatorMessage answer, Decode(Encode(Announcement{6, quorum})));
    EXPECT_EQ(std::get<Announcement>(answer).quorum->one_step, set);
  }
}

TEST(CodecTest, AnUnknownKindOfMessageIsRefused) {
  v1::MemberMessage wire;
  ASSERT_TRUE(wire.ParseFromString(std::string("\xa2\x06\x00", 3)));  // Field 100, empty.
  EXPECT_THAT(Decode(wire), StatusIs(absl::StatusCode::kInvalidArgument, HasSubstr("kind")));
}

TEST(CodecTest, AFieldOutOfRangeIsNamed) {
  const auto refused = [](const char* field) {
    return StatusIs(absl::StatusCode::kInvalidArgument, HasSubstr(field));
  };
  EXPECT_THAT(Decode(Encode(RegisterRequest{ReplicaId{-1}, Incarnation{1}})), refused("rank"));
  EXPECT_THAT(Decode(Encode(RegisterRequest{ReplicaId{0}, Incarnation{1}, {}, kMaxRanks + 1})),
              refused("world size"));
  EXPECT_THAT(Decode(Encode(Join{.version = Version{.step = -1}})), refused("step"));
  EXPECT_THAT(Decode(Encode(Join{.address = std::string(1000, 'x')})), refused("address"));
  EXPECT_THAT(Decode(Encode(AnnouncementOf({{ReplicaId{1}}, {ReplicaId{1}}}))), refused("order"));
  EXPECT_THAT(Decode(Encode(AnnouncementOf({{ReplicaId{1}, "a:1", true}}))), refused("sources"));
  EXPECT_THAT(Decode(Encode(RelayParentOf(100, 100))), refused("position"));
  EXPECT_THAT(Decode(Encode(RelayParentOf(1, kMaxRanks + 1))), refused("number of members"));
  EXPECT_THAT(Decode(Encode(RegisterResponse{1})), refused("heartbeat timeout"));
}

TEST(CodecTest, TheMachineOutlivesWhateverDecodes) {
  std::mt19937 random(1);
  const std::vector<MemberMessage> samples = MemberMessages();
  int greeted = 0;
  for (int run = 0; run < 300; ++run) {
    absl::Time now = absl::UnixEpoch();
    ASSERT_OK_AND_ASSIGN(QuorumMachine machine,
                         QuorumMachine::Create(now, {.expected_replicas = 2}, 1, std::nullopt));
    for (int i = 0; i < 100; ++i) {
      std::string bytes = Encode(samples[random() % samples.size()]).SerializeAsString();
      bytes[random() % bytes.size()] = static_cast<char>(random() % 4);
      v1::MemberMessage wire;
      const auto message = wire.ParseFromString(bytes) ? Decode(wire) : absl::UnknownError("");
      if (!message.ok()) continue;
      now += absl::Milliseconds(random() % 1000);
      EXPECT_GE(machine.Tick(now).wake_at, now);
      greeted += machine.Receive(now, ConnectionId{random() % 4}, *message).events.empty() ? 0 : 1;
    }
  }
  EXPECT_GT(greeted, 300);
}

}  // namespace
}  // namespace muster
