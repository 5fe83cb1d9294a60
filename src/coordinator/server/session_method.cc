#include "coordinator/server/session_method.h"

#include <algorithm>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>

#include <absl/strings/str_cat.h>

#include "base/status.h"
#include "base/time.h"
#include "coordinator/core/heartbeat_load.h"
#include "coordinator/server/store_session.h"
#include "rpc/codec/methods.h"
#include "rpc/codec/session.h"

namespace muster {
namespace {

// The client counts the answers to these as signs of life, by a timeout of its own.
constexpr absl::Duration kLongestBeat = absl::Milliseconds(50);

// Above what a client may leave unread, with its large values.
constexpr std::size_t kMaxUnsentMessages =
    2 *
    (StoreSession::kMaxUnreadAnswers + StoreSession::kMaxUnreadBytes / session::kLargeValueBytes);

// The sessions of one service, and which stream each is on. For the service's thread.
class SessionTable {
 public:
  explicit SessionTable(StoreService& store_service) : store_service_(store_service) {}

  StoreService& store_service() const { return store_service_; }

  // A client may be back before its old stream is seen to have dropped. That one must then neither
  // bring more calls nor be taken for the client's death.
  absl::Status Attach(const session::Hello& hello, std::uint64_t answers_read,
                      ServerStream& stream) {
    if (hello.resume && !entries_.contains(KeyOf(hello))) {
      return absl::AbortedError(absl::StrCat("the connection was down for over ",
                                             HumanDuration(session::kTimeToReconnect)));
    }
    Entry& entry = entries_[KeyOf(hello)];
    if (entry.session && entry.attempt >= hello.attempt) {
      return absl::AbortedError("this client has a later stream");
    }
    if (entry.stream != nullptr) entry.stream->Cancel();
    if (!hello.resume)
      entry.session = std::make_unique<StoreSession>(store_service_, hello, answers_read);
    load_.Note(entries_.size(), store_service_.options().heartbeat_timeout);
    entry.attempt = hello.attempt;
    entry.stream = &stream;
    entry.session->Attach(stream, answers_read);
    return absl::OkStatus();
  }

  // Null if the session has ended, or has moved to another stream.
  StoreSession* Find(const session::Hello& hello, const ServerStream& stream) const {
    const auto entry = entries_.find(KeyOf(hello));
    if (entry == entries_.end() || entry->second.stream != &stream) return nullptr;
    return entry->second.session.get();
  }

  // The session ends, and its rank fails, unless the client is back within `grace`.
  void Detach(const session::Hello& hello, absl::Duration grace) {
    Entry& entry = entries_.at(KeyOf(hello));
    entry.session->Detach();
    entry.stream = nullptr;
    // A registration is withdrawn at once, so that a job does not start with a process that is
    // gone.
    if (grace == absl::ZeroDuration() || !entry.session->registered()) {
      entries_.erase(KeyOf(hello));
    } else {
      dropped_.emplace_back(MonotonicNow() + grace, hello);
    }
    if (!draining_) store_service_.Lost(hello.caller, grace);
  }

  // Returns when it is next due.
  absl::Time Expire() {
    for (; !dropped_.empty(); dropped_.pop_front()) {
      const auto& [deadline, hello] = dropped_.front();
      if (MonotonicNow() < deadline) return deadline;
      const auto entry = entries_.find(KeyOf(hello));
      if (entry != entries_.end() && entry->second.attempt == hello.attempt &&
          entry->second.stream == nullptr) {
        entries_.erase(entry);
      }
    }
    return absl::InfiniteFuture();
  }

  void BeginDraining() {
    // The last rank's Shutdown answers all under the store service's lock, and the first to be
    // answered may be what shuts this service down. This lets the other answers go first.
    if (!std::exchange(draining_, true)) store_service_.Flush();
  }

 private:
  using Key = std::pair<int, Incarnation>;

  struct Entry {
    std::unique_ptr<StoreSession> session;
    std::uint64_t attempt = 0;
    ServerStream* stream = nullptr;
  };

  static Key KeyOf(const session::Hello& hello) {
    return {hello.caller.rank, hello.caller.incarnation};
  }

  StoreService& store_service_;
  std::map<Key, Entry> entries_;
  std::deque<std::pair<absl::Time, session::Hello>> dropped_;
  HeartbeatLoad load_;
  bool draining_ = false;
};

class SessionStream final : public StreamHandler {
 public:
  SessionStream(SessionTable& table, ServerStream& stream) : table_(table), stream_(stream) {
    const StoreService& store_service = table_.store_service();
    stream_.Send(Encode(session::HelloResponse{store_service.incarnation(),
                                               store_service.options().heartbeat_timeout,
                                               store_service.identity()})
                     .front());
  }

  SessionStream(const SessionStream&) = delete;
  SessionStream& operator=(const SessionStream&) = delete;

  ~SessionStream() override {
    if (hello_ && table_.Find(*hello_, stream_) != nullptr) {
      table_.Detach(*hello_, session::kTimeToReconnect);
    }
  }

  bool OnMessage(std::string message) override { return GoesOn(Handle(std::move(message))); }

  bool OnPartial(absl::string_view start, std::size_t size) override {
    BeatForClient();
    return GoesOn(reader_.Screen(start, size));
  }

  bool Drain() override {
    table_.BeginDraining();
    if (table_.store_service().identity() != 0) {
      stream_.Close(absl::UnavailableError("it is stopping, and another may take its place"));
    } else {
      stream_.Send(Encode(session::Closing{}).front());
    }
    return true;
  }

 private:
  bool GoesOn(const absl::Status& status) {
    if (!status.ok()) stream_.Close(status);
    return status.ok();
  }

  absl::Status Handle(std::string message) {
    MUSTER_ASSIGN_OR_RETURN(std::optional<session::Call> whole, reader_.Add(std::move(message)));
    if (!whole) {
      BeatForClient();
      return absl::OkStatus();
    }
    session::Call& call = *whole;
    if (!hello_) return Greet(call);
    StoreSession* const session = table_.Find(*hello_, stream_);
    if (session == nullptr) return absl::AbortedError("the session is no longer on this stream");
    if (!std::holds_alternative<session::Leave>(call.body)) return session->Handle(std::move(call));
    table_.Detach(*hello_, absl::ZeroDuration());
    return absl::OkStatus();
  }

  absl::Status Greet(const session::Call& call) {
    const auto* hello = std::get_if<session::Hello>(&call.body);
    if (hello == nullptr || hello->caller.incarnation == Incarnation{}) {
      return absl::InvalidArgumentError("a session must begin with a Hello and an incarnation");
    }
    MUSTER_RETURN_IF_ERROR(table_.Attach(*hello, call.answers_read, stream_));
    hello_ = *hello;
    return absl::OkStatus();
  }

  // The client's own heartbeats wait behind a large call, which may take long on a slow link.
  void BeatForClient() {
    const absl::Time now = MonotonicNow();
    if (now < next_beat_) return;
    next_beat_ =
        now + std::min(kLongestBeat, table_.store_service().options().heartbeat_timeout / 10);
    if (StoreSession* session = hello_ ? table_.Find(*hello_, stream_) : nullptr)
      session->Heartbeat();
  }

  SessionTable& table_;
  ServerStream& stream_;
  std::optional<session::Hello> hello_;
  session::Reader<session::Call> reader_;
  absl::Time next_beat_ = absl::InfinitePast();
};

}  // namespace

StreamMethod SessionMethod(StoreService& store_service, StreamService& service) {
  const auto table = std::make_shared<SessionTable>(store_service);
  service.ticks.emplace_back([table] { return table->Expire(); });
  return {
      .name = kSessionMethod,
      .open =
          [table](ServerStream& stream) { return std::make_unique<SessionStream>(*table, stream); },
      .max_message_bytes = session::kMaxCallBytes,
      .max_unsent_messages = kMaxUnsentMessages};
}

}  // namespace muster
