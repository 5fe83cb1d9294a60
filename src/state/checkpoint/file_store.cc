#include "state/checkpoint/file_store.h"

#include <atomic>

#include <absl/strings/str_cat.h>

#include "base/path.h"
#include "base/posix.h"
#include "base/status.h"
#include "base/text.h"

namespace muster {
namespace {

std::atomic<FileStore*> url_file_store = nullptr;
std::atomic<std::uint64_t> progress = 0;

}  // namespace

void SetUrlFileStore(FileStore& store) { url_file_store = &store; }

FileStore& StoreOf(const std::filesystem::path& path) {
  return IsUrl(path) ? *url_file_store : LocalFileStore();
}

absl::StatusOr<std::filesystem::path> ParseStorePath(absl::string_view text) {
  MUSTER_ASSIGN_OR_RETURN(std::filesystem::path path, ParsePathOrUrl(text));
  if (!IsUrl(path) || url_file_store != nullptr) return path;
  return absl::InvalidArgumentError(
      absl::StrCat(Quoted(text),
                   " is a URL, which only the Python package opens; give a local or mounted path"));
}

absl::StatusOr<std::string> ReadText(const std::filesystem::path& file, std::uint64_t limit) {
  MUSTER_ASSIGN_OR_RETURN(const std::unique_ptr<InputFile> input, StoreOf(file).Open(file));
  if (input->size() > limit)
    return DamageError(file, "it is over the limit of " + HumanBytes(limit));
  std::string text(input->size(), '\0');
  MUSTER_RETURN_IF_ERROR(input->Read(0, std::as_writable_bytes(std::span(text))));
  return text;
}

std::uint64_t FileProgress() { return progress; }

void NoteFileProgress() { ++progress; }

std::string QuotedPath(const std::filesystem::path& path) {
  return absl::StrCat("\"", Printable(path.native()), "\"");
}

absl::Status FileError(const char* what, const std::filesystem::path& path, int error) {
  return ErrnoError(absl::StrCat(what, " ", QuotedPath(path)), error);
}

absl::Status DamageError(const std::filesystem::path& path, absl::string_view how) {
  return absl::DataLossError(absl::StrCat(QuotedPath(path), " is damaged: ", how));
}

}  // namespace muster
