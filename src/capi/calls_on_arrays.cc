#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "base/interrupt.h"
#include "capi/arguments.h"
#include "capi/call.h"
#include "muster/communicator.h"

namespace capi = muster::capi;
using muster::Array;
using muster::Communicator;
using muster::ConstArray;
using muster::ReduceOp;
using muster::ReduceOptions;
using muster::Work;

struct muster_work : capi::Handle<Work> {};

namespace {

using Counts = std::optional<std::vector<std::size_t>>;

// Makes `call` with the values of `arguments`: now, or in the background if there is a `work`. An
// argument that is an error is returned, and the communicator does not learn of the call.
template <typename Call, typename... Values>
muster_code Perform(muster_communicator* communicator, muster_work** work, Call call,
                    absl::StatusOr<Values>... arguments) {
  absl::Status sound;
  (sound.Update(arguments.status()), ...);
  if (work == nullptr) {
    return capi::On(communicator, [&](Communicator& own) {
      return sound.ok() ? call(own, *arguments...) : sound;
    });
  }
  return capi::MakeFrom(communicator, work, [&](Communicator& own) -> absl::StatusOr<Work> {
    MUSTER_RETURN_IF_ERROR(sound);
    return own.Async([call, ... values = *std::move(arguments)](Communicator& lent) {
      return call(lent, values...);
    });
  });
}

absl::StatusOr<ConstArray> InputOf(const void* input, std::size_t count, std::int32_t type) {
  return capi::ArrayOf(const_cast<void*>(input), count, type, "input");
}

absl::StatusOr<Array> OutputOf(void* output, std::size_t count, std::int32_t type) {
  return capi::ArrayOf(output, count, type, "output");
}

// A copy, since a call in the background outlives the caller's.
absl::StatusOr<Counts> CountsOf(const muster_communicator* communicator,
                                const std::size_t* counts) {
  if (communicator == nullptr || counts == nullptr) return Counts();
  return Counts(std::in_place, counts, counts + communicator->object.world_size());
}

}  // namespace

muster_code muster_communicator_allreduce(muster_communicator* communicator, void* data,
                                          size_t count, int32_t type, int32_t op) {
  return muster_communicator_allreduce_with(communicator, data, count, type, op, 0, nullptr);
}

muster_code muster_communicator_allreduce_with(muster_communicator* communicator, void* data,
                                               size_t count, int32_t type, int32_t op,
                                               uint32_t flags, muster_work** work) {
  const auto call = [](Communicator& own, Array array, const ReduceOptions& options) {
    return own.Allreduce(array, options);
  };
  return Perform(communicator, work, call, capi::ArrayOf(data, count, type),
                 capi::OptionsOf(op, flags));
}

muster_code muster_communicator_reduce(muster_communicator* communicator, void* data, size_t count,
                                       int32_t type, int32_t op, int32_t root, muster_work** work) {
  const auto call = [root](Communicator& own, Array array, ReduceOp known) {
    return own.Reduce(array, root, known);
  };
  return Perform(communicator, work, call, capi::ArrayOf(data, count, type), capi::OpOf(op));
}

muster_code muster_communicator_reduce_scatter(muster_communicator* communicator, const void* input,
                                               size_t input_count, void* output,
                                               size_t output_count, int32_t type, int32_t op,
                                               muster_work** work) {
  return Perform(communicator, work, std::mem_fn(&Communicator::ReduceScatter),
                 InputOf(input, input_count, type), OutputOf(output, output_count, type),
                 capi::OpOf(op));
}

muster_code muster_chunk_of(size_t count, int32_t ranks, int32_t rank, size_t* begin, size_t* end) {
  return capi::Run([&]() -> absl::Status {
    MUSTER_REQUIRE(begin);
    MUSTER_REQUIRE(end);
    if (rank < 0 || rank >= ranks) {
      return absl::InvalidArgumentError(
          absl::StrCat("rank ", rank, " is not one of ", ranks, " ranks"));
    }
    const muster::Chunk chunk = muster::ChunkOf(count, ranks, rank);
    *begin = chunk.begin;
    *end = chunk.end;
    return absl::OkStatus();
  });
}

muster_code muster_communicator_allgather(muster_communicator* communicator, const void* input,
                                          size_t input_count, void* output, size_t output_count,
                                          int32_t type, const size_t* counts, muster_work** work) {
  const auto call = [](Communicator& own, ConstArray in, Array out, const Counts& lengths) {
    return lengths ? own.Allgather(in, out, *lengths) : own.Allgather(in, out);
  };
  return Perform(communicator, work, call, InputOf(input, input_count, type),
                 OutputOf(output, output_count, type), CountsOf(communicator, counts));
}

muster_code muster_communicator_broadcast(muster_communicator* communicator, void* data,
                                          size_t count, int32_t type, int32_t root,
                                          muster_work** work) {
  const auto call = [root](Communicator& own, Array array) { return own.Broadcast(array, root); };
  return Perform(communicator, work, call, capi::ArrayOf(data, count, type));
}

muster_code muster_communicator_gather(muster_communicator* communicator, const void* input,
                                       size_t input_count, void* output, size_t output_count,
                                       int32_t type, int32_t root, muster_work** work) {
  if (root != muster_communicator_rank(communicator)) output_count = 0;
  return Perform(communicator, work, std::mem_fn(&Communicator::Gather),
                 InputOf(input, input_count, type), OutputOf(output, output_count, type),
                 absl::StatusOr<int>(root));
}

muster_code muster_communicator_scatter(muster_communicator* communicator, const void* input,
                                        size_t input_count, void* output, size_t output_count,
                                        int32_t type, int32_t root, muster_work** work) {
  const auto call = [root](Communicator& own, ConstArray in, Array out) {
    return own.Scatter(in, out, root);
  };
  if (root != muster_communicator_rank(communicator)) input_count = 0;
  return Perform(communicator, work, call, InputOf(input, input_count, type),
                 OutputOf(output, output_count, type));
}

muster_code muster_communicator_all_to_all(muster_communicator* communicator, const void* input,
                                           size_t input_count, void* output, size_t output_count,
                                           int32_t type, const size_t* input_counts,
                                           const size_t* output_counts, muster_work** work) {
  const auto call = [](Communicator& own, ConstArray in, Array out, const Counts& sent,
                       const Counts& received) {
    return sent && received ? own.AllToAll(in, *sent, out, *received) : own.AllToAll(in, out);
  };
  absl::StatusOr<Counts> sent = CountsOf(communicator, input_counts);
  if ((input_counts == nullptr) != (output_counts == nullptr)) {
    sent = absl::InvalidArgumentError("give both input_counts and output_counts, or neither");
  }
  return Perform(communicator, work, call, InputOf(input, input_count, type),
                 OutputOf(output, output_count, type), std::move(sent),
                 CountsOf(communicator, output_counts));
}

muster_code muster_communicator_send(muster_communicator* communicator, const void* input,
                                     size_t count, int32_t type, int32_t to, muster_work** work) {
  const auto call = [to](Communicator& own, ConstArray in) { return own.Send(in, to); };
  return Perform(communicator, work, call, InputOf(input, count, type));
}

muster_code muster_communicator_receive(muster_communicator* communicator, void* output,
                                        size_t count, int32_t type, int32_t from,
                                        muster_work** work) {
  const auto call = [from](Communicator& own, Array out) { return own.Receive(out, from); };
  return Perform(communicator, work, call, OutputOf(output, count, type));
}

muster_code muster_communicator_send_receive(muster_communicator* communicator, const void* input,
                                             size_t input_count, int32_t input_type, int32_t to,
                                             void* output, size_t output_count, int32_t output_type,
                                             int32_t from, muster_work** work) {
  const auto call = [to, from](Communicator& own, ConstArray in, Array out) {
    return own.SendReceive(in, to, out, from);
  };
  return Perform(communicator, work, call, InputOf(input, input_count, input_type),
                 OutputOf(output, output_count, output_type));
}

int muster_work_done(const muster_work* work) {
  // In a forked child the work has no thread, and so will touch nothing more.
  const bool ours = work != nullptr && work->generation == muster::ForkGeneration();
  return !ours || work->object.done() ? 1 : 0;
}

muster_code muster_work_wait(const muster_work* work) {
  return capi::On(work, [](const Work& own) { return own.Wait(); });
}

muster_code muster_work_wait_for(const muster_work* work, double timeout, int* done) {
  return capi::On(work, [&](const Work& own) -> absl::Status {
    MUSTER_REQUIRE(done);
    *done = 0;
    MUSTER_ASSIGN_OR_RETURN(const absl::Duration limit, capi::DurationOf("timeout", timeout));
    if (!own.WaitFor(limit)) return muster::PastInterrupt();
    *done = 1;
    return own.Wait();
  });
}

void muster_work_free(muster_work* work) { capi::Free(work); }
