#include "rpc/codec/session.h"

#include <algorithm>
#include <memory>
#include <type_traits>
#include <utility>

#include "base/limits.h"
#include "base/status.h"
#include "base/variants.h"
#include "muster/v1/coordination.pb.h"
#include "rpc/codec/call_screen.h"
#include "rpc/codec/tables.h"

namespace muster::session {
namespace {

using tables::FromMicros;

// A smaller call cannot hold enough fields to take much memory when it is parsed.
constexpr std::size_t kLargestUnscreened = std::size_t{1} << 20U;

// Leaves the first of `messages` for `wire`.
template <typename Wire>
void PutValue(const store::Value& value, Wire& wire, Messages& messages) {
  if (value && value->size() >= kLargeValueBytes) {
    wire.add_following(wire.values_size());
    wire.add_values();
    messages.push_back(absl::MakeCordFromExternal(*value, [owner = value] {}));
  } else if (value) {
    wire.add_values(*value);
  } else {
    wire.add_values();
  }
}

// The string is not made const, so that its last owner may move it out.
store::Value TakeValue(std::string* bytes) {
  return std::make_shared<std::string>(std::move(*bytes));
}

// Fills in a request.
struct RequestWriter {
  v1::SessionCall& wire;
  Messages& messages;

  void operator()(const store::Register& call) {
    wire.mutable_registration()->set_rank_count(call.ranks);
  }
  void operator()(const store::Heartbeat& /*call*/) { wire.mutable_heartbeat(); }
  void operator()(const store::PollForError& /*call*/) { wire.mutable_poll_for_error(); }
  void operator()(const store::Shutdown& /*call*/) { wire.mutable_shutdown(); }

  void operator()(const store::Set& call) {
    wire.mutable_set()->set_overwrite(call.overwrite);
    for (const store::Entry& entry : call.entries) {
      wire.add_keys(entry.key);
      PutValue(entry.value, wire, messages);
    }
  }

  void operator()(const store::Get& call) {
    wire.mutable_get()->set_wait(call.wait);
    wire.mutable_get()->set_timeout_micros(absl::ToInt64Microseconds(call.timeout));
    for (const std::string& key : call.keys) wire.add_keys(key);
  }

  void operator()(const store::List& call) {
    wire.mutable_list();
    wire.add_keys(call.directory);
  }

  void operator()(const store::Delete& call) {
    wire.mutable_erase();
    wire.add_keys(call.key);
  }

  void operator()(const store::Add& call) {
    wire.set_add(call.amount);
    wire.add_keys(call.key);
  }

  void operator()(const store::CompareAndSet& call) {
    wire.mutable_compare_and_set();
    wire.add_keys(call.key);
    PutValue(call.desired, wire, messages);
    if (call.expected) PutValue(call.expected, wire, messages);
  }

  void operator()(const store::Barrier& call) {
    v1::SessionCall::Barrier& barrier = *wire.mutable_barrier();
    barrier.set_counter(call.counter);
    barrier.set_timeout_micros(absl::ToInt64Microseconds(call.timeout));
    barrier.set_replay(call.replay);
    wire.add_keys(call.id);
    wire.mutable_ranks()->Add(call.ranks.begin(), call.ranks.end());
  }

  void operator()(const store::LiveRanks& call) {
    wire.mutable_live_ranks();
    wire.mutable_ranks()->Add(call.ranks.begin(), call.ranks.end());
  }

  // These are XLA's alone.
  void operator()(const store::CancelBarrier& /*call*/) {}
  void operator()(const store::Watch& /*call*/) {}
};

absl::StatusOr<store::Request> OneKeyRequestFrom(v1::SessionCall& wire) {
  if (wire.keys_size() != 1) return Malformed();
  std::string key = std::move(*wire.mutable_keys(0));
  if (wire.has_list()) return store::List{std::move(key)};
  if (wire.has_erase()) return store::Delete{std::move(key)};
  if (wire.has_add()) return store::Add{std::move(key), wire.add()};
  if (wire.has_barrier()) {
    return store::Barrier{.id = std::move(key),
                          .counter = wire.barrier().counter(),
                          .timeout = FromMicros(wire.barrier().timeout_micros()),
                          .ranks = {wire.ranks().begin(), wire.ranks().end()},
                          .replay = wire.barrier().replay()};
  }
  if (!wire.has_compare_and_set() || wire.values_size() < 1 || wire.values_size() > 2)
    return Malformed();
  store::CompareAndSet call = {.key = std::move(key), .desired = TakeValue(wire.mutable_values(0))};
  if (wire.values_size() == 2) call.expected = TakeValue(wire.mutable_values(1));
  return call;
}

absl::StatusOr<store::Request> RequestFrom(v1::SessionCall& wire) {
  if (wire.has_registration()) return store::Register{.ranks = wire.registration().rank_count()};
  if (wire.has_heartbeat()) return store::Heartbeat{};
  if (wire.has_poll_for_error()) return store::PollForError{};
  if (wire.has_shutdown()) return store::Shutdown{.last_call = true};
  if (wire.has_live_ranks()) return store::LiveRanks{{wire.ranks().begin(), wire.ranks().end()}};
  if (wire.has_get()) {
    store::Get call = {.wait = wire.get().wait(),
                       .timeout = FromMicros(wire.get().timeout_micros())};
    for (std::string& key : *wire.mutable_keys()) call.keys.push_back(std::move(key));
    return call;
  }
  if (!wire.has_set()) return OneKeyRequestFrom(wire);
  if (wire.keys_size() != wire.values_size()) return Malformed();
  store::Set call = {.overwrite = wire.set().overwrite()};
  for (int i = 0; i < wire.keys_size(); ++i) {
    call.entries.push_back({std::move(*wire.mutable_keys(i)), TakeValue(wire.mutable_values(i))});
  }
  return call;
}

void PutAnswer(const Answer& answer, v1::SessionAnswer& wire, Messages& messages) {
  const store::Reply& reply = answer.reply;
  wire.set_id(answer.id);
  if (!reply.status.ok()) tables::Put(reply.status, *wire.mutable_error());
  wire.set_number(reply.number);
  for (const store::Entry& entry : reply.entries) {
    if (!entry.value) wire.add_missing(wire.values_size());
    wire.add_keys(entry.key);
    PutValue(entry.value, wire, messages);
  }
  for (const auto& [first, last] : reply.missing.ranges) {
    wire.mutable_awaited()->set_count(reply.missing.count);
    wire.mutable_awaited()->add_ranges(first);
    wire.mutable_awaited()->add_ranges(last);
  }
  if (!reply.ranks) return;
  for (const store::RankInfo& info : *reply.ranks) {
    v1::SessionAnswer::Rank& rank = *wire.add_ranks();
    rank.set_id(info.rank);
    rank.set_incarnation(Raw(info.incarnation));
  }
}

absl::StatusOr<store::MissingRanks> MissingFrom(const v1::SessionAnswer::Awaited& wire) {
  const auto& ends = wire.ranges();
  if (ends.size() % 2 != 0 || std::cmp_greater(ends.size() / 2, store::MissingRanks::kMaxRanges) ||
      !std::ranges::is_sorted(ends) || wire.count() < 0 ||
      (!ends.empty() && (ends[0] < 0 || ends[ends.size() - 1] >= kMaxRanks))) {
    return Malformed();
  }
  store::MissingRanks missing = {.count = wire.count()};
  for (int i = 0; i < ends.size(); i += 2) missing.ranges.emplace_back(ends[i], ends[i + 1]);
  return missing;
}

absl::StatusOr<ServiceMessage> AnswerFrom(v1::SessionAnswer& wire) {
  if (wire.keys_size() != wire.values_size()) return Malformed();
  store::Reply reply = {.status = tables::StatusFrom(wire.error()), .number = wire.number()};
  MUSTER_ASSIGN_OR_RETURN(reply.missing, MissingFrom(wire.awaited()));
  for (int i = 0; i < wire.keys_size(); ++i) {
    reply.entries.push_back({std::move(*wire.mutable_keys(i)), TakeValue(wire.mutable_values(i))});
  }
  for (const std::uint32_t place : wire.missing()) {
    if (place >= reply.entries.size()) return Malformed();
    reply.entries[place].value = nullptr;
  }
  if (wire.ranks_size() > 0) {
    auto ranks = std::make_shared<std::vector<store::RankInfo>>();
    for (const v1::SessionAnswer::Rank& rank : wire.ranks()) {
      ranks->push_back({rank.id(), store::RankState::kConnected, Incarnation{rank.incarnation()}});
    }
    reply.ranks = std::move(ranks);
  }
  return Answer{wire.id(), std::move(reply)};
}

absl::StatusOr<Call> Decode(v1::SessionCall& wire) {
  Call call = {
      .id = wire.id(), .answers_read = wire.answers_read(), .oldest_write = wire.oldest_write()};
  if (wire.has_hello()) {
    const v1::SessionCall::Hello& hello = wire.hello();
    call.body = Hello{{hello.rank(), Incarnation{hello.incarnation()}},
                      hello.attempt(),
                      hello.resume(),
                      hello.rejoin()};
  } else if (wire.has_abandon()) {
    call.body = Abandon{};
  } else if (wire.has_leave()) {
    call.body = Leave{};
  } else {
    MUSTER_ASSIGN_OR_RETURN(call.body, RequestFrom(wire));
  }
  return call;
}

absl::StatusOr<ServiceMessage> Decode(v1::SessionAnswer& wire) {
  if (wire.has_id()) return AnswerFrom(wire);
  if (wire.has_closing()) return Closing{};
  if (!wire.has_hello_response()) return Malformed();
  return HelloResponse{wire.hello_response().incarnation(),
                       FromMicros(wire.hello_response().heartbeat_timeout_micros()),
                       wire.hello_response().identity()};
}

template <typename Whole>
using WireOf = std::conditional_t<std::is_same_v<Whole, Call>, v1::SessionCall, v1::SessionAnswer>;

}  // namespace

Messages Encode(const Call& call) {
  v1::SessionCall wire;
  Messages messages(1);
  wire.set_id(call.id);
  wire.set_answers_read(call.answers_read);
  wire.set_oldest_write(call.oldest_write);
  std::visit(Overloaded{[&](const Hello& hello) {
                          wire.mutable_hello()->set_rank(hello.caller.rank);
                          wire.mutable_hello()->set_incarnation(Raw(hello.caller.incarnation));
                          wire.mutable_hello()->set_attempt(hello.attempt);
                          wire.mutable_hello()->set_resume(hello.resume);
                          wire.mutable_hello()->set_rejoin(hello.rejoin);
                        },
                        [&](const Abandon&) { wire.mutable_abandon(); },
                        [&](const Leave&) { wire.mutable_leave(); },
                        [&](const store::Request& request) {
                          std::visit(RequestWriter{wire, messages}, request);
                        }},
             call.body);
  messages.front() = wire.SerializeAsString();
  return messages;
}

Messages Encode(const ServiceMessage& message) {
  v1::SessionAnswer wire;
  Messages messages(1);
  std::visit(
      Overloaded{[&](const HelloResponse& hello_response) {
                   wire.mutable_hello_response()->set_incarnation(hello_response.incarnation);
                   wire.mutable_hello_response()->set_identity(hello_response.identity);
                   wire.mutable_hello_response()->set_heartbeat_timeout_micros(
                       absl::ToInt64Microseconds(hello_response.heartbeat_timeout));
                 },
                 [&](const Answer& answer) { PutAnswer(answer, wire, messages); },
                 [&](const Closing&) { wire.mutable_closing(); }},
      message);
  messages.front() = wire.SerializeAsString();
  return messages;
}

template <typename Whole>
struct Reader<Whole>::Unfinished {
  CallScreen screen;
  WireOf<Whole> wire;  // Empty until the first message is whole.
  int values_read = 0;
  std::size_t batch_bytes = 0;

  bool awaits_value() const { return values_read < wire.following_size(); }
};

template <typename Whole>
Reader<Whole>::Reader() = default;
template <typename Whole>
Reader<Whole>::Reader(Reader&&) noexcept = default;
template <typename Whole>
Reader<Whole>& Reader<Whole>::operator=(Reader&&) noexcept = default;
template <typename Whole>
Reader<Whole>::~Reader() = default;

template <typename Whole>
absl::Status Reader<Whole>::Screen(absl::string_view start, std::size_t size) {
  if (unfinished_ && unfinished_->awaits_value()) {
    return CheckValueOfCall(size, unfinished_->batch_bytes);
  }
  if (!std::is_same_v<Whole, Call> || size <= kLargestUnscreened) return absl::OkStatus();
  if (!unfinished_) unfinished_ = std::make_unique<Unfinished>();
  return unfinished_->screen.Check(start);
}

template <typename Whole>
absl::StatusOr<std::optional<Whole>> Reader<Whole>::Add(std::string message) {
  MUSTER_RETURN_IF_ERROR(Screen(message, message.size()));
  if (unfinished_ && unfinished_->awaits_value()) {
    WireOf<Whole>& wire = unfinished_->wire;
    const std::uint32_t place = wire.following(unfinished_->values_read++);
    if (std::cmp_greater_equal(place, wire.values_size())) return Malformed();
    unfinished_->batch_bytes += message.size();
    *wire.mutable_values(static_cast<int>(place)) = std::move(message);
    if (unfinished_->awaits_value()) return std::nullopt;
    return Decode(std::exchange(unfinished_, nullptr)->wire);
  }
  unfinished_.reset();
  WireOf<Whole> wire;
  if (!wire.ParseFromString(message)) return Malformed();
  if (wire.following().empty()) return Decode(wire);
  unfinished_ = std::make_unique<Unfinished>();
  for (const std::string& key : wire.keys()) unfinished_->batch_bytes += key.size();
  for (const std::string& value : wire.values()) unfinished_->batch_bytes += value.size();
  unfinished_->wire.Swap(&wire);
  return std::nullopt;
}

template class Reader<Call>;
template class Reader<ServiceMessage>;

}  // namespace muster::session
