#include <memory>

#include "cli/commands.h"
#include "cli/doctor/doctor_run.h"

namespace muster::cli {
namespace {

constexpr const char* kFooter = R"(Examples:
  srun --nodes 4 --ntasks-per-node 2 muster doctor
  muster run -n 2 --nnodes 3 --node-rank 0 --coordinator host0:29510 -- muster doctor

Run it in place of your program, under the same launcher and with the same variables. Rank 0 prints
the findings of all. The exit status is 1 if any rank has found a problem.
)";

struct Arguments {
  doctor::Options options;
  bool json = false;
};

int Run(const Arguments& arguments) {
  if (arguments.options.link_timeout <= absl::ZeroDuration() ||
      arguments.options.timeout <= absl::ZeroDuration()) {
    return ExitStatus(
        absl::InvalidArgumentError("--timeout and --link-timeout must be more than zero"));
  }
  absl::Status printed;
  const bool healthy = doctor::RunChecks(arguments.options, [&](const doctor::Findings& findings) {
    printed = PrintResult(arguments.json ? findings.AsJson() : findings.AsText());
  });
  return healthy || !printed.ok() ? ExitStatus(printed) : kExitFailure;
}

}  // namespace

Command DoctorCommand() {
  const auto arguments = std::make_shared<Arguments>();
  return {.name = "doctor",
          .summary = "Check the launcher, names, limits and every link, and say what to fix",
          .footer = kFooter,
          .flags = {SwitchFlag("--json", "Print one line of JSON", arguments->json),
                    DurationFlag("--timeout", "How long to wait for the other ranks",
                                 arguments->options.timeout),
                    DurationFlag("--link-timeout", "Give up on a silent link after this",
                                 arguments->options.link_timeout)},
          .run = [arguments] { return Run(*arguments); }};
}

}  // namespace muster::cli
