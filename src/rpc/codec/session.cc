#include "rpc/codec/session.h"

#include <algorithm>
#include <array>
#include <memory>
#include <utility>

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>

#include "base/limits.h"
#include "base/status.h"
#include "base/variants.h"
#include "muster/v1/coordination.pb.h"
#include "rpc/codec/tables.h"

namespace muster::session {
namespace {

using google::protobuf::internal::WireFormatLite;
using google::protobuf::io::CodedOutputStream;
using tables::FromMicros;

// A field may be appended to an encoded message, which spares a large value every copy.
void AppendField(absl::Cord& message, int field, const absl::Cord& value) {
  std::array<std::uint8_t, 16> header = {};
  std::uint8_t* end = WireFormatLite::WriteTagToArray(
      field, WireFormatLite::WIRETYPE_LENGTH_DELIMITED, header.data());
  end = CodedOutputStream::WriteVarint64ToArray(value.size(), end);
  message.Append(absl::string_view(reinterpret_cast<const char*>(header.data()),
                                   static_cast<std::size_t>(end - header.data())));
  message.Append(value);
}

template <typename Wire>
absl::Cord WithValues(Wire& wire, const std::vector<store::Value>& values) {
  constexpr std::size_t kLargestCopy = 4096;
  const auto is_large = [](const store::Value& value) {
    return value && value->size() > kLargestCopy;
  };
  const auto first_large = std::ranges::find_if(values, is_large);
  for (auto value = values.begin(); value != first_large; ++value) {
    wire.add_values(*value ? **value : std::string());
  }
  absl::Cord message(wire.SerializeAsString());
  for (auto value = first_large; value != values.end(); ++value) {
    AppendField(message, Wire::kValuesFieldNumber,
                *value ? absl::MakeCordFromExternal(**value, [owner = *value] {}) : absl::Cord());
  }
  return message;
}

store::Value TakeValue(std::string* bytes) {
  return std::make_shared<const std::string>(std::move(*bytes));
}

// Fills in a request, but for its values, which it collects.
struct RequestWriter {
  v1::SessionCall& wire;
  std::vector<store::Value>& values;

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
      values.push_back(entry.value);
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
    values.push_back(call.desired);
    if (call.expected) values.push_back(call.expected);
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

absl::Cord EncodePart(const absl::Cord& data, bool last) {
  v1::SessionCall::Part flag;
  flag.set_last(last);
  absl::Cord part(flag.SerializeAsString());
  AppendField(part, v1::SessionCall::Part::kDataFieldNumber, data);
  absl::Cord message;
  AppendField(message, v1::SessionCall::kPartFieldNumber, part);
  return message;
}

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

void PutAnswer(const Answer& answer, v1::SessionAnswer& wire, std::vector<store::Value>& values) {
  const store::Reply& reply = answer.reply;
  wire.set_id(answer.id);
  if (!reply.status.ok()) tables::Put(reply.status, *wire.mutable_error());
  wire.set_number(reply.number);
  for (const store::Entry& entry : reply.entries) {
    if (!entry.value) wire.add_missing(static_cast<std::uint32_t>(values.size()));
    wire.add_keys(entry.key);
    values.push_back(entry.value);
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

}  // namespace

std::vector<absl::Cord> Encode(const Call& call) {
  v1::SessionCall wire;
  std::vector<store::Value> values;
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
                        [&](const Part& part) {
                          wire.mutable_part()->set_data(part.data);
                          wire.mutable_part()->set_last(part.last);
                        },
                        [&](const Abandon&) { wire.mutable_abandon(); },
                        [&](const Leave&) { wire.mutable_leave(); },
                        [&](const store::Request& request) {
                          std::visit(RequestWriter{wire, values}, request);
                        }},
             call.body);
  const absl::Cord whole = WithValues(wire, values);
  if (whole.size() <= kPartBytes || wire.has_part()) return {whole};
  std::vector<absl::Cord> parts;
  for (std::size_t offset = 0; offset < whole.size(); offset += kPartBytes) {
    parts.push_back(
        EncodePart(whole.Subcord(offset, kPartBytes), offset + kPartBytes >= whole.size()));
  }
  return parts;
}

absl::Cord Encode(const ServiceMessage& message) {
  v1::SessionAnswer wire;
  std::vector<store::Value> values;
  std::visit(
      Overloaded{[&](const HelloResponse& hello_response) {
                   wire.mutable_hello_response()->set_incarnation(hello_response.incarnation);
                   wire.mutable_hello_response()->set_identity(hello_response.identity);
                   wire.mutable_hello_response()->set_heartbeat_timeout_micros(
                       absl::ToInt64Microseconds(hello_response.heartbeat_timeout));
                 },
                 [&](const Answer& answer) { PutAnswer(answer, wire, values); },
                 [&](const Bulk&) { wire.mutable_bulk(); },
                 [&](const Closing&) { wire.mutable_closing(); }},
      message);
  return WithValues(wire, values);
}

absl::StatusOr<Call> DecodeCall(const std::string& bytes) {
  v1::SessionCall wire;
  if (!wire.ParseFromString(bytes)) return Malformed();
  Call call = {
      .id = wire.id(), .answers_read = wire.answers_read(), .oldest_write = wire.oldest_write()};
  if (wire.has_hello()) {
    const v1::SessionCall::Hello& hello = wire.hello();
    call.body = Hello{{hello.rank(), Incarnation{hello.incarnation()}},
                      hello.attempt(),
                      hello.resume(),
                      hello.rejoin()};
  } else if (wire.has_part()) {
    call.body = Part{std::move(*wire.mutable_part()->mutable_data()), wire.part().last()};
  } else if (wire.has_abandon()) {
    call.body = Abandon{};
  } else if (wire.has_leave()) {
    call.body = Leave{};
  } else {
    MUSTER_ASSIGN_OR_RETURN(call.body, RequestFrom(wire));
  }
  return call;
}

absl::StatusOr<ServiceMessage> DecodeServiceMessage(const std::string& bytes) {
  v1::SessionAnswer wire;
  if (!wire.ParseFromString(bytes)) return Malformed();
  if (wire.has_id()) return AnswerFrom(wire);
  if (wire.has_bulk()) return Bulk{};
  if (wire.has_closing()) return Closing{};
  if (!wire.has_hello_response()) return Malformed();
  return HelloResponse{wire.hello_response().incarnation(),
                       FromMicros(wire.hello_response().heartbeat_timeout_micros()),
                       wire.hello_response().identity()};
}

}  // namespace muster::session
