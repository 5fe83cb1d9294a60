#pragma once

#include <string>

#include <absl/strings/string_view.h>
#include <openssl/types.h>

#include "net/owned.h"

// TLS 1.3 between two workers, by a pre-shared key and an ephemeral key exchange. So a recording
// cannot be replayed, nor read by whoever learns the token later.
namespace muster {

struct LinkKey {
  static LinkKey Of(absl::string_view token);

  std::string name;  // Travels in the clear.
  std::string secret;
};

// One end of one handshake. It must outlive that.
class LinkTls {
 public:
  LinkTls() = default;
  LinkTls(const LinkTls&) = delete;
  LinkTls& operator=(const LinkTls&) = delete;

  Owned<SSL> Dial(LinkKey key);
  bool refused() const { return refused_; }  // The listener has said that it has no such key.

  // The handshake pauses once the caller has named its key, until one of the next two is called.
  Owned<SSL> Accept();
  bool awaits_key() const { return !key_.name.empty() && key_.secret.empty() && !refused_; }
  const std::string& key_name() const { return key_.name; }
  void Admit(const LinkKey& key) { key_ = key; }
  void Refuse() { refused_ = true; }

 private:
  static SSL_CTX* Context();
  static LinkTls& Of(const SSL* ssl);
  static int OnClientHello(SSL* ssl, int* alert, void* unused);
  unsigned CopySecret(unsigned char* to, unsigned most) const;
  Owned<SSL> New();

  LinkKey key_;
  bool refused_ = false;
};

}  // namespace muster
