#include <fcntl.h>
#include <sys/file.h>

#include <atomic>
#include <filesystem>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include <absl/strings/escaping.h>

#include "base/posix.h"
#include "coordinator/core/quorum_service.h"
#include "coordinator/storage/quorum_record.h"
#include "coordinator/storage/state_directory.h"
#include "support/status.h"
#include "support/temp_dir.h"

namespace muster {
namespace {

using absl::StatusCode;
using test::StatusIs;
using testing::AllOf;
using testing::HasSubstr;

// Format 1, which every release must read.
constexpr const char* kFormat1 =
    "016d75737465722d71756f72756d0a08041220080911a1000000000000001a10080810b00919a10000000000000020"
    "0120b8171a14110b00000000000000191500000000000000201f1a0f0803110c0000000000000020202801220e0809"
    "10b81719a1000000000000002a07080a1203776879d6a348309bea348d";

DurableState Sample() {
  return {.expected_replicas = 4,
          .quorum = QuorumHeader{QuorumId{9}, 0xA1, {QuorumId{8}, 1200, 0xA1, true}, 3000},
          .members = {{ReplicaId{0}, Incarnation{11}, LaunchId{21}, 31},
                      {ReplicaId{3}, Incarnation{12}, LaunchId{}, 32, true}},
          .final_version = Version{QuorumId{9}, 3000, 0xA1},
          .failure = absl::AbortedError("why")};
}

void ExpectSample(const std::shared_ptr<Storage>& file) {
  ASSERT_OK_AND_ASSIGN(const std::optional<DurableState> state, LoadQuorum(*file));
  EXPECT_TRUE(state == Sample());
}

TEST(StateFileTest, ANewDirectoryIsMadeAndThenKeepsTheLastState) {
  const test::TempDir dir;
  ASSERT_OK_AND_ASSIGN(const auto file, OpenStateDirectory(dir / "a/b"));
  EXPECT_FALSE(LoadQuorum(*file).value());
  ASSERT_OK(StoreQuorum(*file, {.expected_replicas = 1}));
  ASSERT_OK(StoreQuorum(*file, Sample()));
  ExpectSample(file);
}

TEST(StateFileTest, ReadsFormat1AndIgnoresAnUnfinishedWrite) {
  const test::TempDir dir;
  test::WriteFile(dir / "quorum", absl::HexStringToBytes(kFormat1));
  test::WriteFile(dir / "quorum.new", "\1must");
  ASSERT_OK_AND_ASSIGN(const auto file, OpenStateDirectory(dir.path()));
  ExpectSample(file);
}

TEST(StateFileTest, AnyDamageIsReportedWithThePathAndTheFileIsKept) {
  const test::TempDir dir;
  ASSERT_OK_AND_ASSIGN(const auto file, OpenStateDirectory(dir.path()));
  const std::string good = absl::HexStringToBytes(kFormat1);
  for (std::size_t i = 0; i < good.size(); ++i) {
    std::string flipped = good;
    flipped[i] = static_cast<char>(flipped[i] ^ 2);
    for (const std::string& bad : {flipped, good.substr(0, i)}) {
      test::WriteFile(dir / "quorum", bad);
      EXPECT_THAT(LoadQuorum(*file), StatusIs(StatusCode::kDataLoss, HasSubstr(dir / "quorum")));
      EXPECT_EQ(test::ReadFile(dir / "quorum"), bad);
    }
  }
}

TEST(StateFileTest, ALaterFormatIsNamed) {
  const test::TempDir dir;
  test::WriteFile(dir / "quorum", "\2" + absl::HexStringToBytes(kFormat1).substr(1));
  EXPECT_THAT(LoadQuorum(**OpenStateDirectory(dir.path())),
              StatusIs(StatusCode::kDataLoss, HasSubstr("format 2")));
}

TEST(StateFileTest, TwoCoordinatorsCannotShareADirectory) {
  const test::TempDir dir;
  ASSERT_OK_AND_ASSIGN(const auto first, OpenStateDirectory(dir.path()));
  EXPECT_THAT(OpenStateDirectory(dir.path()),
              StatusIs(StatusCode::kFailedPrecondition, HasSubstr("another coordinator")));
}

// Of another host's locks, NFS shows only those on plain files.
TEST(StateFileTest, CoordinatorsOnTwoHostsCannotShareADirectory) {
  const test::TempDir dir;
  UniqueFd elsewhere(open((dir / "lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  {
    ASSERT_OK_AND_ASSIGN(const auto here, OpenStateDirectory(dir.path()));
    EXPECT_NE(flock(elsewhere.get(), LOCK_EX | LOCK_NB), 0);
  }
  ASSERT_EQ(flock(elsewhere.get(), LOCK_EX | LOCK_NB), 0);
  EXPECT_THAT(OpenStateDirectory(dir.path()),
              StatusIs(StatusCode::kFailedPrecondition, HasSubstr("on another host")));
  elsewhere.Reset();
  EXPECT_OK(OpenStateDirectory(dir.path()));
}

struct Recorder : QuorumService::Connection {
  void Send(const CoordinatorMessage& message) override {
    announced = announced || std::holds_alternative<Announcement>(message);
  }
  void Close() override { closed = true; }

  std::atomic<bool> announced = false;
  std::atomic<bool> closed = false;
};

// Its writes last until `done` is set.
struct SlowStorage : Storage {
  absl::StatusOr<std::optional<std::string>> Read(Part /*part*/) override { return std::nullopt; }
  absl::Status Replace(Part part, absl::string_view bytes) override { return Append(part, bytes); }
  absl::Status Append(Part /*part*/, absl::string_view /*bytes*/) override {
    done.wait(false);
    return absl::OkStatus();
  }
  std::string NameOf(Part /*part*/) const override { return "the slow file"; }

  void Finish() {
    done = true;
    done.notify_all();
  }

  std::atomic<bool> done = false;
};

TEST(CoordinatorTest, ASlowWriteHoldsUpItsAnnouncementButNoCallerAndLosesNoMessage) {
  Recorder member;
  Recorder brief;
  const auto storage = std::make_shared<SlowStorage>();
  ASSERT_OK_AND_ASSIGN(
      const auto quorum_service,
      QuorumService::Start({.quorum = {.heartbeat_timeout = absl::Hours(1)}, .storage = storage}));
  const ConnectionId id = quorum_service->Attach(member);
  quorum_service->Receive(id, RegisterRequest{ReplicaId{0}, Incarnation{1}});
  quorum_service->Receive(id, Join{.number = 1, .version = Version{.origin = 1}, .total_steps = 5});
  const ConnectionId other = quorum_service->Attach(brief);
  quorum_service->Receive(other, RegisterRequest{ReplicaId{1}, Incarnation{2}});
  quorum_service->Detach(other);
  EXPECT_FALSE(member.announced);

  storage->Finish();
  quorum_service->Flush();
  EXPECT_TRUE(member.announced);
  const JobStatus status = quorum_service->status();
  ASSERT_EQ(status.replicas.size(), 2U);
  EXPECT_FALSE(status.replicas[1].connected);
}

TEST(CoordinatorTest, WhatWaitsForASlowWriteIsBounded) {
  Recorder member;
  const auto storage = std::make_shared<SlowStorage>();
  ASSERT_OK_AND_ASSIGN(const auto quorum_service, QuorumService::Start({.storage = storage}));
  const ConnectionId id = quorum_service->Attach(member);
  quorum_service->Receive(id, RegisterRequest{ReplicaId{0}, Incarnation{1}});
  quorum_service->Receive(id, Join{.number = 1, .version = Version{.origin = 1}, .total_steps = 5});
  for (int i = 0; i < 1'000'000 && !member.closed; ++i) quorum_service->Receive(id, Heartbeat{});
  EXPECT_TRUE(member.closed);

  storage->Finish();
  quorum_service->Flush();
  EXPECT_OK(quorum_service->health());
}

TEST(CoordinatorTest, AQuorumThatCannotBeStoredIsNeverAnnounced) {
  Recorder member;
  const test::TempDir dir;
  std::filesystem::create_symlink("/dev/full", dir / "quorum.new");
  ASSERT_OK_AND_ASSIGN(const auto quorum_service,
                       QuorumService::Start({.storage = *OpenStateDirectory(dir.path())}));

  const ConnectionId id = quorum_service->Attach(member);
  quorum_service->Receive(id, RegisterRequest{ReplicaId{0}, Incarnation{1}});
  quorum_service->Receive(id, Join{.number = 1, .version = Version{.origin = 1}, .total_steps = 5});
  quorum_service->Flush();

  EXPECT_FALSE(member.announced);
  EXPECT_TRUE(member.closed);
  EXPECT_THAT(quorum_service->health(),
              StatusIs(StatusCode::kResourceExhausted,
                       AllOf(HasSubstr(dir.path()), HasSubstr("No space"))));
}

}  // namespace
}  // namespace muster
