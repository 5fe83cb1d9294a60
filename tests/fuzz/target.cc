#include "fuzz/target.h"

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cstdio>
#include <cstdlib>

#include <absl/strings/str_format.h>
#include <absl/strings/str_split.h>
#include <google/protobuf/stubs/logging.h>

#include "base/text.h"
#include "muster/logging.h"

namespace muster::fuzz {
namespace {

constexpr absl::string_view kMark = "\xfe|\xfd";

}  // namespace

Input Split(absl::string_view bytes) {
  Input input;
  for (const absl::string_view piece : absl::StrSplit(bytes, kMark)) {
    std::string text(piece);
    if (text.size() < 2) text.resize(2);
    input.push_back(
        {static_cast<std::uint8_t>(text[0]), static_cast<std::uint8_t>(text[1]), text.substr(2)});
  }
  return input;
}

std::string Join(const Input& input) {
  std::string bytes;
  for (const Piece& piece : input) {
    if (!bytes.empty()) bytes.append(kMark.data(), kMark.size());
    bytes += {static_cast<char>(piece.kind), static_cast<char>(piece.option)};
    bytes += piece.body;
  }
  return bytes;
}

std::span<const Target> Targets() {
  static const std::array targets = {CheckpointTarget(), FramesTarget(),   HandshakeTarget(),
                                     HttpTarget(),       IdxTarget(),      LauncherTarget(),
                                     LinksTarget(),      PackingTarget(),  SecretsTarget(),
                                     StorageTarget(),    TransferTarget(), WireTarget()};
  return targets;
}

void SilenceLogs() {
  SetLogSink([](LogLevel /*level*/, std::string_view /*line*/) {});
  google::protobuf::SetLogHandler(nullptr);
}

void Require(bool holds, absl::string_view what, const std::source_location& where) {
  if (holds) return;
  absl::FPrintF(stderr, "%s:%d: FINDING: %s\n", where.file_name(), where.line(), Printable(what));
  std::abort();
}

void RequireOk(const absl::Status& status, const std::source_location& where) {
  Require(status.ok(), status.message(), where);
}

void RequirePrintable(const absl::Status& status, const std::source_location& where) {
  Require(Printable(status.message()) == status.message(), status.message(), where);
}

SocketPair::SocketPair() {
  std::array<int, 2> ends = {};
  Require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends.data()) == 0,
          "there is no descriptor left");
  near.Reset(ends[0]);
  far.Reset(ends[1]);
}

void Send(int socket, absl::string_view bytes) {
  send(socket, bytes.data(), bytes.size(), MSG_NOSIGNAL);
}

std::string Receive(int socket, std::size_t most) {
  std::string bytes;
  std::array<char, 4096> some;  // NOLINT(*-member-init)
  while (bytes.size() < most) {
    pollfd readable = {.fd = socket, .events = POLLIN};
    if (poll(&readable, 1, -1) <= 0) continue;
    const ssize_t count = recv(socket, some.data(), std::min(some.size(), most - bytes.size()), 0);
    if (count <= 0) break;
    bytes.append(some.data(), count);
  }
  return bytes;
}

std::string Drain(int socket) {
  std::string bytes;
  std::array<char, 4096> some;  // NOLINT(*-member-init)
  for (ssize_t count = 0; (count = recv(socket, some.data(), some.size(), 0)) > 0;) {
    bytes.append(some.data(), count);
  }
  return bytes;
}

void CloseAbruptly(int socket) {
  const linger abrupt = {.l_onoff = 1, .l_linger = 0};
  setsockopt(socket, SOL_SOCKET, SO_LINGER, &abrupt, sizeof abrupt);
}

std::string LittleEndian(std::uint64_t value, std::size_t bytes) {
  std::string text;
  for (std::size_t i = 0; i < bytes; ++i) text += static_cast<char>(value >> (8 * i));
  return text;
}

}  // namespace muster::fuzz
