#pragma once

#include "cli/command.h"

namespace muster::cli {

// One function for each subcommand, defined in a file of its own.
Command BenchCommand();
Command CompletionCommand();
Command DoctorCommand();
Command DrainCommand();
Command EnvCommand();
Command LighthouseCommand();
Command RunCommand();
Command ServeCommand();
Command StatusCommand();

Command RootCommand();  // It has them all.

}  // namespace muster::cli
