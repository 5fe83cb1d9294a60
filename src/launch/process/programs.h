#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "base/ids.h"
#include "launch/job_folder.h"
#include "launch/policy/exit.h"
#include "launch/process/child_processes.h"
#include "net/local_channel.h"

namespace muster::launch {

// Of each worker, the process that has its Replica, which may be behind a wrapper. Ranks are local
// ones here.
class Programs {
 public:
  static absl::StatusOr<Programs> Open(int workers);

  const std::string& address() const { return port_.address(); }
  int fd() const { return events_.get(); }

  void Expect(ReplicaId rank, LaunchId launch);
  void Pump(ChildProcesses& children, JobFolder& folder);  // Takes in all that they have said.

  // FailedPrecondition: one of them is of another release.
  const absl::Status& refusal() const { return refusal_; }
  pid_t PidOf(ReplicaId rank) const;  // Zero if it has none.
  // False if it has none. A signal that `stops` it goes to its group too, once it has gone.
  bool Signal(ReplicaId rank, int signal, bool stops);
  bool AskToSave() const;
  absl::Time saving_at() const { return saving_at_; }
  // If one of them has lost another rank of its replica since the last call: its error.
  std::optional<std::string> TakeShardLoss() { return std::exchange(shard_loss_, std::nullopt); }

  // A wrapper may hide how its program ended, as `python train.py | tee log` does.
  void Amend(ReplicaId rank, Exit& exit) const;

 private:
  struct Program {
    LaunchId launch = {};
    int fd = -1;
    bool wrapped = false;
    bool was_wrapped = false;  // In an earlier start.
    bool in_loop = false;
    bool is_main = false;
    std::optional<int> status;
    std::string command;
    bool passed_over = false;  // It failed, and its wrapper went on to another.
    int stop_signal = 0;
    std::vector<std::string> stages;
    std::size_t stages_of_exited = 0;  // Those that a later program of this start does not repeat.
  };
  struct Peer {
    local::Channel channel;
    std::optional<ReplicaId> rank;
  };

  Programs(local::Port port, UniqueFd events, int workers);
  void Read(int fd, ChildProcesses& children, JobFolder& folder);
  void Greet(Peer& peer, const local::Message& hello, ChildProcesses& children);
  void Note(Program& program, const local::Message& message, JobFolder& folder);

  local::Port port_;
  UniqueFd events_;
  std::map<int, Peer> peers_;
  std::vector<Program> programs_;
  absl::Status refusal_;
  std::optional<std::string> shard_loss_;
  absl::Time saving_at_ = absl::InfinitePast();
  std::uint64_t saved_step_ = 0;
};

}  // namespace muster::launch
