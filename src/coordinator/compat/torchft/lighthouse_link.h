#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "coordinator/compat/torchft/manager_machine.h"
#include "rpc/grpc/unary_client.h"

namespace muster::torchft {

// A Manager's side of the Lighthouse: heartbeats, and one question at a time, which is put again
// after an outage. Thread-safe.
class LighthouseLink {
 public:
  using Question = ManagerMachine::Question;

  struct Options {
    std::string replica_id;
    absl::Duration heartbeat_interval;
    absl::Duration longest_outage;  // One that lasts longer is a failed attempt.
    std::int64_t retries = 0;       // Negative means no limit.
    // Called on a thread of the link's.
    std::function<void(std::uint64_t question, absl::StatusOr<Quorum>)> on_answer;
  };

  LighthouseLink(std::shared_ptr<UnaryClient> lighthouse, Options options);
  LighthouseLink(const LighthouseLink&) = delete;
  LighthouseLink& operator=(const LighthouseLink&) = delete;
  ~LighthouseLink();

  // Withdraws any other question.
  void Ask(const std::optional<Question>& question);

  std::string Describe() const;  // What a question is waiting for.

 private:
  void Beat();
  void Serve();
  absl::StatusOr<Quorum> AskWithRetries(const Question& question);
  absl::StatusOr<Quorum> Attempt(const Question& question);
  bool IsWanted(const Question& question) const { return wanted_ == question.number && !stopping_; }

  const std::shared_ptr<UnaryClient> lighthouse_;
  const Options options_;
  const std::string name_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<Question> next_;
  absl::Status outage_;
  std::atomic<std::uint64_t> wanted_ = 0;
  std::atomic<std::uint64_t> connections_given_up_ = 0;
  std::atomic<bool> stopping_ = false;

  std::thread heartbeat_thread_;
  std::thread asker_;
};

}  // namespace muster::torchft
