#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

#include <absl/status/status.h>
#include <absl/strings/string_view.h>

#include "base/release.h"
#include "net/connection.h"
#include "net/encryption.h"
#include "net/rendezvous.h"

namespace muster {

// The two messages that open a link, inside TLS. docs/collective-protocol.md has their layout.
//
//   dialler -> hello      who calls whom, and for what
//           <- answer     a verdict, and whether both now go on without TLS

inline constexpr std::size_t kMaxTermsBytes = 64;

using HelloBytes = std::array<std::byte, 116>;
using AnswerBytes = std::array<std::byte, 102>;

struct Hello {
  Purpose purpose = Purpose::kCollective;
  std::uint64_t generation = 0;
  int from = 0;
  int to = 0;
  Encryption encryption = Encryption::kBetweenHosts;
  std::uint16_t local_port = 0;  // LocalPortWithinHost() of the dialler's end.
  std::string terms;
  std::string release = Release();
};

enum class HandshakeVerdict : std::uint8_t {
  kAccepted = 0,
  kWrongRank = 1,   // The acceptor is not the rank that was dialled.
  kUnexpected = 2,  // It waits for no connection from this rank.
  kOtherTerms = 3,  // It runs another release, or has other terms.
};

struct Answer {
  HandshakeVerdict verdict = HandshakeVerdict::kAccepted;
  int rank = 0;
  bool plain = false;
  std::string terms;
  std::string release = Release();
};

HelloBytes EncodeHello(const Hello& hello);
Hello DecodeHello(const HelloBytes& bytes);
AnswerBytes EncodeAnswer(const Answer& answer);
Answer DecodeAnswer(const AnswerBytes& bytes);

// A connection that has proved the token, and waits for its answer.
struct Caller {
  Connection connection;
  Hello hello;

  // Decides `answer.plain`, by this end's setting. False if the connection has ended.
  bool Reply(Answer answer, Encryption own);
};

// The port of this end, if the other has an address of this host. Otherwise zero.
std::uint16_t LocalPortWithinHost(const Connection& connection);

// FailedPrecondition: rank `peer` runs another release, or has other terms. The message has both.
absl::Status CheckTerms(const Rendezvous& rendezvous, int peer, absl::string_view release,
                        absl::string_view terms);

}  // namespace muster
