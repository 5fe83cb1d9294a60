#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "state/checkpoint/folder.h"
#include "support/status.h"
#include "support/temp_dir.h"

namespace muster::test {

using Contents = std::map<std::string, std::string>;

inline std::string Key(const StateBuffer& buffer) {
  return buffer.name + " " + NameOf(buffer.array.type) + testing::PrintToString(buffer.shape);
}

inline absl::StatusOr<Contents> ReadAll(const CheckpointFolder& folder, CheckpointId id) {
  Contents contents;
  MUSTER_RETURN_IF_ERROR(folder.Read(id, [&](State layout) -> absl::StatusOr<State> {
    for (StateBuffer& buffer : layout) {
      buffer.array.data = (contents[Key(buffer)] = std::string(buffer.array.bytes(), '?')).data();
    }
    return layout;
  }));
  return contents;
}

inline Contents ContentsOf(const State& state) {
  Contents contents;
  for (StateBuffer buffer : state) {
    FillInShape(buffer);
    contents[Key(buffer)].assign(static_cast<const char*>(buffer.array.data), buffer.array.bytes());
  }
  return contents;
}

inline std::vector<std::int64_t> Steps(const CheckpointFolder& folder) {
  std::vector<std::int64_t> steps;
  const std::vector<CheckpointId> ids = folder.List().value();
  steps.reserve(ids.size());
  for (const CheckpointId id : ids) steps.push_back(id.step);
  return steps;
}

// Gives the bytes that it had to write.
inline absl::StatusOr<std::uint64_t> WritePart(const CheckpointFolder& folder, const Part& part,
                                               const State& state) {
  Snapshot snapshot(StateImage::Create(state).value(), nullptr);
  return folder.Write(part, snapshot, [](CheckpointFolder::Phase /*phase*/) {});
}

class FolderFixture : public testing::Test {
 protected:
  CheckpointFolder Open(Shard shard = {}, int kept = 2) const {
    return CheckpointFolder::Open(dir_ / "new/folder", shard, kept).value();
  }
  std::ptrdiff_t Entries() const {
    return std::distance(std::filesystem::directory_iterator(dir_ / "new/folder"), {});
  }

  TempDir dir_;
};

}  // namespace muster::test
