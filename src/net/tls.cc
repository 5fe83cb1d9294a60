#include "net/tls.h"

#include <fcntl.h>

#include <algorithm>
#include <span>

#include <absl/strings/str_cat.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>

#include "base/posix.h"
#include "base/status.h"
#include "base/text.h"
#include "net/keys.h"

namespace muster {
namespace {

constexpr std::size_t kMaxFileBytes = std::size_t{4} << 20U;

Owned<BIO> Reading(const std::string& text) {
  return {BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free_all};
}

// Or OpenSSL would ask the terminal for one.
int NoPassword(char* /*buffer*/, int /*size*/, int /*writing*/, void* /*context*/) { return -1; }

std::vector<Owned<X509>> CertificatesIn(const std::string& pem) {
  const Owned<BIO> source = Reading(pem);
  std::vector<Owned<X509>> certificates;
  while (X509* const next = PEM_read_bio_X509(source.get(), nullptr, NoPassword, nullptr)) {
    certificates.emplace_back(next, X509_free);
  }
  ERR_clear_error();
  return certificates;
}

Owned<EVP_PKEY> KeyIn(const std::string& pem) {
  return {PEM_read_bio_PrivateKey(Reading(pem).get(), nullptr, NoPassword, nullptr), EVP_PKEY_free};
}

absl::Status Invalid(const TlsFile& file, absl::string_view problem) {
  return absl::InvalidArgumentError(absl::StrCat(file.setting, ": ", Quoted(file.path), problem));
}

absl::StatusOr<std::string> Read(const TlsFile& file) {
  const UniqueFd fd(open(file.path.c_str(), O_RDONLY | O_CLOEXEC));
  const absl::StatusOr<std::string> text = fd.valid()
                                               ? ReadAll(fd.get(), kMaxFileBytes, " cannot be read")
                                               : ErrnoError(" cannot be read");
  if (!text.ok()) return Invalid(file, text.status().message());
  return absl::StrCat(Trim(*text), "\n");
}

absl::StatusOr<std::string> ReadCertificates(const TlsFile& file) {
  if (file.path.empty()) return "";
  MUSTER_ASSIGN_OR_RETURN(std::string pem, Read(file));
  if (CertificatesIn(pem).empty()) return Invalid(file, " holds no certificate in PEM form");
  return pem;
}

absl::StatusOr<TlsIdentity> ReadIdentity(const TlsFiles& files) {
  if (files.certificate.path.empty() != files.key.path.empty()) {
    return absl::InvalidArgumentError(
        absl::StrCat(files.certificate.setting, " and ", files.key.setting, " need each other"));
  }
  TlsIdentity identity;
  if (files.key.path.empty()) return identity;
  MUSTER_ASSIGN_OR_RETURN(identity.chain, ReadCertificates(files.certificate));
  MUSTER_ASSIGN_OR_RETURN(identity.key, Read(files.key));
  const Owned<EVP_PKEY> key = KeyIn(identity.key);
  const bool fits =
      key && X509_check_private_key(CertificatesIn(identity.chain).front().get(), key.get()) == 1;
  ERR_clear_error();
  if (!key) return Invalid(files.key, " holds no private key in PEM form without a password");
  if (!fits) return Invalid(files.key, " is not the key of " + Quoted(files.certificate.path));
  return identity;
}

// If OpenSSL finds a part of it too weak, every handshake fails.
void UseIdentity(SSL_CTX* context, const TlsIdentity& identity) {
  const std::vector<Owned<X509>> chain = CertificatesIn(identity.chain);
  if (chain.empty()) return;
  SSL_CTX_use_certificate(context, chain.front().get());
  for (const Owned<X509>& link : std::span(chain).subspan(1)) {
    SSL_CTX_add1_chain_cert(context, link.get());
  }
  SSL_CTX_use_PrivateKey(context, KeyIn(identity.key).get());
  ERR_clear_error();
}

// Takes fields off the front of a TLS message. Once one is cut short, all are empty.
class Fields {
 public:
  explicit Fields(absl::string_view bytes) : rest_(bytes) {}

  bool empty() const { return rest_.empty(); }

  absl::string_view Take(std::size_t count) {
    if (count > rest_.size()) rest_ = {};
    const absl::string_view field = rest_.substr(0, count);
    rest_.remove_prefix(field.size());
    return field;
  }

  std::size_t Number(std::size_t width) {
    std::size_t number = 0;
    for (const char byte : Take(width)) number = number << 8U | static_cast<unsigned char>(byte);
    return number;
  }

  absl::string_view Counted(std::size_t width) { return Take(Number(width)); }

 private:
  absl::string_view rest_;
};

}  // namespace

TlsFile TlsFile::OfVariable(const char* name) { return {name, GetEnv(name).value_or("")}; }

TlsFiles TlsFiles::OfThisServer() {
  return {TlsFile::OfVariable("MUSTER_TLS_CERT"), TlsFile::OfVariable("MUSTER_TLS_KEY"),
          TlsFile::OfVariable("MUSTER_TLS_CLIENT_CA")};
}

absl::StatusOr<ClientTls> ReadClientTls(const TlsFiles& files) {
  ClientTls tls;
  MUSTER_ASSIGN_OR_RETURN(tls.authority, ReadCertificates(files.authority));
  MUSTER_ASSIGN_OR_RETURN(tls.identity, ReadIdentity(files));
  return tls;
}

absl::StatusOr<std::optional<ServerTls>> ReadServerTls(const TlsFiles& files) {
  ServerTls tls;
  MUSTER_ASSIGN_OR_RETURN(tls.identity, ReadIdentity(files));
  MUSTER_ASSIGN_OR_RETURN(tls.client_authority, ReadCertificates(files.authority));
  if (!tls.identity.chain.empty()) return tls;
  if (tls.client_authority.empty()) return std::nullopt;
  return absl::InvalidArgumentError(absl::StrCat(
      files.authority.setting, " needs ", files.certificate.setting, " and ", files.key.setting));
}

absl::StatusOr<std::optional<ClientTls>> ClientTlsOfProcess() {
  TlsFiles files = TlsFiles::OfThisServer();
  files.authority = TlsFile::OfVariable("MUSTER_TLS_CA");
  if (files.authority.path.empty()) return std::nullopt;
  MUSTER_ASSIGN_OR_RETURN(ClientTls tls, ReadClientTls(files));
  tls.server_name = GetEnv("MUSTER_TLS_SERVER_NAME").value_or("");
  return tls;
}

absl::Status CheckClientCertificate(const ServerTls& tls, const std::string& chain) {
  if (tls.client_authority.empty()) return absl::OkStatus();
  const std::vector<Owned<X509>> shown = CertificatesIn(chain);
  if (shown.empty()) {
    return absl::PermissionDeniedError(
        "the coordinator requires a client certificate; set MUSTER_TLS_CERT and MUSTER_TLS_KEY");
  }
  const Owned<X509_STORE> trusted(X509_STORE_new(), X509_STORE_free);
  for (const Owned<X509>& authority : CertificatesIn(tls.client_authority)) {
    X509_STORE_add_cert(trusted.get(), authority.get());
  }
  const Owned<STACK_OF(X509)> links(sk_X509_new_null(),
                                    [](STACK_OF(X509) * stack) { sk_X509_free(stack); });
  for (const Owned<X509>& link : shown) sk_X509_push(links.get(), link.get());
  const Owned<X509_STORE_CTX> check(X509_STORE_CTX_new(), X509_STORE_CTX_free);
  const bool valid =
      X509_STORE_CTX_init(check.get(), trusted.get(), shown.front().get(), links.get()) == 1 &&
      X509_STORE_CTX_set_purpose(check.get(), X509_PURPOSE_SSL_CLIENT) == 1 &&
      X509_verify_cert(check.get()) == 1;
  ERR_clear_error();
  if (valid) return absl::OkStatus();
  return absl::PermissionDeniedError(
      absl::StrCat("the coordinator refuses this client's certificate (",
                   X509_verify_cert_error_string(X509_STORE_CTX_get_error(check.get())),
                   "); MUSTER_TLS_CERT must be valid, and signed by the authority that it trusts"));
}

TlsServer::TlsServer(const ServerTls& tls)
    : context_(SSL_CTX_new(TLS_server_method()), SSL_CTX_free) {
  SSL_CTX* const context = context_.get();
  RequireOpenSsl(context != nullptr, "allocate");
  SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
  SSL_CTX_set_num_tickets(context, 0);
  SSL_CTX_set_options(context, SSL_OP_NO_TICKET | SSL_OP_NO_RENEGOTIATION);
  SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
  SSL_CTX_set_mode(context, SSL_MODE_RELEASE_BUFFERS);  // Most connections are idle.
  UseIdentity(context, tls.identity);
  if (!tls.client_authority.empty()) {
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER, [](int /*valid*/, X509_STORE_CTX*) { return 1; });
  }
}

Owned<SSL> TlsServer::Accept() const {
  Owned<SSL> ssl(SSL_new(context_.get()), SSL_free);
  RequireOpenSsl(ssl != nullptr, "allocate");
  SSL_set_accept_state(ssl.get());
  return ssl;
}

std::string TlsServer::ChainShownTo(const SSL* ssl) {
  const X509* const own = SSL_get0_peer_certificate(ssl);
  if (own == nullptr) return "";
  const Owned<BIO> sink(BIO_new(BIO_s_mem()), BIO_free_all);
  PEM_write_bio_X509(sink.get(), own);
  const STACK_OF(X509)* const links = SSL_get_peer_cert_chain(ssl);
  for (int i = 0; i < sk_X509_num(links); ++i)
    PEM_write_bio_X509(sink.get(), sk_X509_value(links, i));
  char* text = nullptr;
  const long size = BIO_get_mem_data(sink.get(), &text);
  return {text, static_cast<std::size_t>(size)};
}

TlsClient::TlsClient(const ClientTls& tls)
    : context_(SSL_CTX_new(TLS_client_method()), SSL_CTX_free), server_name_(tls.server_name) {
  SSL_CTX* const context = context_.get();
  RequireOpenSsl(context != nullptr, "allocate");
  SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION);
  SSL_CTX_set_verify(context, SSL_VERIFY_PEER, nullptr);
  X509_STORE* const trusted = SSL_CTX_get_cert_store(context);
  X509_STORE_set_flags(trusted, X509_V_FLAG_PARTIAL_CHAIN);  // An authority need not be a root.
  for (const Owned<X509>& authority : CertificatesIn(tls.authority)) {
    X509_STORE_add_cert(trusted, authority.get());
  }
  UseIdentity(context, tls.identity);
}

Owned<SSL> TlsClient::Connect(absl::string_view protocol) const {
  Owned<SSL> ssl(SSL_new(context_.get()), SSL_free);
  RequireOpenSsl(ssl != nullptr, "allocate");
  SSL_set_connect_state(ssl.get());
  const std::string offer = static_cast<char>(protocol.size()) + std::string(protocol);
  SSL_set_alpn_protos(ssl.get(), reinterpret_cast<const unsigned char*>(offer.data()),
                      static_cast<unsigned>(offer.size()));
  X509_VERIFY_PARAM* const checks = SSL_get0_param(ssl.get());
  if (X509_VERIFY_PARAM_set1_ip_asc(checks, server_name_.c_str()) != 1) {
    // An empty name would turn the check off.
    RequireOpenSsl(
        !server_name_.empty() && X509_VERIFY_PARAM_set1_host(checks, server_name_.c_str(), 0) == 1,
        "check a server's name");
    SSL_set_tlsext_host_name(ssl.get(), server_name_.c_str());
  }
  ERR_clear_error();
  return ssl;
}

TlsClient::Verdict TlsClient::VerdictOf(const SSL* ssl) {
  const long result = SSL_get_verify_result(ssl);
  if (result == X509_V_ERR_HOSTNAME_MISMATCH || result == X509_V_ERR_IP_ADDRESS_MISMATCH) {
    return Verdict::kOtherName;
  }
  return result == X509_V_OK ? Verdict::kNone : Verdict::kUntrusted;
}

std::optional<std::size_t> HandshakeRecordBytes(absl::string_view header) {
  constexpr std::size_t kHandshake = 22;
  constexpr std::size_t kLargestRecord = 16384;
  Fields fields(header);
  if (fields.Number(1) != kHandshake) return std::nullopt;
  fields.Take(2);  // The version.
  return kTlsHeaderBytes + std::min(fields.Number(2), kLargestRecord);
}

std::vector<std::string> OfferedProtocols(absl::string_view record) {
  constexpr std::size_t kAlpn = 16;
  Fields hello(record);
  hello.Take(kTlsHeaderBytes + 4 + 2 + 32);  // The message's header, the version and the nonce.
  hello.Counted(1);                          // The session.
  hello.Counted(2);                          // The ciphers.
  hello.Counted(1);                          // The compression methods.
  std::vector<std::string> protocols;
  for (Fields extensions(hello.Counted(2)); !extensions.empty();) {
    const std::size_t kind = extensions.Number(2);
    Fields content(extensions.Counted(2));
    if (kind != kAlpn) continue;
    for (Fields names(content.Counted(2)); !names.empty();)
      protocols.emplace_back(names.Counted(1));
  }
  return protocols;
}

}  // namespace muster
