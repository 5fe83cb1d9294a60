#include "net/handshake.h"

#include <sys/socket.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <vector>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>

#include "base/log.h"
#include "base/random.h"
#include "base/text.h"
#include "net/byte_order.h"
#include "net/socket.h"

namespace muster {
namespace {

constexpr absl::string_view kMagic = "MUSTER";
constexpr std::size_t kNonceBytes = 16;
constexpr std::size_t kReleaseBytes = 32;

constexpr std::size_t kHelloPurpose = 7;
constexpr std::size_t kHelloGeneration = 8;
constexpr std::size_t kHelloFrom = 16;
constexpr std::size_t kHelloTo = 20;
constexpr std::size_t kHelloNonce = 24;
constexpr std::size_t kHelloTerms = 40;
constexpr std::size_t kHelloRelease = kHelloTerms + kMaxTermsBytes;

constexpr std::size_t kAnswerRank = 1;
constexpr std::size_t kAnswerTerms = 5;
constexpr std::size_t kAnswerRelease = kAnswerTerms + kMaxTermsBytes;
constexpr std::size_t kAnswerProof = kAnswerRelease + kReleaseBytes;

// Keeps one end's proof from serving as the other's.
enum class Role : std::uint8_t { kDialer = 'D', kAcceptor = 'A' };

void StorePreamble(std::byte* to) {
  to[0] = std::byte{kProtocolVersion};
  std::memcpy(to + 1, kMagic.data(), kMagic.size());
}

void StoreText(std::byte* to, const std::string& text, std::size_t most) {
  text.copy(reinterpret_cast<char*>(to), most);
}

std::string LoadText(const std::byte* from, std::size_t most) {
  const auto* text = reinterpret_cast<const char*>(from);
  return {text, strnlen(text, most)};
}

void StoreRank(std::byte* to, int rank) { StoreLittleEndian(to, static_cast<std::uint32_t>(rank)); }
int LoadRank(const std::byte* from) {
  return static_cast<int>(LoadLittleEndian<std::uint32_t>(from));
}

ProofBytes Mac(absl::string_view token, Role role, const Transcript& transcript,
               std::span<const std::byte> rest = {}) {
  std::vector<std::byte> text(transcript.hello.begin(), transcript.hello.end());
  text.insert(text.end(), transcript.challenge.begin(), transcript.challenge.end());
  text.push_back(static_cast<std::byte>(role));
  text.insert(text.end(), rest.begin(), rest.end());
  ProofBytes mac = {};
  if (HMAC(EVP_sha256(), token.empty() ? "" : token.data(), static_cast<int>(token.size()),
           reinterpret_cast<const unsigned char*>(text.data()), text.size(),
           reinterpret_cast<unsigned char*>(mac.data()), nullptr) == nullptr) {
    // Going on would accept a proof of zeros.
    LogError("OpenSSL cannot compute HMAC-SHA256");
    std::abort();
  }
  return mac;
}

bool Matches(const ProofBytes& expected, const std::byte* given) {
  return CRYPTO_memcmp(expected.data(), given, expected.size()) == 0;
}

}  // namespace

HelloBytes EncodeHello(const Hello& hello) {
  HelloBytes bytes = {};
  StorePreamble(bytes.data());
  bytes[kHelloPurpose] = static_cast<std::byte>(hello.purpose);
  StoreLittleEndian(&bytes[kHelloGeneration], hello.generation);
  StoreRank(&bytes[kHelloFrom], hello.from);
  StoreRank(&bytes[kHelloTo], hello.to);
  FillRandom(std::span(bytes).subspan(kHelloNonce, kNonceBytes));
  StoreText(&bytes[kHelloTerms], hello.terms, kMaxTermsBytes);
  StoreText(&bytes[kHelloRelease], hello.release, kReleaseBytes);
  return bytes;
}

Hello DecodeHello(const HelloBytes& bytes) {
  return {.purpose = static_cast<Purpose>(bytes[kHelloPurpose]),
          .generation = LoadLittleEndian<std::uint64_t>(&bytes[kHelloGeneration]),
          .from = LoadRank(&bytes[kHelloFrom]),
          .to = LoadRank(&bytes[kHelloTo]),
          .terms = LoadText(&bytes[kHelloTerms], kMaxTermsBytes),
          .release = LoadText(&bytes[kHelloRelease], kReleaseBytes)};
}

ChallengeBytes NewChallenge() {
  ChallengeBytes bytes = {};
  StorePreamble(bytes.data());
  FillRandom(std::span(bytes).last(kNonceBytes));
  return bytes;
}

std::optional<int> VersionOf(std::span<const std::byte> message) {
  if (std::memcmp(&message[1], kMagic.data(), kMagic.size()) != 0) return std::nullopt;
  return static_cast<int>(message[0]);
}

ProofBytes Prove(absl::string_view token, const Transcript& transcript) {
  return Mac(token, Role::kDialer, transcript);
}

bool IsProof(const ProofBytes& proof, absl::string_view token, const Transcript& transcript) {
  return Matches(Prove(token, transcript), proof.data());
}

AnswerBytes EncodeAnswer(const Answer& answer, absl::string_view token,
                         const Transcript& transcript) {
  AnswerBytes bytes = {static_cast<std::byte>(answer.verdict)};
  if (answer.verdict == HandshakeVerdict::kWrongToken) return bytes;
  StoreRank(&bytes[kAnswerRank], answer.rank);
  StoreText(&bytes[kAnswerTerms], answer.terms, kMaxTermsBytes);
  StoreText(&bytes[kAnswerRelease], answer.release, kReleaseBytes);
  std::ranges::copy(Mac(token, Role::kAcceptor, transcript, std::span(bytes).first(kAnswerProof)),
                    &bytes[kAnswerProof]);
  return bytes;
}

Answer DecodeAnswer(const AnswerBytes& bytes, absl::string_view token,
                    const Transcript& transcript) {
  if (!Matches(Mac(token, Role::kAcceptor, transcript, std::span(bytes).first(kAnswerProof)),
               &bytes[kAnswerProof])) {
    return {.verdict = HandshakeVerdict::kWrongToken};
  }
  return {.verdict = static_cast<HandshakeVerdict>(bytes[0]),
          .rank = LoadRank(&bytes[kAnswerRank]),
          .terms = LoadText(&bytes[kAnswerTerms], kMaxTermsBytes),
          .release = LoadText(&bytes[kAnswerRelease], kReleaseBytes)};
}

absl::Status CheckTerms(const Rendezvous& rendezvous, int peer, absl::string_view release,
                        absl::string_view terms) {
  if (release != Release()) return Blame(CheckRelease(absl::StrCat("rank ", peer), release), peer);
  if (terms == rendezvous.terms) return absl::OkStatus();
  return Blame(absl::FailedPreconditionError(absl::StrFormat(
                   "rank %d expects %s, but rank %d expects %s; give every rank the same settings",
                   rendezvous.rank, rendezvous.terms, peer, Printable(terms))),
               peer);
}

bool ReceiveSome(int socket, std::span<std::byte> message, std::size_t& filled) {
  const ssize_t count = recv(socket, &message[filled], message.size() - filled, 0);
  if (count <= 0) return count < 0 && ShouldRetry(errno);
  filled += static_cast<std::size_t>(count);
  return true;
}

bool SendWhole(int socket, std::span<const std::byte> message) {
  return send(socket, message.data(), message.size(), MSG_NOSIGNAL) == std::ssize(message);
}

}  // namespace muster
