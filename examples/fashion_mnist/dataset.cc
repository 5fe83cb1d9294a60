#include "dataset.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <memory>
#include <span>
#include <system_error>
#include <utility>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "file_reader.h"

namespace fashion_mnist {
namespace {

using Bytes = std::vector<std::uint8_t>;

constexpr std::uint32_t kMaxItems = 1'000'000;
constexpr std::size_t kChunkBytes = 256 << 10;

// An IDX file is big-endian words (a magic number, then the length of each dimension), then bytes.
struct Kind {
  const char* name;
  const char* suffix;
  std::uint32_t magic;
  int item_dimensions;
  std::size_t item_bytes;
};
constexpr Kind kImages = {"images", "idx3-ubyte", 0x803, 2, kPixels};
constexpr Kind kLabels = {"labels", "idx1-ubyte", 0x801, 0, 1};

template <typename... Args>
absl::Status Invalid(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return absl::InvalidArgumentError(absl::StrFormat(format, args...));
}

absl::StatusOr<std::uint32_t> ReadWord(FileReader& reader) {
  std::array<std::uint8_t, 4> bytes = {};
  const absl::StatusOr<std::size_t> count = reader.Read(bytes);
  if (!count.ok()) return count.status();
  if (*count < bytes.size()) return Invalid("is truncated: it ends within its header");
  std::uint32_t word = 0;
  for (const std::uint8_t byte : bytes) word = word << 8 | byte;
  return word;
}

// Returns the number of items.
absl::StatusOr<std::uint32_t> ReadHeader(FileReader& reader, const Kind& kind) {
  const absl::StatusOr<std::uint32_t> magic = ReadWord(reader);
  if (!magic.ok()) return magic.status();
  if (*magic != kind.magic) {
    return Invalid("is not an IDX file of %s: it starts with 0x%08x, not 0x%08x", kind.name, *magic,
                   kind.magic);
  }
  const absl::StatusOr<std::uint32_t> items = ReadWord(reader);
  if (!items.ok()) return items.status();
  if (*items == 0 || *items > kMaxItems) {
    return Invalid("claims to hold %d %s, but 1 to %d are allowed", *items, kind.name, kMaxItems);
  }
  for (int i = 0; i < kind.item_dimensions; ++i) {
    const absl::StatusOr<std::uint32_t> side = ReadWord(reader);
    if (!side.ok()) return side.status();
    if (*side != kImageSide) {
      return Invalid("has images with a side of %d pixels, not %d", *side, kImageSide);
    }
  }
  return *items;
}

// Linux frees a killed process's memory before it closes the sockets, which is how the other
// workers learn of the death. Huge pages are freed sooner. This is only a hint, so it may fail.
void PreferHugePages(void* data, std::size_t bytes) {
  constexpr std::size_t kHugePage = 2 << 20;
  if (std::align(kHugePage, kHugePage, data, bytes)) madvise(data, bytes, MADV_HUGEPAGE);
}

absl::StatusOr<Bytes> ReadBody(FileReader& reader, std::size_t expected) {
  // A header may overstate, so it is believed only as far as Fashion-MNIST needs. Asking for one
  // more byte shows trailing data, and has zlib verify its checksum.
  constexpr std::size_t kMostReserved = 48 << 20;
  Bytes body;
  body.reserve(std::min(expected + 1, kMostReserved));
  PreferHugePages(body.data(), body.capacity());
  while (body.size() <= expected) {
    const std::size_t done = body.size();
    body.resize(std::min(done + kChunkBytes, expected + 1));
    const absl::StatusOr<std::size_t> count = reader.Read(std::span(body).subspan(done));
    if (!count.ok()) return count.status();
    body.resize(done + *count);
    if (*count > 0) continue;
    if (done == expected) return body;
    return Invalid("is truncated: it has %d of the %d bytes in its header", done, expected);
  }
  return Invalid("has trailing data after the %d bytes in its header", expected);
}

absl::StatusOr<Bytes> ReadIdx(const std::string& path, const Kind& kind) {
  FileReader reader;
  if (absl::Status status = reader.Open(path); !status.ok()) return status;
  const absl::StatusOr<std::uint32_t> items = ReadHeader(reader, kind);
  if (!items.ok()) return items.status();
  return ReadBody(reader, *items * kind.item_bytes);
}

struct File {
  std::string path;
  Bytes body;
};

absl::StatusOr<File> LoadFile(const std::filesystem::path& folder, const char* split,
                              const Kind& kind) {
  const auto spelled = [&](const char* separator, const char* extension) -> std::string {
    return folder / absl::StrCat(split, "-", kind.name, separator, kind.suffix, extension);
  };
  for (const std::string& path :
       {spelled("-", ""), spelled(".", ""), spelled("-", ".gz"), spelled(".", ".gz")}) {
    // Some archivers unpack each file into a folder of the same name.
    std::error_code ignored;
    const auto type = std::filesystem::status(path, ignored).type();
    using enum std::filesystem::file_type;
    if (type == not_found || type == directory) continue;
    absl::StatusOr<Bytes> body = ReadIdx(path, kind);
    if (!body.ok()) return Invalid("%s %s", path, body.status().message());
    return File{path, *std::move(body)};
  }
  return Invalid(
      "%s is missing, with or without .gz. Install Debian's dataset-fashion-mnist, or give the "
      "folder of the four IDX files with --data",
      spelled("-", ""));
}

absl::StatusOr<Examples> LoadExamples(const std::string& folder, const char* split) {
  absl::StatusOr<File> images = LoadFile(folder, split, kImages);
  if (!images.ok()) return images.status();
  absl::StatusOr<File> labels = LoadFile(folder, split, kLabels);
  if (!labels.ok()) return labels.status();
  if (images->body.size() / kPixels != labels->body.size()) {
    return Invalid("%s has %d images, but %s has %d labels", images->path,
                   images->body.size() / kPixels, labels->path, labels->body.size());
  }
  const auto bad = std::ranges::find_if(labels->body, [](int label) { return label >= kClasses; });
  if (bad != labels->body.end()) {
    return Invalid("%s has the label %d at index %d, but labels run from 0 to %d", labels->path,
                   *bad, bad - labels->body.begin(), kClasses - 1);
  }
  return Examples{.pixels = std::move(images->body), .labels = std::move(labels->body)};
}

}  // namespace

absl::StatusOr<Dataset> LoadDataset(const std::string& directory) {
  absl::StatusOr<Examples> train = LoadExamples(directory, "train");
  if (!train.ok()) return train.status();
  absl::StatusOr<Examples> test = LoadExamples(directory, "t10k");
  if (!test.ok()) return test.status();
  return Dataset{.train = *std::move(train), .test = *std::move(test)};
}

}  // namespace fashion_mnist
