#pragma once

#include <poll.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "base/posix.h"
#include "net/connection.h"
#include "net/handshake.h"
#include "net/link_tls.h"

namespace muster {

// On what terms callers are taken through the handshake.
struct Admission {
  std::string token;
  std::size_t peers = 0;  // How many may call at once.

  // Cleared by those who serve the port only in passing: the token may be a later rendezvous's.
  bool refuse_other_tokens = true;
};

class AcceptorHandle;

// The listening side of the handshake, served through AcceptorHandles. It never blocks, and keeps
// its connections from one rendezvous to the next. Dropping one is always safe: its dialler has no
// answer yet, and dials again. Thread-safe.
class Acceptor {
 public:
  // Both are in addition to the number of peers.
  static constexpr std::size_t kMaxUnproven = 64;
  static constexpr std::size_t kMaxParked = 256;

  explicit Acceptor(UniqueFd socket);

  int fd() const { return socket_.get(); }
  std::size_t wrong_tokens() const { return wrong_tokens_; }  // Connections refused so far.

  // Until this is called a forked child may use the listener, as a program may bind its ranks'
  // listeners before it forks them.
  void KeepFromChildren();
  std::uint32_t fork_generation() const { return fork_generation_; }  // When that was called.

 private:
  friend class AcceptorHandle;

  enum class Stage : std::uint8_t {
    kSilent,       // It has not named a key yet.
    kOtherToken,   // No handle has that key.
    kHandshaking,  // One has.
    kParked,       // It has proved the key, and said hello.
  };
  struct Pending {
    std::unique_ptr<LinkTls> tls = std::make_unique<LinkTls>();
    Connection connection;
    absl::Time accepted;
    Stage stage = Stage::kSilent;
    bool proved = false;
    std::size_t filled = 0;
    HelloBytes hello = {};
  };

  // All of these need the mutex.
  void Watch(std::vector<pollfd>& fds) const;
  absl::Status Serve(const Admission& admission, bool& changed);
  std::vector<Caller> Claim(const LinkKey& key, absl::FunctionRef<bool(const Hello&)> wanted);

  // Each returns whether the connection is worth keeping.
  bool Advance(Pending& pending, const Admission& admission);
  bool ChooseKey(Pending& pending, const Admission& admission);

  absl::Status AcceptSome(const Admission& admission);
  void Evict(std::size_t peers);
  bool DropOldest(Stage stage);

  const UniqueFd socket_;
  std::atomic<std::size_t> wrong_tokens_ = 0;
  std::atomic<std::uint32_t> fork_generation_ = 0;
  std::mutex mutex_;
  std::vector<Pending> pending_;  // Oldest first.
  std::vector<const AcceptorHandle*> handles_;
};

// One thread's service of an acceptor. Several may serve it at once, as a communicator and one that
// was split from it do, so each has an eventfd that the others signal when they change anything.
class AcceptorHandle {
 public:
  static absl::StatusOr<std::unique_ptr<AcceptorHandle>> Create(std::shared_ptr<Acceptor> acceptor,
                                                                Admission admission);
  AcceptorHandle(const AcceptorHandle&) = delete;
  AcceptorHandle& operator=(const AcceptorHandle&) = delete;
  ~AcceptorHandle();

  // Appends what to wait for before the next Serve().
  void Watch(std::vector<pollfd>& fds) const;

  // Moves every handshake on, and hands over the callers that are wanted.
  absl::StatusOr<std::vector<Caller>> Serve(absl::FunctionRef<bool(const Hello&)> wanted);

 private:
  friend class Acceptor;

  AcceptorHandle(std::shared_ptr<Acceptor> acceptor, Admission admission, UniqueFd wake);

  const std::shared_ptr<Acceptor> acceptor_;
  const Admission admission_;
  const LinkKey key_;
  const UniqueFd wake_;
};

}  // namespace muster
