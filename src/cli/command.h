#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <absl/strings/str_split.h>
#include <absl/strings/string_view.h>
#include <absl/time/time.h>

#include "base/status.h"

// Subcommands are described as data, so that only parser.cc has to compile CLI11.
//
// To add one, write a file with a function that returns its Command, declare that function at the
// end of this file, list it in main.cc, and list the file in CMakeLists.txt:
//
//   Command GreetCommand() {
//     auto times = std::make_shared<int>(1);  // `run` keeps alive what the flags point to.
//     return {.name = "greet",
//             .summary = "Say hello",
//             .flags = {IntFlag("-n,--times", "N", "How often (default 1)", *times, 1, 100)},
//             .run = [times] { return ExitStatus(Greet(*times)); }};
//   }
namespace muster::cli {

inline constexpr int kExitSuccess = 0;
inline constexpr int kExitFailure = 1;
inline constexpr int kExitUsage = 2;

struct Flag {
  std::string names;       // "-n,--workers"; a word with no dash makes it an operand.
  std::string value_name;  // "N"; empty for a switch, which takes no value.
  std::string help;
  // Called once for each use of the flag. An error is shown after the flag's name.
  std::function<absl::Status(absl::string_view)> read;
  bool required = false;
  bool repeatable = false;
};

struct Command {
  std::string name;
  std::string summary;
  std::string footer;  // Examples and notes, shown at the end of --help.
  std::vector<Flag> flags;
  std::vector<std::string>* program = nullptr;  // If set, receives the required "-- PROG ...".
  std::function<int()> run;                     // Returns the exit status.
  std::vector<Command> subcommands;             // In place of `run`.
};

// Each flag stores into `target`, which must outlive it.
Flag SwitchFlag(const std::string& names, const std::string& help, bool& target);
Flag TextFlag(const std::string& names, const std::string& value_name, const std::string& help,
              std::string& target);
// Stores what ParseLocalPath() makes of the value.
Flag PathFlag(const std::string& names, const std::string& value_name, const std::string& help,
              std::string& target);
// The help gains the value that `target` has now, as the default.
Flag DurationFlag(const std::string& names, const std::string& help, absl::Duration& target);

// For any `parse` that turns a string_view into a StatusOr of something that `target` can hold.
template <typename Target, typename Parse>
Flag ParsedFlag(const std::string& names, const std::string& value_name, const std::string& help,
                Target& target, Parse parse) {
  return {.names = names,
          .value_name = value_name,
          .help = help,
          .read = [&target, parse = std::move(parse)](absl::string_view text) {
            auto value = parse(text);
            if (!value.ok()) return value.status();
            target = *std::move(value);
            return absl::OkStatus();
          }};
}

absl::StatusOr<std::int64_t> ParseInteger(absl::string_view text, std::int64_t lowest,
                                          std::int64_t highest);

inline absl::StatusOr<std::string> ParseText(absl::string_view text) { return std::string(text); }

// `target` is an int, or an optional one.
Flag IntFlag(const std::string& names, const std::string& value_name, const std::string& help,
             auto& target, int lowest, int highest) {
  return ParsedFlag(
      names, value_name, help, target, [=](absl::string_view text) -> absl::StatusOr<int> {
        MUSTER_ASSIGN_OR_RETURN(const std::int64_t value, ParseInteger(text, lowest, highest));
        return static_cast<int>(value);
      });
}

// Whether `text` is the second of the two `words`, such as "kill|stop". Any third is an error.
absl::StatusOr<bool> ParseEither(absl::string_view words, absl::string_view text);

// Stores `first` or `second`, for one of two words.
template <typename Value>
Flag EitherFlag(const std::string& names, const std::string& words, const std::string& help,
                Value& target, Value first, Value second) {
  return ParsedFlag(names, words, help, target,
                    [=](absl::string_view text) -> absl::StatusOr<Value> {
                      MUSTER_ASSIGN_OR_RETURN(const bool is_second, ParseEither(words, text));
                      return is_second ? second : first;
                    });
}

// One that may be repeated, each time with a value or with several between commas.
template <typename Item, typename Parse>
Flag ListFlag(const std::string& names, const std::string& value_name, const std::string& help,
              std::vector<Item>& target, Parse parse) {
  return {.names = names,
          .value_name = value_name,
          .help = help + "; may be repeated",
          .read =
              [&target, parse](absl::string_view list) {
                for (const absl::string_view text : absl::StrSplit(list, ',')) {
                  auto value = parse(text);
                  if (!value.ok()) return value.status();
                  target.push_back(static_cast<Item>(*std::move(value)));
                }
                return absl::OkStatus();
              },
          .repeatable = true};
}

Flag Required(Flag flag);

// To stdout, in one write, as the ranks of a job may share it.
absl::Status PrintResult(const std::string& text);

// Logs an error, and gives kExitUsage for InvalidArgument and kExitFailure for the rest.
int ExitStatus(const absl::Status& status);

// Reads the arguments that follow the program's name, and runs the command that they choose.
int ParseAndRun(const Command& root, std::span<const std::string> arguments);

// One function for each subcommand, defined in a file of its own.
Command BenchCommand();
Command CheckpointCommand();
Command CompletionCommand();
Command DashboardCommand();
Command DoctorCommand();
Command DrainCommand();
Command RestartCommand();
Command EnvCommand();
Command LighthouseCommand();
Command RunCommand();
Command ServeCommand();
Command StatusCommand();

Command RootCommand();  // It has them all.

}  // namespace muster::cli
