#include "net/encryption.h"

#include <string>

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>

#include "base/posix.h"
#include "base/text.h"
#include "net/this_host.h"

namespace muster {

absl::StatusOr<Encryption> ReadEncryption() {
  const std::string text = GetEnv("MUSTER_ENCRYPTION").value_or("on");
  const std::string word = absl::AsciiStrToLower(text);
  if (word == "always") return Encryption::kAlways;
  if (bool on = word == "on"; on || word == "off" || absl::SimpleAtob(word, &on)) {
    return on ? Encryption::kBetweenHosts : Encryption::kOff;
  }
  return absl::InvalidArgumentError(
      absl::StrFormat("MUSTER_ENCRYPTION is %s; set it to on, off or always", Quoted(text)));
}

bool MayBePlain(const SocketAddress& peer) {
  return EncryptionOfProcess() == Encryption::kOff || IsOwnAddress(peer);
}

}  // namespace muster
