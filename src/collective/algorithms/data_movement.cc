#include "collective/algorithms/data_movement.h"

#include <algorithm>

#include "base/status.h"

namespace muster {
namespace {

// Each rank sends to(other) to every other, and receives from(other), in one round.
template <typename To, typename From>
void BeginDirect(Subgroup& subgroup, const To& to, const From& from) {
  for (const int other : subgroup.others()) subgroup.Send(other, to(other));
  for (const int other : subgroup.others()) subgroup.Receive(other, from(other));
}

// Each rank sends `up` to the hub, which puts it in from(rank). Once the hub has heard from all, it
// sends each to(rank), which that rank puts in `down`.
template <typename From, typename To>
absl::Status Star(Subgroup& subgroup, int hub, ConstBytes up, const From& from, const To& to,
                  Bytes down) {
  if (subgroup.rank() != hub) {
    subgroup.Send(hub, up);
    subgroup.Receive(hub, down);
    return subgroup.Await();
  }
  for (const int other : subgroup.others()) subgroup.Receive(other, from(other));
  MUSTER_RETURN_IF_ERROR(subgroup.Await());
  for (const int other : subgroup.others()) subgroup.Send(other, to(other));
  return subgroup.Await();
}

Bytes Nothing(int /*rank*/) { return {}; }

template <typename Byte>
std::span<Byte> Part(Byte* all, std::size_t part_bytes, int rank) {
  return {all + (static_cast<std::size_t>(rank) * part_bytes), part_bytes};
}

// In each round every rank sends a frame twice as far as before, so all hear from all. The frames
// that are edges of the root's binomial tree carry the data.
absl::Status Disseminate(Subgroup& subgroup, Bytes data, int root) {
  const int from_root = subgroup.Before(root);
  for (int distance = 1; distance < subgroup.size(); distance *= 2) {
    const bool gives = from_root < distance && from_root + distance < subgroup.size();
    const bool gets = from_root >= distance && from_root < 2 * distance;
    subgroup.Send(subgroup.After(distance), gives ? data : Bytes());
    subgroup.Receive(subgroup.Before(distance), gets ? data : Bytes());
    MUSTER_RETURN_IF_ERROR(subgroup.Await());
  }
  return absl::OkStatus();
}

// Passes the data along the ring, piece by piece.
absl::Status Chain(Subgroup& subgroup, Bytes data, int root) {
  MUSTER_RETURN_IF_ERROR(Disseminate(subgroup, {}, root));
  const std::size_t piece_bytes = subgroup.tuning().ring_piece_bytes;
  for (std::size_t offset = 0; offset < data.size(); offset += piece_bytes) {
    const Bytes piece = data.subspan(offset, std::min(piece_bytes, data.size() - offset));
    if (subgroup.rank() != root) subgroup.Expect(subgroup.Before(1), piece);
    MUSTER_RETURN_IF_ERROR(subgroup.Await(subgroup.tuning().ring_window));
    if (subgroup.After(1) != root) subgroup.Post(subgroup.After(1), piece);
  }
  return subgroup.Await();
}

// Bruck's allgather, in place: each round doubles the run of parts that a rank has, which starts
// with its own. A run that passes the end of the buffer travels as two messages.
absl::Status AllgatherByDoubling(Subgroup& subgroup, std::byte* all, PartOffsets offsets) {
  const int size = subgroup.size();
  const auto between = [&](int first, int end) {
    return Bytes(all + offsets(first), all + offsets(std::min(end, size)));
  };
  for (int distance = 1; distance < size; distance *= 2) {
    const int parts = std::min(distance, size - distance);
    const int own_end = subgroup.rank() + parts;
    subgroup.Send(subgroup.Before(distance), between(subgroup.rank(), own_end));
    if (own_end > size) subgroup.Send(subgroup.Before(distance), between(0, own_end - size));

    const int from = subgroup.After(distance);
    subgroup.Receive(from, between(from, from + parts));
    if (from + parts > size) {
      MUSTER_RETURN_IF_ERROR(subgroup.Await(ProgressEngine::kMaxUnsent));
      subgroup.Receive(from, between(0, from + parts - size));
    }
    MUSTER_RETURN_IF_ERROR(subgroup.Await());
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Barrier(Subgroup& subgroup, Algorithm algorithm) {
  return Broadcast(subgroup, algorithm, {}, 0);
}

absl::Status Broadcast(Subgroup& subgroup, Algorithm algorithm, Bytes data, int root) {
  if (algorithm == Algorithm::kLog) return Disseminate(subgroup, data, root);
  if (algorithm == Algorithm::kRing) return Chain(subgroup, data, root);
  const auto to = [&](int /*rank*/) { return subgroup.rank() == root ? data : Bytes(); };
  if (algorithm == Algorithm::kStar) return Star(subgroup, root, {}, Nothing, to, data);
  BeginDirect(subgroup, to, [&](int rank) { return rank == root ? data : Bytes(); });
  return subgroup.Await();
}

absl::Status Allgather(Subgroup& subgroup, Algorithm algorithm, ConstBytes own, std::byte* all,
                       PartOffsets offsets) {
  const auto part = [&](int rank) { return Bytes(all + offsets(rank), all + offsets(rank + 1)); };
  if (algorithm == Algorithm::kDirect) {
    BeginDirect(subgroup, [own](int /*rank*/) { return own; }, part);
  }
  Copy(own, part(subgroup.rank()).data());
  if (algorithm == Algorithm::kDirect) return subgroup.Await();
  if (algorithm == Algorithm::kLog) return AllgatherByDoubling(subgroup, all, offsets);
  const Bytes whole(all, offsets(subgroup.size()));
  return Star(subgroup, 0, own, part, [whole](int /*rank*/) { return whole; }, whole);
}

absl::Status Allgather(Subgroup& subgroup, Algorithm algorithm, ConstBytes own, std::byte* all) {
  return Allgather(subgroup, algorithm, own, all,
                   [&own](int rank) { return static_cast<std::size_t>(rank) * own.size(); });
}

absl::Status Gather(Subgroup& subgroup, Algorithm algorithm, ConstBytes own, std::byte* all,
                    int root) {
  const bool is_root = subgroup.rank() == root;
  if (algorithm == Algorithm::kLog) {
    if (!is_root) all = subgroup.Stage(own.size() * static_cast<std::size_t>(subgroup.size()));
    return Allgather(subgroup, algorithm, own, all);
  }
  const auto from = [&](int rank) { return is_root ? Part(all, own.size(), rank) : Bytes(); };
  if (is_root) Copy(own, from(root).data());
  if (algorithm == Algorithm::kStar) return Star(subgroup, root, own, from, Nothing, {});
  BeginDirect(subgroup, [&](int rank) { return rank == root ? own : ConstBytes(); }, from);
  return subgroup.Await();
}

absl::Status Scatter(Subgroup& subgroup, Algorithm algorithm, const std::byte* all, Bytes own,
                     int root) {
  const bool is_root = subgroup.rank() == root;
  if (algorithm == Algorithm::kLog) {
    const std::size_t bytes = own.size() * static_cast<std::size_t>(subgroup.size());
    std::byte* staged = subgroup.Stage(bytes);
    if (is_root) Copy({all, bytes}, staged);
    MUSTER_RETURN_IF_ERROR(Disseminate(subgroup, {staged, bytes}, root));
    Copy(Part(staged, own.size(), subgroup.rank()), own.data());
    return absl::OkStatus();
  }
  const auto to = [&](int rank) { return is_root ? Part(all, own.size(), rank) : ConstBytes(); };
  if (is_root) Copy(to(root), own.data());
  if (algorithm == Algorithm::kStar) return Star(subgroup, root, {}, Nothing, to, own);
  BeginDirect(subgroup, to, [&](int rank) { return rank == root ? own : Bytes(); });
  return subgroup.Await();
}

absl::Status AllToAll(Subgroup& subgroup, Algorithm algorithm, const std::byte* input,
                      std::byte* output, std::size_t part_bytes) {
  const auto to = [&](int rank) { return Part(input, part_bytes, rank); };
  const auto from = [&](int rank) { return Part(output, part_bytes, rank); };
  if (algorithm == Algorithm::kDirect) {
    BeginDirect(subgroup, to, from);
    Copy(to(subgroup.rank()), from(subgroup.rank()).data());
    return subgroup.Await();
  }
  std::byte* parts = subgroup.Stage(RotatedBytes(subgroup, part_bytes));
  for (int j = 0; j < subgroup.size(); ++j)
    Copy(to(subgroup.After(j)), Part(parts, part_bytes, j).data());
  MUSTER_RETURN_IF_ERROR(ExchangeRotated(subgroup, parts, part_bytes));
  for (int j = 0; j < subgroup.size(); ++j)
    Copy(Part(parts, part_bytes, j), from(subgroup.Before(j)).data());
  return absl::OkStatus();
}

absl::Status VariableAllToAll(ProgressEngine& engine, Subgroup& subgroup, ConstArray input,
                              std::span<const std::size_t> input_offsets, Array output,
                              std::span<const std::size_t> output_offsets) {
  const std::size_t width = SizeOf(input.type);
  const auto labelled = [&](auto* all, std::span<const std::size_t> offsets, int rank) {
    Call label = engine.call();
    label.detail = 1;
    label.count = offsets[rank + 1] - offsets[rank];
    engine.Relabel(label);
    return std::span(all + (offsets[rank] * width), label.count * width);
  };
  const auto to = [&](int rank) {
    return labelled(static_cast<const std::byte*>(input.data), input_offsets, rank);
  };
  const auto from = [&](int rank) {
    return labelled(static_cast<std::byte*>(output.data), output_offsets, rank);
  };
  BeginDirect(subgroup, to, from);
  Copy(to(subgroup.rank()), from(subgroup.rank()).data());
  return subgroup.Await();
}

// The parts, and behind them what a round sends and what it receives: half of them each, at most.
std::size_t RotatedBytes(const Subgroup& subgroup, std::size_t part_bytes) {
  return 2 * static_cast<std::size_t>(subgroup.size()) * part_bytes;
}

// Bruck's all-to-all: part j travels in the rounds whose distances add up to j.
absl::Status ExchangeRotated(Subgroup& subgroup, std::byte* parts, std::size_t part_bytes) {
  std::byte* outgoing = Part(parts, part_bytes, subgroup.size()).data();
  std::byte* incoming = Part(outgoing, part_bytes, subgroup.size() / 2).data();
  for (int distance = 1; distance < subgroup.size(); distance *= 2) {
    std::size_t bytes = 0;
    for (int j = distance; j < subgroup.size(); j = (j + 1) | distance) {
      Copy(Part(parts, part_bytes, j), outgoing + bytes);
      bytes += part_bytes;
    }
    subgroup.Send(subgroup.After(distance), {outgoing, bytes});
    subgroup.Receive(subgroup.Before(distance), {incoming, bytes});
    MUSTER_RETURN_IF_ERROR(subgroup.Await());
    bytes = 0;
    for (int j = distance; j < subgroup.size(); j = (j + 1) | distance) {
      Copy({incoming + bytes, part_bytes}, Part(parts, part_bytes, j).data());
      bytes += part_bytes;
    }
  }
  return absl::OkStatus();
}

}  // namespace muster
