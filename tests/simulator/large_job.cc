#include "simulator/large_job.h"

#include <algorithm>
#include <functional>
#include <optional>
#include <queue>
#include <random>
#include <utility>
#include <variant>

#include <absl/strings/str_cat.h>

#include "base/status.h"
#include "base/time.h"
#include "protocol/quorum/member_machine.h"
#include "protocol/quorum/quorum_machine.h"

namespace muster::sim {
namespace {

using Directive = MemberMachine::Directive;

constexpr std::int64_t kSteps = 1000;
constexpr absl::Duration kLongestPhase = absl::Seconds(10);

class LargeJob {
 public:
  explicit LargeJob(int size)
      : coordinator_(*QuorumMachine::Create(now_, {.expected_replicas = size}, 1, std::nullopt)),
        members_(size) {
    for (Member& member : members_) member.latency = UpTo(absl::Milliseconds(10));
  }

  absl::StatusOr<std::vector<Phase>> Run() && {
    const int size = static_cast<int>(members_.size());
    for (int rank = 0; rank < size; ++rank) {
      After(UpTo(absl::Milliseconds(500)), [this, rank] { Start(rank); });
    }
    MUSTER_RETURN_IF_ERROR(Form("start", size));

    Kill(size / 2);
    MUSTER_RETURN_IF_ERROR(Form("lose a member", size - 1));

    Start(size / 2);
    After(absl::Milliseconds(100), [this] { VoteForChange(); });
    MUSTER_RETURN_IF_ERROR(Form("take it back", size));

    for (int rank = 0; rank < size / 2; ++rank) members_[rank].machine->LeaveAfterStep();
    VoteForChange();
    MUSTER_RETURN_IF_ERROR(Form("half leave", size - (size / 2)));

    for (int rank = size / 2; rank < size; ++rank) Kill(rank);
    MUSTER_RETURN_IF_ERROR(Await("the rest die", [this] {
      return std::ranges::all_of(disk_.members, &DurableState::Member::dead);
    }));
    return std::move(phases_);
  }

 private:
  struct Member {
    std::optional<MemberMachine> machine;
    ConnectionId connection = {};
    absl::Duration latency;  // Fixed, so that its messages keep their order.
    absl::Time timer = absl::InfiniteFuture();
  };

  struct Action {
    absl::Time time;
    std::uint64_t order = 0;
    std::function<void()> run;

    bool operator<(const Action& other) const {
      return std::pair(time, order) > std::pair(other.time, other.order);
    }
  };

  absl::Duration UpTo(absl::Duration longest) {
    return longest * static_cast<int>(1 + (random_() % 10'000)) / 10'000;
  }

  void After(absl::Duration delay, std::function<void()> run) {
    agenda_.push({now_ + delay, ++actions_, std::move(run)});
  }

  void Start(int rank) {
    Member& member = members_[rank];
    ranks_.push_back(rank);
    member.connection = ConnectionId{ranks_.size()};
    member.timer = absl::InfiniteFuture();
    member.machine.emplace(now_,
                           MemberMachine::Options{.replica = ReplicaId{rank},
                                                  .incarnation = Incarnation{2 * ranks_.size()},
                                                  .launch = LaunchOf(member),
                                                  .world_size = static_cast<int>(members_.size())});
    member.machine->set_address(absl::StrCat("host-", rank));
    member.machine->Connected(now_);
    Drive(member);
  }

  static LaunchId LaunchOf(const Member& member) {
    return LaunchId{(2 * Raw(member.connection)) + 1};
  }

  void Kill(int rank) {
    Member& member = members_[rank];
    member.machine.reset();
    After(member.latency, [this, rank, connection = member.connection, launch = LaunchOf(member)] {
      Coordinate([&] { return coordinator_.Disconnected(now_, connection); });
      Coordinate([&] { return coordinator_.ConfirmExit(now_, ReplicaId{rank}, launch, true); });
    });
  }

  // All commit a step, and leave the quorum after it.
  void VoteForChange() {
    for (Member& member : members_) {
      if (!member.machine || !member.machine->quorum()) continue;
      if (!member.machine->Prepare(now_, /*skip=*/false)) broken_ = "a member could not vote";
      member.machine->HeardAllVotes(now_, {.change = true});
      Drive(member);
    }
  }

  void Drive(Member& member) {
    MemberMachine& machine = *member.machine;
    if (machine.Advance(now_, kSteps) == Directive::kEnter) {
      if (machine.heals()) machine.Healed(now_, {});
      machine.Entered();
      ++entered_;
    }
    for (MemberMessage& message : machine.TakeOutbox().send) {
      After(member.latency, [this, from = member.connection, message = std::move(message)] {
        Coordinate([&] { return coordinator_.Receive(now_, from, message); });
      });
    }
    if (machine.wake_at() >= member.timer) return;
    member.timer = machine.wake_at();
    After(member.timer - now_, [this, &member] {
      if (!member.machine || member.timer != now_) return;
      member.timer = absl::InfiniteFuture();
      member.machine->Tick(now_);
      Drive(member);
    });
  }

  void Coordinate(const std::function<Effects()>& input) {
    const absl::Time began = MonotonicNow();
    Effects effects = input();
    // As it does for a host, when one of its workers connects.
    for (const Event& event : effects.events) {
      const auto* connected = std::get_if<event::Connected>(&event);
      if (connected != nullptr && coordinator_.status(connected->replica, 1).replicas.empty()) {
        broken_ = "a member that has connected is not known";
      }
    }
    phase_.work += MonotonicNow() - began;
    if (effects.persist) disk_ = *std::move(effects.persist);
    for (auto& [connection, message] : effects.send) Deliver(connection, std::move(message));
    if (effects.wake_at >= timer_) return;
    timer_ = effects.wake_at;
    After(timer_ - now_, [this] {
      if (timer_ != now_) return;
      timer_ = absl::InfiniteFuture();
      Coordinate([&] { return coordinator_.Tick(now_); });
    });
  }

  void Deliver(ConnectionId connection, CoordinatorMessage message) {
    phase_.messages += std::holds_alternative<HeartbeatAck>(message) ? 0 : 1;
    if (const auto* announcement = std::get_if<Announcement>(&message)) {
      phase_.records +=
          std::ssize(announcement->quorum->members) + (announcement->relay_parent ? 1 : 0);
      if (!announcement->relay_parent) listed_ = announcement->quorum;
    }
    Member& member = members_[ranks_[Raw(connection) - 1]];
    After(member.latency, [this, &member, connection, message = std::move(message)] {
      if (!member.machine || member.connection != connection) return;
      member.machine->Receive(now_, message);
      Drive(member);
    });
  }

  // Looks at `done` every tenth of a simulated second.
  absl::Status Await(const char* name, const std::function<bool()>& done) {
    const absl::Time deadline = now_ + kLongestPhase;
    while (!done() && broken_.empty()) {
      if (now_ >= deadline) broken_ = "it did not end";
      const absl::Time until = now_ + absl::Milliseconds(100);
      while (!agenda_.empty() && agenda_.top().time <= until) {
        const Action action = agenda_.top();
        agenda_.pop();
        now_ = action.time;
        action.run();
      }
      now_ = until;
    }
    phase_.name = name;
    phases_.push_back(std::exchange(phase_, {}));
    return broken_.empty() ? absl::OkStatus()
                           : absl::InternalError(absl::StrCat(name, ": ", broken_));
  }

  // Waits for one more quorum, and holds what each of its members was told against the list.
  absl::Status Form(const char* name, int size) {
    entered_ = 0;
    const std::uint64_t id = listed_ ? Raw(listed_->header.id) + 1 : 1;
    MUSTER_RETURN_IF_ERROR(Await(name, [&] { return entered_ >= size; }));
    const std::vector<Quorum::Member>& list = listed_->members;
    bool right = std::ssize(list) == size && Raw(listed_->header.id) == id;
    for (int position = 0; right && position < size; ++position) {
      const MemberMachine& machine = *members_[Raw(list[position].replica)].machine;
      right = machine.position() == position && machine.version() == listed_->header.base;
      if (!machine.relay_parent()) continue;
      const Quorum::Member& source = list[(position - 1) / kRelayFanOut];
      right &= machine.relay_parent()->source == source.replica &&
               machine.relay_parent()->source_address == source.address;
    }
    if (right) return absl::OkStatus();
    return absl::InternalError(absl::StrCat(name, ": the members disagree on the quorum"));
  }

  std::mt19937_64 random_{1};
  absl::Time now_ = absl::UnixEpoch();
  std::priority_queue<Action> agenda_;
  std::uint64_t actions_ = 0;

  QuorumMachine coordinator_;
  absl::Time timer_ = absl::InfiniteFuture();
  DurableState disk_;
  std::vector<Member> members_;
  std::vector<int> ranks_;  // Of each connection, from 1 on.

  std::shared_ptr<const Quorum> listed_;
  int entered_ = 0;
  std::string broken_;
  Phase phase_;
  std::vector<Phase> phases_;
};

}  // namespace

absl::StatusOr<std::vector<Phase>> SimulateLargeJob(int members) { return LargeJob(members).Run(); }

}  // namespace muster::sim
