#pragma once

#include <cstdint>
#include <string>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

#include "muster/torchft.h"
#include "net/address.h"

// torchft's messages, to and from bytes. A Decode function's error is InvalidArgument.
namespace muster::torchft {

inline constexpr const char* kLighthouseQuorum = "/torchft.LighthouseService/Quorum";
inline constexpr const char* kLighthouseHeartbeat = "/torchft.LighthouseService/Heartbeat";
inline constexpr const char* kManagerQuorum = "/torchft.ManagerService/Quorum";
inline constexpr const char* kManagerMetadata = "/torchft.ManagerService/CheckpointMetadata";
inline constexpr const char* kManagerShouldCommit = "/torchft.ManagerService/ShouldCommit";
inline constexpr const char* kManagerKill = "/torchft.ManagerService/Kill";

// What torchft's own servers take.
inline constexpr int kMaxRequestBytes = 4 << 20;
// Of one member. Every member's go to every other in each step.
inline constexpr int kMaxUnknownBytes = 64 << 10;

struct Vote {
  bool should_commit = false;
  std::int64_t group_rank = 0;
  std::int64_t step = 0;
};

std::string Encode(const QuorumMember& requester);
std::string Encode(const Quorum& quorum);
std::string Encode(const RankRequest& request);
std::string Encode(const QuorumResult& result);
std::string Encode(const Vote& vote);
std::string EncodeText(const std::string& text);
std::string EncodeRank(std::int64_t rank);

absl::StatusOr<QuorumMember> DecodeRequester(absl::string_view bytes);
absl::StatusOr<Quorum> DecodeQuorum(absl::string_view bytes);
absl::StatusOr<RankRequest> DecodeRankRequest(absl::string_view bytes);
absl::StatusOr<QuorumResult> DecodeResult(absl::string_view bytes);
absl::StatusOr<Vote> DecodeVote(absl::string_view bytes);
absl::StatusOr<std::string> DecodeText(absl::string_view bytes);
absl::StatusOr<std::int64_t> DecodeRank(absl::string_view bytes);

// Reads "http://host:port/path", where the port is 80 if left out, or "host:port".
absl::StatusOr<HostPort> ParseUri(absl::string_view text);

// A server's answer to a call that has run out of time, in the words that torchft's clients expect.
absl::Status TimeoutExpired(absl::string_view why);
absl::string_view WhyTimeoutExpired(const absl::Status& timeout);
// For a client: that answer, or gRPC's own, as DeadlineExceeded. Any other error is left as it is.
absl::Status ReadTimeout(const absl::Status& error);

}  // namespace muster::torchft
