#include <algorithm>
#include <iostream>
#include <span>
#include <string>
#include <vector>

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include "base/release.h"
#include "base/status.h"
#include "base/text.h"
#include "cli/command.h"

namespace muster::cli {
namespace {

// The innermost command that the arguments name.
struct Choice {
  const Command* command;
  std::string path;                        // "muster bench allreduce"
  std::span<const std::string> arguments;  // Those after its name.
};

Choice Choose(const Command& root, std::span<const std::string> arguments) {
  Choice choice = {.command = &root, .path = root.name, .arguments = arguments};
  while (!choice.arguments.empty()) {
    const std::vector<Command>& inner = choice.command->subcommands;
    const auto named = std::ranges::find(inner, choice.arguments.front(), &Command::name);
    if (named == inner.end()) break;
    choice = {.command = &*named,
              .path = absl::StrCat(choice.path, " ", named->name),
              .arguments = choice.arguments.subspan(1)};
  }
  return choice;
}

CLI::Option* AddFlag(CLI::App& app, const Flag& flag) {
  if (flag.value_name.empty()) return app.add_flag(flag.names, flag.help)->disable_flag_override();
  return app.add_option(flag.names, CLI::callback_t(), flag.help)
      ->type_name(flag.value_name)
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
}

std::string ShortName(const Flag& flag) { return flag.names.substr(0, flag.names.find(',')); }

bool IsOperand(const Flag& flag) { return !flag.names.starts_with('-'); }

// "-n N", or "HOST:PORT" for an operand.
std::string Synopsis(const Flag& flag) {
  return IsOperand(flag) ? flag.value_name : ShortName(flag) + " " + flag.value_name;
}

absl::Status ReadFlag(const Flag& flag, const CLI::Option& option) {
  const std::string name = ShortName(flag);
  if (flag.required && option.empty()) {
    return absl::InvalidArgumentError(Synopsis(flag) + " is required");
  }
  if (!flag.repeatable && option.count() > 1) {
    return absl::InvalidArgumentError(absl::StrCat(name, " is given more than once"));
  }
  for (const std::string& value : option.results()) {
    MUSTER_RETURN_IF_ERROR(WithContext(flag.read(value), name));
  }
  return absl::OkStatus();
}

std::string Usage(const Choice& choice) {
  std::string usage = absl::StrCat("Usage: ", choice.path);
  if (!choice.command->subcommands.empty()) return absl::StrCat(usage, " COMMAND\n");
  for (const Flag& flag : choice.command->flags) {
    if (flag.required) {
      absl::StrAppend(&usage, " ", Synopsis(flag));
    } else if (IsOperand(flag)) {
      absl::StrAppend(&usage, " [", Synopsis(flag), "]");
    }
  }
  return absl::StrCat(usage, " [OPTIONS]", choice.command->program ? " -- PROG ...\n" : "\n");
}

std::string Help(const Choice& choice, CLI::App& app) {
  const Command& command = *choice.command;
  for (const Command& inner : command.subcommands) {
    app.add_subcommand(inner.name, inner.summary)->group("Commands");
  }
  const CLI::Formatter formatter;
  return absl::StrCat(command.summary, "\n", Usage(choice), formatter.make_positionals(&app),
                      formatter.make_groups(&app, CLI::AppFormatMode::Normal),
                      formatter.make_subcommands(&app, CLI::AppFormatMode::Normal),
                      command.footer.empty() ? "" : "\n", command.footer,
                      command.footer.empty() || command.footer.ends_with('\n') ? "" : "\n");
}

// `words` are what no flag took, and `tail` is "--" and all after it.
absl::Status ReadWords(const Command& command, std::vector<std::string> words,
                       std::span<const std::string> tail) {
  if (!words.empty() && words.front().starts_with('-')) {
    return absl::InvalidArgumentError(absl::StrCat("unknown option ", Quoted(words.front())));
  }
  // After the program's name, "--" is the program's own argument.
  if (words.empty() && !tail.empty()) tail = tail.subspan(1);
  words.insert(words.end(), tail.begin(), tail.end());

  if (!command.subcommands.empty()) {
    const auto name = [](std::string* out, const Command& inner) { *out += inner.name; };
    return absl::InvalidArgumentError(absl::StrCat(
        words.empty() ? "a command is required" : "unknown command " + Quoted(words.front()),
        "; choose from ", absl::StrJoin(command.subcommands, ", ", name)));
  }
  if (command.program == nullptr) {
    if (words.empty()) return absl::OkStatus();
    return absl::InvalidArgumentError(absl::StrCat("unexpected argument ", Quoted(words.front())));
  }
  if (words.empty()) return absl::InvalidArgumentError("name the program to run after --");
  *command.program = std::move(words);
  return absl::OkStatus();
}

int UsageError(const Choice& choice, absl::string_view message) {
  std::cerr << choice.path << ": " << Printable(message) << "\n"
            << Usage(choice) << "See '" << choice.path << " --help'.\n";
  return kExitUsage;
}

}  // namespace

int ParseAndRun(const Command& root, std::span<const std::string> arguments) {
  const Choice choice = Choose(root, arguments);
  const Command& command = *choice.command;
  CLI::App app;
  app.prefix_command();
  app.set_help_flag("-h,--help", "Show this help");
  if (&command == &root) app.set_version_flag("--version", Release(), "Show the version");
  std::vector<const CLI::Option*> options;
  options.reserve(command.flags.size());
  for (const Flag& flag : command.flags) options.push_back(AddFlag(app, flag));

  // CLI11 never sees what follows "--": it would rewrite arguments such as "[a,b]" and "++".
  const auto dashes = std::ranges::find(choice.arguments, "--");
  try {
    app.parse(std::vector<std::string>(std::reverse_iterator(dashes), choice.arguments.rend()));
  } catch (const CLI::CallForHelp&) {
    return ExitStatus(PrintResult(Help(choice, app)));
  } catch (const CLI::CallForVersion&) {
    return ExitStatus(PrintResult(absl::StrCat(root.name, " ", Release(), "\n")));
  } catch (const CLI::ParseError& error) {
    return UsageError(choice, error.what());
  }

  absl::Status status = ReadWords(command, app.remaining(), {dashes, choice.arguments.end()});
  for (std::size_t i = 0; i < options.size(); ++i) {
    status.Update(ReadFlag(command.flags[i], *options[i]));
  }
  return status.ok() ? command.run() : UsageError(choice, status.message());
}

}  // namespace muster::cli
