#include "peers.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <set>
#include <utility>

namespace muster::stand_in {
namespace {

constexpr int kPollMilliseconds = 5;  // How soon a call notices `Cancel`.

int NewSocket() { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0); }

// Calls `bind` or `connect` with a rank's address.
template <typename Call>
bool WithAddress(Call call, int socket, const std::string& id, int rank) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  (id + "/" + std::to_string(rank)).copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return call(socket, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0;
}

// Returns whether the socket is worth waiting for.
bool Advance(int socket, Transfer& transfer) {
  const ssize_t moved = transfer.sends ? send(socket, transfer.data, transfer.bytes, MSG_NOSIGNAL)
                                       : recv(socket, transfer.data, transfer.bytes, 0);
  if (moved <= 0) return moved < 0 && errno == EAGAIN;
  transfer.data += moved;
  transfer.bytes -= static_cast<std::size_t>(moved);
  return true;
}

void CopyOwn(std::vector<Transfer>& transfers, int rank) {
  for (Transfer& out : transfers) {
    if (out.peer != rank || !out.sends) continue;
    const auto in = std::ranges::find_if(transfers, [&](const Transfer& each) {
      return each.peer == rank && !each.sends && each.bytes == out.bytes;
    });
    if (in == transfers.end()) continue;
    std::memmove(in->data, out.data, out.bytes);
    in->bytes = out.bytes = 0;
  }
}

}  // namespace

Peers::Peers(std::string id, int rank, int size)
    : id_(std::move(id)), rank_(rank), sockets_(static_cast<std::size_t>(size), -1) {}

bool Peers::Connect() {
  const int listener = NewSocket();
  bool ok = WithAddress(bind, listener, id_, rank_) && listen(listener, size()) == 0;
  for (int peer = 0; ok && peer < size(); ++peer) {
    if (peer != rank_) ok = peer < rank_ ? ConnectTo(peer) : Accept(listener);
  }
  close(listener);
  return ok;
}

bool Peers::ConnectTo(int peer) {
  sockets_[peer] = NewSocket();
  while (!WithAddress(connect, sockets_[peer], id_, peer)) {
    if (cancelled_) return false;
    poll(nullptr, 0, kPollMilliseconds);
  }
  int own = rank_;
  return Exchange({{peer, true, reinterpret_cast<std::byte*>(&own), sizeof own}});
}

bool Peers::Accept(int listener) {
  int& caller = sockets_[rank_];  // This rank's place is free until the caller has said who it is.
  while ((caller = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK)) < 0) {
    if (cancelled_) return false;
    pollfd wanted = {listener, POLLIN};
    poll(&wanted, 1, kPollMilliseconds);
  }
  int peer = 0;
  if (!Exchange({{rank_, false, reinterpret_cast<std::byte*>(&peer), sizeof peer}})) return false;
  std::swap(caller, sockets_.at(peer));
  return true;
}

bool Peers::Exchange(std::vector<Transfer> transfers) {
  CopyOwn(transfers, rank_);
  while (!cancelled_) {
    std::set<std::pair<int, bool>> busy;
    std::vector<pollfd> wanted;
    for (Transfer& each : transfers) {
      if (each.bytes == 0 || busy.contains({each.peer, each.sends})) continue;
      const bool is_open = Advance(sockets_.at(each.peer), each);
      if (each.bytes == 0) continue;
      busy.emplace(each.peer, each.sends);
      const auto events = static_cast<short>(each.sends ? POLLOUT : POLLIN);
      if (is_open) wanted.push_back({sockets_[each.peer], events});
    }
    if (busy.empty()) return true;
    poll(wanted.data(), wanted.size(), kPollMilliseconds);
  }
  return false;
}

bool Peers::Allgather(void* own, void* all, std::size_t bytes) {
  std::vector<Transfer> transfers;
  for (int peer = 0; peer < size(); ++peer) {
    transfers.push_back({peer, true, static_cast<std::byte*>(own), bytes});
    transfers.push_back({peer, false, static_cast<std::byte*>(all) + (peer * bytes), bytes});
  }
  return Exchange(std::move(transfers));
}

void Peers::Close() {
  for (int& each : sockets_) {
    if (each >= 0) close(std::exchange(each, -1));
  }
}

}  // namespace muster::stand_in
