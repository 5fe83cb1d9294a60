#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include <absl/strings/str_format.h>
#include <absl/time/time.h>

#include "base/status.h"
#include "base/text.h"
#include "cli/command.h"
#include "state/checkpoint/export.h"
#include "state/checkpoint/reader.h"
#include "state/checkpoint/resharding.h"

namespace muster::cli {
namespace {

constexpr const char* kFooter = R"(Examples:
  muster checkpoint list saved
  muster checkpoint verify saved
  muster checkpoint export saved model.safetensors --only model

PATH is one checkpoint, or a job's folder of them. These commands change nothing there, so the job
may be running.
)";

struct Arguments {
  std::string path;
  std::string file;
  std::string only;
};

std::string NameOf(const Checkpoint& checkpoint) {
  return Printable(checkpoint.directories[0].filename().native());
}

absl::StatusOr<std::string> Summarize(const Checkpoint& checkpoint) {
  MUSTER_ASSIGN_OR_RETURN(StoredCheckpoint stored, StoredCheckpoint::Open(checkpoint));
  MUSTER_ASSIGN_OR_RETURN(const std::vector<const StoredShard*> shards, stored.ReadShards());
  std::uint64_t bytes = 0;
  for (const StoredShard* shard : shards) {
    for (const auto& [name, entry] : shard->entries) bytes += entry.buffer.array.bytes();
  }
  const std::optional<absl::Time> written = stored.WrittenAt();
  return absl::StrFormat(
      "%-10s %-7d %-8d %-20s %s", HumanBytes(bytes), stored.shards(), stored.writers(),
      written ? absl::FormatTime("%Y-%m-%d %H:%M:%S", *written, absl::LocalTimeZone()) : "",
      NameOf(checkpoint));
}

absl::Status List(const Arguments& arguments) {
  MUSTER_ASSIGN_OR_RETURN(std::vector<Checkpoint> found, CheckpointsAt(arguments.path));
  std::ranges::reverse(found);
  std::string table = "STEP       SIZE       SHARDS  WRITERS  WRITTEN              NAME\n";
  for (const Checkpoint& each : found) {
    const absl::StatusOr<std::string> row =
        each.complete ? Summarize(each) : NameOf(each) + " is not complete";
    absl::StrAppendFormat(&table, "%-10d %s\n", each.id.step,
                          row.value_or(std::string(row.status().message())));
  }
  return PrintResult(table);
}

absl::Status Verify(const Arguments& arguments) {
  MUSTER_ASSIGN_OR_RETURN(const std::vector<Checkpoint> found, CheckpointsAt(arguments.path));
  int checked = 0;
  int failed = 0;
  for (const Checkpoint& checkpoint : found) {
    std::string outcome = "not complete";
    if (checkpoint.complete) {
      absl::StatusOr<StoredCheckpoint> stored = StoredCheckpoint::Open(checkpoint);
      absl::Status status = stored.ok() ? stored->Verify() : stored.status();
      if (status.ok()) status = ListWholeBuffers(*stored).status();
      // A running job removes its old ones.
      if (!status.ok() &&
          absl::IsInvalidArgument(CheckpointsAt(checkpoint.directories[0]).status()))
        continue;
      outcome = status.ok() ? "ok" : std::string(status.message());
      ++checked;
      failed += status.ok() ? 0 : 1;
    }
    MUSTER_RETURN_IF_ERROR(PrintResult(absl::StrFormat("%s: %s\n", NameOf(checkpoint), outcome)));
  }
  if (checked == 0) return absl::DataLossError("no checkpoint is complete");
  if (failed == 0) return absl::OkStatus();
  return absl::DataLossError(
      absl::StrFormat("%d of %d checkpoints cannot be read", failed, checked));
}

absl::Status Export(const Arguments& arguments) {
  return UseNewest(arguments.path, [&](StoredCheckpoint& stored) -> absl::Status {
    MUSTER_ASSIGN_OR_RETURN(const Exported exported,
                            ExportCheckpoint(stored, arguments.file, arguments.only));
    return PrintResult(absl::StrFormat("wrote %d tensors of step %d, %s, to %s\n", exported.tensors,
                                       stored.id().step, HumanBytes(exported.bytes),
                                       QuotedPath(arguments.file)));
  });
}

}  // namespace

Command CheckpointCommand() {
  const auto arguments = std::make_shared<Arguments>();
  const Flag path =
      Required(TextFlag("path", "PATH", "A checkpoint, or a folder of them", arguments->path));
  const auto running = [arguments](absl::Status (*action)(const Arguments&)) {
    return [arguments, action] { return ExitStatus(action(*arguments)); };
  };
  return {.name = "checkpoint",
          .summary = "List, verify or export checkpoints",
          .footer = kFooter,
          .subcommands = {
              {.name = "list",
               .summary = "Show each checkpoint's step and size, the newest last",
               .flags = {path},
               .run = running(List)},
              {.name = "verify",
               .summary = "Read every checkpoint, and test its checksums",
               .flags = {path},
               .run = running(Verify)},
              {.name = "export",
               .summary = "Write the newest as one plain safetensors file, with its shards joined",
               .flags = {path, Required(PathFlag("file", "FILE", "The new file", arguments->file)),
                         TextFlag("--only", "NAME",
                                  "Take only the tensors below this name, such as model, and leave "
                                  "the name out",
                                  arguments->only)},
               .run = running(Export)}}};
}

}  // namespace muster::cli
