#include "state/checkpoint/part_files.h"

#include <algorithm>
#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/strings/str_format.h>
#include <xxhash.h>

#include "base/interrupt.h"
#include "base/status.h"
#include "base/text.h"
#include "state/checkpoint/files.h"
#include "state/checkpoint/safetensors.h"

namespace muster {
namespace {

// Small enough to be in the cache still when it is hashed.
constexpr std::size_t kPieceBytes = std::size_t{1} << 20U;

// Calls `move(offset, size)` for each piece of `bytes`, and hashes what it returns.
absl::StatusOr<std::uint64_t> HashPieces(
    std::uint64_t bytes,
    absl::FunctionRef<absl::StatusOr<const std::byte*>(std::uint64_t, std::size_t)> move) {
  const std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> hash(XXH3_createState(),
                                                                      XXH3_freeState);
  if (hash == nullptr) return absl::ResourceExhaustedError("there is no memory for a checksum");
  XXH3_64bits_reset(hash.get());
  for (std::uint64_t offset = 0; offset < bytes; offset += kPieceBytes) {
    MUSTER_RETURN_IF_ERROR(CheckInterrupt());
    const std::size_t size = std::min<std::uint64_t>(kPieceBytes, bytes - offset);
    MUSTER_ASSIGN_OR_RETURN(const std::byte* piece, move(offset, size));
    XXH3_64bits_update(hash.get(), piece, size);
  }
  return XXH3_64bits_digest(hash.get());
}

absl::StatusOr<std::uint64_t> WriteAndHash(OutputFile& file, Snapshot& state,
                                           const StateBuffer& buffer, std::span<std::byte> piece) {
  return HashPieces(buffer.array.bytes(),
                    [&](std::uint64_t, std::size_t size) -> absl::StatusOr<const std::byte*> {
                      MUSTER_RETURN_IF_ERROR(state.Read(buffer.name, piece.first(size)));
                      MUSTER_RETURN_IF_ERROR(file.Append(piece.first(size)));
                      return piece.data();
                    });
}

absl::Status ReadAndCheck(const InputFile& file, void* data, std::uint64_t bytes,
                          std::uint64_t checksum, absl::string_view what) {
  std::vector<std::byte> scratch(data == nullptr ? std::min<std::uint64_t>(bytes, kPieceBytes) : 0);
  const auto read = [&](std::uint64_t offset,
                        std::size_t size) -> absl::StatusOr<const std::byte*> {
    std::byte* piece = data == nullptr ? scratch.data() : static_cast<std::byte*>(data) + offset;
    MUSTER_RETURN_IF_ERROR(file.Read({piece, size}));
    return piece;
  };
  MUSTER_ASSIGN_OR_RETURN(const std::uint64_t found, HashPieces(bytes, read));
  if (found == checksum) return absl::OkStatus();
  return file.Damaged(absl::StrFormat("the checksum of %s is wrong", what));
}

absl::StatusOr<InputFile> OpenData(const std::filesystem::path& folder, const Manifest& manifest) {
  const Part part = {manifest.id, manifest.shard};
  MUSTER_ASSIGN_OR_RETURN(InputFile file, InputFile::Open(folder / part.Name() / Part::kDataFile));
  if (file.size() == manifest.FileBytes()) return file;
  return file.Damaged(absl::StrFormat("it has %d bytes, and its manifest says %d", file.size(),
                                      manifest.FileBytes()));
}

}  // namespace

absl::Status WritePart(const Part& part, Snapshot& state, TempPart& temp_part) {
  MUSTER_ASSIGN_OR_RETURN(const State ordered, InSafetensorsOrder(state.layout()));
  MUSTER_ASSIGN_OR_RETURN(const std::string header, SafetensorsHeader(ordered, part.id.step));
  Manifest manifest = {.id = part.id, .shard = part.shard, .header_bytes = header.size()};
  manifest.header_checksum = XXH3_64bits(header.data(), header.size());
  MUSTER_RETURN_IF_ERROR(temp_part.data().Append(std::as_bytes(std::span(header))));
  std::vector<std::byte> piece(std::min<std::uint64_t>(state.bytes(), kPieceBytes));
  for (const StateBuffer& buffer : ordered) {
    MUSTER_ASSIGN_OR_RETURN(const std::uint64_t checksum,
                            WriteAndHash(temp_part.data(), state, buffer, piece));
    manifest.entries.push_back({buffer, checksum});
  }
  MUSTER_RETURN_IF_ERROR(temp_part.data().Sync());

  const std::string text = FormatManifest(manifest);
  if (text.size() > Manifest::kMaxBytes) {
    return absl::InvalidArgumentError("the state's names and shapes take more than " +
                                      HumanBytes(Manifest::kMaxBytes));
  }
  MUSTER_ASSIGN_OR_RETURN(OutputFile file,
                          OutputFile::Create(temp_part.path() / Part::kManifestFile));
  MUSTER_RETURN_IF_ERROR(file.Append(std::as_bytes(std::span(text))));
  return file.Sync();
}

absl::StatusOr<Manifest> InspectPart(const std::filesystem::path& folder, const Part& part) {
  const std::filesystem::path path = folder / part.Name() / Part::kManifestFile;
  MUSTER_ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
  if (file.size() > Manifest::kMaxBytes) {
    return file.Damaged("it is over a manifest's limit of " + HumanBytes(Manifest::kMaxBytes));
  }
  std::string text(file.size(), '\0');
  MUSTER_RETURN_IF_ERROR(file.Read(std::as_writable_bytes(std::span(text))));

  absl::StatusOr<Manifest> manifest = ParseManifest(text);
  if (absl::IsDataLoss(manifest.status())) return file.Damaged(manifest.status().message());
  if (!manifest.ok()) return WithContext(manifest.status(), "cannot read " + QuotedPath(path));
  if (const Part own = {manifest->id, manifest->shard}; own != part) {
    return file.Damaged("it belongs in " + own.Name());
  }
  MUSTER_RETURN_IF_ERROR(OpenData(folder, *manifest).status());
  return manifest;
}

absl::Status ReadData(const std::filesystem::path& folder, const Manifest& manifest) {
  MUSTER_ASSIGN_OR_RETURN(const InputFile file, OpenData(folder, manifest));
  MUSTER_RETURN_IF_ERROR(
      ReadAndCheck(file, nullptr, manifest.header_bytes, manifest.header_checksum, "its header"));
  for (const auto& [buffer, checksum] : manifest.entries) {
    MUSTER_RETURN_IF_ERROR(ReadAndCheck(file, buffer.array.data, buffer.array.bytes(), checksum,
                                        "the buffer " + Quoted(buffer.name)));
  }
  return absl::OkStatus();
}

}  // namespace muster
