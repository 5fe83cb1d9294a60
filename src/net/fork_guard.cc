#include "net/fork_guard.h"

#include <dirent.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <pthread.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <utility>

#include <absl/strings/numbers.h>

namespace muster {
namespace {

// Zero for what is not a socket.
ino_t SocketInode(int fd) {
  struct stat status = {};
  return fstat(fd, &status) == 0 && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
}

// An address and port, with IPv4 in its IPv6-mapped form.
using Endpoint = std::pair<std::array<std::uint8_t, sizeof(in6_addr)>, in_port_t>;

Endpoint EndpointOf(const sockaddr* address) {
  Endpoint endpoint = {};
  if (address->sa_family == AF_INET6) {
    const auto* six = reinterpret_cast<const sockaddr_in6*>(address);
    std::memcpy(endpoint.first.data(), &six->sin6_addr, sizeof six->sin6_addr);
    endpoint.second = six->sin6_port;
  } else if (address->sa_family == AF_INET) {
    const auto* four = reinterpret_cast<const sockaddr_in*>(address);
    endpoint.first[10] = endpoint.first[11] = UINT8_MAX;
    std::memcpy(&endpoint.first[12], &four->sin_addr, sizeof four->sin_addr);
    endpoint.second = four->sin_port;
  }
  return endpoint;
}

template <typename Visit>
void ForEachDescriptor(const Visit& visit) {
  const UniqueFd folder(open("/proc/self/fd", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  alignas(dirent64) std::array<char, 4096> entries = {};
  // glibc 2.28 has no function for this call.
  const auto read = [&] {
    return syscall(SYS_getdents64, folder.get(), entries.data(), entries.size());
  };
  for (ssize_t size = 0; (size = read()) > 0;) {
    for (ssize_t offset = 0; offset < size;) {
      const auto* entry = reinterpret_cast<const dirent64*>(&entries[offset]);
      if (int fd = -1; absl::SimpleAtoi(entry->d_name, &fd)) visit(fd);
      offset += entry->d_reclen;
    }
  }
}

struct Registry {
  std::mutex mutex;
  // Nothing is ever removed, as gRPC closes some of them itself. The inode tells whether a number
  // still means the same socket.
  std::map<int, ino_t> sockets;
  std::set<Endpoint> peers;
  std::atomic<std::uint32_t> generation = 0;

  // It must not allocate or free: another thread may have held the allocator's lock at the fork.
  void ForgetInChild() {
    ++generation;
    const UniqueFd dead(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
    const auto replace = [&](int fd) {
      if (dup3(dead.get(), fd, O_CLOEXEC) < 0) close(fd);
    };
    for (const auto& [fd, inode] : sockets) {
      if (SocketInode(fd) == inode) replace(fd);
    }
    if (peers.empty()) return;
    ForEachDescriptor([&](int fd) {
      sockaddr_storage storage = {};
      auto* peer = reinterpret_cast<sockaddr*>(&storage);
      socklen_t size = sizeof storage;
      if (getpeername(fd, peer, &size) == 0 && peers.contains(EndpointOf(peer))) replace(fd);
    });
  }
};

Registry& TheRegistry() {
  static Registry* const registry = [] {
    pthread_atfork([] { TheRegistry().mutex.lock(); }, [] { TheRegistry().mutex.unlock(); },
                   [] {
                     TheRegistry().ForgetInChild();
                     TheRegistry().mutex.unlock();
                   });
    return new Registry;  // Never freed: a thread may fork while the process exits.
  }();
  return *registry;
}

}  // namespace

UniqueFd OpenUninherited(absl::FunctionRef<int()> open) {
  Registry& registry = TheRegistry();
  const std::lock_guard lock(registry.mutex);
  UniqueFd fd(open());
  if (fd.valid()) registry.sockets[fd.get()] = SocketInode(fd.get());
  return fd;
}

void MarkUninherited(int socket) {
  Registry& registry = TheRegistry();
  const std::lock_guard lock(registry.mutex);
  registry.sockets[socket] = SocketInode(socket);
}

void MarkUninheritedTo(const SocketAddress& peer) {
  Registry& registry = TheRegistry();
  const std::lock_guard lock(registry.mutex);
  registry.peers.insert(EndpointOf(peer.get()));
}

std::uint32_t ForkGeneration() { return TheRegistry().generation.load(std::memory_order_relaxed); }

}  // namespace muster
