// A checkpoint's manifests, its data files and their names, in every format.
#include <array>
#include <filesystem>
#include <map>

#include <absl/strings/str_format.h>
#include <xxhash.h>

#include "fuzz/target.h"
#include "state/checkpoint/folder.h"
#include "state/checkpoint/manifest.h"
#include "state/checkpoint/names.h"
#include "state/checkpoint/safetensors.h"
#include "state/transfer/receive_buffers.h"
#include "support/temp_dir.h"

namespace muster::fuzz {
namespace {

namespace fs = std::filesystem;

// The pieces are each file's name and then its content. The target puts right the checksums that
// the first one's option names.
enum Option : std::uint8_t { kSealManifest = 1, kSealData = 2 };

using Files = std::map<FileName, std::string>;

constexpr CheckpointId kId = {.step = 12, .tag = 0xc0ffee};
constexpr std::size_t kLastLineBytes = 26;

std::uint64_t Checksum(absl::string_view bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

std::string SealManifest(std::string text) {
  text.resize(text.size() - std::min(text.size(), kLastLineBytes));
  return text + absl::StrFormat("checksum %016x\n", Checksum(text));
}

std::string SealData(Manifest manifest, const Files& files) {
  const auto checksum = [&](std::size_t file, std::uint64_t offset, std::uint64_t bytes) {
    const auto found = files.find(manifest.files[file].name);
    if (found == files.end() || offset > found->second.size()) return std::uint64_t{0};
    return Checksum(absl::string_view(found->second).substr(offset, bytes));
  };
  for (std::size_t file = 0; file < manifest.files.size(); ++file)
    manifest.files[file].header_checksum = checksum(file, 0, manifest.files[file].header_bytes);
  for (Manifest::Entry& entry : manifest.entries) {
    for (Manifest::Chunk& chunk : entry.chunks)
      chunk.checksum = checksum(chunk.file, chunk.file_offset, chunk.bytes);
  }
  return FormatManifest(manifest);
}

void RequireRoundTrip(const Manifest& manifest) {
  const absl::StatusOr<Manifest> again = ParseManifest(FormatManifest(manifest));
  RequireOk(again.status());
  const auto content = [](const Manifest::Entry& entry) {
    const StateBuffer& buffer = entry.buffer;
    return std::tie(entry.chunks, buffer.name, buffer.shape, buffer.array.type, buffer.scalar,
                    buffer.global_shape, buffer.offset);
  };
  Require(again->id == manifest.id && again->shard == manifest.shard &&
              again->writer == manifest.writer && again->files == manifest.files &&
              std::ranges::equal(again->entries, manifest.entries, {}, content, content),
          "a manifest changed when it was written again");
}

// Muster only hashes a safetensors header, but others parse the one that it writes for this state.
void RequireValidHeader(const State& state) {
  const std::string header = SafetensorsHeader(state, kId.step).value();
  Require(header.starts_with(LittleEndian(header.size() - 8)) && IsJson(header.substr(8)), header);
}

Files FilesOf(const Input& input) {
  Files files;
  for (std::size_t piece = 0; piece + 1 < input.size(); piece += 2) {
    const std::string& text = input[piece].body;
    if (const std::optional<DirectoryName> name = DirectoryName::Parse(text))
      Require(name->id.step >= 0 && name->shard.index >= 0, text);
    if (const std::optional<FileName> name = FileName::Parse(text))
      files[*name] = input[piece + 1].body;
  }
  for (auto& [name, text] : files) {
    if (name.kind != FileName::Kind::kManifest) continue;
    if ((input[0].option & kSealManifest) != 0) text = SealManifest(text);
    if (const absl::StatusOr<Manifest> manifest = ParseManifest(text); manifest.ok()) {
      RequireRoundTrip(*manifest);
      if ((input[0].option & kSealData) != 0) text = SealData(*manifest, files);
    }
  }
  return files;
}

// `takes_part` has the reader want the inner part of each tensor, wherever that may be stored.
bool Read(const CheckpointFolder& folder, bool takes_part, std::size_t stored_bytes) {
  ReceiveBuffers buffers({}, {});
  State state;
  const absl::Status status = folder.Read(kId, [&](State layout) -> absl::StatusOr<State> {
    std::size_t bytes = 0;
    for (StateBuffer& buffer : layout) {
      bytes += buffer.array.bytes();
      if (!takes_part || buffer.global_shape.empty() || buffer.shape.back() < 2) continue;
      buffer.array.count -= buffer.array.count / buffer.shape.back()--;
      ++buffer.offset.back();
    }
    Require(bytes <= stored_bytes, "a manifest asks for more memory than its data files fill");
    return state = buffers.Allocate(layout).value();
  });
  RequirePrintable(status);
  Require(status.ok() || absl::IsDataLoss(status) || absl::IsFailedPrecondition(status),
          status.message());
  if (status.ok()) RequireValidHeader(state);
  return status.ok();
}

bool Run(const Input& input) {
  static const test::TempDir root;
  static const CheckpointFolder one = CheckpointFolder::Open(root.path(), {}, 1).value();
  static const CheckpointFolder two = CheckpointFolder::Open(root.path(), {1, 2}, 1).value();
  const fs::path path = one.path() / DirectoryName{kId}.Format();
  fs::remove_all(path);
  fs::create_directory(path);
  // Each shard's manifests may refer to every file.
  std::size_t bytes = 0;
  const Files files = FilesOf(input);
  for (const auto& [name, content] : files) {
    test::WriteFile(path / name.Format(), content);
    bytes += content.size() * files.begin()->first.shard.count;
  }
  Read(two, /*takes_part=*/false, bytes);
  Read(two, /*takes_part=*/true, bytes);
  return Read(one, /*takes_part=*/false, bytes);
}

Input Written(int shards, int writers) {
  std::array<float, 6> weights = {1, 2, 3, 4, 5, 6};
  std::array<std::int64_t, 1> count = {7};
  const test::TempDir root;
  for (int part = 0; part < shards * writers; ++part) {
    const Shard shard = {part / writers, shards};
    const State state = {{.name = "layer/\"weights\"",
                          .array = weights,
                          .shape = {2, 3},
                          .global_shape = {2, std::int64_t{3} * shards},
                          .offset = {0, std::int64_t{3} * shard.index}},
                         {.name = "caf\xc3\xa9 \xff", .array = count, .scalar = true},
                         {"__metadata__", {nullptr, 0, DataType::kBFloat16}, {0, 4}}};
    Snapshot snapshot(StateImage::Create(state).value(), nullptr);
    RequireOk(CheckpointFolder::Open(root.path(), shard, 1)
                  ->Write({kId, shard, {part % writers, writers}}, snapshot, [](auto /*phase*/) {})
                  .status());
  }
  std::map<std::string, std::string> files;
  for (const fs::path& path : fs::directory_iterator(root / DirectoryName{kId}.Format()))
    files[path.filename()] = test::ReadFile(path);
  Input input;
  for (const auto& [name, content] : files)
    input.insert(input.end(), {{0, 0, name}, {0, 0, content}});
  return input;
}

Input OfFormat1() {
  const std::string manifest = absl::StrFormat(
      "1 muster-checkpoint\nstep 12\ntag c0ffee\nshard 0 of 1\nheader %016x 4\n"
      "buffer %016x i16[1,2] \"w\"\n%s",
      Checksum("head"), Checksum("data"), std::string(kLastLineBytes, ' '));
  return {{.body = "manifest.txt"},
          {.body = SealManifest(manifest)},
          {.body = "state.safetensors"},
          {.body = "headdata"},
          {.body = DirectoryName{kId, {1, 2}}.Format()},
          {}};
}

std::vector<Input> Seeds() {
  std::vector<Input> seeds;
  for (Input input : {OfFormat1(), Written(1, 1), Written(1, 2), Written(2, 1), Written(2, 2)}) {
    for (input[0].option = 0; input[0].option < 4; ++input[0].option) seeds.push_back(input);
  }
  return seeds;
}

}  // namespace

Target CheckpointTarget() { return {"checkpoint", Seeds, Run}; }

}  // namespace muster::fuzz
