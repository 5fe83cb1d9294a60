#include "state/checkpoint/part_writer.h"

#include <algorithm>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include <absl/strings/str_format.h>

#include "base/interrupt.h"
#include "base/status.h"
#include "base/text.h"
#include "state/checkpoint/checksum.h"
#include "state/checkpoint/file_store.h"
#include "state/checkpoint/safetensors.h"
#include "state/state_buffer.h"

namespace muster {
namespace {

namespace fs = std::filesystem;

constexpr std::uint64_t kBlock = StateImage::kBlockBytes;
// The unit in which a state is shared out, compared and checked.
constexpr std::uint64_t kChunkBytes = 16 * kBlock;
// A file is kept on for so small a fraction of its bytes. The rest of it is wasted room.
constexpr std::uint64_t kLeastUsedFraction = 4;

const Manifest::Chunk* FindSame(const StoredShard& stored, const StateBuffer& buffer,
                                const Manifest::Chunk& chunk) {
  const auto entry = stored.entries.find(buffer.name);
  if (entry == stored.entries.end()) return nullptr;
  const std::vector<Manifest::Chunk>& chunks = entry->second.chunks;
  const auto found = std::ranges::lower_bound(chunks, chunk.begin, {}, &Manifest::Chunk::begin);
  return found != chunks.end() && found->HasSameBytes(chunk) ? &*found : nullptr;
}

// What a safetensors reader sees of some of a buffer's bytes.
StateBuffer Excerpt(const StateBuffer& buffer, std::uint64_t begin, std::uint64_t end) {
  if (end - begin == buffer.array.bytes()) return buffer;
  const std::size_t size = SizeOf(buffer.array.type);
  return {absl::StrFormat("%s[%d:%d]", buffer.name, begin / size, end / size),
          {nullptr, (end - begin) / size, buffer.array.type},
          {static_cast<std::int64_t>((end - begin) / size)}};
}

}  // namespace

PartWriter::PartWriter(const Part& part, Snapshot& state) : part_(part), state_(state) {
  // In turns, so that each has a like share of what changes, wherever that lies.
  std::vector<std::uint64_t> loads(part.writer.count);
  const State& buffers = state.image().buffers();
  for (std::size_t buffer = 0; buffer < buffers.size(); ++buffer) {
    const std::uint64_t bytes = buffers[buffer].array.bytes();
    for (std::uint64_t begin = 0; begin == 0 || begin < bytes; begin += kChunkBytes) {
      const auto lightest = std::ranges::min_element(loads);
      pieces_.push_back({.buffer = buffer,
                         .chunk = {begin, std::min(kChunkBytes, bytes - begin)},
                         .is_own = lightest - loads.begin() == part.writer.index});
      *lightest += pieces_.back().chunk.bytes;
    }
  }
}

const StateBuffer& PartWriter::BufferOf(const Piece& piece) const {
  return state_.image().buffers()[piece.buffer];
}

std::size_t PartWriter::FirstBlockOf(const Piece& piece) const {
  return state_.image().FirstBlock(piece.buffer) + (piece.chunk.begin / kBlock);
}

absl::StatusOr<std::uint64_t> PartWriter::Read(const Piece& piece, OutputFile* output) {
  MUSTER_RETURN_IF_ERROR(CheckInterrupt());
  Checksum checksum;
  const auto add = [&](std::span<const std::byte> bytes) { checksum.Add(bytes); };
  std::size_t block = FirstBlockOf(piece);
  for (std::uint64_t done = 0; done < piece.chunk.bytes; done += kBlock, ++block) {
    if (output == nullptr) {
      MUSTER_RETURN_IF_ERROR(state_.Visit(block, scratch_, add));
      continue;
    }
    MUSTER_ASSIGN_OR_RETURN(const std::span<const std::byte> bytes, state_.Read(block, scratch_));
    add(bytes);
    MUSTER_RETURN_IF_ERROR(output->Append(bytes));
  }
  return checksum.value();
}

void PartWriter::Release(const Piece& piece) {
  std::size_t block = FirstBlockOf(piece);
  for (std::uint64_t done = 0; done < piece.chunk.bytes; done += kBlock) state_.NoteSent(block++);
}

absl::Status PartWriter::Hash() {
  Checksum whole;
  whole.Add(std::as_bytes(std::span(state_.image().layout())));
  for (Piece& piece : pieces_) {
    MUSTER_ASSIGN_OR_RETURN(piece.chunk.checksum, Read(piece, nullptr));
    whole.Add(std::as_bytes(std::span(&piece.chunk.checksum, 1)));
    if (!piece.is_own) Release(piece);
    NoteFileProgress();
  }
  state_hash_ = whole.value();
  return absl::OkStatus();
}

bool PartWriter::Matches(const StoredShard& stored) const {
  return std::ranges::all_of(pieces_, [&](const Piece& piece) {
    return piece.chunk.bytes == 0 || FindSame(stored, BufferOf(piece), piece.chunk) != nullptr;
  });
}

void PartWriter::Reuse(const StoredShard& previous) {
  std::vector<std::uint64_t> unchanged(previous.files.size());
  for (const Piece& piece : pieces_) {
    if (const Manifest::Chunk* same = FindSame(previous, BufferOf(piece), piece.chunk))
      unchanged[same->file] += same->bytes;
  }
  std::map<std::size_t, std::size_t> reused;
  for (Piece& piece : pieces_) {
    const Manifest::Chunk* same = FindSame(previous, BufferOf(piece), piece.chunk);
    if (!piece.is_own || same == nullptr ||
        unchanged[same->file] < previous.files[same->file].bytes / kLeastUsedFraction) {
      continue;
    }
    const auto [file, is_new] = reused.emplace(same->file, files_.size());
    if (is_new) {
      originals_.push_back(previous.PathOf(same->file));
      FileName& name = files_.emplace_back(previous.files[same->file]).name;
      const std::string origin = previous.directory.filename();
      name.mark = name.mark.value_or(XXH3_64bits(origin.data(), origin.size()));
    }
    piece.chunk = *same;
    piece.chunk.file = file->second;
    piece.is_reused = true;
    Release(piece);
  }
}

absl::Status PartWriter::Write(const fs::path& directory) {
  absl::Status status = WriteFiles(directory);
  if (status.ok()) return status;
  FileStore& store = StoreOf(directory);
  for (const Manifest::File& file : files_) store.Remove(directory / file.name.Format());
  store.RemoveIfEmpty(directory);
  return status;
}

absl::Status PartWriter::WriteFiles(const fs::path& directory) {
  FileStore& store = StoreOf(directory);
  MUSTER_RETURN_IF_ERROR(store.CreateDirectories(directory));
  MUSTER_RETURN_IF_ERROR(WriteData(directory, /*is_whole=*/files_.empty()));
  for (std::size_t file = 0; file < originals_.size(); ++file)
    MUSTER_RETURN_IF_ERROR(store.Link(originals_[file], directory / files_[file].name.Format()));
  MUSTER_RETURN_IF_ERROR(store.SyncDirectory(directory));

  Manifest manifest = {part_.id, part_.shard, part_.writer, files_};
  for (const Piece& piece : pieces_) {
    if (!piece.is_own) continue;
    if (manifest.entries.empty() || manifest.entries.back().buffer.name != BufferOf(piece).name)
      manifest.entries.push_back({BufferOf(piece)});
    if (piece.chunk.bytes > 0) manifest.entries.back().chunks.push_back(piece.chunk);
  }
  const std::string text = FormatManifest(manifest);
  if (text.size() > Manifest::kMaxBytes) {
    return absl::InvalidArgumentError("the state's names and shapes take more than " +
                                      HumanBytes(Manifest::kMaxBytes));
  }
  FileName name = {.shard = part_.shard, .writer = part_.writer};
  if (part_.writer.count > 1) name.mark = state_hash_;
  return store.Put(directory / name.Format(), text);
}

absl::Status PartWriter::WriteData(const fs::path& directory, bool is_whole) {
  std::vector<Piece*> fresh;
  for (Piece& piece : pieces_) {
    if (piece.is_own && !piece.is_reused) fresh.push_back(&piece);
  }
  std::ranges::sort(fresh, {}, [&](const Piece* piece) {
    return std::pair(SafetensorsRank(BufferOf(*piece)), piece);
  });
  State excerpts;
  for (auto first = fresh.begin(); first != fresh.end();) {
    auto last = first;
    while (last + 1 != fresh.end() && last[1] == *last + 1 && last[1]->buffer == (*last)->buffer)
      ++last;
    excerpts.push_back(Excerpt(BufferOf(**first), (*first)->chunk.begin,
                               (*last)->chunk.begin + (*last)->chunk.bytes));
    first = last + 1;
  }
  MUSTER_ASSIGN_OR_RETURN(const std::string header, SafetensorsHeader(excerpts, part_.id.step));

  Manifest::File& file = files_.emplace_back(
      Manifest::File{.name = {FileName::Kind::kData, part_.shard, part_.writer},
                     .bytes = header.size(),
                     .header_bytes = header.size(),
                     .header_checksum = XXH3_64bits(header.data(), header.size())});
  // So that nobody who opens the file by its usual name gets half a model.
  if (!is_whole) file.name.mark = part_.attempt + part_.id.step;
  const fs::path path = directory / file.name.Format();
  MUSTER_ASSIGN_OR_RETURN(const std::unique_ptr<OutputFile> output, StoreOf(path).Create(path));
  MUSTER_RETURN_IF_ERROR(output->Append(std::as_bytes(std::span(header))));
  for (Piece* piece : fresh) {
    MUSTER_ASSIGN_OR_RETURN(const std::uint64_t checksum, Read(*piece, output.get()));
    if (checksum != piece->chunk.checksum) return StateChangedError();
    Release(*piece);
    piece->chunk.file = files_.size() - 1;
    piece->chunk.file_offset = std::exchange(file.bytes, file.bytes + piece->chunk.bytes);
    written_bytes_ += piece->chunk.bytes;
  }
  return output->Finish();
}

}  // namespace muster
