// Checkpoints with no replica.

#include <deque>
#include <limits>
#include <string>
#include <vector>

#include "base/random.h"
#include "base/status.h"
#include "bindings.h"
#include "cli/command.h"
#include "state.h"
#include "state/checkpoint/directories.h"
#include "state/checkpoint/folder.h"
#include "state/checkpoint/reader.h"

namespace muster::python {
namespace {

nb::tuple Read(nb::handle given) {
  const std::string path = BytesOfText(given);
  const StoredState stored = Blocking([&] { return ReadCheckpoint(path); });
  return nb::make_tuple(BuffersOf(stored.contents), stored.step);
}

// It removes none of those that are there.
void Write(nb::handle given, std::int64_t step, const nb::dict& arrays) {
  const std::string path = BytesOfText(given);
  std::deque<ArrayView> views;
  const State state = Borrow(arrays, ArrayView::Access::kRead, views);
  Blocking([&]() -> absl::Status {
    MUSTER_ASSIGN_OR_RETURN(const CheckpointFolder folder,
                            CheckpointFolder::Open(path, {}, std::numeric_limits<int>::max()));
    return folder.Write({step, RandomId()}, state);
  });
}

// These three take paths that Muster has given.
nb::list Find(nb::handle given) {
  const std::string folder = BytesOfText(given);
  nb::list found;
  for (const Checkpoint& each : Blocking([&] { return FindCheckpoints(folder); }))
    found.append(nb::make_tuple(each.id.step, TextOf(each.directories[0].native())));
  return found;
}

nb::list Directories(nb::handle given) {
  const std::string folder = BytesOfText(given);
  nb::list names;
  for (const std::string& name : Blocking([&] { return ListDirectories(folder); }))
    names.append(TextOf(name));
  return names;
}

void Remove(nb::handle given) {
  const std::string directory = BytesOfText(given);
  Blocking([&] { return Discard(directory); });
}

int RunCommand(const nb::list& given) {
  std::vector<std::string> arguments;
  for (const nb::handle argument : given) arguments.push_back(BytesOfText(argument));
  const cli::Command root = {.name = "muster", .subcommands = {cli::CheckpointCommand()}};
  int status = 0;
  RunUnlocked([&] { status = cli::ParseAndRun(root, arguments); });
  return status;
}

}  // namespace

void BindCheckpoints(nb::module_& module) {
  module.def("read_checkpoint", Read);
  module.def("write_checkpoint", Write);
  module.def("find_checkpoints", Find);
  module.def("list_directories", Directories);
  module.def("remove_checkpoint", Remove);
  module.def("run_checkpoint_command", RunCommand);
}

}  // namespace muster::python
