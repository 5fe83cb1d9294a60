#include "collective/algorithms/cost_model.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <utility>

#include "collective/kernels/quantize.h"
#include "collective/settings.h"
#include "collective/transport/link.h"

namespace muster {
namespace {

// Within a machine, links among this many ranks are cheap to open.
constexpr int kMostLinkedLocally = 16;

constexpr Prices kSharedMemoryPrices = {200, 60, 0.1};
constexpr Prices kLoopbackPrices = {1500, 4000, 0.2};

// A round among ranks that share processors waits for a switch between them.
constexpr double kCrowdedRound = 1500;

// How much longer a byte takes on a network link that several flows share.
constexpr double kCompetingFlows = 1.05;

// The same within a machine, for rounds that each pass over the array and not over a piece of it.
constexpr double kOutOfCache = 1.5;

struct Traffic {
  double frames = 0;
  double bytes = 0;
};

struct Load {
  double rounds = 0;
  Traffic busiest;
  std::optional<Traffic> mean;  // If not all ranks are equally busy.
};

// The terms in which loads are written.
struct Shape {
  Shape(const Topology& topology, const Task& task)
      : tuning(Tuning::For(topology.ranks, topology.link_kind)),
        n(topology.ranks),
        peers(n - 1),
        log(std::bit_width(static_cast<unsigned>(topology.ranks - 1))),
        bytes(static_cast<double>(task.bytes)),
        part(bytes / n) {}

  static double Pieces(double length, std::size_t piece) {
    return std::max(1.0, std::ceil(length / static_cast<double>(piece)));
  }
  bool FitsPiece(double length) const { return length <= static_cast<double>(tuning.piece_bytes); }
  static bool FitsStage(double length) { return length <= Tuning::kMostStaged; }

  // A hub takes `up` bytes from each other rank, and then sends each `down`.
  Load Star(double up, double down) const {
    return {2, {peers, peers * (up + down) / 2}, {{2 * peers / n, peers * (up + down) / n}}};
  }

  Tuning tuning;
  double n;
  double peers;
  double log;
  double bytes;
  double part;
};

double Segments(const Task& task) {
  return Shape::Pieces(static_cast<double>(task.bytes) * (task.widens ? 2 : 1),
                       Tuning::SegmentBytes(task.widens));
}

// `bytes` is the array's length on the wire.
std::optional<Load> HalvingLoad(const Shape& s, const Task& task, double bytes) {
  if (!task.any_order) return std::nullopt;
  const double rounds = 2 * s.log * Segments(task);
  const double sent = 2 * bytes * s.peers / s.n;
  return Load{rounds,
              {rounds + std::floor(sent / static_cast<double>(s.tuning.ring_piece_bytes)), sent}};
}

std::optional<Load> QuantizedLoad(const Shape& s, const Task& task, Algorithm algorithm) {
  const double bytes =
      s.bytes / (task.widens ? 2 : 4) * QuantizedBytes(kQuantizedBlock) / kQuantizedBlock;
  if (algorithm == Algorithm::kHalving) return HalvingLoad(s, task, bytes);
  if (algorithm == Algorithm::kScatter) {
    return Load{2, {2 * s.peers * Shape::Pieces(bytes, kLinkCapacity), 2 * bytes * s.peers / s.n}};
  }
  if (algorithm != Algorithm::kLogScatter) return std::nullopt;
  const double rounds = 2 * s.log * Shape::Pieces(bytes, Tuning::kMostStaged);
  return Load{rounds, {rounds, ((s.log / 2) + 1) * bytes}};
}

std::optional<Load> ReductionLoad(const Shape& s, const Task& task, Algorithm algorithm) {
  if (task.quantized) return QuantizedLoad(s, task, algorithm);
  const bool scatters = task.operation == Operation::kReduceScatter;
  const double phases = scatters ? 1 : 2;
  const double wanted = scatters ? s.part : s.bytes;
  const double widening = task.widens ? 2 : 1;
  switch (algorithm) {
    case Algorithm::kDirect:
      // A chunk may be an element longer than the mean.
      if (!s.FitsPiece(scatters ? s.part + 8 : s.bytes)) return std::nullopt;
      return Load{1, {s.peers, s.peers * wanted}};
    case Algorithm::kStar:
      if (!s.FitsPiece(s.bytes)) return std::nullopt;
      return s.Star(s.bytes, wanted);
    case Algorithm::kScatter:
      return Load{phases,
                  {phases * s.peers * Shape::Pieces(s.part, s.tuning.piece_bytes),
                   phases * s.peers * s.part}};
    case Algorithm::kRing: {
      const double hops = scatters ? s.n : 2 * s.peers;
      return Load{hops,
                  {hops * Shape::Pieces(widening * s.part, s.tuning.ring_piece_bytes),
                   (hops + (s.peers * (widening - 1))) * s.part}};
    }
    case Algorithm::kLog:
      if (!Shape::FitsStage(s.n * s.bytes)) return std::nullopt;
      return Load{s.log, {s.log, (s.n + 1) * s.bytes}};
    case Algorithm::kLogScatter:
      if (!Shape::FitsStage(s.bytes + (8 * s.n))) return std::nullopt;
      return Load{phases * s.log, {phases * s.log, (s.log + phases) * s.bytes}};
    case Algorithm::kTree: {
      const double bytes = widening * s.bytes;
      if (!task.any_order || bytes > kLinkCapacity) return std::nullopt;
      const double edges = 2 * s.peers / s.n;
      return Load{2 * s.log, {s.log, 2 * s.log * bytes}, {{edges, edges * bytes}}};
    }
    case Algorithm::kHalving:
      return HalvingLoad(s, task, widening * s.bytes);
    default:
      return std::nullopt;
  }
}

std::optional<Load> MovementLoad(const Shape& s, Operation operation, Algorithm algorithm) {
  const double others = s.peers * s.part;
  const bool staged = Shape::FitsStage(s.bytes);
  if (algorithm == Algorithm::kDirect) {
    if (operation == Operation::kBroadcast)
      return Load{1, {s.peers, s.peers * s.bytes}, {{s.peers, others}}};
    const bool rooted = operation == Operation::kGather || operation == Operation::kScatter;
    return Load{1, {s.peers, others}, {{s.peers, rooted ? others / s.n : others}}};
  }
  if (algorithm == Algorithm::kStar) {
    if (operation == Operation::kAllToAll) return std::nullopt;
    if (operation == Operation::kAllgather) return s.Star(s.part, s.bytes);
    if (operation == Operation::kBroadcast)
      return Load{2, {s.peers, s.peers * s.bytes}, s.Star(0, s.bytes).mean};
    return Load{2, {s.peers, others}, s.Star(s.part, 0).mean};
  }
  if (algorithm == Algorithm::kRing && operation == Operation::kBroadcast) {
    const double frames = s.log + Shape::Pieces(s.bytes, s.tuning.ring_piece_bytes);
    const double filling = s.peers * std::min<double>(s.bytes, s.tuning.ring_piece_bytes);
    return Load{s.log + s.peers, {frames, s.bytes + filling}, {{frames, others}}};
  }
  if (algorithm != Algorithm::kLog) return std::nullopt;
  if (operation == Operation::kBarrier || operation == Operation::kAllgather) {
    return Load{s.log, {s.log, others}};
  }
  if (operation != Operation::kBroadcast && !staged) return std::nullopt;
  if (operation == Operation::kGather) return Load{s.log, {s.log, others}};
  if (operation == Operation::kAllToAll) return Load{s.log, {s.log, s.log * s.bytes}};
  return Load{s.log, {s.log, s.log * s.bytes}, {{s.log, others}}};
}

double Cheapest(const Topology& topology, const Task& task) {
  return *Cost(topology, task, Choose(topology, task, Algorithm::kAuto));
}

std::optional<double> PerHostCost(const Topology& topology, const Task& task) {
  if (!task.any_order || topology.hosts == 1 || topology.hosts == topology.ranks)
    return std::nullopt;
  const std::size_t all = task.bytes * (task.widens ? 2 : 1);
  const std::size_t bytes = std::min(all, Tuning::SegmentBytes(task.widens));
  const Topology host = {.ranks = topology.largest_host, .crowding = topology.crowding};
  const Topology first_ranks = {.ranks = topology.hosts,
                                .link_kind = topology.link_kind,
                                .hosts = topology.hosts,
                                .network = topology.network};
  const double segments = bytes == 0 ? 1 : static_cast<double>(all) / static_cast<double>(bytes);
  return segments *
         (Cheapest(host, {Operation::kReduce, bytes}) +
          Cheapest(first_ranks, {Operation::kAllreduce, bytes, true, false, task.quantized}) +
          Cheapest(host, {Operation::kBroadcast, bytes}));
}

bool IsReduction(Operation operation) {
  return operation == Operation::kAllreduce || operation == Operation::kReduce ||
         operation == Operation::kReduceScatter;
}

bool LinksOneWithAll(Algorithm algorithm) { return algorithm <= Algorithm::kScatter; }

// If not, an algorithm that does is the last resort.
bool MayLinkOneWithAll(const Topology& topology) {
  return topology.link_kind == LinkKind::kNetwork ? IsFullMesh(topology.ranks)
                                                  : topology.ranks <= kMostLinkedLocally;
}

}  // namespace

std::optional<double> Cost(const Topology& topology, const Task& task, Algorithm algorithm) {
  if (algorithm == Algorithm::kPerHost) return PerHostCost(topology, task);
  const Shape shape(topology, task);
  const std::optional<Load> load = IsReduction(task.operation)
                                       ? ReductionLoad(shape, task, algorithm)
                                       : MovementLoad(shape, task.operation, algorithm);
  if (!load) return std::nullopt;

  const std::array by_link_kind = {kSharedMemoryPrices, kLoopbackPrices, topology.network};
  Prices prices = by_link_kind[static_cast<std::size_t>(topology.link_kind)];
  if (topology.crowding > 1) prices.round = std::max(prices.round, kCrowdedRound);
  // A host's ranks share its network card, and their flows compete. A ring leaves each host once.
  if (topology.link_kind == LinkKind::kNetwork && algorithm != Algorithm::kRing) {
    prices.byte *= topology.largest_host * (topology.ranks > 2 ? kCompetingFlows : 1);
  }
  if (topology.link_kind != LinkKind::kNetwork && algorithm == Algorithm::kHalving) {
    prices.byte *= kOutOfCache;
  }
  const auto time = [&prices](Traffic traffic) {
    return (traffic.frames * prices.frame) + (traffic.bytes * prices.byte);
  };
  return (load->rounds * prices.round) +
         std::max(time(load->busiest),
                  topology.crowding * time(load->mean.value_or(load->busiest)));
}

Algorithm Choose(const Topology& topology, const Task& task, Algorithm preferred) {
  if (topology.ranks == 1) return Algorithm::kDirect;
  if (preferred != Algorithm::kAuto && Cost(topology, task, preferred)) return preferred;

  Algorithm best = Algorithm::kAuto;
  std::pair<bool, double> least = {true, std::numeric_limits<double>::infinity()};
  for (auto each = Algorithm::kDirect; each <= Algorithm::kHalving;
       each = static_cast<Algorithm>(static_cast<int>(each) + 1)) {
    const std::optional<double> cost = Cost(topology, task, each);
    // Halving would quantize again in each round, and links this slow have longer rounds than
    // priced.
    const bool logarithmic = each == Algorithm::kLogScatter || each == Algorithm::kHalving;
    if (!cost || (task.quantized && logarithmic && MayLinkOneWithAll(topology))) continue;
    // Whole nanoseconds, so that a tie goes to the earlier algorithm.
    const std::pair rating(LinksOneWithAll(each) && !MayLinkOneWithAll(topology),
                           std::round(*cost));
    if (rating < least) {
      least = rating;
      best = each;
    }
  }
  // Between two ranks these are one exchange, but the ring's order lets them swap every buffer.
  const bool swaps_buffers = topology.ranks == 2 && topology.link_kind == LinkKind::kSharedMemory &&
                             task.operation == Operation::kAllreduce && !task.widens &&
                             !task.quantized;
  return best == Algorithm::kScatter && swaps_buffers ? Algorithm::kRing : best;
}

}  // namespace muster
