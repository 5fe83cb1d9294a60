// A checkpoint's manifest, its data file and its folder's name.
#include <array>
#include <filesystem>

#include <absl/strings/str_format.h>
#include <xxhash.h>

#include "fuzz/target.h"
#include "state/checkpoint/folder.h"
#include "state/checkpoint/manifest.h"
#include "state/checkpoint/parts.h"
#include "state/checkpoint/safetensors.h"
#include "state/transfer/receive_buffers.h"
#include "support/temp_dir.h"

namespace muster::fuzz {
namespace {

// The pieces are the manifest, the data file, and the name. The target puts right the checksums
// that the first one's option names.
enum Option : std::uint8_t { kSealManifest = 1, kSealData = 2 };

constexpr Part kPart = {.id = {.step = 12, .tag = 0xc0ffee}};
constexpr std::size_t kLastLineBytes = 26;

std::string SealManifest(std::string text) {
  text.resize(text.size() - std::min(text.size(), kLastLineBytes));
  return text + absl::StrFormat("checksum %016x\n", XXH3_64bits(text.data(), text.size()));
}

std::string SealData(Manifest manifest, absl::string_view data) {
  const auto take = [&data](std::size_t count) {
    const absl::string_view bytes = data.substr(0, count);
    data.remove_prefix(bytes.size());
    return XXH3_64bits(bytes.data(), bytes.size());
  };
  manifest.header_checksum = take(manifest.header_bytes);
  for (Manifest::Entry& entry : manifest.entries) entry.checksum = take(entry.buffer.array.bytes());
  return FormatManifest(manifest);
}

void RequireRoundTrip(const Manifest& manifest) {
  const absl::StatusOr<Manifest> again = ParseManifest(FormatManifest(manifest));
  RequireOk(again.status());
  const auto content = [](const Manifest::Entry& entry) {
    const StateBuffer& buffer = entry.buffer;
    return std::tie(entry.checksum, buffer.name, buffer.shape, buffer.array.type);
  };
  Require(again->id == manifest.id && again->shard == manifest.shard &&
              std::ranges::equal(again->entries, manifest.entries, {}, content, content),
          "a manifest changed when it was written again");
}

// Muster only hashes a safetensors header, but others parse the one that it writes for this state.
void RequireValidHeader(const State& state) {
  const absl::StatusOr<State> ordered = InSafetensorsOrder(state);
  RequireOk(ordered.status());
  const std::string header = SafetensorsHeader(*ordered, kPart.id.step).value();
  Require(header.starts_with(LittleEndian(header.size() - 8)) && IsJson(header.substr(8)), header);
}

bool Run(const Input& input) {
  static const test::TempDir root;
  static const CheckpointFolder folder = CheckpointFolder::Open(root.path(), {}, 1).value();
  const std::string& data = input[1 % input.size()].body;
  const std::string& name = input.back().body;
  if (const std::optional<Part> part = Part::FromName(name)) {
    Require(part->id.step >= 0 && part->shard.index >= 0 && part->shard.index < part->shard.count,
            name);
  }

  std::string text = input[0].body;
  if ((input[0].option & kSealManifest) != 0) text = SealManifest(text);
  if (const absl::StatusOr<Manifest> manifest = ParseManifest(text); manifest.ok()) {
    RequireRoundTrip(*manifest);
    if ((input[0].option & kSealData) != 0) text = SealData(*manifest, data);
  }
  const std::filesystem::path path = folder.PathOf(kPart.id);
  std::filesystem::remove_all(path);
  std::filesystem::create_directory(path);
  test::WriteFile(path / Part::kManifestFile, text);
  test::WriteFile(path / Part::kDataFile, data);

  ReceiveBuffers buffers({}, {});
  State state;
  absl::Status status = folder.List().status();
  status.Update(folder.Read(kPart.id, [&](const State& layout) -> absl::StatusOr<State> {
    std::size_t bytes = 0;
    for (const StateBuffer& buffer : layout) bytes += buffer.array.bytes();
    Require(bytes <= data.size(), "a manifest asks for more memory than its data file fills");
    return state = buffers.Allocate(layout).value();
  }));
  RequirePrintable(status);
  Require(status.ok() || absl::IsDataLoss(status) || absl::IsFailedPrecondition(status),
          status.message());
  if (status.ok()) RequireValidHeader(state);
  return status.ok();
}

std::vector<Input> Seeds() {
  std::array<float, 6> weights = {1, 2, 3, 4, 5, 6};
  std::array<std::int64_t, 1> count = {7};
  const State state = {{"layer/\"weights\"", weights, {2, 3}},
                       {"caf\xc3\xa9 \xff", count},
                       {"__metadata__", {nullptr, 0, DataType::kBFloat16}, {0, 4}}};
  const test::TempDir root;
  const CheckpointFolder folder = CheckpointFolder::Open(root.path(), {}, 1).value();
  RequireOk(folder.Write(kPart.id, state));
  const std::filesystem::path path = folder.PathOf(kPart.id);
  std::vector<Input> seeds;
  seeds.reserve(4);
  for (std::uint8_t option = 0; option < 4; ++option) {
    seeds.push_back({{0, option, test::ReadFile(path / Part::kManifestFile)},
                     {.body = test::ReadFile(path / Part::kDataFile)},
                     {.body = Part{kPart.id, {option, option + 1}}.Name()}});
  }
  return seeds;
}

}  // namespace

Target CheckpointTarget() { return {"checkpoint", Seeds, Run}; }

}  // namespace muster::fuzz
