#pragma once

#include <chrono>
#include <cstdint>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <absl/status/status.h>
#include <google/protobuf/unknown_field_set.h>
#include <grpcpp/client_context.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/impl/codegen/client_unary_call.h>
#include <grpcpp/impl/rpc_method.h>
#include <grpcpp/support/byte_buffer.h>

#include "support/wait.h"

// Makes calls from field numbers, so that the tests do not rest on the schema that they check.
namespace muster::test {

using google::protobuf::UnknownField;
using google::protobuf::UnknownFieldSet;

inline std::string Serialized(const UnknownFieldSet& fields) {
  std::string bytes;
  fields.SerializeToString(&bytes);
  return bytes;
}

// As in proto3, a zero is left out.
inline std::string IntField(int number, std::int64_t value) {
  UnknownFieldSet fields;
  if (value != 0) fields.AddVarint(number, static_cast<std::uint64_t>(value));
  return Serialized(fields);
}

inline std::string FixedField(int number, std::uint64_t value) {
  UnknownFieldSet fields;
  fields.AddFixed64(number, value);
  return Serialized(fields);
}

inline std::string BytesField(int number, const std::string& value) {
  UnknownFieldSet fields;
  fields.AddLengthDelimited(number, value);
  return Serialized(fields);
}

// A message that was received.
struct RawMessage {
  std::string bytes;

  std::uint64_t number(int field) const {
    UnknownFieldSet fields;
    fields.ParseFromString(bytes);
    for (int i = 0; i < fields.field_count(); ++i) {
      const UnknownField& each = fields.field(i);
      if (each.number() != field) continue;
      return each.type() == UnknownField::TYPE_FIXED64 ? each.fixed64() : each.varint();
    }
    return 0;
  }

  std::vector<RawMessage> all(int field) const {
    UnknownFieldSet fields;
    fields.ParseFromString(bytes);
    std::vector<RawMessage> found;
    for (int i = 0; i < fields.field_count(); ++i) {
      if (fields.field(i).number() == field)
        found.push_back({std::string(fields.field(i).length_delimited())});
    }
    return found;
  }

  RawMessage part(int field) const {
    const std::vector<RawMessage> found = all(field);
    return found.empty() ? RawMessage{} : found.front();
  }
};

struct RawResult {
  absl::Status status;
  RawMessage response;
  RawMessage details;

  std::optional<RawMessage> payload(const std::string& type) const {
    for (const RawMessage& entry : details.all(1)) {
      if (entry.part(1).bytes == "type.googleapis.com/tensorflow." + type) return entry.part(2);
    }
    return std::nullopt;
  }
};

// A unary call in flight. Destroying it cancels it.
class RawCall {
 public:
  RawCall(const std::shared_ptr<grpc::Channel>& channel, const std::string& path,
          const std::string& request) {
    context_.set_deadline(std::chrono::system_clock::now() + absl::ToChronoSeconds(kWaitTimeout));
    result_ = std::async(std::launch::async,
                         [=, this] { return Perform(*channel, path, grpc::Slice(request)); });
  }
  RawCall(const RawCall&) = delete;
  RawCall& operator=(const RawCall&) = delete;
  ~RawCall() { Cancel(); }

  RawResult Wait() const { return result_.get(); }

  void Cancel() {
    context_.TryCancel();
    result_.wait();
  }

 private:
  RawResult Perform(grpc::Channel& channel, const std::string& path, const grpc::Slice& request) {
    using grpc::internal::RpcMethod;
    grpc::ByteBuffer response;
    const grpc::Status status =
        grpc::internal::BlockingUnaryCall(&channel, RpcMethod(path.c_str(), RpcMethod::NORMAL_RPC),
                                          &context_, grpc::ByteBuffer(&request, 1), &response);
    grpc::Slice whole;
    if (status.ok()) response.DumpToSingleSlice(&whole);
    return {{static_cast<absl::StatusCode>(status.error_code()), status.error_message()},
            {{whole.begin(), whole.end()}},
            {status.error_details()}};
  }

  grpc::ClientContext context_;
  std::shared_future<RawResult> result_;
};

// With JAX's settings: gzip, and room for large values.
inline std::shared_ptr<grpc::Channel> ChannelTo(const std::string& address) {
  grpc::ChannelArguments arguments;
  arguments.SetCompressionAlgorithm(GRPC_COMPRESS_GZIP);
  arguments.SetMaxReceiveMessageSize(-1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  return grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments);
}

}  // namespace muster::test
