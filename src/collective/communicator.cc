#include "muster/communicator.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include <absl/strings/str_format.h>

#include "base/array_bytes.h"
#include "base/status.h"
#include "collective/algorithms/allgather_bytes.h"
#include "collective/algorithms/data_movement.h"
#include "collective/algorithms/reduction.h"
#include "collective/algorithms/shared_allreduce.h"
#include "collective/arguments.h"
#include "collective/async_queue.h"
#include "collective/group.h"
#include "net/rendezvous.h"

namespace muster {
namespace {

constexpr const char* kPartForEachRank = "one part for each rank";

Call CallOn(const ConstArray& array, Operation operation, int root = 0) {
  return {.operation = operation,
          .type = array.type,
          .detail = static_cast<std::uint32_t>(root) & Call::kMaxDetail,
          .count = array.count};
}

// Where each part starts, and then where the last one ends.
std::vector<std::size_t> Offsets(std::span<const std::size_t> counts) {
  std::vector<std::size_t> offsets(counts.size() + 1);
  std::partial_sum(counts.begin(), counts.end(), offsets.begin() + 1);
  return offsets;
}

[[gnu::noinline]] absl::Status Refusal(Operation operation, std::size_t count, DataType type,
                                       const Arguments& arguments) {
  return absl::InvalidArgumentError(absl::StrFormat("cannot %s %d %s: %s", NameOf(operation), count,
                                                    NameOf(type), arguments.flaw()));
}

}  // namespace

class Communicator::Impl {
 public:
  explicit Impl(std::unique_ptr<Group> connected)
      : group(std::move(connected)),
        engine(group->engine()),
        subgroup(group->all()),
        async_queue(engine) {}

  Arguments Check() const { return Arguments(subgroup.size()); }
  std::size_t ranks() const { return static_cast<std::size_t>(subgroup.size()); }
  std::size_t rank() const { return static_cast<std::size_t>(subgroup.rank()); }

  absl::Status Admit(const Call& call, const Arguments& arguments) {
    if (arguments.sound()) return absl::OkStatus();
    return engine.GiveUp(Refusal(call.operation, call.count, call.type, arguments));
  }

  // One whole collective. `body` may rely on sound arguments.
  template <typename Body>
  absl::Status Run(const Call& call, const Arguments& arguments, Algorithm algorithm,
                   const Body& body) {
    MUSTER_RETURN_IF_ERROR(engine.Begin(call, algorithm));
    MUSTER_RETURN_IF_ERROR(Admit(call, arguments));
    MUSTER_RETURN_IF_ERROR(body(algorithm));
    return engine.Finish();
  }

  // The same on every rank.
  bool MayShareArrays(const Reduction& reduction) const {
    return reduction.bytes() >= kLeastSharedBytes && !reduction.quantized &&
           reduction.receiver == Reduction::kEveryRank && subgroup.size() > 1 &&
           IsFullMesh(subgroup.size()) && subgroup.shares_memory() &&
           group->settings().algorithm == Algorithm::kAuto;
  }

  absl::Status Reduce(const Call& call, const Arguments& arguments, const Reduction& reduction) {
    const bool fast = call.mode == Mode::kFast || call.mode == Mode::kFastQuantized;
    return Run(call, arguments, subgroup.Choose(reduction.AsTask(fast)), [&](Algorithm algorithm) {
      const auto by_frames = [&] {
        return algorithm >= Algorithm::kPerHost ? group->AllreduceInSegments(reduction, algorithm)
                                                : muster::Reduce(subgroup, algorithm, reduction);
      };
      return MayShareArrays(reduction) ? AllreduceShared(engine, subgroup, reduction, by_frames)
                                       : by_frames();
    });
  }

  // Flattened: copying freshly built arguments from call to call stalls the processor for a tenth
  // of the shortest allreduce.
  [[gnu::flatten]] absl::Status Allreduce(const Array& array, const ReduceOptions& options) {
    Call call = CallOn(array, Operation::kAllreduce);
    call.op = options.op;
    const bool fast = options.order == ReduceOrder::kFast;
    if (fast) call.mode = Mode::kFast;
    if (options.quantized) call.mode = fast ? Mode::kFastQuantized : Mode::kQuantized;
    Reduction reduction =
        Reduction::InPlace(ReduceSpec::Of(array.type, options.op, subgroup.size()), array.count,
                           static_cast<std::byte*>(array.data));
    reduction.quantized = options.quantized && subgroup.size() > 1;
    return Reduce(call, Check().Elements("data", array).Reducible(array, options), reduction);
  }

  // `send` and `receive` are null for a half that the call does not have.
  absl::Status Exchange(const ConstArray* send, int to, const Array* receive, int from) {
    Arguments arguments = Check();
    if (send != nullptr) arguments.Elements("input", *send).Rank("receiver", to);
    if (receive != nullptr) arguments.Elements("output", *receive).Rank("sender", from);
    const bool to_self = send != nullptr && to == subgroup.rank();
    const bool from_self = receive != nullptr && from == subgroup.rank();
    arguments.Require(to_self == from_self,
                      "a rank can send to itself only as it receives from itself");
    if (send != nullptr && receive != nullptr) arguments.Apart(*send, *receive, std::nullopt);
    if (to_self && from_self) {
      arguments.Pair(*send, *receive, std::nullopt)
          .Length("output", *receive, send->count, "the input's");
    }
    MUSTER_RETURN_IF_ERROR(engine.Check());
    MUSTER_RETURN_IF_ERROR(Admit(
        send != nullptr ? CallOn(*send, Operation::kSend) : CallOn(*receive, Operation::kReceive),
        arguments));
    if (to_self && from_self) {
      Copy(BytesOf(*send), BytesOf(*receive).data());
      return absl::OkStatus();
    }
    if (send != nullptr) MUSTER_RETURN_IF_ERROR(engine.BeginSend(to, *send));
    if (receive != nullptr) engine.BeginReceive(from, *receive);
    return engine.Finish();
  }

  const std::unique_ptr<Group> group;
  ProgressEngine& engine;
  Subgroup& subgroup;
  AsyncQueue async_queue;
};

absl::StatusOr<Communicator> Communicator::Connect(Listener* listener, const Options& options) {
  MUSTER_ASSIGN_OR_RETURN(Settings settings, Settings::From(options));
  MUSTER_ASSIGN_OR_RETURN(std::unique_ptr<Group> group,
                          Group::Connect(listener, std::move(settings)));
  return Communicator(std::make_unique<Impl>(std::move(group)));
}

Communicator::Communicator(std::unique_ptr<Impl> impl)
    : owned_(std::move(impl)), impl_(owned_.get()) {}
Communicator::Communicator(Impl& borrowed) : impl_(&borrowed) {}
Communicator::Communicator(Communicator&&) noexcept = default;
Communicator& Communicator::operator=(Communicator&&) noexcept = default;
Communicator::~Communicator() = default;

Communicator::Impl& Communicator::Settled() {
  if (owned_ != nullptr) impl_->async_queue.Settle();
  return *impl_;
}

int Communicator::rank() const { return impl_->subgroup.rank(); }
int Communicator::world_size() const { return impl_->subgroup.size(); }
Transport Communicator::transport_to(int peer) const { return impl_->group->transport_to(peer); }

absl::Status Communicator::Allreduce(Array array, ReduceOp op) {
  return Settled().Allreduce(array, {.op = op});
}

absl::Status Communicator::Allreduce(Array array, const ReduceOptions& options) {
  return Settled().Allreduce(array, options);
}

absl::Status Communicator::Reduce(Array array, int root, ReduceOp op) {
  Impl& impl = Settled();
  Call call = CallOn(array, Operation::kReduce, root);
  call.op = op;
  return impl.Reduce(
      call, impl.Check().Elements("data", array).Reducible(array, {.op = op}).Rank("root", root),
      Reduction::InPlace(ReduceSpec::Of(array.type, op, world_size()), array.count,
                         BytesOf(array).data(), root));
}

absl::Status Communicator::ReduceScatter(ConstArray input, Array output, ReduceOp op) {
  Impl& impl = Settled();
  Call call = CallOn(input, Operation::kReduceScatter);
  call.op = op;
  const Chunk own = ChunkOf(input.count, world_size(), rank());
  return impl.Reduce(call,
                     impl.Check()
                         .Length("output", output, own.size(), "this rank's chunk of the input")
                         .Pair(input, output, own.begin)
                         .Reducible(input, {.op = op}),
                     {.spec = ReduceSpec::Of(input.type, op, world_size()),
                      .count = input.count,
                      .receiver = Reduction::kChunkOwners,
                      .input = BytesOf(input).data(),
                      .output = BytesOf(output).data()});
}

absl::Status Communicator::Allgather(ConstArray input, Array output) {
  Impl& impl = Settled();
  return impl.Run(
      CallOn(input, Operation::kAllgather),
      impl.Check()
          .Length("output", output, impl.ranks() * input.count, kPartForEachRank)
          .Pair(input, output, impl.rank() * input.count),
      impl.subgroup.Choose({Operation::kAllgather, output.bytes()}), [&](Algorithm algorithm) {
        return muster::Allgather(impl.subgroup, algorithm, BytesOf(input), BytesOf(output).data());
      });
}

absl::Status Communicator::Allgather(ConstArray input, Array output,
                                     std::span<const std::size_t> counts) {
  Impl& impl = Settled();
  const std::vector<std::size_t> offsets = Offsets(counts);
  Arguments arguments = impl.Check();
  if (arguments.Counts("output", counts, output).sound()) {
    arguments.Length("input", input, counts[impl.rank()], "this rank's count")
        .Pair(input, output, offsets[impl.rank()]);
  }
  Call call = CallOn(output, Operation::kVariableAllgather);
  call.detail =
      std::accumulate(counts.begin(), counts.end(), std::uint64_t{1}, Mix) & Call::kMaxDetail;
  return impl.Run(call, arguments, impl.subgroup.Choose({Operation::kAllgather, output.bytes()}),
                  [&](Algorithm algorithm) {
                    return muster::Allgather(
                        impl.subgroup, algorithm, BytesOf(input), BytesOf(output).data(),
                        [&](int rank) { return offsets[rank] * SizeOf(output.type); });
                  });
}

absl::StatusOr<std::vector<std::vector<std::byte>>> Communicator::AllgatherBytes(
    std::span<const std::byte> bytes) {
  Impl& impl = Settled();
  MUSTER_RETURN_IF_ERROR(impl.engine.Begin({.operation = Operation::kAllgatherBytes},
                                           impl.group->BootstrapAlgorithm()));
  MUSTER_ASSIGN_OR_RETURN(auto parts, muster::AllgatherBytes(*impl.group, bytes));
  MUSTER_RETURN_IF_ERROR(impl.engine.Finish());
  return parts;
}

absl::Status Communicator::Broadcast(Array array, int root) {
  Impl& impl = Settled();
  return impl.Run(CallOn(array, Operation::kBroadcast, root),
                  impl.Check().Elements("data", array).Rank("root", root),
                  impl.subgroup.Choose({Operation::kBroadcast, array.bytes()}),
                  [&](Algorithm algorithm) {
                    return muster::Broadcast(impl.subgroup, algorithm, BytesOf(array), root);
                  });
}

absl::Status Communicator::Gather(ConstArray input, Array output, int root) {
  Impl& impl = Settled();
  Arguments arguments = impl.Check();
  arguments.Elements("input", input).Rank("root", root);
  if (rank() == root) {
    arguments.Length("output", output, impl.ranks() * input.count, kPartForEachRank)
        .Pair(input, output, impl.rank() * input.count);
  }
  return impl.Run(CallOn(input, Operation::kGather, root), arguments,
                  impl.subgroup.Choose({Operation::kGather, impl.ranks() * input.bytes()}),
                  [&](Algorithm algorithm) {
                    return muster::Gather(impl.subgroup, algorithm, BytesOf(input),
                                          static_cast<std::byte*>(output.data), root);
                  });
}

absl::Status Communicator::Scatter(ConstArray input, Array output, int root) {
  Impl& impl = Settled();
  Arguments arguments = impl.Check();
  arguments.Elements("output", output).Rank("root", root);
  if (rank() == root) {
    arguments.Length("input", input, impl.ranks() * output.count, kPartForEachRank)
        .Pair(input, output, impl.rank() * output.count);
  }
  return impl.Run(CallOn(output, Operation::kScatter, root), arguments,
                  impl.subgroup.Choose({Operation::kScatter, impl.ranks() * output.bytes()}),
                  [&](Algorithm algorithm) {
                    return muster::Scatter(impl.subgroup, algorithm,
                                           static_cast<const std::byte*>(input.data),
                                           BytesOf(output), root);
                  });
}

absl::Status Communicator::AllToAll(ConstArray input, Array output) {
  Impl& impl = Settled();
  Call call = CallOn(input, Operation::kAllToAll);
  call.count /= impl.ranks();
  return impl.Run(call,
                  impl.Check()
                      .Divisible("input", input)
                      .Length("output", output, input.count, "the input's")
                      .Pair(input, output, std::nullopt),
                  impl.subgroup.Choose({Operation::kAllToAll, input.bytes()}),
                  [&](Algorithm algorithm) {
                    return muster::AllToAll(impl.subgroup, algorithm, BytesOf(input).data(),
                                            BytesOf(output).data(), input.bytes() / impl.ranks());
                  });
}

absl::Status Communicator::AllToAll(ConstArray input, std::span<const std::size_t> input_counts,
                                    Array output, std::span<const std::size_t> output_counts) {
  Impl& impl = Settled();
  Arguments arguments = impl.Check();
  arguments.Counts("input", input_counts, input).Counts("output", output_counts, output);
  if (arguments.Pair(input, output, std::nullopt).sound()) {
    arguments.Require(input_counts[impl.rank()] == output_counts[impl.rank()],
                      "this rank's two counts for itself differ");
  }
  const Call call = {.operation = Operation::kVariableAllToAll, .type = input.type};
  return impl.Run(call, arguments, Algorithm::kDirect, [&](Algorithm /*algorithm*/) {
    return VariableAllToAll(impl.engine, impl.subgroup, input, Offsets(input_counts), output,
                            Offsets(output_counts));
  });
}

absl::Status Communicator::Send(ConstArray array, int to) {
  return Settled().Exchange(&array, to, nullptr, 0);
}

absl::Status Communicator::Receive(Array array, int from) {
  return Settled().Exchange(nullptr, 0, &array, from);
}

absl::Status Communicator::SendReceive(ConstArray input, int to, Array output, int from) {
  return Settled().Exchange(&input, to, &output, from);
}

absl::Status Communicator::Barrier() {
  Impl& impl = Settled();
  return impl.Run({.operation = Operation::kBarrier}, impl.Check(),
                  impl.subgroup.Choose({Operation::kBarrier}),
                  [&](Algorithm algorithm) { return muster::Barrier(impl.subgroup, algorithm); });
}

absl::StatusOr<Communicator> Communicator::Split(int color, int key) {
  Impl& impl = Settled();
  std::unique_ptr<Group> part;
  MUSTER_RETURN_IF_ERROR(impl.Run({.operation = Operation::kSplit}, impl.Check(),
                                  impl.group->BootstrapAlgorithm(), [&](Algorithm /*algorithm*/) {
                                    MUSTER_ASSIGN_OR_RETURN(part, impl.group->Split(color, key));
                                    return absl::OkStatus();
                                  }));
  return Communicator(std::make_unique<Impl>(std::move(part)));
}

Work Communicator::Async(std::function<absl::Status(Communicator&)> calls) {
  // Work that starts more would wait for itself, so that runs at once.
  if (owned_ == nullptr) return impl_->async_queue.Done(calls(*this));
  return impl_->async_queue.Start([impl = impl_, calls = std::move(calls)] {
    Communicator borrowed(*impl);
    return calls(borrowed);
  });
}

Work Communicator::AllreduceAsync(Array array, const ReduceOptions& options) {
  return Async([array, options](Communicator& self) { return self.Allreduce(array, options); });
}

absl::Status Communicator::CheckPeers() { return Settled().engine.CheckPeers(); }

void Communicator::set_timeout(absl::Duration timeout) { impl_->engine.set_timeout(timeout); }
void Communicator::Abort(absl::Status reason) { impl_->engine.Abort(std::move(reason)); }
std::vector<CallRecord> Communicator::RecentCalls() const {
  return impl_->engine.recorder().Read();
}

std::optional<int> BlamedRank(const absl::Status& error) { return Blamed(error); }

}  // namespace muster
