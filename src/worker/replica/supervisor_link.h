#pragma once

#include <sys/types.h>

#include <atomic>
#include <optional>
#include <string>
#include <vector>

#include <absl/time/time.h>

#include "base/ids.h"
#include "net/local_channel.h"

namespace muster {

// This process's channel to the `muster run` that started it. It stays open until the process ends,
// which is how that is noticed behind a wrapper. Thread-safe.
class SupervisorLink {
 public:
  // The first call connects. Never null: with nobody to talk to, the link does nothing.
  static SupervisorLink& Open(LaunchId launch);
  // For a process that ends without exit(), which would do this.
  static void NoteExit(int status);
  // This process saves the job's result, so the job can succeed without rank 0.
  static void NoteMain();
  // The program may be blocked in a call to the rank that is lost, and then only a kill ends it.
  static void NoteShardLost(const std::string& how);

  void Send(const local::Message& message) const;

  // FailedPrecondition: `muster run` is of another release.
  const absl::Status& refusal() const { return refusal_; }
  // The folders of the stages that earlier programs of the same wrapper have finished.
  const std::vector<std::string>& earlier_stages() const { return earlier_stages_; }
  // The process is about to be killed, for a signal that the program handles itself.
  bool save_wanted() const { return save_wanted_; }
  // `muster run` has passed on a signal that the program handles itself.
  bool program_was_signalled() const { return program_was_signalled_; }

 private:
  static void SendIfOpen(const local::Message& message);

  explicit SupervisorLink(LaunchId launch);
  std::optional<local::Message> Await(absl::Time deadline) const;
  void Run();

  const pid_t process_;
  std::optional<local::Channel> channel_;
  absl::Status refusal_;
  std::vector<std::string> earlier_stages_;
  std::atomic<bool> save_wanted_ = false;
  std::atomic<bool> program_was_signalled_ = false;
};

}  // namespace muster
