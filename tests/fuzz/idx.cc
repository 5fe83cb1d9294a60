// The example's IDX files, plain and gzipped.
#include <algorithm>
#include <array>
#include <filesystem>

#include <zlib.h>

#include "dataset.h"
#include "example/idx_files.h"
#include "fuzz/target.h"
#include "support/temp_dir.h"

namespace muster::fuzz {
namespace {

// The pieces are the images and the labels. The target gzips one whose option is odd, in two
// members if the option has the next bit too.
std::string Gzipped(std::string bytes) {
  z_stream stream = {};
  deflateInit2(&stream, 1, Z_DEFLATED, 16 + 9, 1, Z_DEFAULT_STRATEGY);
  std::string packed(deflateBound(&stream, bytes.size()), '\0');
  stream.next_in = reinterpret_cast<Bytef*>(bytes.data());
  stream.avail_in = static_cast<uInt>(bytes.size());
  stream.next_out = reinterpret_cast<Bytef*>(packed.data());
  stream.avail_out = static_cast<uInt>(packed.size());
  Require(deflate(&stream, Z_FINISH) == Z_STREAM_END, "zlib could not pack a file");
  packed.resize(stream.total_out);
  deflateEnd(&stream);
  return packed;
}

void Write(const std::string& path, const Piece& piece) {
  const std::string& bytes = piece.body;
  const std::size_t cut = std::min<std::size_t>(piece.option / 4, bytes.size());
  std::filesystem::remove(path);
  if (piece.option % 4 == 3) {
    test::WriteFile(path, Gzipped(bytes.substr(0, cut)) + Gzipped(bytes.substr(cut)));
  } else {
    test::WriteFile(path, piece.option % 2 == 1 ? Gzipped(bytes) : bytes);
  }
}

// Unless zlib had to make sense of the piece itself, what was read must be exactly that piece.
bool Matches(const Piece& piece, const std::string& header, std::span<const std::uint8_t> read) {
  return piece.body.starts_with("\x1f\x8b") ||
         piece.body == header + std::string(read.begin(), read.end());
}

bool Run(const Input& input) {
  static const test::TempDir folder;
  Write(folder / "train-images-idx3-ubyte", input.front());
  Write(folder / "train-labels-idx1-ubyte", input.back());
  Write(folder / "t10k-images-idx3-ubyte", {.body = test::IdxImages(1)});
  Write(folder / "t10k-labels-idx1-ubyte", {.body = test::IdxLabels(1)});

  const absl::StatusOr<fashion_mnist::Dataset> dataset = fashion_mnist::LoadDataset(folder.path());
  if (!dataset.ok()) {
    Require(absl::IsInvalidArgument(dataset.status()) &&
                dataset.status().message().find("train-") != absl::string_view::npos,
            dataset.status().message());
    return false;
  }
  const auto& [pixels, labels] = dataset->train;
  const auto count = static_cast<std::uint32_t>(labels.size());
  Require(count > 0 && pixels.size() == labels.size() * fashion_mnist::kPixels &&
              std::ranges::max(labels) < fashion_mnist::kClasses,
          "a data set breaks its promises");
  Require(Matches(input.front(), test::IdxHeader({0x803, count, 28, 28}), pixels) &&
              Matches(input.back(), test::IdxHeader({0x801, count}), labels),
          "a data set is not what its files hold");
  return true;
}

std::vector<Input> Seeds() {
  const std::string images = test::IdxHeader({0x803, 1, 28, 28}) + std::string(28 * 28, 'p');
  const std::string labels = test::IdxLabels(1);
  return {{{0, 0, images}, {0, 0, labels}},
          {{0, 1, images}, {0, 23, labels}},
          {{0, 0, Gzipped(images)}, {0, 0, Gzipped(labels)}}};
}

}  // namespace

Target IdxTarget() { return {"idx", Seeds, Run}; }

}  // namespace muster::fuzz
