// The calls of NCCL that torch's process groups make. Arguments that are not needed are left off.
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <random>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "counters.h"
#include "memory.h"
#include "peers.h"
#include "reduce.h"
#include "stream.h"

namespace muster::stand_in {
namespace {

enum NcclResult {
  kNcclSuccess = 0,
  kNcclSystemError = 2,
  kNcclInvalidArgument = 4,
  kNcclInvalidUsage = 5,
  kNcclInProgress = 7,
};

constexpr std::size_t kChunkBytes = 1 << 20;  // Bounds the host memory of a reduction.

using UniqueId = std::array<char, 128>;

// The start of ncclConfig_t.
struct Config {
  std::size_t size;
  unsigned magic;
  unsigned version;
  int blocking;
};

// It is never freed, as tasks that are still queued point to it.
struct Communicator {
  Peers peers;
  const int device = CurrentDevice();
  std::atomic<int> state = kNcclInProgress;
  std::atomic<bool> is_freed = false;
  std::mutex in_use;  // Of `peers`.
};

std::string Variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value == nullptr ? "" : value;
}

int Refuse(int result, const char* reason) {
  std::fprintf(stderr, "NCCL's stand-in: %s\n", reason);
  return result;
}

int Connect(Communicator& comm, std::size_t gpu) {
  const std::lock_guard lock(comm.in_use);
  std::vector<std::size_t> gpus(static_cast<std::size_t>(comm.peers.size()));
  if (!comm.peers.Connect() || !comm.peers.Allgather(&gpu, gpus.data(), sizeof gpu)) {
    return kNcclSystemError;
  }
  if (std::set(gpus.begin(), gpus.end()).size() < gpus.size()) {
    return Refuse(kNcclInvalidUsage, "Duplicate GPU detected");
  }
  return kNcclSuccess;
}

// A call, with what it writes. That is garbage if the call fails.
struct Call {
  std::function<bool()> run;
  std::vector<Transfer> outputs;
};

int Submit(Communicator* comm, void* handle, Call call) {
  Stream* stream = Stream::From(handle);
  if (comm->state != kNcclSuccess)
    return Refuse(kNcclInvalidUsage, "the communicator is not ready");
  if (stream->device() != comm->device) {
    return Refuse(kNcclInvalidArgument, "the stream is not on the communicator's device");
  }
  ++Counts().collectives;
  Launch(stream, Work::kCollective, [comm, call = std::move(call)] {
    const std::lock_guard lock(comm->in_use);
    if (call.run()) return;
    for (const Transfer& each : call.outputs) {
      if (!each.sends) std::memset(each.data, kGarbage, each.bytes);
    }
  });
  return kNcclSuccess;
}

int SubmitTransfers(Communicator* comm, void* stream, const std::vector<Transfer>& transfers) {
  return Submit(comm, stream, {[=] { return comm->peers.Exchange(transfers); }, transfers});
}

// Rank r gets the reduction of the ranks' `count` elements from `r * stride` on.
bool RunReduction(Communicator& comm, std::byte* in, std::byte* out, std::size_t count,
                  std::size_t stride, Type type, Reduction reduction) {
  Peers& peers = comm.peers;
  std::vector<std::size_t> counts(static_cast<std::size_t>(peers.size()));
  if (!peers.Allgather(&count, counts.data(), sizeof count)) return false;
  if (std::ranges::count(counts, count) != peers.size()) {
    comm.state = Refuse(kNcclInvalidUsage, "the ranks' reductions differ in size");
    return false;
  }
  const std::size_t size = SizeOf(type);
  for (std::size_t done = 0; done < count * size; done += kChunkBytes) {
    const std::size_t bytes = std::min(kChunkBytes, (count * size) - done);
    std::vector<std::byte> terms(bytes * peers.size());
    std::vector<Transfer> transfers;
    for (int peer = 0; peer < peers.size(); ++peer) {
      transfers.push_back({peer, true, in + (peer * stride * size) + done, bytes});
      transfers.push_back({peer, false, &terms[peer * bytes], bytes});
    }
    if (!peers.Exchange(std::move(transfers))) return false;
    if (out != nullptr)
      Reduce(type, reduction, terms.data(), peers.size(), bytes / size, out + done);
  }
  return true;
}

int SubmitReduction(const void* in, void* out, std::size_t count, std::size_t stride, Type type,
                    Reduction reduction, Communicator* comm, void* stream) {
  if (type > Type::kBf16 || reduction > Reduction::kAverage) {
    return Refuse(kNcclInvalidArgument, "it lacks this type or reduction");
  }
  const auto run = [=] {
    return RunReduction(*comm, HostAddress(in), HostAddress(out), count, stride, type, reduction);
  };
  const std::size_t bytes = out == nullptr ? 0 : count * SizeOf(type);
  return Submit(comm, stream, {run, {{0, false, HostAddress(out), bytes}}});
}

// Sends `bytes` from `peer * stride` on to each peer, and gets as many from each.
int SubmitExchange(const void* in, void* out, std::size_t bytes, std::size_t stride,
                   Communicator* comm, void* stream) {
  std::vector<Transfer> transfers;
  for (int peer = 0; peer < comm->peers.size(); ++peer) {
    transfers.push_back({peer, true, HostAddress(in) + (peer * stride), bytes});
    transfers.push_back({peer, false, HostAddress(out) + (peer * bytes), bytes});
  }
  return SubmitTransfers(comm, stream, transfers);
}

// Sends and receives between ncclGroupStart and ncclGroupEnd run side by side.
thread_local int group_depth = 0;
thread_local std::map<std::pair<Communicator*, void*>, std::vector<Transfer>> grouped;

int SubmitMessage(Communicator* comm, void* stream, const Transfer& transfer) {
  if (group_depth == 0) return SubmitTransfers(comm, stream, {transfer});
  grouped[{comm, stream}].push_back(transfer);
  return kNcclSuccess;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

const char* ncclGetLastError() { return ""; }
int ncclCommRegister() { return kNcclSuccess; }
int ncclCommDeregister() { return kNcclSuccess; }

int ncclGetUniqueId(UniqueId* id) {
  std::snprintf(id->data(), id->size(), "nccl-stand-in-%d-%u", getpid(), std::random_device()());
  return kNcclSuccess;
}

int ncclCommInitRankConfig(Communicator** result, int size, UniqueId id, int rank,
                           const Config* config) {
  if (Variable("NCCL_NET") == "none") return Refuse(kNcclInvalidUsage, "no such network");
  auto* comm = *result = new Communicator{Peers(id.data(), rank, size)};
  ++Counts().communicators;
  const std::size_t gpu = std::hash<std::string>()(Variable("NCCL_HOSTID") + "/" +
                                                   std::to_string(VisibleGpus().at(comm->device)));
  std::thread connecting([=] { comm->state = Connect(*comm, gpu); });
  if (config != nullptr && config->blocking == 0) {
    connecting.detach();
    return kNcclInProgress;
  }
  connecting.join();
  return comm->state;
}

int ncclCommInitRank(Communicator** result, int size, UniqueId id, int rank) {
  return ncclCommInitRankConfig(result, size, id, rank, nullptr);
}

int ncclCommSplit(Communicator* parent, int color, int key, Communicator** result,
                  const Config* config) {
  struct Member {
    int color;
    std::pair<int, int> order;
    UniqueId id;
  } own = {color, {key, parent->peers.rank()}};
  ncclGetUniqueId(&own.id);
  std::vector<Member> members(static_cast<std::size_t>(parent->peers.size()));
  {
    const std::lock_guard lock(parent->in_use);
    if (!parent->peers.Allgather(&own, members.data(), sizeof own)) return kNcclSystemError;
  }
  *result = nullptr;
  if (color < 0) return kNcclSuccess;
  std::erase_if(members, [&](const Member& each) { return each.color != color; });
  std::ranges::sort(members, {}, &Member::order);
  const auto rank = std::ranges::find(members, own.order, &Member::order) - members.begin();
  return ncclCommInitRankConfig(result, static_cast<int>(members.size()), members[0].id,
                                static_cast<int>(rank), config);
}

int ncclCommGetAsyncError(const Communicator* comm, int* result) {
  // With NCCL this would be a use of freed memory.
  *result = comm->is_freed ? Refuse(kNcclInvalidUsage, "the communicator is freed") : +comm->state;
  return kNcclSuccess;
}

int ncclCommCount(const Communicator* comm, int* size) {
  *size = comm->peers.size();
  return kNcclSuccess;
}

int ncclCommUserRank(const Communicator* comm, int* rank) {
  *rank = comm->peers.rank();
  return kNcclSuccess;
}

int ncclCommRevoke(Communicator* comm) {
  comm->peers.Cancel();
  return kNcclSuccess;
}

int ncclCommAbort(Communicator* comm) {
  comm->peers.Cancel();
  const std::lock_guard lock(comm->in_use);
  comm->peers.Close();
  if (!comm->is_freed.exchange(true)) --Counts().communicators;
  return kNcclSuccess;
}

int ncclCommFinalize() { return kNcclSuccess; }
int ncclCommDestroy(Communicator* comm) { return ncclCommAbort(comm); }

int ncclGroupStart() {
  ++group_depth;
  return kNcclSuccess;
}

int ncclGroupEnd() {
  if (--group_depth > 0) return kNcclSuccess;
  int result = kNcclSuccess;
  for (const auto& [place, transfers] : std::exchange(grouped, {})) {
    result = std::max(result, SubmitTransfers(place.first, place.second, transfers));
  }
  return result;
}

int ncclSend(const void* in, std::size_t count, Type type, int peer, Communicator* comm,
             void* stream) {
  return SubmitMessage(comm, stream, {peer, true, HostAddress(in), count * SizeOf(type)});
}

int ncclRecv(void* out, std::size_t count, Type type, int peer, Communicator* comm, void* stream) {
  return SubmitMessage(comm, stream, {peer, false, HostAddress(out), count * SizeOf(type)});
}

int ncclAllReduce(const void* in, void* out, std::size_t count, Type type, Reduction reduction,
                  Communicator* comm, void* stream) {
  return SubmitReduction(in, out, count, 0, type, reduction, comm, stream);
}

int ncclReduceScatter(const void* in, void* out, std::size_t count, Type type, Reduction reduction,
                      Communicator* comm, void* stream) {
  return SubmitReduction(in, out, count, count, type, reduction, comm, stream);
}

int ncclReduce(const void* in, void* out, std::size_t count, Type type, Reduction reduction,
               int root, Communicator* comm, void* stream) {
  if (root != comm->peers.rank()) out = nullptr;
  return SubmitReduction(in, out, count, 0, type, reduction, comm, stream);
}

int ncclAllGather(const void* in, void* out, std::size_t count, Type type, Communicator* comm,
                  void* stream) {
  return SubmitExchange(in, out, count * SizeOf(type), 0, comm, stream);
}

int ncclAlltoAll(const void* in, void* out, std::size_t count, Type type, Communicator* comm,
                 void* stream) {
  return SubmitExchange(in, out, count * SizeOf(type), count * SizeOf(type), comm, stream);
}

int ncclBroadcast(const void* in, void* out, std::size_t count, Type type, int root,
                  Communicator* comm, void* stream) {
  const std::size_t bytes = count * SizeOf(type);
  std::vector<Transfer> transfers = {{root, false, HostAddress(out), bytes}};
  for (int peer = 0; root == comm->peers.rank() && peer < comm->peers.size(); ++peer) {
    transfers.push_back({peer, true, HostAddress(in), bytes});
  }
  return SubmitTransfers(comm, stream, transfers);
}

int ncclBcast(void* data, std::size_t count, Type type, int root, Communicator* comm,
              void* stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

// These take one more argument, which only tunes the call.
[[gnu::alias("ncclAllReduce")]] decltype(ncclAllReduce) ncclAllReduceConfig;
[[gnu::alias("ncclReduceScatter")]] decltype(ncclReduceScatter) ncclReduceScatterConfig;
[[gnu::alias("ncclReduce")]] decltype(ncclReduce) ncclReduceConfig;
[[gnu::alias("ncclAllGather")]] decltype(ncclAllGather) ncclAllGatherConfig;
[[gnu::alias("ncclAlltoAll")]] decltype(ncclAlltoAll) ncclAlltoAllConfig;
[[gnu::alias("ncclBroadcast")]] decltype(ncclBroadcast) ncclBroadcastConfig;

}  // extern "C"
// NOLINTEND(readability-identifier-naming)

}  // namespace muster::stand_in
