#include "state/checkpoint/stored_checkpoint.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include <absl/strings/str_format.h>

#include "base/interrupt.h"
#include "base/status.h"
#include "base/text.h"
#include "state/checkpoint/checksum.h"
#include "state/state_buffer.h"

namespace muster {
namespace {

namespace fs = std::filesystem;

// Small enough to be in the cache still when it is hashed.
constexpr std::size_t kPieceBytes = std::size_t{1} << 20U;

absl::StatusOr<std::unique_ptr<InputFile>> OpenWithSize(const fs::path& path, std::uint64_t bytes) {
  MUSTER_ASSIGN_OR_RETURN(std::unique_ptr<InputFile> file, StoreOf(path).Open(path));
  if (file->size() == bytes) return file;
  return DamageError(
      path, absl::StrFormat("it has %d bytes, and its manifest says %d", file->size(), bytes));
}

absl::StatusOr<Manifest> ReadManifest(const fs::path& path) {
  MUSTER_ASSIGN_OR_RETURN(const std::string text, ReadText(path, Manifest::kMaxBytes));
  absl::StatusOr<Manifest> manifest = ParseManifest(text);
  if (absl::IsDataLoss(manifest.status())) return DamageError(path, manifest.status().message());
  if (!manifest.ok()) return WithContext(manifest.status(), "cannot read " + QuotedPath(path));
  return manifest;
}

// So that a reader takes no more memory than the files fill, and leaves none of it unwritten.
absl::Status CheckChunks(StoredShard& shard) {
  std::vector<std::uint64_t> used(shard.files.size());
  for (auto& [name, entry] : shard.entries) {
    std::ranges::sort(entry.chunks, {}, &Manifest::Chunk::begin);
    std::uint64_t end = 0;
    const bool fit = std::ranges::all_of(entry.chunks, [&](const Manifest::Chunk& chunk) {
      return std::exchange(end, end + chunk.bytes) == chunk.begin &&
             (used[chunk.file] += chunk.bytes) <= shard.files[chunk.file].bytes;
    });
    if (!fit || end != entry.buffer.array.bytes())
      return DamageError(shard.directory, "its manifests do not cover the buffer " + Quoted(name));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::optional<Checkpoint>> IdentifyCheckpoint(const fs::path& directory) {
  MUSTER_ASSIGN_OR_RETURN(const std::vector<FileName> names, ListManifests(directory));
  if (names.empty()) return std::nullopt;
  MUSTER_ASSIGN_OR_RETURN(const Manifest manifest, ReadManifest(directory / names[0].Format()));
  return Checkpoint{manifest.id, {directory}, HasAllParts(names)};
}

absl::StatusOr<StoredCheckpoint> StoredCheckpoint::Open(const Checkpoint& checkpoint) {
  StoredCheckpoint stored;
  stored.checkpoint_ = checkpoint;
  absl::StatusOr<std::vector<FileName>> manifests = ListManifests(stored.path());
  if (absl::IsUnavailable(manifests.status())) return manifests.status();
  if (!manifests.ok()) return absl::DataLossError(manifests.status().message());
  stored.manifests_ = *std::move(manifests);
  if (stored.manifests_.empty()) return DamageError(stored.path(), "it has no manifest.txt");
  if (!HasAllParts(stored.manifests_))
    return DamageError(stored.path(), "it lacks the manifest of some shard or writer");
  stored.shards_ = stored.manifests_[0].shard.count;
  if (checkpoint.directories.size() > 1) {
    stored.manifests_ = {FileName()};
    stored.shards_ = static_cast<int>(checkpoint.directories.size());
  }
  return stored;
}

std::optional<absl::Time> StoredCheckpoint::WrittenAt() const {
  return StoreOf(path()).Modified(path() / manifests_[0].Format());
}

absl::StatusOr<const StoredShard*> StoredCheckpoint::ReadShard(int index) {
  if (const auto known = read_.find(index); known != read_.end()) return &known->second;
  const bool has_own_directory = checkpoint_.directories.size() > 1;
  StoredShard shard = {.directory = checkpoint_.directories[has_own_directory ? index : 0]};
  for (const FileName& name : manifests_) {
    if (has_own_directory || name.shard.index == index)
      MUSTER_RETURN_IF_ERROR(AddPart(name, index, shard));
  }
  MUSTER_RETURN_IF_ERROR(CheckChunks(shard));
  return &(read_[index] = std::move(shard));
}

absl::StatusOr<std::vector<const StoredShard*>> StoredCheckpoint::ReadShards() {
  std::vector<const StoredShard*> all;
  for (int index = 0; index < shards_; ++index) {
    MUSTER_ASSIGN_OR_RETURN(all.emplace_back(), ReadShard(index));
  }
  return all;
}

absl::Status StoredCheckpoint::AddPart(const FileName& name, int index, StoredShard& shard) const {
  MUSTER_RETURN_IF_ERROR(CheckInterrupt());
  const fs::path path = shard.directory / name.Format();
  MUSTER_ASSIGN_OR_RETURN(const Manifest manifest, ReadManifest(path));
  if (manifest.id != id())
    return DamageError(path, "it belongs in " + DirectoryName{manifest.id}.Format());
  if (manifest.shard != Shard{index, shards_} || manifest.writer != name.writer)
    return DamageError(path, "it is another shard's or writer's");

  // Several writers may refer to one file.
  std::map<FileName, std::size_t> known;
  for (const Manifest::File& file : shard.files) known.emplace(file.name, known.size());
  std::vector<std::size_t> files;
  for (const Manifest::File& file : manifest.files) {
    const auto [place, is_new] = known.emplace(file.name, known.size());
    files.push_back(place->second);
    if (is_new) {
      shard.files.push_back(file);
      MUSTER_RETURN_IF_ERROR(OpenWithSize(shard.PathOf(files.back()), file.bytes).status());
    }
    if (shard.files[files.back()] != file)
      return DamageError(path, "it disagrees with another about " + file.name.Format());
  }
  for (const auto& [buffer, chunks] : manifest.entries) {
    Manifest::Entry& entry =
        shard.entries.try_emplace(buffer.name, Manifest::Entry{buffer}).first->second;
    if (DescribeBuffer(entry.buffer) != DescribeBuffer(buffer))
      return DamageError(path, "it disagrees with another about " + Quoted(buffer.name));
    for (Manifest::Chunk chunk : chunks) {
      chunk.file = files[chunk.file];
      entry.chunks.push_back(chunk);
    }
  }
  return absl::OkStatus();
}

absl::Status StoredCheckpoint::Read(std::vector<ChunkRead> reads) {
  std::ranges::sort(reads, {}, [](const ChunkRead& read) {
    return std::tuple(read.shard, read.chunk->file, read.chunk->file_offset);
  });
  for (const ChunkRead& read : reads) {
    MUSTER_RETURN_IF_ERROR(OpenData(*read.shard, read.chunk->file));
    MUSTER_RETURN_IF_ERROR(ReadAndCheck(read, "the buffer " + Quoted(read.entry->buffer.name)));
  }
  return absl::OkStatus();
}

absl::Status StoredCheckpoint::Verify() {
  MUSTER_ASSIGN_OR_RETURN(const std::vector<const StoredShard*> all, ReadShards());
  std::vector<ChunkRead> reads;
  for (const StoredShard* shard : all) {
    for (const auto& [name, entry] : shard->entries) {
      for (const Manifest::Chunk& chunk : entry.chunks) reads.push_back({shard, &entry, &chunk});
    }
  }
  return Read(std::move(reads));
}

absl::Status StoredCheckpoint::OpenData(const StoredShard& shard, std::size_t file) {
  const fs::path path = shard.PathOf(file);
  const Manifest::File& described = shard.files[file];
  if (path != open_path_) {
    MUSTER_ASSIGN_OR_RETURN(open_file_, OpenWithSize(path, described.bytes));
    open_path_ = path;
  }
  if (checked_headers_.contains(path)) return absl::OkStatus();
  const Manifest::Chunk header = {0, described.header_bytes, described.header_checksum};
  MUSTER_RETURN_IF_ERROR(ReadAndCheck({.chunk = &header}, "its header"));
  checked_headers_.insert(path);
  return absl::OkStatus();
}

absl::Status StoredCheckpoint::ReadAndCheck(const ChunkRead& read, const std::string& what) {
  const Manifest::Chunk& chunk = *read.chunk;
  Checksum checksum;
  for (std::uint64_t done = 0; done < chunk.bytes; done += kPieceBytes) {
    MUSTER_RETURN_IF_ERROR(CheckInterrupt());
    const std::size_t size = std::min<std::uint64_t>(kPieceBytes, chunk.bytes - done);
    if (read.memory == nullptr && piece_.size() < size) piece_.resize(size);
    const std::span piece(read.memory == nullptr ? piece_.data() : read.memory + done, size);
    MUSTER_RETURN_IF_ERROR(open_file_->Read(chunk.file_offset + done, piece));
    checksum.Add(piece);
    if (read.take) MUSTER_RETURN_IF_ERROR(read.take(chunk.begin + done, piece));
  }
  if (checksum.value() == chunk.checksum) return absl::OkStatus();
  return DamageError(open_path_, absl::StrFormat("the checksum of %s is wrong", what));
}

}  // namespace muster
