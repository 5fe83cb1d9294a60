#include "net/handshake.h"

#include <cstring>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "base/text.h"
#include "net/byte_order.h"
#include "net/socket.h"

namespace muster {
namespace {

constexpr std::size_t kReleaseBytes = 32;

// The release comes first, so that any two can tell that they differ.
constexpr std::size_t kHelloPurpose = kReleaseBytes;
constexpr std::size_t kHelloGeneration = kHelloPurpose + 1;
constexpr std::size_t kHelloFrom = kHelloGeneration + 8;
constexpr std::size_t kHelloTo = kHelloFrom + 4;
constexpr std::size_t kHelloEncryption = kHelloTo + 4;
constexpr std::size_t kHelloLocalPort = kHelloEncryption + 1;
constexpr std::size_t kHelloTerms = kHelloLocalPort + 2;
static_assert(kHelloTerms + kMaxTermsBytes == sizeof(HelloBytes));

constexpr std::size_t kAnswerVerdict = kReleaseBytes;
constexpr std::size_t kAnswerRank = kAnswerVerdict + 1;
constexpr std::size_t kAnswerPlain = kAnswerRank + 4;
constexpr std::size_t kAnswerTerms = kAnswerPlain + 1;
static_assert(kAnswerTerms + kMaxTermsBytes == sizeof(AnswerBytes));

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

// Whether it leads straight to the dialler on this host. A forwarder, which may lead anywhere, has
// a port of its own.
bool IsWithinHost(const Caller& caller) {
  const absl::StatusOr<SocketAddress> peer = PeerAddress(caller.connection.fd());
  return LocalPortWithinHost(caller.connection) != 0 && peer.ok() &&
         peer->host_port().port == caller.hello.local_port;
}

}  // namespace

HelloBytes EncodeHello(const Hello& hello) {
  HelloBytes bytes = {};
  StoreText(bytes.data(), hello.release, kReleaseBytes);
  bytes[kHelloPurpose] = static_cast<std::byte>(hello.purpose);
  StoreLittleEndian(&bytes[kHelloGeneration], hello.generation);
  StoreRank(&bytes[kHelloFrom], hello.from);
  StoreRank(&bytes[kHelloTo], hello.to);
  bytes[kHelloEncryption] = static_cast<std::byte>(hello.encryption);
  StoreLittleEndian(&bytes[kHelloLocalPort], hello.local_port);
  StoreText(&bytes[kHelloTerms], hello.terms, kMaxTermsBytes);
  return bytes;
}

Hello DecodeHello(const HelloBytes& bytes) {
  return {.purpose = static_cast<Purpose>(bytes[kHelloPurpose]),
          .generation = LoadLittleEndian<std::uint64_t>(&bytes[kHelloGeneration]),
          .from = LoadRank(&bytes[kHelloFrom]),
          .to = LoadRank(&bytes[kHelloTo]),
          .encryption = static_cast<Encryption>(bytes[kHelloEncryption]),
          .local_port = LoadLittleEndian<std::uint16_t>(&bytes[kHelloLocalPort]),
          .terms = LoadText(&bytes[kHelloTerms], kMaxTermsBytes),
          .release = LoadText(bytes.data(), kReleaseBytes)};
}

AnswerBytes EncodeAnswer(const Answer& answer) {
  AnswerBytes bytes = {};
  StoreText(bytes.data(), answer.release, kReleaseBytes);
  bytes[kAnswerVerdict] = static_cast<std::byte>(answer.verdict);
  StoreRank(&bytes[kAnswerRank], answer.rank);
  bytes[kAnswerPlain] = static_cast<std::byte>(answer.plain);
  StoreText(&bytes[kAnswerTerms], answer.terms, kMaxTermsBytes);
  return bytes;
}

Answer DecodeAnswer(const AnswerBytes& bytes) {
  return {.verdict = static_cast<HandshakeVerdict>(bytes[kAnswerVerdict]),
          .rank = LoadRank(&bytes[kAnswerRank]),
          .plain = bytes[kAnswerPlain] == std::byte{1},
          .terms = LoadText(&bytes[kAnswerTerms], kMaxTermsBytes),
          .release = LoadText(bytes.data(), kReleaseBytes)};
}

bool Caller::Reply(Answer answer, Encryption own) {
  const bool waived = own == Encryption::kOff && hello.encryption == Encryption::kOff;
  const bool demanded = own == Encryption::kAlways || hello.encryption == Encryption::kAlways;
  answer.plain = waived || (!demanded && IsWithinHost(*this));
  const bool sent = connection.SendWhole(EncodeAnswer(answer));
  if (answer.plain) connection.StopTls();
  return sent;
}

std::uint16_t LocalPortWithinHost(const Connection& connection) {
  const absl::StatusOr<SocketAddress> local = LocalAddress(connection.fd());
  const absl::StatusOr<SocketAddress> peer = PeerAddress(connection.fd());
  if (!local.ok() || !peer.ok()) return 0;
  const bool within = peer->is_loopback() || peer->host_port().host == local->host_port().host;
  return within ? local->host_port().port : 0;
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

}  // namespace muster
