#include <string>
#include <vector>

#include "cli/command.h"

namespace muster::cli {
namespace {

constexpr const char* kFooter = R"(Examples:
  muster run -n 4 -- ./train               Train on four workers, restarting any that die
  muster run -n 4 --drill kill -- ./train  The same, while workers are killed on purpose
  muster serve --nodes 4                   Coordinate workers that you start yourself
  srun -N8 muster run -n 4 -- ./train      One job on eight hosts
  srun -N8 muster doctor                   Check the links between them

Durations are written 250ms, 5s or 2m. MUSTER_LOG sets the log level (default info).
Exit status: 0 success, 1 failure, 2 wrong usage or input.
)";

}  // namespace

Command RootCommand() {
  return {.name = "muster",
          .summary = "Keeps distributed training running when its processes die",
          .footer = kFooter,
          .subcommands = {RunCommand(), ServeCommand(), LighthouseCommand(), StatusCommand(),
                          DashboardCommand(), DrainCommand(), RestartCommand(), CheckpointCommand(),
                          DoctorCommand(), EnvCommand(), BenchCommand(), CompletionCommand()}};
}

}  // namespace muster::cli

int main(int argc, char** argv) {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  return muster::cli::ParseAndRun(muster::cli::RootCommand(), arguments);
}
