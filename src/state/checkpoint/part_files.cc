#include "state/checkpoint/part_files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstdio>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>
#include <absl/time/clock.h>
#include <xxhash.h>

#include "base/interrupt.h"
#include "base/log.h"
#include "base/random.h"
#include "base/status.h"
#include "base/text.h"
#include "state/checkpoint/files.h"
#include "state/checkpoint/safetensors.h"

namespace muster {
namespace {

namespace fs = std::filesystem;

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

absl::StatusOr<InputFile> OpenData(const fs::path& folder, const Manifest& manifest) {
  const Part part = {manifest.id, manifest.shard};
  MUSTER_ASSIGN_OR_RETURN(InputFile file, InputFile::Open(folder / part.Name() / Part::kDataFile));
  if (file.size() == manifest.FileBytes()) return file;
  return file.Damaged(absl::StrFormat("it has %d bytes, and its manifest says %d", file.size(),
                                      manifest.FileBytes()));
}

// Then the part's name, the writer's host and a random number, with underscores between.
constexpr absl::string_view kTempPartPrefix = ".muster-draft-";

// Many shared file systems keep locks to each host, so a writer elsewhere is dead only when it has
// also written nothing for this long.
constexpr absl::Duration kMaxSilence = absl::Minutes(10);

bool LongSilent(const fs::path& path) {
  struct stat status = {};
  return stat(path.c_str(), &status) == 0 &&
         absl::Now() - absl::TimeFromTimespec(status.st_mtim) > kMaxSilence;
}

// True if it is gone.
bool RemoveIfDead(const fs::path& temp_part, bool same_host) {
  const fs::path data = temp_part / Part::kDataFile;
  const UniqueFd fd(open(data.c_str(), O_WRONLY | O_CLOEXEC | O_NONBLOCK | O_NOFOLLOW));
  if (!fd.valid()) return (same_host || LongSilent(temp_part)) && rmdir(temp_part.c_str()) == 0;
  const bool locked = flock(fd.get(), LOCK_EX | LOCK_NB) == 0;
  if (!locked && errno == EWOULDBLOCK) return false;
  if (!(locked && same_host) && !LongSilent(data)) return false;
  if (!HoldsOnlyOurFiles(temp_part)) return false;
  const absl::Status removed = Discard(temp_part);
  if (!removed.ok()) LogWarning(removed.message());
  return removed.ok();
}

}  // namespace

TempPart::~TempPart() { Drop(); }

void TempPart::Drop() {
  data_.reset();  // NFS would keep a file that is open, and with it the directory.
  if (!path_.empty()) Erase(std::exchange(path_, {}));
}

absl::Status TempPart::Begin(const fs::path& folder, const Part& part) {
  // Until it is locked a temporary part looks dead, and another writer's sweep may take it.
  constexpr int kMaxTries = 16;
  for (int tries = 0; tries < kMaxTries; ++tries) {
    Drop();
    const fs::path path = folder / absl::StrFormat("%s%s_%s_%016x", kTempPartPrefix, part.Name(),
                                                   KernelId(), RandomId());
    if (mkdir(path.c_str(), 0777) != 0) return FileError("cannot write in", folder);
    path_ = path;
    absl::StatusOr<OutputFile> data = OutputFile::Create(path / Part::kDataFile);
    if (absl::IsNotFound(data.status())) continue;
    MUSTER_ASSIGN_OR_RETURN(data_, std::move(data));
    // Any other error is from a file system without locks.
    const bool taken = flock(data_->fd(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    if (!taken && access(path.c_str(), F_OK) == 0) return absl::OkStatus();
  }
  return absl::AbortedError("something keeps removing new files from " + QuotedPath(folder));
}

absl::Status TempPart::Publish(const fs::path& destination) {
  MUSTER_RETURN_IF_ERROR(SyncDirectory(path_));
  if (std::rename(path_.c_str(), destination.c_str()) != 0) {
    const int error = errno == ENOTEMPTY ? EEXIST : errno;
    return FileError("cannot rename the finished files to", destination, error);
  }
  path_.clear();
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Part>> SweepTempParts(const fs::path& folder) {
  MUSTER_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListDirectories(folder));
  std::vector<Part> live;
  for (const std::string& name : names) {
    absl::string_view rest = name;
    if (!absl::ConsumePrefix(&rest, kTempPartPrefix)) continue;
    const std::vector<absl::string_view> words = absl::StrSplit(rest, '_');
    const std::optional<Part> part = words.size() == 3 ? Part::FromName(words[0]) : std::nullopt;
    if (part && !RemoveIfDead(folder / name, words[1] == KernelId())) live.push_back(*part);
  }
  return live;
}

absl::Status TempPart::Fill(const Part& part, Snapshot& state) {
  MUSTER_ASSIGN_OR_RETURN(const State ordered, InSafetensorsOrder(state.layout()));
  MUSTER_ASSIGN_OR_RETURN(const std::string header, SafetensorsHeader(ordered, part.id.step));
  Manifest manifest = {.id = part.id, .shard = part.shard, .header_bytes = header.size()};
  manifest.header_checksum = XXH3_64bits(header.data(), header.size());
  MUSTER_RETURN_IF_ERROR(data_->Append(std::as_bytes(std::span(header))));
  std::vector<std::byte> piece(std::min<std::uint64_t>(state.bytes(), kPieceBytes));
  for (const StateBuffer& buffer : ordered) {
    MUSTER_ASSIGN_OR_RETURN(const std::uint64_t checksum,
                            WriteAndHash(*data_, state, buffer, piece));
    manifest.entries.push_back({buffer, checksum});
  }
  MUSTER_RETURN_IF_ERROR(data_->Sync());

  const std::string text = FormatManifest(manifest);
  if (text.size() > Manifest::kMaxBytes) {
    return absl::InvalidArgumentError("the state's names and shapes take more than " +
                                      HumanBytes(Manifest::kMaxBytes));
  }
  return WriteNewFile(path_ / Part::kManifestFile, text);
}

absl::StatusOr<Manifest> InspectPart(const fs::path& folder, const Part& part) {
  const fs::path path = folder / part.Name() / Part::kManifestFile;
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

absl::Status ReadData(const fs::path& folder, const Manifest& manifest) {
  MUSTER_ASSIGN_OR_RETURN(const InputFile file, OpenData(folder, manifest));
  MUSTER_RETURN_IF_ERROR(
      ReadAndCheck(file, nullptr, manifest.header_bytes, manifest.header_checksum, "its header"));
  for (const auto& [buffer, checksum] : manifest.entries) {
    MUSTER_RETURN_IF_ERROR(ReadAndCheck(file, buffer.array.data, buffer.array.bytes(), checksum,
                                        "the buffer " + Quoted(buffer.name)));
  }
  return absl::OkStatus();
}

bool Differs(const Manifest& manifest, const State& state) {
  std::map<std::string, std::uint64_t> checksums;
  for (const auto& [buffer, checksum] : manifest.entries) checksums[buffer.name] = checksum;
  return std::ranges::any_of(state, [&](const StateBuffer& buffer) {
    return checksums[buffer.name] != XXH3_64bits(buffer.array.data, buffer.array.bytes());
  });
}

}  // namespace muster
