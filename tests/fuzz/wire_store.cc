// Native and XLA calls of the coordination service.
#include <map>

#include "base/limits.h"
#include "coordinator/compat/xla/methods.h"
#include "fuzz/wire.h"
#include "rpc/codec/call_screen.h"
#include "rpc/codec/record_codec.h"
#include "rpc/codec/session.h"
#include "xla/coordination.pb.h"

namespace muster::fuzz {
namespace {

// The option is the rank, the call to abandon, or the place among XLA's methods.
enum Kind : std::uint8_t { kNative = 1, kXla, kLost, kAbandon, kKinds };

// A job of so many ranks is sound, but takes too long to set up for each input.
bool IsCrowd(int ranks) { return ranks > 1000 && ranks <= kMaxRanks; }

std::string Stored(const store::StoreMachine& machine) {
  std::string bytes;
  for (const store::Record& record : machine.Snapshot()) bytes += SerializeRecord(record);
  return bytes;
}

// Each call gets one reply at most, which its client can read.
class Service {
 public:
  explicit Service(const store::Options& options)
      : options_(options), machine_(store::StoreMachine::Create(options).value()) {}

  void Restore(const store::Record& record) {
    if (!record.job || !IsCrowd(record.job->ranks)) machine_.Restore(now_, record);
  }

  bool Take(const Piece& piece) {
    const store::Caller caller = {piece.option % 4, Incarnation{piece.option + 1U}};
    switch (piece.kind % kKinds) {
      case kNative:
        return Native(caller, piece.body);
      case kXla:
        return Xla(xla::Methods()[piece.option % xla::Methods().size()], piece.body);
      case kLost:
        Deliver(machine_.Lost(now_, caller, absl::Seconds(1)));
        return true;
      case kAbandon: {
        const store::CallId call{piece.option};
        Require(machine_.Abandon(call) == (waiting_.erase(call) == 1), "a call was mislaid");
        return true;
      }
      default:
        now_ += TimeOf(piece);
        Deliver(machine_.Tick(now_));
        return true;
    }
  }

  void Finish() const {
    const store::Summary summary = machine_.summary();
    Require(summary.pending_calls == waiting_.size(), "the waiting calls are miscounted");
    RequireShowable({.store = summary});
    Service successor(options_);
    for (const store::Record& record : machine_.Snapshot()) {
      const absl::StatusOr<store::Record> read = store::ParseRecord(SerializeRecord(record));
      RequireOk(read.status());
      successor.Restore(*read);
    }
    Require(Stored(successor.machine_) == Stored(machine_), "a snapshot restores another state");
  }

 private:
  struct Waiting {
    const xla::Method* method = nullptr;  // Null for a native call.
    xla::Query query;
  };

  bool Native(const store::Caller& caller, const std::string& bytes) {
    const auto call = ReadWhole<session::Call>({absl::Cord(bytes)});
    const absl::Status screened = session::CallScreen().Check(bytes);
    session::CallScreen halves;
    Require((halves.Check(bytes.substr(0, bytes.size() / 2)).ok() && halves.Check(bytes).ok()) ==
                screened.ok(),
            "a call is taken only whole, or only in parts");
    if (!call.ok()) return false;
    RequireOk(screened);
    const session::Messages again = session::Encode(*call);
    Require(session::Encode(ReadWhole<session::Call>(again).value()) == again,
            "a call changed when it was sent again");
    if (const auto* request = std::get_if<store::Request>(&call->body)) {
      Submit({.query = {caller, *request}},
             {call->oldest_write != 0 ? call->id : 0, call->oldest_write});
    }
    return true;
  }

  bool Xla(const xla::Method& method, const std::string& bytes) {
    const absl::StatusOr<xla::Query> query = method.decode(bytes);
    const bool passes = method.screen == nullptr || method.screen(bytes).ok();
    Require(passes || !query.ok(), "a short request was taken for a long one");
    if (query.ok()) Submit({&method, *query}, {});
    return query.ok();
  }

  void Submit(Waiting call, const store::RequestId& request_id) {
    if (auto* registration = std::get_if<store::Register>(&call.query.request)) {
      if (IsCrowd(registration->ranks)) return;
      registration->heartbeat_timeout = absl::Seconds(5);
      registration->proves_death = call.method != nullptr;
    }
    const store::CallId id{++calls_};
    waiting_[id] = call;
    Deliver(machine_.Call(now_, id, call.query.caller, std::move(call.query.request), request_id));
  }

  void Deliver(const store::Outbox& outbox) {
    RequireOk(store::ParseRecord(SerializeRecord(outbox.record)).status());
    for (const auto& [id, reply] : outbox.replies) {
      const auto call = waiting_.extract(id);
      Require(!call.empty(), "a call was answered twice");
      const auto& [method, query] = call.mapped();
      if (method == nullptr) {
        RequireOk(
            ReadWhole<session::ServiceMessage>(session::Encode(session::Answer{Raw(id), reply}))
                .status());
      } else if (reply.status.ok()) {
        method->encode(query, reply, 1).IgnoreError();
      } else {
        RequirePrintable(absl::UnknownError(xla::ErrorText(reply.status)));
      }
    }
  }

  const store::Options options_;
  store::StoreMachine machine_;
  absl::Time now_ = absl::UnixEpoch();
  std::uint64_t calls_ = 0;
  std::map<store::CallId, Waiting> waiting_;
};

Piece Native(std::uint8_t rank, store::Request request, std::uint64_t id = 2) {
  return {kNative, rank, std::string(session::Encode({id, std::move(request), 0, 1}).front())};
}

// With whichever of the usual fields the message has.
template <typename Message>
std::string XlaRequest(int rank) {
  Message message;
  if constexpr (requires { message.sender(); }) {
    message.mutable_sender()->set_service_incarnation(1);
    message.mutable_sender()->set_task_incarnation(rank + 1);
  }
  if constexpr (requires { message.set_source(rank); }) message.set_source(rank);
  if constexpr (requires { message.source().id(); }) message.mutable_source()->set_id(rank);
  if constexpr (requires { message.incarnation(); }) message.set_incarnation(rank + 1);
  if constexpr (requires { message.entry(); }) message.mutable_entry()->set_key("a/b");
  if constexpr (requires { message.key(); }) message.set_key("a/b");
  if constexpr (requires { message.timeout_ms(); }) message.set_timeout_ms(1000);
  if constexpr (requires { message.add_tasks(rank); }) message.add_tasks(rank);
  if constexpr (requires { message.add_tasks(); }) message.add_tasks()->set_id(rank);
  return message.SerializeAsString();
}

// `first` is the dialect's place in Methods(), whose order this follows.
template <typename D>
Input XlaSeed(std::uint8_t first) {
  Input seed = {{kToStore, 2}, {kXla, first, XlaRequest<typename D::Register>(1)}};
  const std::string from_task = XlaRequest<typename D::FromTask>(0);
  const std::string key = XlaRequest<typename D::Key>(0);
  for (const std::string& request :
       {XlaRequest<typename D::Register>(0), XlaRequest<typename D::Heartbeat>(0), from_task,
        from_task, XlaRequest<typename D::Insert>(0), key, key,
        XlaRequest<typename D::Increment>(0), key, key, XlaRequest<typename D::Barrier>(0),
        XlaRequest<typename D::CancelBarrier>(0), XlaRequest<typename D::Alive>(0),
        XlaRequest<typename D::Watch>(0)}) {
    seed.push_back({kXla, first++, request});
  }
  std::rotate(seed.begin() + 5, seed.begin() + 6, seed.end());  // The shutdown comes last.
  return seed;
}

}  // namespace

bool ToStore(const Input& input, const std::vector<store::Record>& stored) {
  const int option = input[0].option;
  Service service({.ranks = option % 4,
                   .recoverable = (option & 4) != 0,
                   .max_store_bytes = (option & 8) != 0 ? 512U : 1U << 20U});
  for (const store::Record& record : stored) service.Restore(record);
  bool accepted = true;
  for (const Piece& piece : std::span(input).subspan(1)) accepted &= service.Take(piece);
  service.Finish();
  return accepted;
}

std::vector<Input> StoreSeeds() {
  const auto value = std::make_shared<const std::string>("1");
  const auto large = std::make_shared<const std::string>(session::kLargeValueBytes, 'v');
  const store::Barrier barrier = {"b", 0, absl::Seconds(1), {0, 1}};
  Input current = XlaSeed<xla::wire::Current>(0);
  current.push_back({kXla, 14, XlaRequest<xla::wire::Current::ReportError>(1)});
  return {{{kToStore, 4},
           Native(0, store::Register{2}),
           Native(1, store::Register{2}),
           Native(0, store::Heartbeat{}),
           Native(0, store::PollForError{}),
           Native(1, store::Get{{"a/b"}}),
           Native(0, store::Set{{{"a/b", value}}}, 3),
           Native(0, store::Set{{{"a/d", large}}}, 3),
           Native(0, store::Add{"a/b", 1}, 4),
           Native(0, store::CompareAndSet{"a/c", nullptr, value}, 5),
           Native(1, store::List{"a"}),
           Native(1, store::Delete{"a"}, 6),
           Native(0, barrier),
           Native(1, barrier),
           Native(0, store::LiveRanks{{0, 1}}, 7),
           {kLost, 1},
           {kTimePasses, 20},
           {kAbandon, 4},
           Native(0, store::Shutdown{})},
          current,
          XlaSeed<xla::wire::Legacy>(15)};
}

}  // namespace muster::fuzz
