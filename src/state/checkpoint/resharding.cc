#include "state/checkpoint/resharding.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include <absl/strings/str_format.h>

#include "base/array_bytes.h"
#include "base/status.h"
#include "base/text.h"
#include "state/region.h"
#include "state/state_buffer.h"

namespace muster {
namespace {

using ChunkRead = StoredCheckpoint::ChunkRead;

struct Source {
  const StoredShard* shard = nullptr;
  const Manifest::Entry* entry = nullptr;

  const StateBuffer& buffer() const { return entry->buffer; }
};

bool IsPlaced(const StateBuffer& buffer) { return !buffer.global_shape.empty(); }

bool IsPart(const StateBuffer& buffer) {
  return IsPlaced(buffer) && buffer.shape != buffer.global_shape;
}

absl::Status CannotReshard(const StoredCheckpoint& stored, int ranks, absl::string_view why) {
  return absl::FailedPreconditionError(absl::StrFormat(
      "the checkpoint %s was written with %d ranks per replica, and cannot be read with %d: %s. "
      "Resume with the same number, or get its arrays with `muster checkpoint export`",
      QuotedPath(stored.path()), stored.shards(), ranks, why));
}

// The stored parts that hold `target` between them, each of its elements once.
absl::StatusOr<std::vector<Source>> FindSources(StoredCheckpoint& stored, const StateBuffer& target,
                                                int nearest) {
  const auto find = [&](const StoredShard* shard) -> std::optional<Source> {
    const auto found = shard->entries.find(target.name);
    if (found == shard->entries.end() || !CanReceive(target, found->second.buffer)) return {};
    return Source{shard, &found->second};
  };
  MUSTER_ASSIGN_OR_RETURN(const StoredShard* first, stored.ReadShard(nearest));
  if (const std::optional<Source> own = find(first);
      own && Overlap(own->buffer(), target).bytes() == target.array.bytes()) {
    return std::vector{*own};
  }

  MUSTER_ASSIGN_OR_RETURN(const std::vector<const StoredShard*> shards, stored.ReadShards());
  std::map<std::pair<std::vector<std::int64_t>, std::vector<std::int64_t>>, Source> by_place;
  for (const StoredShard* shard : shards) {
    const std::optional<Source> source = find(shard);
    if (source && IsPlaced(source->buffer()) && Overlap(source->buffer(), target).bytes() > 0)
      by_place.emplace(std::pair(source->buffer().offset, source->buffer().shape), *source);
  }
  std::vector<Source> sources;
  std::uint64_t bytes = 0;
  bool are_apart = true;
  for (const auto& [place, source] : by_place) {
    are_apart &= sources.empty() || Overlap(sources.back().buffer(), source.buffer()).bytes() == 0;
    bytes += Overlap(source.buffer(), target).bytes();
    sources.push_back(source);
  }
  if (are_apart && bytes == target.array.bytes()) return sources;
  return absl::FailedPreconditionError(absl::StrFormat(
      "the parts of %s in the checkpoint %s overlap or leave a gap; check their offsets",
      Quoted(target.name), QuotedPath(stored.path())));
}

void AddReads(const Source& source, const StateBuffer& target, std::vector<ChunkRead>& reads) {
  const Overlap overlap(source.buffer(), target);
  const std::uint64_t bytes = target.array.bytes();
  const bool is_direct =
      !target.device && overlap.bytes() == bytes && source.buffer().array.bytes() == bytes;
  for (const Manifest::Chunk& chunk : source.entry->chunks) {
    if (!overlap.Touches(chunk.begin, chunk.bytes)) continue;
    ChunkRead& read = reads.emplace_back(ChunkRead{source.shard, source.entry, &chunk});
    if (is_direct) {
      read.memory = &BytesOf(target.array)[chunk.begin];
    } else {
      read.take = [overlap, &target](std::uint64_t begin, std::span<const std::byte> piece) {
        return overlap.Copy(begin, piece, target);
      };
    }
  }
}

bool IsSameInAll(const Manifest::Entry& entry, const std::vector<const StoredShard*>& shards) {
  return std::ranges::all_of(shards, [&](const StoredShard* shard) {
    const auto other = shard->entries.find(entry.buffer.name);
    return other != shard->entries.end() &&
           DescribeBuffer(other->second.buffer) == DescribeBuffer(entry.buffer) &&
           std::ranges::equal(other->second.chunks, entry.chunks, &Manifest::Chunk::HasSameBytes);
  });
}

absl::StatusOr<State> WholeLayout(StoredCheckpoint& stored, int ranks) {
  MUSTER_ASSIGN_OR_RETURN(const std::vector<WholeBuffer> buffers, ListWholeBuffers(stored));
  State layout;
  for (const auto& [buffer, shard] : buffers) {
    if (shard) {
      return CannotReshard(stored, ranks,
                           absl::StrFormat("its shards differ in %s, which has no global shape",
                                           Quoted(buffer.name)));
    }
    layout.push_back(buffer);
  }
  return layout;
}

absl::Status CheckRoom(const State& layout, State& targets) {
  std::ranges::for_each(targets, FillInShape);
  std::ranges::sort(targets, {}, &StateBuffer::name);
  const auto fits = [](const StateBuffer& stored, const StateBuffer& target) {
    return target.name == stored.name && CheckBuffer(target).ok() && CanReceive(target, stored) &&
           (target.array.data != nullptr || target.array.count == 0);
  };
  if (std::ranges::equal(layout, targets, fits)) return absl::OkStatus();
  return absl::InternalError("there is no room for some buffer of the checkpoint");
}

}  // namespace

absl::StatusOr<std::vector<WholeBuffer>> ListWholeBuffers(StoredCheckpoint& stored) {
  MUSTER_ASSIGN_OR_RETURN(const std::vector<const StoredShard*> shards, stored.ReadShards());
  std::vector<WholeBuffer> buffers;
  std::set<std::string> listed;
  for (int index = 0; index < std::ssize(shards); ++index) {
    for (const auto& [name, entry] : shards[index]->entries) {
      if (listed.contains(name)) continue;
      WholeBuffer& whole = buffers.emplace_back(WholeBuffer{WholeOf(entry.buffer)});
      if (IsPlaced(entry.buffer) || IsSameInAll(entry, shards)) {
        listed.insert(name);
        // Before anybody takes memory for a tensor that the files cannot fill.
        MUSTER_RETURN_IF_ERROR(FindSources(stored, whole.buffer, index).status());
      } else {
        whole.shard = index;
      }
    }
  }
  std::ranges::sort(buffers, {}, [](auto& each) { return std::tie(each.buffer.name, each.shard); });
  return buffers;
}

absl::Status ReadBuffers(StoredCheckpoint& stored, const State& targets, int nearest) {
  std::vector<ChunkRead> reads;
  for (const StateBuffer& target : targets) {
    MUSTER_ASSIGN_OR_RETURN(const std::vector<Source> sources,
                            FindSources(stored, target, nearest));
    for (const Source& source : sources) AddReads(source, target, reads);
  }
  return stored.Read(std::move(reads));
}

absl::Status ReadState(StoredCheckpoint& stored, Shard shard, Allocate allocate) {
  const bool reshards = stored.shards() != shard.count;
  const int nearest = reshards ? 0 : shard.index;
  MUSTER_ASSIGN_OR_RETURN(const StoredShard* own, stored.ReadShard(nearest));
  State layout;
  for (const auto& [name, entry] : own->entries) layout.push_back(entry.buffer);
  const bool has_places = std::ranges::any_of(layout, IsPlaced);
  if (reshards) {
    MUSTER_ASSIGN_OR_RETURN(layout, WholeLayout(stored, shard.count));
  }
  MUSTER_ASSIGN_OR_RETURN(State targets, allocate(layout));
  MUSTER_RETURN_IF_ERROR(CheckRoom(layout, targets));
  // Buffers that merely look alike may well be different layers.
  if (reshards && !has_places && std::ranges::none_of(targets, IsPart))
    return CannotReshard(stored, shard.count, "no buffer has a global shape");
  return ReadBuffers(stored, targets, nearest);
}

}  // namespace muster
