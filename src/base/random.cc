#include "base/random.h"

#include <cstdlib>

#include <absl/strings/str_format.h>
#include <openssl/crypto.h>
#include <openssl/rand.h>

#include "base/log.h"

namespace muster {
namespace {

// OpenSSL would free its tables in exit(), while a coordinator's threads may still be using them.
[[maybe_unused]] const int kOpenSslStays = OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);

}  // namespace

void FillRandom(std::span<std::byte> bytes) {
  if (RAND_bytes(reinterpret_cast<unsigned char*>(bytes.data()), static_cast<int>(bytes.size())) !=
      1) {
    // Going on would hand out guessable tokens and repeated incarnations.
    LogError("the system's random generator does not work");
    std::abort();
  }
}

std::uint64_t RandomId() {
  std::uint64_t id = 0;
  while (id == 0) FillRandom(std::as_writable_bytes(std::span(&id, 1)));
  return id;
}

std::string RandomToken() { return absl::StrFormat("%016x%016x", RandomId(), RandomId()); }

}  // namespace muster
