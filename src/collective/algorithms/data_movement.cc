#include "collective/algorithms/data_movement.h"

#include <algorithm>

#include "base/status.h"

namespace muster {
namespace {

// Each rank sends to(other) to every other, and receives from(other), in one round.
template <typename To, typename From>
void BeginDirect(Team& team, const To& to, const From& from) {
  for (const int other : team.others()) team.Send(other, to(other));
  for (const int other : team.others()) team.Receive(other, from(other));
}

// Each rank sends `up` to the hub, which puts it in from(rank). Once the hub has heard from all, it
// sends each to(rank), which that rank puts in `down`.
template <typename From, typename To>
absl::Status Star(Team& team, int hub, ConstBytes up, const From& from, const To& to, Bytes down) {
  if (team.rank() != hub) {
    team.Send(hub, up);
    team.Receive(hub, down);
    return team.Await();
  }
  for (const int other : team.others()) team.Receive(other, from(other));
  MUSTER_RETURN_IF_ERROR(team.Await());
  for (const int other : team.others()) team.Send(other, to(other));
  return team.Await();
}

Bytes Nothing(int /*rank*/) { return {}; }

template <typename Byte>
std::span<Byte> Part(Byte* all, std::size_t part_bytes, int rank) {
  return {all + (static_cast<std::size_t>(rank) * part_bytes), part_bytes};
}

// In each round every rank sends a frame twice as far as before, so all hear from all. The frames
// that are edges of the root's binomial tree carry the data.
absl::Status Disseminate(Team& team, Bytes data, int root) {
  const int from_root = team.Before(root);
  for (int distance = 1; distance < team.size(); distance *= 2) {
    const bool gives = from_root < distance && from_root + distance < team.size();
    const bool gets = from_root >= distance && from_root < 2 * distance;
    team.Send(team.After(distance), gives ? data : Bytes());
    team.Receive(team.Before(distance), gets ? data : Bytes());
    MUSTER_RETURN_IF_ERROR(team.Await());
  }
  return absl::OkStatus();
}

// Passes the data along the ring, piece by piece.
absl::Status Chain(Team& team, Bytes data, int root) {
  MUSTER_RETURN_IF_ERROR(Disseminate(team, {}, root));
  const std::size_t piece_bytes = team.tuning().ring_piece_bytes;
  for (std::size_t offset = 0; offset < data.size(); offset += piece_bytes) {
    const Bytes piece = data.subspan(offset, std::min(piece_bytes, data.size() - offset));
    if (team.rank() != root) team.Expect(team.Before(1), piece);
    MUSTER_RETURN_IF_ERROR(team.Await(team.tuning().ring_window));
    if (team.After(1) != root) team.Post(team.After(1), piece);
  }
  return team.Await();
}

// Bruck's allgather, in place: each round doubles the run of parts that a rank has, which starts
// with its own. A run that passes the end of the buffer travels as two messages.
absl::Status AllgatherByDoubling(Team& team, std::byte* all, PartOffsets offsets) {
  const int size = team.size();
  const auto between = [&](int first, int end) {
    return Bytes(all + offsets(first), all + offsets(std::min(end, size)));
  };
  for (int distance = 1; distance < size; distance *= 2) {
    const int parts = std::min(distance, size - distance);
    const int own_end = team.rank() + parts;
    team.Send(team.Before(distance), between(team.rank(), own_end));
    if (own_end > size) team.Send(team.Before(distance), between(0, own_end - size));

    const int from = team.After(distance);
    team.Receive(from, between(from, from + parts));
    if (from + parts > size) {
      MUSTER_RETURN_IF_ERROR(team.Await(Mesh::kMaxUnsent));
      team.Receive(from, between(0, from + parts - size));
    }
    MUSTER_RETURN_IF_ERROR(team.Await());
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Barrier(Team& team, Algorithm algorithm) { return Broadcast(team, algorithm, {}, 0); }

absl::Status Broadcast(Team& team, Algorithm algorithm, Bytes data, int root) {
  if (algorithm == Algorithm::kLog) return Disseminate(team, data, root);
  if (algorithm == Algorithm::kRing) return Chain(team, data, root);
  const auto to = [&](int /*rank*/) { return team.rank() == root ? data : Bytes(); };
  if (algorithm == Algorithm::kStar) return Star(team, root, {}, Nothing, to, data);
  BeginDirect(team, to, [&](int rank) { return rank == root ? data : Bytes(); });
  return team.Await();
}

absl::Status Allgather(Team& team, Algorithm algorithm, ConstBytes own, std::byte* all,
                       PartOffsets offsets) {
  const auto part = [&](int rank) { return Bytes(all + offsets(rank), all + offsets(rank + 1)); };
  if (algorithm == Algorithm::kDirect) {
    BeginDirect(team, [own](int /*rank*/) { return own; }, part);
  }
  Copy(own, part(team.rank()).data());
  if (algorithm == Algorithm::kDirect) return team.Await();
  if (algorithm == Algorithm::kLog) return AllgatherByDoubling(team, all, offsets);
  const Bytes whole(all, offsets(team.size()));
  return Star(team, 0, own, part, [whole](int /*rank*/) { return whole; }, whole);
}

absl::Status Allgather(Team& team, Algorithm algorithm, ConstBytes own, std::byte* all) {
  return Allgather(team, algorithm, own, all,
                   [&own](int rank) { return static_cast<std::size_t>(rank) * own.size(); });
}

absl::Status Gather(Team& team, Algorithm algorithm, ConstBytes own, std::byte* all, int root) {
  const bool is_root = team.rank() == root;
  if (algorithm == Algorithm::kLog) {
    if (!is_root) all = team.Stage(own.size() * static_cast<std::size_t>(team.size()));
    return Allgather(team, algorithm, own, all);
  }
  const auto from = [&](int rank) { return is_root ? Part(all, own.size(), rank) : Bytes(); };
  if (is_root) Copy(own, from(root).data());
  if (algorithm == Algorithm::kStar) return Star(team, root, own, from, Nothing, {});
  BeginDirect(team, [&](int rank) { return rank == root ? own : ConstBytes(); }, from);
  return team.Await();
}

absl::Status Scatter(Team& team, Algorithm algorithm, const std::byte* all, Bytes own, int root) {
  const bool is_root = team.rank() == root;
  if (algorithm == Algorithm::kLog) {
    const std::size_t bytes = own.size() * static_cast<std::size_t>(team.size());
    std::byte* staged = team.Stage(bytes);
    if (is_root) Copy({all, bytes}, staged);
    MUSTER_RETURN_IF_ERROR(Disseminate(team, {staged, bytes}, root));
    Copy(Part(staged, own.size(), team.rank()), own.data());
    return absl::OkStatus();
  }
  const auto to = [&](int rank) { return is_root ? Part(all, own.size(), rank) : ConstBytes(); };
  if (is_root) Copy(to(root), own.data());
  if (algorithm == Algorithm::kStar) return Star(team, root, {}, Nothing, to, own);
  BeginDirect(team, to, [&](int rank) { return rank == root ? own : Bytes(); });
  return team.Await();
}

absl::Status AllToAll(Team& team, Algorithm algorithm, const std::byte* input, std::byte* output,
                      std::size_t part_bytes) {
  const auto to = [&](int rank) { return Part(input, part_bytes, rank); };
  const auto from = [&](int rank) { return Part(output, part_bytes, rank); };
  if (algorithm == Algorithm::kDirect) {
    BeginDirect(team, to, from);
    Copy(to(team.rank()), from(team.rank()).data());
    return team.Await();
  }
  std::byte* parts = team.Stage(RotatedBytes(team, part_bytes));
  for (int j = 0; j < team.size(); ++j) Copy(to(team.After(j)), Part(parts, part_bytes, j).data());
  MUSTER_RETURN_IF_ERROR(ExchangeRotated(team, parts, part_bytes));
  for (int j = 0; j < team.size(); ++j)
    Copy(Part(parts, part_bytes, j), from(team.Before(j)).data());
  return absl::OkStatus();
}

absl::Status VariableAllToAll(Mesh& mesh, Team& team, ConstArray input,
                              std::span<const std::size_t> input_offsets, Array output,
                              std::span<const std::size_t> output_offsets) {
  const std::size_t width = SizeOf(input.type);
  const auto labelled = [&](auto* all, std::span<const std::size_t> offsets, int rank) {
    Call label = mesh.call();
    label.detail = 1;
    label.count = offsets[rank + 1] - offsets[rank];
    mesh.Relabel(label);
    return std::span(all + (offsets[rank] * width), label.count * width);
  };
  const auto to = [&](int rank) {
    return labelled(static_cast<const std::byte*>(input.data), input_offsets, rank);
  };
  const auto from = [&](int rank) {
    return labelled(static_cast<std::byte*>(output.data), output_offsets, rank);
  };
  BeginDirect(team, to, from);
  Copy(to(team.rank()), from(team.rank()).data());
  return team.Await();
}

// The parts, and behind them what a round sends and what it receives: half of them each, at most.
std::size_t RotatedBytes(const Team& team, std::size_t part_bytes) {
  return 2 * static_cast<std::size_t>(team.size()) * part_bytes;
}

// Bruck's all-to-all: part j travels in the rounds whose distances add up to j.
absl::Status ExchangeRotated(Team& team, std::byte* parts, std::size_t part_bytes) {
  std::byte* outgoing = Part(parts, part_bytes, team.size()).data();
  std::byte* incoming = Part(outgoing, part_bytes, team.size() / 2).data();
  for (int distance = 1; distance < team.size(); distance *= 2) {
    std::size_t bytes = 0;
    for (int j = distance; j < team.size(); j = (j + 1) | distance) {
      Copy(Part(parts, part_bytes, j), outgoing + bytes);
      bytes += part_bytes;
    }
    team.Send(team.After(distance), {outgoing, bytes});
    team.Receive(team.Before(distance), {incoming, bytes});
    MUSTER_RETURN_IF_ERROR(team.Await());
    bytes = 0;
    for (int j = distance; j < team.size(); j = (j + 1) | distance) {
      Copy({incoming + bytes, part_bytes}, Part(parts, part_bytes, j).data());
      bytes += part_bytes;
    }
  }
  return absl::OkStatus();
}

}  // namespace muster
