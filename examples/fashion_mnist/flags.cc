#include "flags.h"

#include <limits>

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <absl/strings/escaping.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>

namespace fashion_mnist {
namespace {

// CLI11's own conversion reads "010" as eight, and lets large or negative numbers wrap.
template <typename Integer>
CLI::Option* AddInteger(CLI::App& app, const std::string& name, Integer& value, Integer least,
                        const std::string& help) {
  const auto parse = [name, least, &value](const std::string& text) {
    if (absl::SimpleAtoi(text, &value) && value >= least) return;
    throw CLI::ValidationError(absl::StrFormat("%s takes a whole number from %d to %d, not \"%s\"",
                                               name, least, std::numeric_limits<Integer>::max(),
                                               absl::Utf8SafeCHexEscape(text)));
  };
  return app.add_option_function<std::string>(name, parse, help)->type_name("N");
}

}  // namespace

std::variant<Flags, int> ParseFlags(int argc, char** argv) {
  Flags flags;
  CLI::App app("Trains a small classifier on Fashion-MNIST, alone or under `muster run`.",
               "fashion-mnist");
  AddInteger<std::int64_t>(app, "--steps", flags.steps, 1, "Steps to train; 3000 is a full run")
      ->required();
  AddInteger<std::uint64_t>(app, "--seed", flags.seed, 0,
                            "Picks the first weights and the batches (default 0)");
  app.add_option("--data", flags.data, "The folder of the IDX files (default " + flags.data + ")")
      ->type_name("DIR");
  CLI::Option* folder =
      app.add_option_function<std::string>(
             "--checkpoint-dir", [&flags](const std::string& path) { flags.checkpoint_dir = path; },
             "Write checkpoints there, and resume from the newest")
          ->type_name("DIR");
  AddInteger<std::int64_t>(app, "--checkpoint-every", flags.checkpoint_every, 1,
                           "Steps between checkpoints (default 100)")
      ->needs(folder);
  app.add_flag("--json", flags.json, "Print each commit and the result as a line of JSON");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kExitUsage;
  }
  return flags;
}

}  // namespace fashion_mnist
