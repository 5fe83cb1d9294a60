#pragma once

#include <cstdint>
#include <random>
#include <source_location>
#include <span>
#include <string>
#include <vector>

#include <absl/status/status.h>
#include <absl/strings/string_view.h>

#include "base/posix.h"

namespace muster::fuzz {

// An input is a series of these. The target says what `kind` and `option` mean. The first piece
// picks the parser and its settings.
struct Piece {
  std::uint8_t kind = 0;
  std::uint8_t option = 0;
  std::string body;
};
using Input = std::vector<Piece>;

// Any bytes are an input of at least one piece. A mark stands between pieces, and not a length, so
// that a mutation may insert bytes.
Input Split(absl::string_view bytes);
std::string Join(const Input& input);

struct Target {
  const char* name;
  std::vector<Input> (*seeds)();
  // Returns whether the parser accepted it, as it must each seed. A finding ends the process.
  bool (*run)(const Input& input);
};

Target CheckpointTarget();
Target FramesTarget();
Target HandshakeTarget();
Target HttpTarget();
Target IdxTarget();
Target LauncherTarget();
Target LinksTarget();
Target PackingTarget();
Target SecretsTarget();
Target StorageTarget();
Target TransferTarget();
Target WireTarget();
std::span<const Target> Targets();

void SilenceLogs();

// One change that knows of pieces, of protobuf's fields, and of the numbers that are on an edge.
void Mutate(Input& input, std::mt19937& random);

// For a property that must hold of every input.
void Require(bool holds, absl::string_view what,
             const std::source_location& where = std::source_location::current());
void RequireOk(const absl::Status& status,
               const std::source_location& where = std::source_location::current());
// An error may show what a peer sent, but never as anything that a terminal would obey.
void RequirePrintable(const absl::Status& status,
                      const std::source_location& where = std::source_location::current());
bool IsJson(const std::string& text);

// Non-blocking, with room for any input.
struct SocketPair {
  SocketPair();
  UniqueFd near;
  UniqueFd far;
};
void Send(int socket, absl::string_view bytes);     // As much as the socket takes.
std::string Receive(int socket, std::size_t most);  // Waits for so much, or for the end.
std::string Drain(int socket);                      // What has come so far.
// Closing it then leaves no port in TIME_WAIT, which would soon take them all.
void CloseAbruptly(int socket);

inline absl::string_view Text(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}
inline std::span<const std::byte> BytesOf(absl::string_view text) {
  return {reinterpret_cast<const std::byte*>(text.data()), text.size()};
}
std::string LittleEndian(std::uint64_t value, std::size_t bytes = 8);

}  // namespace muster::fuzz
