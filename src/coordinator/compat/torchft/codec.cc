#include "coordinator/compat/torchft/codec.h"

#include <algorithm>
#include <utility>

#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/strip.h>
#include <google/protobuf/stubs/logging.h>

#include "base/status.h"
#include "base/text.h"
#include "torchft/torchft.pb.h"

namespace muster::torchft {
namespace {

constexpr absl::string_view kTimeoutExpired = "Timeout expired";

template <typename Message>
absl::StatusOr<Message> Parse(absl::string_view bytes) {
  const google::protobuf::LogSilencer quiet;  // Or each bad string would be a line on stderr.
  Message message;
  if (message.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) return message;
  return absl::InvalidArgumentError("the message is malformed, or has text that is not UTF-8");
}

void Write(const QuorumMember& member, wire::Member& out) {
  out.set_replica_id(member.replica_id);
  out.set_address(member.address);
  out.set_store_address(member.store_address);
  out.set_step(member.step);
  out.set_world_size(member.world_size);
  out.set_shrink_only(member.shrink_only);
  out.set_data(member.data);
  out.set_commit_failures(member.commit_failures);
}

QuorumMember Take(wire::Member& in) {
  return {.replica_id = std::move(*in.mutable_replica_id()),
          .address = std::move(*in.mutable_address()),
          .store_address = std::move(*in.mutable_store_address()),
          .step = in.step(),
          .world_size = in.world_size(),
          .shrink_only = in.shrink_only(),
          .data = in.data(),
          .commit_failures = in.commit_failures()};
}

}  // namespace

std::string Encode(const QuorumMember& requester) {
  wire::LighthouseRequest out;
  Write(requester, *out.mutable_requester());
  return out.SerializeAsString();
}

absl::StatusOr<QuorumMember> DecodeRequester(absl::string_view bytes) {
  MUSTER_ASSIGN_OR_RETURN(auto in, Parse<wire::LighthouseRequest>(bytes));
  if (!in.has_requester()) return absl::InvalidArgumentError("missing requester");
  return Take(*in.mutable_requester());
}

std::string Encode(const Quorum& quorum) {
  wire::LighthouseReply reply;
  wire::Quorum& out = *reply.mutable_quorum();
  out.set_quorum_id(quorum.quorum_id);
  for (const QuorumMember& member : quorum.participants) Write(member, *out.add_participants());
  const timespec created = absl::ToTimespec(quorum.created);
  out.mutable_created()->set_seconds(created.tv_sec);
  out.mutable_created()->set_nanos(static_cast<std::int32_t>(created.tv_nsec));
  return reply.SerializeAsString();
}

absl::StatusOr<Quorum> DecodeQuorum(absl::string_view bytes) {
  MUSTER_ASSIGN_OR_RETURN(auto reply, Parse<wire::LighthouseReply>(bytes));
  if (!reply.has_quorum()) return absl::InvalidArgumentError("missing quorum");
  wire::Quorum& in = *reply.mutable_quorum();
  Quorum quorum = {.quorum_id = in.quorum_id(),
                   .created = absl::FromUnixSeconds(in.created().seconds()) +
                              absl::Nanoseconds(in.created().nanos())};
  for (wire::Member& member : *in.mutable_participants())
    quorum.participants.push_back(Take(member));
  return quorum;
}

std::string Encode(const RankRequest& request) {
  wire::RankRequest out;
  out.set_group_rank(request.group_rank);
  out.set_step(request.step);
  out.set_checkpoint_metadata(request.checkpoint_metadata);
  out.set_shrink_only(request.shrink_only);
  out.set_init_sync(request.init_sync);
  out.set_commit_failures(request.commit_failures);
  return out.SerializeAsString();
}

absl::StatusOr<RankRequest> DecodeRankRequest(absl::string_view bytes) {
  MUSTER_ASSIGN_OR_RETURN(const auto in, Parse<wire::RankRequest>(bytes));
  return RankRequest{in.group_rank(),  in.step(),      in.checkpoint_metadata(),
                     in.shrink_only(), in.init_sync(), in.commit_failures()};
}

std::string Encode(const QuorumResult& result) {
  wire::RankReply out;
  out.set_quorum_id(result.quorum_id);
  out.set_replica_rank(result.replica_rank);
  out.set_replica_world_size(result.replica_world_size);
  for (const std::string& id : result.replica_ids) out.add_replica_ids(id);
  out.set_store_address(result.store_address);
  out.set_commit_failures(result.commit_failures);
  out.set_max_step(result.max_step);
  if (result.max_replica_rank) out.set_max_replica_rank(*result.max_replica_rank);
  out.set_max_world_size(result.max_world_size);
  out.set_heal(result.heal);
  if (const auto source = result.recover_src_replica_rank)
    out.set_recover_src_replica_rank(*source);
  out.set_recover_src_manager_address(result.recover_src_manager_address);
  for (const std::int64_t rank : result.recover_dst_replica_ranks)
    out.add_recover_dst_replica_ranks(rank);
  return out.SerializeAsString();
}

absl::StatusOr<QuorumResult> DecodeResult(absl::string_view bytes) {
  MUSTER_ASSIGN_OR_RETURN(const auto in, Parse<wire::RankReply>(bytes));
  const auto& healers = in.recover_dst_replica_ranks();
  QuorumResult result = {.quorum_id = in.quorum_id(),
                         .replica_rank = in.replica_rank(),
                         .replica_world_size = in.replica_world_size(),
                         .replica_ids = {in.replica_ids().begin(), in.replica_ids().end()},
                         .store_address = in.store_address(),
                         .commit_failures = in.commit_failures(),
                         .max_step = in.max_step(),
                         .max_world_size = in.max_world_size(),
                         .heal = in.heal(),
                         .recover_src_manager_address = in.recover_src_manager_address(),
                         .recover_dst_replica_ranks = {healers.begin(), healers.end()}};
  if (in.has_max_replica_rank()) result.max_replica_rank = in.max_replica_rank();
  if (in.has_recover_src_replica_rank())
    result.recover_src_replica_rank = in.recover_src_replica_rank();
  return result;
}

std::string Encode(const Vote& vote) {
  wire::Vote out;
  out.set_should_commit(vote.should_commit);
  out.set_group_rank(vote.group_rank);
  out.set_step(vote.step);
  return out.SerializeAsString();
}

absl::StatusOr<Vote> DecodeVote(absl::string_view bytes) {
  MUSTER_ASSIGN_OR_RETURN(const auto in, Parse<wire::Vote>(bytes));
  return Vote{in.should_commit(), in.group_rank(), in.step()};
}

std::string EncodeText(const std::string& text) {
  wire::Text out;
  out.set_text(text);
  return out.SerializeAsString();
}

absl::StatusOr<std::string> DecodeText(absl::string_view bytes) {
  MUSTER_ASSIGN_OR_RETURN(const auto in, Parse<wire::Text>(bytes));
  return in.text();
}

std::string EncodeRank(std::int64_t rank) {
  wire::Rank out;
  out.set_rank(rank);
  return out.SerializeAsString();
}

absl::StatusOr<std::int64_t> DecodeRank(absl::string_view bytes) {
  MUSTER_ASSIGN_OR_RETURN(const auto in, Parse<wire::Rank>(bytes));
  return in.rank();
}

absl::StatusOr<HostPort> ParseUri(absl::string_view text) {
  constexpr absl::string_view kScheme = "http://";
  absl::string_view rest = Trim(text);
  const bool has_scheme = absl::StartsWithIgnoreCase(rest, kScheme);
  if (has_scheme) rest.remove_prefix(kScheme.size());
  const absl::string_view authority = rest.substr(0, rest.find('/'));
  absl::StatusOr<HostPort> address = HostPort::Parse(authority);
  if (!address.ok() && has_scheme) address = HostPort::Parse(absl::StrCat(authority, ":80"));
  if (address.ok() && !absl::StrContains(rest, "://")) return address;
  return absl::InvalidArgumentError(Quoted(text) +
                                    " is not an address of the form http://HOST:PORT");
}

absl::Status TimeoutExpired(absl::string_view why) {
  return absl::CancelledError(absl::StrCat(kTimeoutExpired, why.empty() ? "" : ": ", why));
}

absl::string_view WhyTimeoutExpired(const absl::Status& timeout) {
  return absl::StripPrefix(absl::StripPrefix(timeout.message(), kTimeoutExpired), ": ");
}

absl::Status ReadTimeout(const absl::Status& error) {
  if (absl::IsCancelled(error) && absl::StartsWith(error.message(), kTimeoutExpired)) {
    return absl::DeadlineExceededError(error.message());
  }
  if (!absl::IsDeadlineExceeded(error) || absl::StartsWith(error.message(), kTimeoutExpired))
    return error;
  const bool bare = error.message() == "Deadline Exceeded";
  return absl::DeadlineExceededError(TimeoutExpired(bare ? "" : error.message()).message());
}

}  // namespace muster::torchft
