#include <memory>
#include <string>
#include <utility>

#include "base/status.h"
#include "base/time.h"
#include "coordinator/compat/torchft/codec.h"
#include "muster/torchft.h"
#include "rpc/grpc/unary_client.h"

namespace muster::torchft {
namespace {

absl::StatusOr<std::shared_ptr<UnaryClient>> Reach(const std::string& address,
                                                   absl::Duration timeout) {
  MUSTER_ASSIGN_OR_RETURN(HostPort parsed, ParseUri(address));
  auto client = std::make_shared<UnaryClient>(std::move(parsed));
  MUSTER_RETURN_IF_ERROR(client->Connect(timeout));
  return client;
}

absl::StatusOr<std::string> Call(UnaryClient& client, const char* method, std::string request,
                                 absl::Duration timeout) {
  absl::StatusOr<std::string> reply = client.Call(method, std::move(request), timeout);
  return reply.ok() ? std::move(reply) : ReadTimeout(reply.status());
}

// An idle connection is not seen to have closed until it is used, and these calls can be repeated.
absl::StatusOr<std::string> CallLighthouse(UnaryClient& client, const char* method,
                                           const std::string& request, absl::Duration timeout) {
  const absl::Time deadline = MonotonicNow() + timeout;
  absl::StatusOr<std::string> reply = Call(client, method, request, timeout);
  if (!absl::IsUnavailable(reply.status())) return reply;
  client.Disconnect();
  return Call(client, method, request, deadline - MonotonicNow());
}

// It is the server that sent a bad reply, and not the caller.
template <typename T>
absl::StatusOr<T> Blamed(absl::StatusOr<T> decoded) {
  return decoded.ok() ? std::move(decoded) : absl::InternalError(decoded.status().message());
}

}  // namespace

LighthouseClient::LighthouseClient(std::shared_ptr<UnaryClient> client)
    : client_(std::move(client)) {}

absl::StatusOr<LighthouseClient> LighthouseClient::Connect(const std::string& address,
                                                           absl::Duration timeout) {
  MUSTER_ASSIGN_OR_RETURN(auto client, Reach(address, timeout));
  return LighthouseClient(std::move(client));
}

absl::StatusOr<Quorum> LighthouseClient::RequestQuorum(const QuorumMember& member,
                                                       absl::Duration timeout) const {
  MUSTER_ASSIGN_OR_RETURN(const std::string reply,
                          CallLighthouse(*client_, kLighthouseQuorum, Encode(member), timeout));
  return Blamed(DecodeQuorum(reply));
}

absl::Status LighthouseClient::Heartbeat(const std::string& replica_id,
                                         absl::Duration timeout) const {
  return CallLighthouse(*client_, kLighthouseHeartbeat, EncodeText(replica_id), timeout).status();
}

ManagerClient::ManagerClient(std::shared_ptr<UnaryClient> client) : client_(std::move(client)) {}

absl::StatusOr<ManagerClient> ManagerClient::Connect(const std::string& address,
                                                     absl::Duration timeout) {
  MUSTER_ASSIGN_OR_RETURN(auto client, Reach(address, timeout));
  return ManagerClient(std::move(client));
}

absl::StatusOr<QuorumResult> ManagerClient::RequestQuorum(const RankRequest& request,
                                                          absl::Duration timeout) const {
  // A Manager insists on a timeout.
  timeout = std::min(timeout, absl::Hours(24 * 20));
  MUSTER_ASSIGN_OR_RETURN(const std::string reply,
                          Call(*client_, kManagerQuorum, Encode(request), timeout));
  return Blamed(DecodeResult(reply));
}

absl::StatusOr<std::string> ManagerClient::CheckpointMetadata(std::int64_t rank,
                                                              absl::Duration timeout) const {
  MUSTER_ASSIGN_OR_RETURN(const std::string reply,
                          Call(*client_, kManagerMetadata, EncodeRank(rank), timeout));
  return Blamed(DecodeText(reply));
}

absl::StatusOr<bool> ManagerClient::ShouldCommit(std::int64_t group_rank, std::int64_t step,
                                                 bool vote, absl::Duration timeout) const {
  MUSTER_ASSIGN_OR_RETURN(
      const std::string reply,
      Call(*client_, kManagerShouldCommit, Encode(Vote{vote, group_rank, step}), timeout));
  MUSTER_ASSIGN_OR_RETURN(const Vote verdict, Blamed(DecodeVote(reply)));
  return verdict.should_commit;
}

absl::Status ManagerClient::Kill(const std::string& reason, absl::Duration timeout) const {
  MUSTER_RETURN_IF_ERROR(client_->Connect(absl::ZeroDuration()));
  const absl::Status status = Call(*client_, kManagerKill, EncodeText(reason), timeout).status();
  // torchft's own Manager exits without an answer.
  return absl::IsUnavailable(status) ? absl::OkStatus() : status;
}

}  // namespace muster::torchft
