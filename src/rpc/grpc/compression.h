#pragma once

#include <cstddef>
#include <string>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

namespace grpc {
class ByteBuffer;
class ServerBuilder;
}  // namespace grpc

// gRPC unpacks all of a message before it looks at its size, and a megabyte of gzip can hold a
// gigabyte. So Muster's servers unpack messages themselves.
namespace muster {

// The server's methods then get each message as it was sent: plain, in gzip or in deflate.
void LeaveMessagesPacked(grpc::ServerBuilder& builder);

// May refuse a message of over a mebibyte by its start, before the rest is copied.
using Screen = absl::Status (*)(absl::string_view start);

// The plain bytes of such a message. Leaves `buffer` empty.
// ResourceExhausted: they are more than `most`. InvalidArgument: the packing is damaged.
absl::StatusOr<std::string> TakeMessage(grpc::ByteBuffer& buffer, std::size_t most,
                                        Screen screen = nullptr);

}  // namespace muster
