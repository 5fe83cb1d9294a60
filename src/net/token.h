#pragma once

#include <cstddef>
#include <string>

#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

#include "net/address.h"

namespace muster {

// The secret that all of a job's processes share.
struct Token {
  std::string secret;
  std::string own_file;  // If it was not given: the user's file, which all their jobs use.
  // Not OK if no other host can have it. InvalidArgument: the message says what to set.
  absl::Status on_other_hosts;

  bool given() const { return own_file.empty(); }
};

// `argument` if it is not empty, or else MUSTER_TOKEN, the file of MUSTER_TOKEN_FILE, or the user's
// own file, which is made on first use. InvalidArgument: the message names the setting at fault,
// which may also be MUSTER_ENCRYPTION.
absl::StatusOr<Token> FindToken(absl::string_view argument = "");
bool IsTokenGiven(absl::string_view argument = "");  // Without making the user's own.

inline constexpr const char* kSetTokenAdvice =
    "give every host the same MUSTER_TOKEN, as from `openssl rand -hex 16`, or name a file that "
    "holds it with MUSTER_TOKEN_FILE";
inline constexpr const char* kSameTokenAdvice =
    "give every process of a job the same MUSTER_TOKEN, unless all are one user's and share a home "
    "folder";

// Whoever reaches a port can test guesses of its token offline.
inline constexpr std::size_t kShortestToken = 16;

// InvalidArgument: `bound` is not loopback, and the token is shorter than that.
absl::Status CheckTokenFor(const SocketAddress& bound, absl::string_view token);

// Begins the `job` of a node that nothing but its command tells from the user's other jobs.
inline constexpr const char* kJobByCommand = "command-";

// What a client of the coordinator has.
struct Credential {
  std::string token;
  std::string job;  // Tells apart the jobs that share a token. It is no secret.
};

}  // namespace muster
