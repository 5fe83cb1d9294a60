#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>
#include <openssl/types.h>

#include "net/owned.h"

// What the two ends of a TLS connection need, read from files and checked. All of it is PEM.
// InvalidArgument: the message names the setting and the file.
namespace muster {

struct TlsIdentity {
  std::string chain;  // Empty for none.
  std::string key;
};

struct ClientTls {
  std::string authority;  // Empty means the system's.
  TlsIdentity identity;
  std::string server_name;  // What the server's certificate must name, if not the host dialled.
  bool by_token = false;    // The authority is that of net/certificates.h.
};

struct ServerTls {
  TlsIdentity identity;
  std::string client_authority;  // If not empty, a client must show a certificate that it signed.
};

struct TlsFile {
  const char* setting = "";  // The flag or variable that gave the path.
  std::string path;          // Empty for none.

  static TlsFile OfVariable(const char* name);
};

struct TlsFiles {
  TlsFile certificate;
  TlsFile key;
  TlsFile authority;  // That of the other end.

  // MUSTER_TLS_CERT, MUSTER_TLS_KEY and MUSTER_TLS_CLIENT_CA.
  static TlsFiles OfThisServer();
};

absl::StatusOr<ClientTls> ReadClientTls(const TlsFiles& files);
absl::StatusOr<std::optional<ServerTls>> ReadServerTls(const TlsFiles& files);  // Empty for no TLS.

// How this process speaks to coordinators: with TLS if MUSTER_TLS_CA is set.
absl::StatusOr<std::optional<ClientTls>> ClientTlsOfProcess();

// `chain` is what a client has shown, its own certificate first. PermissionDenied says what is
// wrong with it, and what to set.
absl::Status CheckClientCertificate(const ServerTls& tls, const std::string& chain);

// Makes the server's end of connections. It asks for a client's certificate if `tls` needs one, but
// leaves the check to its caller, who can tell the client what is wrong. Thread-safe.
class TlsServer {
 public:
  explicit TlsServer(const ServerTls& tls);

  Owned<SSL> Accept() const;
  static std::string ChainShownTo(const SSL* ssl);

 private:
  Owned<SSL_CTX> context_;
};

// Makes the client's end of connections, whose handshake fails unless the server's certificate is
// for `server_name` and is signed by `authority`. Thread-safe.
class TlsClient {
 public:
  enum class Verdict : std::uint8_t { kNone, kUntrusted, kOtherName };

  explicit TlsClient(const ClientTls& tls);

  Owned<SSL> Connect(absl::string_view protocol) const;  // Which it offers by ALPN.
  static Verdict VerdictOf(const SSL* ssl);              // What was wrong with the certificate.

 private:
  Owned<SSL_CTX> context_;
  std::string server_name_;
};

// The size of the TLS record that starts with these kTlsHeaderBytes, if they start a handshake.
inline constexpr std::size_t kTlsHeaderBytes = 5;
std::optional<std::size_t> HandshakeRecordBytes(absl::string_view header);

// The protocols that the ClientHello in `record` offers. Empty if it offers none, or is malformed.
std::vector<std::string> OfferedProtocols(absl::string_view record);

}  // namespace muster
