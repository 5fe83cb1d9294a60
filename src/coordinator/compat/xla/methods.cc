#include "coordinator/compat/xla/methods.h"

#include <algorithm>
#include <cstddef>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

#include <absl/strings/str_cat.h>
#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>

#include "base/status.h"
#include "base/text.h"
#include "protocol/store/key_value_store.h"
#include "protocol/store/options.h"
#include "xla/coordination.pb.h"

namespace muster::xla {
namespace {

using google::protobuf::internal::WireFormatLite;
using google::protobuf::io::CodedInputStream;
using store::RankInfo;
using store::RankState;
using store::Reply;
using wire::Current;
using wire::Legacy;
using Answer = absl::StatusOr<std::string>;

constexpr std::size_t kMaxErrorBytes = 1024;
constexpr const char* kJobName = "jax_worker";  // XLA's runtime uses no other.

absl::Status UnknownLayout() {
  return absl::FailedPreconditionError(
      "Muster does not know the layout of this client's messages, or the client has not connected "
      "yet. Use a release of jaxlib that Muster's docs/jax.md lists");
}

CodedInputStream StreamOf(absl::string_view bytes) {
  return CodedInputStream(reinterpret_cast<const std::uint8_t*>(bytes.data()),
                          static_cast<int>(bytes.size()));
}

struct Field {
  absl::string_view start;
  std::size_t length = 0;  // As announced.
};

// The first of that number that holds bytes or a message, in a message that may be cut short.
Field FieldOf(absl::string_view message, int number) {
  CodedInputStream input = StreamOf(message);
  while (const std::uint32_t tag = input.ReadTag()) {
    if (tag == WireFormatLite::MakeTag(number, WireFormatLite::WIRETYPE_LENGTH_DELIMITED)) {
      int length = 0;
      if (!input.ReadVarintSizeAsInt(&length)) break;
      return {message.substr(input.CurrentPosition(), length), static_cast<std::size_t>(length)};
    }
    if (!WireFormatLite::SkipField(&input, tag)) break;
  }
  return {};
}

// A field that a later release adds is passed over. One that we know by another type is not.
bool OnlyAddsFields(const std::string& unknown_fields, int last_known) {
  CodedInputStream input = StreamOf(unknown_fields);
  while (const std::uint32_t tag = input.ReadTag()) {
    if (WireFormatLite::GetTagFieldNumber(tag) <= last_known) return false;
    if (!WireFormatLite::SkipField(&input, tag)) return false;
  }
  return true;
}

int IdOf(int task) { return task; }
int IdOf(const Legacy::Task& task) { return task.id(); }

template <typename Tasks>
std::vector<int> IdsOf(const Tasks& tasks) {
  std::vector<int> ids;
  ids.reserve(static_cast<std::size_t>(tasks.size()));
  for (const auto& task : tasks) ids.push_back(IdOf(task));
  return ids;
}

Legacy::Task TaskOf(int id) {
  Legacy::Task task;
  task.set_job(kJobName);
  task.set_id(id);
  return task;
}

// Parses `message`, and starts a query with all that it says of its sender.
template <typename Message>
absl::StatusOr<Query> Read(absl::string_view body, int last_field, Message& message) {
  if (!message.ParseFromArray(body.data(), static_cast<int>(body.size())) ||
      !OnlyAddsFields(message.unknown_fields(), last_field)) {
    return UnknownLayout();
  }
  Query query;
  if constexpr (requires { message.sender(); }) {
    // Builds of XLA from between the two dialects use these paths, but send no incarnations.
    if (message.sender().service_incarnation() == 0) return UnknownLayout();
    query.service = message.sender().service_incarnation();
    query.caller.incarnation = Incarnation{message.sender().task_incarnation()};
  }
  if constexpr (requires { message.source().job(); }) {
    if (!message.has_source()) return UnknownLayout();
    query.wants_recovery = message.source().recoverable();
  }
  if constexpr (requires { message.source(); }) query.caller.rank = IdOf(message.source());
  if constexpr (requires { message.incarnation(); }) {
    if (message.incarnation() == 0) return UnknownLayout();
    query.caller.incarnation = Incarnation{message.incarnation()};
  }
  return query;
}

// For the requests that say nothing but who sends them.
template <typename Message, typename Request>
absl::StatusOr<Query> DecodeSignal(absl::string_view body) {
  Message message;
  MUSTER_ASSIGN_OR_RETURN(Query query, Read(body, Message::kSourceFieldNumber, message));
  query.request = Request{};
  return query;
}

absl::StatusOr<Query> DecodeReport(absl::string_view body) {
  Current::ReportError message;
  MUSTER_ASSIGN_OR_RETURN(Query query,
                          Read(body, Current::ReportError::kMessageFieldNumber, message));
  query.request = store::Heartbeat{
      .error = absl::StrCat(absl::StatusCodeToString(absl::StatusCode{message.code()}), ": ",
                            Printable(message.message().substr(0, kMaxErrorBytes)))};
  return query;
}

template <typename Message>
absl::Status ScreenInsert(absl::string_view start) {
  const absl::string_view entry = FieldOf(start, Message::kEntryFieldNumber).start;
  return store::CheckValueSize(FieldOf(entry, wire::Entry::kKeyFieldNumber).start,
                               FieldOf(entry, wire::Entry::kValueFieldNumber).length);
}

template <typename Message>
absl::StatusOr<Query> DecodeInsert(absl::string_view body) {
  Message message;
  MUSTER_ASSIGN_OR_RETURN(Query query, Read(body, Message::kOverwriteFieldNumber, message));
  if (!message.has_entry()) return UnknownLayout();
  wire::Entry& entry = *message.mutable_entry();
  store::Set set = {.overwrite = message.overwrite()};
  set.entries.push_back({std::move(*entry.mutable_key()),
                         std::make_shared<const std::string>(std::move(*entry.mutable_value()))});
  query.request = std::move(set);
  return query;
}

template <typename Message, bool kWait>
absl::StatusOr<Query> DecodeGet(absl::string_view body) {
  Message message;
  MUSTER_ASSIGN_OR_RETURN(Query query, Read(body, Message::kKeyFieldNumber, message));
  query.request = store::Get{.keys = {message.key()}, .wait = kWait};
  return query;
}

// For listing and deleting.
template <typename Message, typename Request>
absl::StatusOr<Query> DecodeKey(absl::string_view body) {
  Message message;
  MUSTER_ASSIGN_OR_RETURN(Query query, Read(body, Message::kKeyFieldNumber, message));
  query.request = Request{message.key(), /*has_root=*/false};
  return query;
}

template <typename Message>
absl::StatusOr<Query> DecodeIncrement(absl::string_view body) {
  Message message;
  MUSTER_ASSIGN_OR_RETURN(Query query, Read(body, Message::kAmountFieldNumber, message));
  query.request = store::Add{.key = message.key(), .amount = message.amount()};
  query.key = message.key();
  return query;
}

template <typename Message>
absl::StatusOr<Query> DecodeBarrier(absl::string_view body) {
  Message message;
  MUSTER_ASSIGN_OR_RETURN(Query query, Read(body, Message::kCounterFieldNumber, message));
  query.request = store::Barrier{.id = message.id(),
                                 .counter = message.counter(),
                                 .timeout = absl::Milliseconds(message.timeout_ms()),
                                 .ranks = IdsOf(message.tasks())};
  return query;
}

template <typename Message>
absl::StatusOr<Query> DecodeCancelBarrier(absl::string_view body) {
  constexpr int kLast = std::max<int>(Message::kCounterFieldNumber, Message::kSourceFieldNumber);
  Message message;
  MUSTER_ASSIGN_OR_RETURN(Query query, Read(body, kLast, message));
  query.request = store::CancelBarrier{.id = message.id(), .counter = message.counter()};
  return query;
}

template <typename Message>
absl::StatusOr<Query> DecodeAlive(absl::string_view body) {
  Message message;
  MUSTER_ASSIGN_OR_RETURN(Query query, Read(body, Message::kTasksFieldNumber, message));
  query.request = store::LiveRanks{IdsOf(message.tasks())};
  return query;
}

template <typename Message>
absl::StatusOr<Query> DecodeWatch(absl::string_view body) {
  Message message;
  MUSTER_ASSIGN_OR_RETURN(Query query, Read(body, Message::kVersionFieldNumber, message));
  query.request = store::Watch{message.version()};
  return query;
}

Answer EncodeEmpty(const Query& /*query*/, const Reply& /*reply*/, std::uint64_t /*service*/) {
  return std::string();
}

Answer EncodeIncarnation(const Query& /*query*/, const Reply& /*reply*/, std::uint64_t service) {
  wire::IncarnationResponse response;
  response.set_service_incarnation(service);
  return response.SerializeAsString();
}

std::string EntryResponse(const std::string& key, const std::string& value) {
  wire::EntryResponse response;
  response.mutable_entry()->set_key(key);
  response.mutable_entry()->set_value(value);
  return response.SerializeAsString();
}

Answer EncodeValue(const Query& /*query*/, const Reply& reply, std::uint64_t /*service*/) {
  const store::Entry& entry = reply.entries.front();
  if (!entry.value) return absl::NotFoundError(absl::StrCat("no key ", Quoted(entry.key)));
  return EntryResponse(entry.key, *entry.value);
}

Answer EncodeSum(const Query& query, const Reply& reply, std::uint64_t /*service*/) {
  return EntryResponse(query.key, absl::StrCat(reply.number));
}

Answer EncodeList(const Query& /*query*/, const Reply& reply, std::uint64_t /*service*/) {
  wire::ListResponse response;
  for (const store::Entry& entry : reply.entries) {
    wire::Entry& added = *response.add_entries();
    added.set_key(entry.key);
    added.set_value(*entry.value);
  }
  return response.SerializeAsString();
}

Answer EncodeCounter(const Query& /*query*/, const Reply& reply, std::uint64_t /*service*/) {
  wire::BarrierResponse response;
  response.set_counter(reply.number);
  return response.SerializeAsString();
}

template <typename Dialect>
Answer EncodeAlive(const Query& /*query*/, const Reply& reply, std::uint64_t /*service*/) {
  typename Dialect::AliveResponse response;
  for (const RankInfo& rank : *reply.ranks) {
    if constexpr (std::is_same_v<Dialect, Current>) {
      response.add_tasks(rank.rank);
    } else {
      *response.add_tasks() = TaskOf(rank.rank);
    }
    response.add_incarnations(Raw(rank.incarnation));
  }
  return response.SerializeAsString();
}

wire::TaskState StateOf(const RankInfo& rank) {
  if (rank.state == RankState::kFailed) return wire::TASK_STATE_ERROR;
  return rank.state == RankState::kConnected ? wire::TASK_STATE_CONNECTED
                                             : wire::TASK_STATE_DISCONNECTED;
}

template <typename Dialect>
Answer EncodeWatch(const Query& /*query*/, const Reply& reply, std::uint64_t /*service*/) {
  typename Dialect::WatchResponse response;
  response.set_version(reply.number);
  for (const RankInfo& rank : *reply.ranks) {
    auto& info = *response.add_tasks();
    info.set_state(StateOf(rank));
    info.set_incarnation(Raw(rank.incarnation));
    info.set_error_code(static_cast<int>(rank.error.code()));
    info.set_error_message(ErrorText(rank.error));
    if constexpr (std::is_same_v<Dialect, Current>) {
      info.set_task(rank.rank);
      if (!rank.error.ok()) info.mutable_error_origin()->set_source(rank.rank);
    } else {
      *info.mutable_task() = TaskOf(rank.rank);
      if (!rank.error.ok()) *info.mutable_error_origin()->mutable_source() = info.task();
    }
  }
  return response.SerializeAsString();
}

template <typename D>
void AddDialect(absl::string_view service, absl::string_view watch, std::vector<Method>& methods) {
  namespace calls = store;
  using enum Role;
  const auto add = [&](absl::string_view name, Role role, auto* decode, auto* encode) {
    methods.push_back({absl::StrCat("/", service, "/", name), role, decode, encode});
  };
  using FromTask = typename D::FromTask;
  using Key = typename D::Key;
  add("RegisterTask", kRegister, &DecodeSignal<typename D::Register, calls::Register>,
      &EncodeIncarnation);
  add("Heartbeat", kPlain, &DecodeSignal<typename D::Heartbeat, calls::Heartbeat>,
      &EncodeIncarnation);
  add("PollForError", kPoll, &DecodeSignal<FromTask, calls::PollForError>, &EncodeEmpty);
  add("ShutdownTask", kPlain, &DecodeSignal<FromTask, calls::Shutdown>, &EncodeEmpty);
  add("InsertKeyValue", kPlain, &DecodeInsert<typename D::Insert>, &EncodeEmpty);
  methods.back().max_request_bytes = calls::kMaxBatchBytes;
  methods.back().screen = &ScreenInsert<typename D::Insert>;
  add("GetKeyValue", kPlain, &DecodeGet<Key, true>, &EncodeValue);
  add("TryGetKeyValue", kPlain, &DecodeGet<Key, false>, &EncodeValue);
  add("IncrementKeyValue", kPlain, &DecodeIncrement<typename D::Increment>, &EncodeSum);
  add("GetKeyValueDir", kPlain, &DecodeKey<Key, calls::List>, &EncodeList);
  add("DeleteKeyValue", kPlain, &DecodeKey<Key, calls::Delete>, &EncodeEmpty);
  add("Barrier", kBarrier, &DecodeBarrier<typename D::Barrier>, &EncodeCounter);
  add("CancelBarrier", kPlain, &DecodeCancelBarrier<typename D::CancelBarrier>, &EncodeEmpty);
  add("GetAliveTasks", kPlain, &DecodeAlive<typename D::Alive>, &EncodeAlive<D>);
  add(watch, kPlain, &DecodeWatch<typename D::Watch>, &EncodeWatch<D>);
  if constexpr (std::is_same_v<D, Current>) {
    add("ReportErrorToService", kPlain, &DecodeReport, &EncodeEmpty);
  }
}

}  // namespace

std::span<const Method> Methods() {
  // Never freed: gRPC keeps pointers to the paths, and a server may outlive static objects.
  static const std::vector<Method>* const all = [] {
    auto* methods = new std::vector<Method>;
    AddDialect<Current>("xla.coordination.CoordinationService", "WatchTasks", *methods);
    AddDialect<Legacy>("tensorflow.CoordinationService", "WatchJobState", *methods);
    return methods;
  }();
  return *all;
}

std::string ErrorDetails(const ErrorFacts& facts) {
  wire::ErrorDetails details;
  const auto add = [&](absl::string_view type, std::string value) {
    wire::ErrorDetails::Payload& payload = *details.add_payloads();
    payload.set_type_url(absl::StrCat("type.googleapis.com/tensorflow.", type));
    payload.set_value(std::move(value));
  };
  add("CoordinationServiceError", "");
  if (facts.barrier_counter) {
    wire::BarrierError error;  // Without the id, which clients do not read, and may be long.
    error.set_counter(*facts.barrier_counter);
    add("BarrierError", error.SerializeAsString());
  }
  if (facts.other_service) {
    wire::ServiceMismatchError error;
    error.set_service_incarnation(*facts.other_service);
    add("ServiceMismatchError", error.SerializeAsString());
  }
  return details.SerializeAsString();
}

std::string ErrorText(const absl::Status& status) {
  const absl::string_view text = status.message();
  return absl::StrCat(Printable(text.substr(0, kMaxErrorBytes)),
                      text.size() > kMaxErrorBytes ? "..." : "");
}

}  // namespace muster::xla
