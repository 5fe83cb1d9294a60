#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include <absl/status/statusor.h>

#include "base/posix.h"

// Between `muster run` and each process of its own that has a Replica. It needs no coordinator, and
// it shows which process is the program's when that runs behind a wrapper.
namespace muster::local {

inline constexpr const char* kAddressVariable = "MUSTER_SUPERVISOR";

struct Message {
  enum class Kind : std::uint8_t {
    // From the program.
    kHello,   // `number` is its launch. The answer is a kStage for each earlier stage, and kHello.
    kFolder,  // Checkpoints go to `text`. `number` is the job's run once it has claimed that.
    kLoop,    // `number` is 1 while it has a state that it could save.
    kProgress,   // A checkpoint is being written.
    kUnsaved,    // It is to stop, and can save step `number` once the program calls it again.
    kSaved,      // Step `number` has a checkpoint.
    kRescued,    // A state that could not go to its own folder is in `text`.
    kStage,      // A stage has finished, whose checkpoints are below `text`.
    kMain,       // The program saves the job's result in rank 0's place.
    kExit,       // The process exits with the status `number`.
    kShardLost,  // Another rank of its replica has died or is silent, as `text` says.
    // To the program.
    kSignal,  // As if it had been sent the signal `number`.
    kSave,    // It is about to be killed, although it handles the signal itself.
  };

  Kind kind = Kind::kHello;
  std::uint64_t number = 0;
  std::string text;
};

class Channel {
 public:
  // Unavailable: nobody listens there, as when a wrapper has put the program in a container.
  static absl::StatusOr<Channel> Dial(const std::string& address);
  Channel(UniqueFd socket, pid_t peer) : socket_(std::move(socket)), peer_(peer) {}

  int fd() const { return socket_.get(); }
  pid_t peer() const { return peer_; }

  // Neither blocks for long. A message to a peer that has stopped reading is lost.
  void Send(const Message& message) const;
  absl::StatusOr<std::optional<Message>> Receive() const;  // Unavailable: the peer has gone.

 private:
  UniqueFd socket_;
  pid_t peer_;
};

class Port {
 public:
  static absl::StatusOr<Port> Open();

  int fd() const { return socket_.get(); }
  const std::string& address() const { return address_; }
  std::optional<Channel> Accept() const;  // Does not block. Other users are turned away.

 private:
  Port() = default;

  UniqueFd socket_;
  std::string address_;
};

}  // namespace muster::local
