#include "net/link_tls.h"

#include <cstddef>
#include <utility>

#include <openssl/ssl.h>

#include "net/keys.h"

namespace muster {
namespace {

// A key's identity is its name twice, which tells another job's key from a name that was damaged.
constexpr std::size_t kNameBytes = 16;

// In the extension, after the lengths of the list and of its first entry.
constexpr std::size_t kIdentityOffset = 4;

constexpr int kNoSuchKey = SSL_AD_UNKNOWN_PSK_IDENTITY;

}  // namespace

LinkKey LinkKey::Of(absl::string_view token) {
  return {DeriveHexKey(token, kLinkKeyName).substr(0, kNameBytes), DeriveKey(token, kLinkKey)};
}

SSL_CTX* LinkTls::Context() {
  static SSL_CTX* const context = [] {
    SSL_CTX* const made = SSL_CTX_new(TLS_method());
    RequireOpenSsl(made != nullptr && SSL_CTX_set_min_proto_version(made, TLS1_3_VERSION) == 1 &&
                       SSL_CTX_set_ciphersuites(made, "TLS_AES_128_GCM_SHA256") == 1 &&
                       SSL_CTX_set1_groups_list(made, "X25519:P-256") == 1,
                   "speak TLS 1.3 with AES-GCM");
    SSL_CTX_clear_options(made, SSL_OP_ENABLE_MIDDLEBOX_COMPAT | SSL_OP_ALLOW_NO_DHE_KEX);
    SSL_CTX_set_num_tickets(made, 0);
    SSL_CTX_set_session_cache_mode(made, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_client_hello_cb(made, OnClientHello, nullptr);
    return made;
  }();
  return context;
}

LinkTls& LinkTls::Of(const SSL* ssl) { return *static_cast<LinkTls*>(SSL_get_app_data(ssl)); }

Owned<SSL> LinkTls::New() {
  Owned<SSL> ssl(SSL_new(Context()), SSL_free);
  RequireOpenSsl(ssl != nullptr && SSL_set_app_data(ssl.get(), this) == 1, "allocate");
  return ssl;
}

unsigned LinkTls::CopySecret(unsigned char* to, unsigned most) const {
  return static_cast<unsigned>(key_.secret.copy(reinterpret_cast<char*>(to), most));
}

Owned<SSL> LinkTls::Dial(LinkKey key) {
  key_ = std::move(key);
  Owned<SSL> ssl = New();
  SSL_set_connect_state(ssl.get());
  // No authority is trusted, so a listener that shows a certificate in place of the key fails.
  SSL_set_verify(ssl.get(), SSL_VERIFY_PEER, nullptr);
  SSL_set_psk_client_callback(
      ssl.get(), [](SSL* own, const char* /*hint*/, char* identity, unsigned most_identity,
                    unsigned char* secret, unsigned most_secret) {
        const LinkTls& tls = Of(own);
        identity[(tls.key_.name + tls.key_.name).copy(identity, most_identity - 1)] = '\0';
        return tls.CopySecret(secret, most_secret);
      });
  SSL_set_info_callback(ssl.get(), [](const SSL* own, int event, int alert) {
    // Afterwards, the LinkTls may be gone.
    if (event == SSL_CB_HANDSHAKE_DONE) {
      SSL_set_info_callback(const_cast<SSL*>(own), nullptr);  // NOLINT(*-const-cast)
    }
    if (event == SSL_CB_READ_ALERT && alert % 256 == kNoSuchKey) Of(own).refused_ = true;
  });
  return ssl;
}

// With no certificate, a handshake can succeed only by the key.
Owned<SSL> LinkTls::Accept() {
  Owned<SSL> ssl = New();
  SSL_set_accept_state(ssl.get());
  SSL_set_psk_server_callback(
      ssl.get(), [](SSL* own, const char* /*identity*/, unsigned char* secret, unsigned most) {
        return Of(own).CopySecret(secret, most);
      });
  return ssl;
}

int LinkTls::OnClientHello(SSL* ssl, int* alert, void* /*unused*/) {
  LinkTls& tls = Of(ssl);
  if (!tls.key_.secret.empty()) return SSL_CLIENT_HELLO_SUCCESS;
  *alert = tls.refused_ ? kNoSuchKey : SSL_AD_DECODE_ERROR;
  const unsigned char* bytes = nullptr;
  std::size_t size = 0;
  if (tls.refused_ || SSL_client_hello_get0_ext(ssl, TLSEXT_TYPE_psk, &bytes, &size) != 1 ||
      size < kIdentityOffset + (2 * kNameBytes)) {
    return SSL_CLIENT_HELLO_ERROR;
  }
  const absl::string_view identity(reinterpret_cast<const char*>(bytes) + kIdentityOffset,
                                   2 * kNameBytes);
  if (identity.substr(0, kNameBytes) != identity.substr(kNameBytes)) return SSL_CLIENT_HELLO_ERROR;
  tls.key_.name = std::string(identity.substr(kNameBytes));
  return SSL_CLIENT_HELLO_RETRY;
}

}  // namespace muster
