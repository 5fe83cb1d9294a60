#include "collective/transport/file_passing.h"

#include <sys/socket.h>

#include <array>
#include <cstring>

namespace muster {
namespace {

// Without padding, so that the kernel has no room to install a second descriptor.
constexpr std::size_t kRightsBytes = CMSG_LEN(sizeof(int));

struct Message {
  Message(const void* bytes, std::size_t size)
      : part{const_cast<void*>(bytes), size} {}  // NOLINT(*-const-cast): iovec serves both ways.
  Message(const Message&) = delete;
  Message& operator=(const Message&) = delete;
  ~Message() = default;

  alignas(cmsghdr) std::array<std::byte, CMSG_SPACE(sizeof(int))> rights = {};
  iovec part;
  msghdr header = {.msg_iov = &part,
                   .msg_iovlen = 1,
                   .msg_control = rights.data(),
                   .msg_controllen = kRightsBytes};
};

}  // namespace

ssize_t SendWithFile(int socket, std::span<const std::byte> bytes, const UniqueFd& file) {
  Message message(bytes.data(), bytes.size());
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  *rights = {.cmsg_len = kRightsBytes, .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
  const int fd = file.get();
  std::memcpy(CMSG_DATA(rights), &fd, sizeof fd);
  return sendmsg(socket, &message.header, MSG_NOSIGNAL);
}

ssize_t ReceiveWithFile(int socket, std::span<std::byte> bytes, std::optional<UniqueFd>& file) {
  Message message(bytes.data(), bytes.size());
  const ssize_t count = recvmsg(socket, &message.header, MSG_CMSG_CLOEXEC);
  if (count <= 0) return count;
  const cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS && rights->cmsg_len == kRightsBytes) {
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(rights), sizeof fd);
    file.emplace(fd);
  } else if ((message.header.msg_flags & MSG_CTRUNC) != 0) {
    file.emplace();
  }
  return count;
}

}  // namespace muster
