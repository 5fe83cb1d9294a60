#include "net/certificates.h"

#include <algorithm>
#include <string_view>
#include <vector>

#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>
#include <openssl/ec.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include "base/random.h"
#include "net/keys.h"
#include "net/owned.h"
#include "net/this_host.h"

namespace muster {
namespace {

using namespace std::string_view_literals;

constexpr const char* kAuthorityName = "Muster token";

void Require(bool ok) { RequireOpenSsl(ok, "make a certificate with P-256"); }

// P-256, as browsers take no Ed25519.
Owned<EVP_PKEY> AuthorityKey(absl::string_view token) {
  std::string scalar = DeriveKey(token, kAuthorityKey);
  scalar[0] &= 0x7f;  // Below the group's order.
  // An ECPrivateKey of RFC 5915, from which OpenSSL works out the public key.
  std::string der("\x30\x31\x02\x01\x01\x04\x20"sv);
  der.append(scalar).append("\xa0\x0a\x06\x08\x2a\x86\x48\xce\x3d\x03\x01\x07"sv);
  const auto* bytes = reinterpret_cast<const unsigned char*>(der.data());
  Owned<EVP_PKEY> key(d2i_PrivateKey(EVP_PKEY_EC, nullptr, &bytes, std::ssize(der)), EVP_PKEY_free);
  Require(key != nullptr);
  return key;
}

void SetName(X509_NAME* name, const char* text) {
  Require(X509_NAME_add_entry_by_txt(name, "CN", MBSTRING_ASC,
                                     reinterpret_cast<const unsigned char*>(text), -1, -1, 0) == 1);
}

template <typename Write>
std::string Pem(const Write& write) {
  const Owned<BIO> sink(BIO_new(BIO_s_mem()), BIO_free_all);
  Require(sink != nullptr && write(sink.get()) == 1);
  char* text = nullptr;
  const long size = BIO_get_mem_data(sink.get(), &text);
  return {text, static_cast<std::size_t>(size)};
}

struct Extension {
  int kind = 0;
  std::string value;
};

std::string Sign(EVP_PKEY* authority, const char* subject, EVP_PKEY* key,
                 std::initializer_list<Extension> extensions) {
  const Owned<X509> owner(X509_new(), X509_free);
  X509* const certificate = owner.get();
  // It is valid for ever, so that the hosts' clocks need not agree.
  Require(certificate != nullptr && X509_set_version(certificate, X509_VERSION_3) == 1 &&
          ASN1_INTEGER_set_uint64(X509_get_serialNumber(certificate), RandomId()) == 1 &&
          ASN1_TIME_set_string_X509(X509_getm_notBefore(certificate), "19700101000000Z") == 1 &&
          ASN1_TIME_set_string_X509(X509_getm_notAfter(certificate), "99991231235959Z") == 1 &&
          X509_set_pubkey(certificate, key) == 1);
  SetName(X509_get_subject_name(certificate), subject);
  SetName(X509_get_issuer_name(certificate), kAuthorityName);
  for (const auto& [kind, value] : extensions) {
    const Owned<X509_EXTENSION> extension(
        X509V3_EXT_conf_nid(nullptr, nullptr, kind, value.c_str()), X509_EXTENSION_free);
    Require(extension != nullptr && X509_add_ext(certificate, extension.get(), -1) == 1);
  }
  Require(X509_sign(certificate, authority, EVP_sha256()) > 0);
  return Pem([&](BIO* sink) { return PEM_write_bio_X509(sink, certificate); });
}

std::string NamesOfThisHost(const std::string& given) {
  std::string names = absl::StrCat("DNS:", kCoordinatorName, ",DNS:localhost");
  const std::string own = OwnHostName();
  const auto fits = [](char each) {
    return absl::ascii_isalnum(each) || each == '-' || each == '.';
  };
  for (const std::string& name : {given, own, own.substr(0, own.find('.'))}) {
    if (!name.empty() && std::ranges::all_of(name, fits)) absl::StrAppend(&names, ",DNS:", name);
  }
  // A Kubernetes node may have thousands.
  constexpr std::size_t kMostAddresses = 32;
  std::vector<std::string> addresses = OwnAddresses();
  addresses.resize(std::min(addresses.size(), kMostAddresses));
  for (const std::string& address : addresses) {
    absl::StrAppend(&names, ",IP:", address.substr(0, address.find('%')));
  }
  return names;
}

}  // namespace

// The key identifiers are for clients that are strict about RFC 5280, as Python's is.
std::string AuthorityOf(absl::string_view token) {
  const Owned<EVP_PKEY> key = AuthorityKey(token);
  return Sign(key.get(), kAuthorityName, key.get(),
              {{NID_basic_constraints, "critical,CA:TRUE"},
               {NID_key_usage, "critical,keyCertSign"},
               {NID_subject_key_identifier, "01"}});
}

TlsIdentity IdentityOf(absl::string_view token, const std::string& name) {
  const Owned<EVP_PKEY> key(EVP_EC_gen("P-256"), EVP_PKEY_free);
  Require(key != nullptr);
  return {.chain = Sign(AuthorityKey(token).get(), kCoordinatorName, key.get(),
                        {{NID_subject_alt_name, NamesOfThisHost(name)},
                         {NID_ext_key_usage, "serverAuth"},
                         {NID_authority_key_identifier, "DER:3003800101"}}),
          .key = Pem([&](BIO* sink) {
            return PEM_write_bio_PrivateKey(sink, key.get(), nullptr, nullptr, 0, nullptr, nullptr);
          })};
}

}  // namespace muster
