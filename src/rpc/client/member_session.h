#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include <absl/status/statusor.h>

#include "muster/cancellation.h"
#include "net/token.h"
#include "protocol/quorum/member_machine.h"
#include "rpc/client/stream_link.h"

namespace muster {

// Runs a MemberMachine against a coordinator, and lets the training thread drive it too.
class MemberSession final : private StreamLink::Handler {
 public:
  // The machine, locked. When this goes, whatever the machine has to say is sent.
  class Access {
   public:
    explicit Access(MemberSession& session) : session_(session), lock_(session.mutex_) {}
    Access(const Access&) = delete;
    Access& operator=(const Access&) = delete;
    ~Access() { session_.Flush(); }

    MemberMachine* operator->() const { return &session_.machine_; }

    // Unlocks until the machine may have changed. An interrupt ends the machine.
    void Wait(absl::Time deadline = absl::InfiniteFuture());

    // Has the session cancel `links` when the machine's quorum is interrupted.
    void Guard(std::shared_ptr<Cancellation> links) { session_.links_ = std::move(links); }
    // The same for `waits`, when the machine ends.
    void CancelAtEnd(std::shared_ptr<Cancellation> waits) { session_.waits_ = std::move(waits); }
    // And for `feeds`, when it may no longer follow.
    void CancelWhenUnfollowed(std::shared_ptr<Cancellation> feeds) {
      session_.feeds_ = std::move(feeds);
    }

   private:
    MemberSession& session_;
    std::unique_lock<std::mutex> lock_;
  };

  MemberSession(const std::vector<HostPort>& coordinators, const Credential& credential,
                const MemberMachine::Options& options,
                std::function<void(absl::Time)> on_members_busy = nullptr,
                std::function<void()> on_stack_request = nullptr);
  MemberSession(const MemberSession&) = delete;
  MemberSession& operator=(const MemberSession&) = delete;
  ~MemberSession() override;

  // Blocks until the coordinator has admitted this member, and returns where it answered.
  absl::StatusOr<SocketAddress> Connect();

  // For a coordinator that cannot come back: an outage this long ends the member, with `advice`.
  void LimitOutages(absl::Duration limit, std::string advice);

  // From any thread: ends the machine, and the waits on it.
  void Abandon(const absl::Status& error);

  Access machine() { return Access(*this); }

 private:
  void OnConnected(const SocketAddress& coordinator) override;
  absl::StatusOr<bool> OnBytes(const std::string& bytes) override;
  bool OnDisconnected(const absl::Status& why) override;
  absl::Time OnTick() override;

  void Flush();
  void Warn(absl::string_view text) const;

  const ReplicaId replica_;
  const bool supervised_;
  const std::string coordinator_name_;
  const std::function<void(absl::Time)> on_members_busy_;  // Called under the lock.
  const std::function<void()> on_stack_request_;           // Called without it.

  // Set during an outage, by the link's thread alone.
  std::optional<absl::Time> lost_at_;
  std::optional<absl::Time> warn_at_;

  std::mutex mutex_;
  std::condition_variable changed_;
  MemberMachine machine_;
  std::shared_ptr<Cancellation> links_;
  std::shared_ptr<Cancellation> waits_;
  std::shared_ptr<Cancellation> feeds_;
  std::optional<SocketAddress> coordinator_;
  absl::Duration outage_limit_ = absl::InfiniteDuration();
  std::string outage_advice_;
  StreamLink link_;
};

}  // namespace muster
