#pragma once

#include <sys/types.h>

#include <cstddef>
#include <optional>
#include <span>

#include "base/posix.h"

// Bytes on a unix socket with one descriptor beside them. Results and errno are as for send(2) and
// recv(2).
namespace muster {

ssize_t SendWithFile(int socket, std::span<const std::byte> bytes, const UniqueFd& file);

// Sets `file` if one was sent. It is not valid if this process had no room for it.
ssize_t ReceiveWithFile(int socket, std::span<std::byte> bytes, std::optional<UniqueFd>& file);

}  // namespace muster
