// Times an allreduce with no framing, timeouts, fixed order or way to fail: a practical limit for
// any library on this host.
//
//   bare_loop --ranks=N --transport=tcp|shm [--shared] allreduce:BYTES...

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <memory_resource>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "rank_program.h"

namespace muster::bench {
namespace {

using Floats = std::span<float>;

constexpr std::size_t kChunk = (256 << 10) / sizeof(float);
// A message that fits one of loopback's packets measured faster than a whole chunk.
constexpr std::size_t kSegment = (62 << 10) / sizeof(float);
constexpr std::size_t kSmall = (4 << 10) / sizeof(float);

struct Place {
  int rank = 0;
  int ranks = 0;
  bool shares_processor = false;
};

void Add(Floats sum, const float* __restrict part) {
  for (std::size_t i = 0; i < sum.size(); ++i) sum[i] += part[i];
}

class BareGroup : public cli::BenchGroup {
 public:
  explicit BareGroup(const Place& place) : place_(place) {}

  bool Max(double& value) final {
    std::vector<float> values(place_.ranks);
    values[place_.rank] = static_cast<float>(value);
    Sum(values);
    value = std::ranges::max(values);
    return true;
  }

 protected:
  void Pause() const {
    if (place_.shares_processor) sched_yield();
  }

  Place place_;
};

// A rank has two, and uses them in turn, so that it never waits for its readers.
struct Staging {
  alignas(64) std::atomic<std::uint64_t> stage;
  std::array<float, 14> beside_stage;  // These arrive in the same cache line.
  alignas(64) std::array<float, kChunk> floats;
};

class SharedMemoryGroup : public BareGroup {
 public:
  SharedMemoryGroup(const Place& place, Staging* staging)
      : BareGroup(place), current_(staging), other_(staging + place.ranks) {}

  bool Sum(Floats data) override {
    for (std::size_t at = 0; at < data.size(); at += kChunk) {
      std::swap(current_, other_);
      const Floats chunk = data.subspan(at, std::min(kChunk, data.size() - at));
      chunk.size() <= kSmall ? CopyAndSum(chunk) : ScatterAndGather(chunk);
    }
    return true;
  }

 private:
  void CopyAndSum(Floats data) {
    const auto floats_of = [&](int rank) {
      Staging& staging = current_[rank];
      const bool fits = data.size() <= staging.beside_stage.size();
      return fits ? staging.beside_stage.data() : staging.floats.data();
    };
    std::ranges::copy(data, floats_of(place_.rank));
    Meet([&](int peer) { Add(data, floats_of(peer)); });
  }

  void ScatterAndGather(Floats data) {
    const auto begin = [&](int rank) { return data.size() * rank / place_.ranks; };
    const auto part = [&](int r) { return data.subspan(begin(r), begin(r + 1) - begin(r)); };
    const int own = place_.rank;
    for (int peer = 0; peer < place_.ranks; ++peer) {
      if (peer != own) std::ranges::copy(part(peer), &current_[own].floats[begin(peer)]);
    }
    Meet([&](int peer) { Add(part(own), &current_[peer].floats[begin(own)]); });
    std::ranges::copy(part(own), &current_[own].floats[begin(own)]);
    Meet([&](int peer) {
      std::copy_n(&current_[peer].floats[begin(peer)], part(peer).size(), part(peer).begin());
    });
  }

 protected:
  // Publishes this rank's staging, and calls `read` for each peer that has done the same.
  template <typename Read>
  void Meet(const Read& read) {
    current_[place_.rank].stage.store(++stage_, std::memory_order_release);
    for (int distance = 1; distance < place_.ranks; ++distance) {
      const int peer = place_.rank ^ distance;
      while (current_[peer].stage.load(std::memory_order_acquire) < stage_) Pause();
      read(peer);
    }
  }

 private:
  Staging* current_;
  Staging* other_;
  std::uint64_t stage_ = 0;
};

// The arrays themselves are shared. Each rank adds one part of them all, and writes every copy.
class SharedArrayGroup final : public SharedMemoryGroup {
 public:
  SharedArrayGroup(const Place& place, Staging* staging, Floats arrays)
      : SharedMemoryGroup(place, staging), arrays_(arrays) {}

  Floats Of(int rank) const {
    const std::size_t room = arrays_.size() / place_.ranks;
    return arrays_.subspan(rank * room, room);
  }

  bool Sum(Floats data) override {
    if (data.data() < arrays_.data() || data.data() >= arrays_.data() + arrays_.size()) {
      return SharedMemoryGroup::Sum(data);
    }
    const auto start = static_cast<std::size_t>(data.data() - Of(place_.rank).data());
    const std::size_t end = start + (data.size() * (place_.rank + 1) / place_.ranks);
    Meet([](int /*peer*/) {});
    for (std::size_t at = start + (data.size() * place_.rank / place_.ranks); at < end;
         at += kSmall) {
      const Floats sum = Of(place_.rank).subspan(at, std::min(kSmall, end - at));
      for (int peer = 2; peer < place_.ranks; ++peer) Add(sum, &Of(place_.rank ^ peer)[at]);
      AddToBoth(sum, &Of(place_.rank ^ 1)[at]);
      for (int peer = 2; peer < place_.ranks; ++peer) {
        std::ranges::copy(sum, &Of(place_.rank ^ peer)[at]);
      }
    }
    Meet([](int /*peer*/) {});
    return true;
  }

 private:
  static void AddToBoth(Floats sum, float* __restrict part) {
    for (std::size_t i = 0; i < sum.size(); ++i) part[i] = sum[i] += part[i];
  }

  Floats arrays_;
};

class TcpGroup final : public BareGroup {
 public:
  TcpGroup(const Place& place, std::vector<int> sockets)
      : BareGroup(place), sockets_(std::move(sockets)), received_(kSegment) {}

  bool Sum(Floats data) override {
    const int distance = place_.ranks / 2;
    if (data.size() <= kSmall) {
      SumByTree(data, distance);
      return true;
    }
    const std::size_t step = place_.ranks > 2 ? 2 * kSegment : kSegment;
    for (std::size_t at = 0; at < data.size(); at += step) {
      SumByHalves(data.subspan(at, std::min(step, data.size() - at)), distance);
    }
    return true;
  }

 private:
  void SumByTree(Floats data, int distance) {
    if (distance == 1) {
      ExchangeAndAdd(distance, data, data);
    } else if ((place_.rank & distance) != 0) {
      Exchange(distance, data, data);  // The answer comes only after all was sent.
    } else {
      ExchangeAndAdd(distance, {}, data);
      SumByTree(data, distance / 2);
      Exchange(distance, data, {});
    }
  }

  void SumByHalves(Floats data, int distance) {
    if (distance == 1) {
      ExchangeAndAdd(distance, data, data);
      return;
    }
    Floats kept = data.first(data.size() / 2);
    Floats given = data.subspan(kept.size());
    if ((place_.rank & distance) != 0) std::swap(kept, given);
    ExchangeAndAdd(distance, given, kept);
    SumByHalves(kept, distance / 2);
    Exchange(distance, kept, given);
  }

  void ExchangeAndAdd(int distance, Floats output, Floats sum) {
    Exchange(distance, output, Floats(received_).first(sum.size()));
    Add(sum, received_.data());
  }

  void Exchange(int distance, Floats output, Floats input) {
    const int socket = sockets_[place_.rank ^ distance];
    std::span<const std::byte> out = std::as_bytes(output);
    std::span<std::byte> in = std::as_writable_bytes(input);
    while (!out.empty() || !in.empty()) {
      const std::size_t left = out.size() + in.size();
      if (!out.empty())
        out = out.subspan(Moved(send(socket, out.data(), out.size(), MSG_DONTWAIT)));
      if (!in.empty()) in = in.subspan(Moved(recv(socket, in.data(), in.size(), MSG_DONTWAIT)));
      if (out.size() + in.size() == left) Pause();
    }
  }

  static std::size_t Moved(ssize_t result) {
    if (result == 0 || (result < 0 && errno != EAGAIN)) Fail("a link closed");
    return std::max<ssize_t>(result, 0);
  }

  std::vector<int> sockets_;  // By peer.
  std::vector<float> received_;
};

int TunedSocket() {
  constexpr std::string_view kReno = "reno";  // It does not pace.
  const int on = 1;
  const int fd = socket(AF_INET, SOCK_STREAM, 0);
  setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, kReno.data(), kReno.size());
  return fd;
}

// Each rank's sockets, by peer.
std::vector<std::vector<int>> ConnectOverLoopback(int ranks) {
  sockaddr_in loopback = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* address = reinterpret_cast<sockaddr*>(&loopback);
  socklen_t length = sizeof loopback;
  const int listener = TunedSocket();
  if (bind(listener, address, length) != 0 || listen(listener, 1) != 0 ||
      getsockname(listener, address, &length) != 0) {
    Fail("cannot listen on loopback");
  }
  std::vector sockets(ranks, std::vector(ranks, -1));
  for (int rank = 0; rank < ranks; ++rank) {
    for (int distance = 1; distance < ranks; distance *= 2) {
      const int peer = rank ^ distance;
      if (peer < rank) continue;
      sockets[rank][peer] = TunedSocket();
      if (connect(sockets[rank][peer], address, length) != 0) Fail("cannot connect on loopback");
      sockets[peer][rank] = accept(listener, nullptr, nullptr);
    }
  }
  close(listener);
  return sockets;
}

// Returns in a child for each rank. The parent exits once they have, or one has failed.
Place ForkRanks(int ranks) {
  const int processors = cli::ProcessorCount();
  for (int rank = 0; rank < ranks; ++rank) {
    const pid_t pid = fork();
    if (pid < 0) Fail("cannot start a rank");
    if (pid > 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    cli::BindToProcessor(rank % processors, processors);
    return {.rank = rank, .ranks = ranks, .shares_processor = ranks > processors};
  }
  for (int status = 0; wait(&status) > 0;) {
    if (status != 0) Fail("a rank failed");
  }
  std::_Exit(EXIT_SUCCESS);
}

template <typename T>
std::span<T> MapShared(std::size_t count) {
  void* memory =
      mmap(nullptr, sizeof(T) * count, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) Fail("cannot map shared memory");
  return {static_cast<T*>(memory), count};
}

class PageAligned final : public std::pmr::monotonic_buffer_resource {
  using monotonic_buffer_resource::monotonic_buffer_resource;
  void* do_allocate(std::size_t bytes, std::size_t /*alignment*/) override {
    return monotonic_buffer_resource::do_allocate(bytes, 4096);
  }
};

void Run(const Arguments& arguments) {
  const int ranks = arguments.Number("--ranks");
  if (ranks < 2 || !std::has_single_bit(static_cast<unsigned>(ranks))) {
    Fail("--ranks must be a power of two, from 2");
  }
  if (arguments.Text("--transport") == "tcp") {
    const std::vector<std::vector<int>> sockets = ConnectOverLoopback(ranks);
    const Place place = ForkRanks(ranks);
    TcpGroup group(place, sockets[place.rank]);
    TimeCases(group, arguments, place.rank, ranks);
    return;
  }
  auto* const staging = MapShared<Staging>(2 * static_cast<std::size_t>(ranks)).data();
  if (!arguments.Has("--shared")) {
    const Place place = ForkRanks(ranks);
    SharedMemoryGroup group(place, staging);
    TimeCases(group, arguments, place.rank, ranks);
    return;
  }
  std::size_t bytes = 1 << 20;
  for (const cli::BenchCase& what : arguments.cases()) bytes += what.bytes;
  const Floats arrays = MapShared<float>(std::bit_ceil(bytes) / sizeof(float) * ranks);
  const Place place = ForkRanks(ranks);
  SharedArrayGroup group(place, staging, arrays);
  PageAligned memory(group.Of(place.rank).data(), group.Of(place.rank).size_bytes());
  TimeCases(group, arguments, place.rank, ranks, &memory);
}

}  // namespace
}  // namespace muster::bench

int main(int argc, char** argv) { muster::bench::Run({argc, argv}); }
