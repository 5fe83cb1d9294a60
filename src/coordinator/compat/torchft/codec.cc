#include "coordinator/compat/torchft/codec.h"

#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/strip.h>
#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/wire_format_lite.h>

#include "base/status.h"
#include "base/text.h"
#include "rpc/codec/tables.h"
#include "torchft/torchft.pb.h"

namespace muster::tables {

void Table(Is<torchft::QuorumMember> auto& member, auto& wire, Codec& codec) {
  MUSTER_FIELD(replica_id, member.replica_id);
  MUSTER_FIELD(address, member.address);
  MUSTER_FIELD(store_address, member.store_address);
  MUSTER_FIELD(step, member.step);
  MUSTER_FIELD(world_size, member.world_size);
  MUSTER_FIELD(shrink_only, member.shrink_only);
  MUSTER_FIELD(data, member.data);
  MUSTER_FIELD(commit_failures, member.commit_failures);
  MUSTER_FIELD(reconfigure_handles, member.reconfigure_handles);
}

void Table(Is<torchft::RankRequest> auto& request, auto& wire, Codec& codec) {
  MUSTER_FIELD(group_rank, request.group_rank);
  MUSTER_FIELD(step, request.step);
  MUSTER_FIELD(checkpoint_metadata, request.checkpoint_metadata);
  MUSTER_FIELD(shrink_only, request.shrink_only);
  MUSTER_FIELD(init_sync, request.init_sync);
  MUSTER_FIELD(commit_failures, request.commit_failures);
  MUSTER_FIELD(reconfigure_handle, request.reconfigure_handle);
}

void Table(Is<torchft::QuorumResult> auto& result, auto& wire, Codec& codec) {
  MUSTER_FIELD(quorum_id, result.quorum_id);
  MUSTER_FIELD(replica_rank, result.replica_rank);
  MUSTER_FIELD(replica_world_size, result.replica_world_size);
  MUSTER_FIELD(replica_ids, result.replica_ids);
  MUSTER_FIELD(reconfigure_handles, result.reconfigure_handles);
  MUSTER_FIELD(store_address, result.store_address);
  MUSTER_FIELD(commit_failures, result.commit_failures);
  MUSTER_FIELD(max_step, result.max_step);
  MUSTER_OPTIONAL(max_replica_rank, result.max_replica_rank);
  MUSTER_FIELD(max_world_size, result.max_world_size);
  MUSTER_FIELD(heal, result.heal);
  MUSTER_OPTIONAL(recover_src_replica_rank, result.recover_src_replica_rank);
  MUSTER_FIELD(recover_src_manager_address, result.recover_src_manager_address);
  MUSTER_FIELD(recover_dst_replica_ranks, result.recover_dst_replica_ranks);
}

void Table(Is<torchft::Vote> auto& vote, auto& wire, Codec& codec) {
  MUSTER_FIELD(should_commit, vote.should_commit);
  MUSTER_FIELD(group_rank, vote.group_rank);
  MUSTER_FIELD(step, vote.step);
}

}  // namespace muster::tables

namespace muster::torchft {
namespace {

constexpr absl::string_view kTimeoutExpired = "Timeout expired";

template <typename Message>
absl::StatusOr<Message> Parse(absl::string_view bytes) {
#if GOOGLE_PROTOBUF_VERSION < 4022000         // Later releases use abseil's log.
  const google::protobuf::LogSilencer quiet;  // Or each bad string would be a line on stderr.
#endif
  Message message;
  if (message.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) return message;
  return absl::InvalidArgumentError("the message is malformed, or has text that is not UTF-8");
}

// The fields of a well-formed member that come after the known ones. Every client has to parse
// them, so a known field of the wrong type is left out, and so is a group, which proto3 lacks.
std::string UnknownFieldsOf(const std::string& member) {
  using Format = google::protobuf::internal::WireFormatLite;
  namespace io = google::protobuf::io;
  std::string fields;
  {
    io::ArrayInputStream source(member.data(), static_cast<int>(member.size()));
    io::CodedInputStream input(&source);
    io::StringOutputStream sink(&fields);
    io::CodedOutputStream output(&sink, /*do_eager_refresh=*/false);
    while (const std::uint32_t tag = input.ReadTag()) {
      const bool kept =
          Format::GetTagFieldNumber(tag) > wire::Member::kReconfigureHandlesFieldNumber &&
          Format::GetTagWireType(tag) != Format::WIRETYPE_START_GROUP;
      if (!(kept ? Format::SkipField(&input, tag, &output) : Format::SkipField(&input, tag))) break;
    }
  }
  return fields;
}

std::string EncodeMember(const QuorumMember& member) {
  return tables::ToBytes<wire::Member>(member) + member.unknown_fields;
}

absl::StatusOr<QuorumMember> DecodeMember(const std::string& bytes) {
  MUSTER_ASSIGN_OR_RETURN(const auto in, Parse<wire::Member>(bytes));
  MUSTER_ASSIGN_OR_RETURN(QuorumMember member, tables::FromWire<QuorumMember>(in));
  member.unknown_fields = UnknownFieldsOf(bytes);
  return member;
}

}  // namespace

std::string Encode(const QuorumMember& requester) {
  wire::LighthouseRequest out;
  out.set_requester(EncodeMember(requester));
  return out.SerializeAsString();
}

absl::StatusOr<QuorumMember> DecodeRequester(absl::string_view bytes) {
  MUSTER_ASSIGN_OR_RETURN(const auto in, Parse<wire::LighthouseRequest>(bytes));
  if (!in.has_requester()) return absl::InvalidArgumentError("missing requester");
  MUSTER_ASSIGN_OR_RETURN(QuorumMember member, DecodeMember(in.requester()));
  if (member.unknown_fields.size() <= kMaxUnknownBytes) return member;
  return absl::InvalidArgumentError(
      absl::StrCat("the unknown fields of replica ", Quoted(member.replica_id),
                   " are over the limit of ", HumanBytes(kMaxUnknownBytes)));
}

std::string Encode(const Quorum& quorum) {
  wire::LighthouseReply reply;
  wire::Quorum& out = *reply.mutable_quorum();
  out.set_quorum_id(quorum.quorum_id);
  for (const QuorumMember& member : quorum.participants) out.add_participants(EncodeMember(member));
  const timespec created = absl::ToTimespec(quorum.created);
  out.mutable_created()->set_seconds(created.tv_sec);
  out.mutable_created()->set_nanos(static_cast<std::int32_t>(created.tv_nsec));
  return reply.SerializeAsString();
}

absl::StatusOr<Quorum> DecodeQuorum(absl::string_view bytes) {
  MUSTER_ASSIGN_OR_RETURN(const auto reply, Parse<wire::LighthouseReply>(bytes));
  if (!reply.has_quorum()) return absl::InvalidArgumentError("missing quorum");
  const wire::Quorum& in = reply.quorum();
  Quorum quorum = {.quorum_id = in.quorum_id(),
                   .created = absl::FromUnixSeconds(in.created().seconds()) +
                              absl::Nanoseconds(in.created().nanos())};
  for (const std::string& member : in.participants()) {
    MUSTER_ASSIGN_OR_RETURN(quorum.participants.emplace_back(), DecodeMember(member));
  }
  return quorum;
}

std::string Encode(const RankRequest& request) {
  return tables::ToBytes<wire::RankRequest>(request);
}
std::string Encode(const QuorumResult& result) { return tables::ToBytes<wire::RankReply>(result); }
std::string Encode(const Vote& vote) { return tables::ToBytes<wire::Vote>(vote); }

absl::StatusOr<RankRequest> DecodeRankRequest(absl::string_view bytes) {
  MUSTER_ASSIGN_OR_RETURN(const auto in, Parse<wire::RankRequest>(bytes));
  return tables::FromWire<RankRequest>(in);
}

absl::StatusOr<QuorumResult> DecodeResult(absl::string_view bytes) {
  MUSTER_ASSIGN_OR_RETURN(const auto in, Parse<wire::RankReply>(bytes));
  return tables::FromWire<QuorumResult>(in);
}

absl::StatusOr<Vote> DecodeVote(absl::string_view bytes) {
  MUSTER_ASSIGN_OR_RETURN(const auto in, Parse<wire::Vote>(bytes));
  return tables::FromWire<Vote>(in);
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
