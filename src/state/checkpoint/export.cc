#include "state/checkpoint/export.h"

#include <algorithm>
#include <cstdio>
#include <memory>
#include <set>
#include <system_error>
#include <utility>
#include <vector>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <absl/strings/strip.h>

#include "base/array_bytes.h"
#include "base/random.h"
#include "base/status.h"
#include "base/text.h"
#include "state/checkpoint/resharding.h"
#include "state/checkpoint/safetensors.h"
#include "state/transfer/receive_buffers.h"

namespace muster {
namespace {

namespace fs = std::filesystem;

struct Tensor {
  WholeBuffer stored;
  std::string name;
};

absl::StatusOr<std::vector<Tensor>> Choose(StoredCheckpoint& stored, const std::string& only) {
  MUSTER_ASSIGN_OR_RETURN(const std::vector<WholeBuffer> buffers, ListWholeBuffers(stored));
  const std::string prefix = absl::StrCat(absl::StripSuffix(Trim(only), "/"), "/");
  std::vector<Tensor> tensors;
  std::set<std::string> groups;
  for (const WholeBuffer& whole : buffers) {
    absl::string_view name = whole.buffer.name;
    if (!only.empty() && !absl::ConsumePrefix(&name, prefix)) {
      // This is how the Python package names the parts of what a save callback gives.
      absl::ConsumePrefix(&name, "saved/");
      if (const std::size_t end = name.find('/'); end != absl::string_view::npos)
        groups.insert(Quoted(name.substr(0, end)));
      if (!absl::ConsumePrefix(&name, prefix)) continue;
    }
    const std::string suffix = whole.shard ? absl::StrCat(".shard-", *whole.shard) : "";
    tensors.push_back({whole, absl::StrCat(name, suffix)});
  }
  if (only.empty() || !tensors.empty()) return tensors;
  return absl::InvalidArgumentError(
      absl::StrFormat("%s has no tensor below %s%s%s", QuotedPath(stored.path()), Quoted(only),
                      groups.empty() ? "" : "; it has ", absl::StrJoin(groups, ", ")));
}

}  // namespace

absl::StatusOr<Exported> ExportCheckpoint(StoredCheckpoint& stored, const fs::path& file,
                                          const std::string& only) {
  if (std::error_code unused; fs::exists(file, unused))
    return absl::InvalidArgumentError(QuotedPath(file) +
                                      " is there already; give a new file's name");
  MUSTER_ASSIGN_OR_RETURN(std::vector<Tensor> tensors, Choose(stored, only));
  std::ranges::sort(tensors, {}, [](const Tensor& each) {
    return std::pair(SafetensorsRank(each.stored.buffer), each.name);
  });
  State named;
  for (const Tensor& tensor : tensors) named.emplace_back(tensor.stored.buffer).name = tensor.name;
  MUSTER_ASSIGN_OR_RETURN(const std::string header, SafetensorsHeader(named, stored.id().step));

  MUSTER_RETURN_IF_ERROR(LocalFileStore().CreateDirectories(file.parent_path()));
  const fs::path temporary = file.parent_path() / (kNewFilePrefix + RandomToken());
  const absl::Cleanup remove = [&] { LocalFileStore().Remove(temporary); };
  MUSTER_ASSIGN_OR_RETURN(const std::unique_ptr<OutputFile> output,
                          LocalFileStore().Create(temporary));
  MUSTER_RETURN_IF_ERROR(output->Append(std::as_bytes(std::span(header))));
  Exported exported = {.tensors = tensors.size()};
  for (const Tensor& tensor : tensors) {
    ReceiveBuffers memory({}, {});
    MUSTER_ASSIGN_OR_RETURN(const State one, memory.Allocate({tensor.stored.buffer}));
    MUSTER_RETURN_IF_ERROR(ReadBuffers(stored, one, tensor.stored.shard.value_or(0)));
    MUSTER_RETURN_IF_ERROR(output->Append(BytesOf(one[0].array)));
    exported.bytes += one[0].array.bytes();
  }
  MUSTER_RETURN_IF_ERROR(output->Finish());
  if (std::rename(temporary.c_str(), file.c_str()) != 0) return FileError("cannot write", file);
  return exported;
}

}  // namespace muster
