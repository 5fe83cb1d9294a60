#include "net/allow_list.h"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include <absl/strings/str_split.h>

#include "base/posix.h"
#include "base/status.h"
#include "net/socket.h"

namespace muster {
namespace {

void Describe(const SocketAddress& address, __be16& port, __be32* number) {
  if (address.get()->sa_family == AF_INET) {
    const auto* four = reinterpret_cast<const sockaddr_in*>(address.get());
    port = four->sin_port;
    std::memcpy(number, &four->sin_addr, sizeof four->sin_addr);
  } else {
    const auto* six = reinterpret_cast<const sockaddr_in6*>(address.get());
    port = six->sin6_port;
    std::memcpy(number, &six->sin6_addr, sizeof six->sin6_addr);
  }
}

// Asks the kernel for the socket at the other end, as ss(8) does.
bool PeerIsThisUser(int socket, const SocketAddress& peer) {
  const absl::StatusOr<SocketAddress> local = LocalAddress(socket);
  if (!local.ok()) return false;
  struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } request = {{.nlmsg_len = sizeof request,
                .nlmsg_type = SOCK_DIAG_BY_FAMILY,
                .nlmsg_flags = NLM_F_REQUEST},
               {.sdiag_family = static_cast<__u8>(peer.get()->sa_family),
                .sdiag_protocol = IPPROTO_TCP,
                .id = {.idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}}}};
  Describe(peer, request.body.id.idiag_sport, request.body.id.idiag_src);
  Describe(*local, request.body.id.idiag_dport, request.body.id.idiag_dst);
  struct {
    nlmsghdr header;
    inet_diag_msg body;
  } answer = {};
  const UniqueFd kernel(::socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG));
  // With no such socket, the kernel may give a listener on the same port. A closed one has no user.
  return send(kernel.get(), &request, sizeof request, 0) > 0 &&
         recv(kernel.get(), &answer, sizeof answer, MSG_DONTWAIT) == sizeof answer &&
         answer.header.nlmsg_type == SOCK_DIAG_BY_FAMILY &&
         answer.body.idiag_state == TCP_ESTABLISHED && answer.body.idiag_uid == geteuid();
}

template <typename Texts>
absl::StatusOr<std::vector<Cidr>> Parse(const Texts& texts, const char* setting) {
  std::vector<Cidr> ranges;
  for (const absl::string_view text : texts) {
    const absl::StatusOr<Cidr> range = Cidr::Parse(text);
    if (!range.ok()) return WithContext(range.status(), setting);
    ranges.push_back(*range);
  }
  return ranges;
}

}  // namespace

void AllowList::Note(int socket, const SocketAddress& peer) {
  if (!own_user_ || InRanges(ranges_, peer)) return;
  const bool own = PeerIsThisUser(socket, peer);
  const std::lock_guard lock(mutex_);
  if (own) {
    own_peers_.insert(peer.host_port().ToString());
  } else {
    own_peers_.erase(peer.host_port().ToString());
  }
}

bool AllowList::Admits(const SocketAddress& peer) const {
  if (InRanges(ranges_, peer)) return true;
  const std::lock_guard lock(mutex_);
  return own_peers_.contains(peer.host_port().ToString());
}

bool InRanges(const std::vector<Cidr>& ranges, const SocketAddress& address) {
  return std::ranges::any_of(ranges, [&](const Cidr& range) { return range.Contains(address); });
}

absl::StatusOr<std::vector<Cidr>> ParseRanges(const std::vector<std::string>& texts) {
  return Parse(texts, "allow");
}

absl::StatusOr<std::vector<Cidr>> TorchftRanges() {
  const std::string list = GetEnv("MUSTER_TORCHFT_ALLOW").value_or("");
  return Parse(absl::StrSplit(list, absl::ByAnyChar(", "), absl::SkipEmpty()),
               "MUSTER_TORCHFT_ALLOW");
}

}  // namespace muster
