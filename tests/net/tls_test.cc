#include "net/tls.h"

#include <memory>
#include <string>

#include <gmock/gmock.h>
#include <openssl/ssl.h>

namespace muster {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::Le;
using testing::SizeIs;

// What OpenSSL sends first.
std::string ClientHello(const std::string& protocols) {
  const std::unique_ptr<SSL_CTX, void (*)(SSL_CTX*)> context(SSL_CTX_new(TLS_client_method()),
                                                             SSL_CTX_free);
  const std::unique_ptr<SSL, void (*)(SSL*)> client(SSL_new(context.get()), SSL_free);
  SSL_set_alpn_protos(client.get(), reinterpret_cast<const unsigned char*>(protocols.data()),
                      static_cast<unsigned>(protocols.size()));
  SSL_set_bio(client.get(), BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
  SSL_connect(client.get());
  std::string record(BIO_ctrl_pending(SSL_get_wbio(client.get())), '\0');
  BIO_read(SSL_get_wbio(client.get()), record.data(), static_cast<int>(record.size()));
  return record;
}

TEST(TlsTest, AHelloTellsItsSizeAndProtocols) {
  const std::string hello = ClientHello("\2h2\10http/1.1");
  EXPECT_EQ(HandshakeRecordBytes(hello.substr(0, kTlsHeaderBytes)), hello.size());
  EXPECT_THAT(OfferedProtocols(hello), ElementsAre("h2", "http/1.1"));
  EXPECT_THAT(OfferedProtocols(ClientHello("")), IsEmpty());
  EXPECT_EQ(HandshakeRecordBytes("GET /"), std::nullopt);
}

TEST(TlsTest, ADamagedHelloIsNotReadPastItsEnd) {
  const std::string hello = ClientHello("\2h2");
  for (std::size_t at = 0; at < hello.size(); ++at) {
    EXPECT_THAT(OfferedProtocols(hello.substr(0, at)), SizeIs(Le(1)));
    std::string damaged = hello;
    damaged[at] = '\xff';
    EXPECT_THAT(OfferedProtocols(damaged), SizeIs(Le(1)));
  }
}

}  // namespace
}  // namespace muster
