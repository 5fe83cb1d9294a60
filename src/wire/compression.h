#pragma once

#include <cstddef>
#include <string>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

namespace grpc {
class ServerBuilder;
}

// gRPC unpacks all of a message before it looks at its size, and a megabyte of gzip can hold a
// gigabyte. So Muster's servers unpack messages themselves.
namespace muster {

// The server's methods then get each message as it was sent, which is plain or gzipped.
void LeaveMessagesPacked(grpc::ServerBuilder& builder);

// No protobuf message begins as gzip does.
bool IsGzipped(absl::string_view message);

// ResourceExhausted: it holds over `most` bytes. InvalidArgument: it is damaged.
absl::StatusOr<std::string> Gunzip(absl::string_view packed, std::size_t most);

absl::Status MessageTooLarge(std::size_t most);

}  // namespace muster
