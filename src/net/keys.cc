#include "net/keys.h"

#include <cstdlib>

#include <absl/strings/escaping.h>
#include <absl/strings/str_cat.h>
#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <openssl/sha.h>

#include "base/log.h"

namespace muster {

std::string DeriveKey(absl::string_view token, absl::string_view label) {
  // Or OpenSSL frees its tables at exit, while other threads still use their connections.
  [[maybe_unused]] static const int prepared = OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
  std::string key(SHA256_DIGEST_LENGTH, '\0');
  RequireOpenSsl(
      HMAC(EVP_sha256(), token.empty() ? "" : token.data(), static_cast<int>(token.size()),
           reinterpret_cast<const unsigned char*>(label.data()), label.size(),
           reinterpret_cast<unsigned char*>(key.data()), nullptr) != nullptr,
      "compute HMAC-SHA256");
  return key;
}

std::string DeriveHexKey(absl::string_view token, absl::string_view label) {
  return absl::BytesToHexString(DeriveKey(token, label));
}

bool KeysMatch(absl::string_view shown, absl::string_view expected) {
  return shown.size() == expected.size() &&
         CRYPTO_memcmp(shown.data(), expected.data(), expected.size()) == 0;
}

void RequireOpenSsl(bool ok, const char* what) {
  if (ok) return;
  LogError(absl::StrCat("OpenSSL cannot ", what));
  std::abort();
}

}  // namespace muster
