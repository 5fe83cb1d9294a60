// The replicas of lighthouse.py, each on a connection of its own. Prints the median time, in
// milliseconds, of a round in which all ask for a quorum and all have its bytes.
//
//   lighthouse_load HOST:PORT REPLICAS ROUNDS

#include <algorithm>
#include <deque>
#include <iostream>
#include <memory>
#include <string>
#include <vector>

#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <grpcpp/channel.h>
#include <grpcpp/generic/generic_stub.h>

#include "base/posix.h"
#include "base/status.h"
#include "base/time.h"
#include "coordinator/compat/torchft/codec.h"
#include "rpc/grpc/channel.h"
#include "rpc/grpc/grpc_types.h"

namespace muster {
namespace {

struct Replica {
  grpc::GenericStub stub;
  grpc::ByteBuffer request;
};

struct Call {
  grpc::ClientContext context;
  std::unique_ptr<grpc::GenericClientAsyncResponseReader> reader;
  grpc::ByteBuffer reply;
  grpc::Status status;
};

absl::StatusOr<absl::Duration> Round(std::deque<Replica>& replicas, grpc::CompletionQueue& queue) {
  const absl::Time start = MonotonicNow();
  std::deque<Call> calls;
  for (Replica& replica : replicas) {
    Call& call = calls.emplace_back();
    call.context.set_deadline(GrpcDeadline(start + absl::Minutes(5)));
    call.reader = replica.stub.PrepareUnaryCall(&call.context, torchft::kLighthouseQuorum,
                                                replica.request, &queue);
    call.reader->StartCall();
    call.reader->Finish(&call.reply, &call.status, &call);
  }
  void* tag = nullptr;
  bool ok = false;
  for (std::size_t left = calls.size(); left > 0; --left) queue.Next(&tag, &ok);
  const absl::Duration time = MonotonicNow() - start;

  for (const Call& call : calls) {
    if (!call.status.ok()) return absl::UnavailableError(call.status.error_message());
  }
  MUSTER_ASSIGN_OR_RETURN(const auto quorum, torchft::DecodeQuorum(TakeBytes(calls.back().reply)));
  if (quorum.participants.size() == replicas.size()) return time;
  return absl::InternalError("the quorum lacks some replicas");
}

absl::Status Run(const std::string& text, int count, int rounds) {
  RaiseOpenFileLimit();
  MUSTER_ASSIGN_OR_RETURN(const HostPort name, HostPort::Parse(text));
  MUSTER_ASSIGN_OR_RETURN(const std::vector<SocketAddress> addresses, Resolve(name));
  std::deque<Replica> replicas;
  for (int i = 0; i < count; ++i) {
    // As long as a real Manager's.
    const torchft::QuorumMember member = {
        .replica_id = absl::StrFormat("train_ddp_%d:%036d", i, i),
        .address = absl::StrFormat("http://gpu-%04d.cluster.invalid:40123", i),
        .store_address = absl::StrFormat("gpu-%04d.cluster.invalid:29500", i),
        .step = 1000,
        .world_size = 8};
    replicas.push_back({grpc::GenericStub(ChannelTo(addresses.front())),
                        ToByteBuffer(absl::Cord(torchft::Encode(member)))});
  }

  grpc::CompletionQueue queue;
  std::vector<absl::Duration> times;
  const int warm_up = 1 + (rounds / 10);
  for (int round = 0; round < warm_up + rounds; ++round) {
    MUSTER_ASSIGN_OR_RETURN(const absl::Duration time, Round(replicas, queue));
    if (round >= warm_up) times.push_back(time);
  }
  std::ranges::sort(times);
  std::cout << absl::ToDoubleMilliseconds(times[times.size() / 2]) << "\n";
  return absl::OkStatus();
}

}  // namespace
}  // namespace muster

int main(int argc, char** argv) {
  int replicas = 0;
  int rounds = 0;
  if (argc != 4 || !absl::SimpleAtoi(argv[2], &replicas) || !absl::SimpleAtoi(argv[3], &rounds) ||
      replicas < 1 || rounds < 1) {
    std::cerr << "usage: lighthouse_load HOST:PORT REPLICAS ROUNDS\n";
    return 2;
  }
  const absl::Status status = muster::Run(argv[1], replicas, rounds);
  if (!status.ok()) std::cerr << status << "\n";
  return status.ok() ? 0 : 1;
}
