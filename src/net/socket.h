#pragma once

#include <sys/socket.h>

#include <optional>
#include <string>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "base/posix.h"
#include "net/address.h"

namespace muster {

// Every socket made here is closed on exec, and those of TCP are non-blocking.

// The port is never shared with another process. "::" takes IPv4 connections too.
absl::StatusOr<UniqueFd> ListenTcp(const HostPort& address);

// On every interface, with IPv4 alone where there is no IPv6.
absl::StatusOr<UniqueFd> ListenEverywhere(std::uint16_t port);

// Whether that is why listening failed. Several errors of bind(2) share each status code.
bool IsPortTaken(const absl::Status& error);

// Sets an option of setsockopt(2) that is a number, and returns whether that worked.
bool SetOption(int fd, int level, int name, int value);

absl::StatusOr<SocketAddress> LocalAddress(int fd);
absl::StatusOr<SocketAddress> PeerAddress(int fd);

// The address of this host that a connection to `remote` would come from. Sends nothing.
absl::StatusOr<SocketAddress> SourceAddressToward(const SocketAddress& remote);

// Begins to connect. The socket turns writable when that ends, and ConnectError() then tells how.
// An error's message is the system's text alone.
absl::StatusOr<UniqueFd> StartConnect(const SocketAddress& remote);
absl::Status ConnectError(int fd);

// The next waiting connection, or an invalid descriptor if there is none.
absl::StatusOr<UniqueFd> AcceptTcp(int listener);

// Unix sockets with abstract names, which leave no file behind. `type` is that of socket(2). After
// a failure the descriptor is invalid, and errno says why.
UniqueFd ListenUnix(const std::string& name, int type);
UniqueFd ConnectUnix(const std::string& name, int type);

// Of the other end. Any user can reach an abstract name, or take it.
std::optional<ucred> PeerCredentials(int fd);

// Whether a failed call on a non-blocking socket only has to be made again later.
inline bool ShouldRetry(int error) { return error == EAGAIN || error == EINTR; }

// Sets a connected TCP socket up for much data. What the kernel refuses stays as it is.
void TuneForBulk(int socket);

// Has the kernel close a connection whose other host has gone, about two minutes after `silence`
// has passed with nothing received. Not if that is over nine hours, which is the most that it
// takes.
void CloseIfUnreachable(int socket, absl::Duration silence);

}  // namespace muster
