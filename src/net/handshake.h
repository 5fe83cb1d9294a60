#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include <absl/status/status.h>
#include <absl/strings/string_view.h>

#include "base/release.h"
#include "net/rendezvous.h"

namespace muster {

// The four messages that open a connection. docs/collective-protocol.md has their layout.
//
//   dialler -> hello      who calls whom, and for what
//           <- challenge
//           -> proof      of the token, over both of the above
//           <- answer     a verdict, and the acceptor's own proof
//
// The dialler proves first, so that a stranger learns nothing to test guesses of the token against.

inline constexpr std::uint8_t kProtocolVersion = 2;
inline constexpr std::size_t kMaxTermsBytes = 64;
inline constexpr std::size_t kPreambleBytes = 7;  // The version and "MUSTER".

using HelloBytes = std::array<std::byte, 136>;
using ChallengeBytes = std::array<std::byte, 23>;
using ProofBytes = std::array<std::byte, 32>;
using AnswerBytes = std::array<std::byte, 133>;

struct Hello {
  Purpose purpose = Purpose::kCollective;
  std::uint64_t generation = 0;
  int from = 0;
  int to = 0;
  std::string terms;
  std::string release = Release();
};

enum class HandshakeVerdict : std::uint8_t {
  kAccepted = 0,
  kWrongToken = 1,
  kWrongRank = 2,   // The acceptor is not the rank that was dialled.
  kUnexpected = 3,  // It waits for no connection from this rank.
  kOtherTerms = 4,  // It runs another release, or has other terms.
};

struct Answer {
  HandshakeVerdict verdict = HandshakeVerdict::kAccepted;
  int rank = 0;
  std::string terms;
  std::string release = Release();
};

// What both proofs cover. Each end contributes a fresh nonce, so neither can be replayed.
struct Transcript {
  HelloBytes hello = {};
  ChallengeBytes challenge = {};
};

HelloBytes EncodeHello(const Hello& hello);
Hello DecodeHello(const HelloBytes& bytes);
ChallengeBytes NewChallenge();

// The version in a hello or challenge, from its first kPreambleBytes. Empty if it is neither.
std::optional<int> VersionOf(std::span<const std::byte> message);

ProofBytes Prove(absl::string_view token, const Transcript& transcript);
bool IsProof(const ProofBytes& proof, absl::string_view token, const Transcript& transcript);

AnswerBytes EncodeAnswer(const Answer& answer, absl::string_view token,
                         const Transcript& transcript);

// An answer that does not prove the token reads as kWrongToken.
Answer DecodeAnswer(const AnswerBytes& bytes, absl::string_view token,
                    const Transcript& transcript);

// FailedPrecondition: rank `peer` runs another release, or has other terms. The message has both.
absl::Status CheckTerms(const Rendezvous& rendezvous, int peer, absl::string_view release,
                        absl::string_view terms);

// Reads towards the end of `message` and never past it. False once the connection has ended.
bool ReceiveSome(int socket, std::span<std::byte> message, std::size_t& filled);

// A new connection always has room for these few bytes. False if it has ended.
bool SendWhole(int socket, std::span<const std::byte> message);

}  // namespace muster
