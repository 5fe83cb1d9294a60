// Writes a shell's completion script from the commands' own descriptions.

#include <memory>
#include <string>
#include <vector>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include "base/text.h"
#include "cli/command.h"

namespace muster::cli {
namespace {

constexpr const char* kFooter = R"(Examples:
  source <(muster completion bash)
  muster completion zsh >> ~/.zshrc
  muster completion fish > ~/.config/fish/completions/muster.fish
)";

// What may follow a command, or one of its flags.
struct Candidates {
  std::string path;  // "bench allreduce"
  std::string flag;  // Empty for the command itself.
  std::vector<std::string> words;
  bool files = false;
};

std::vector<std::string> ChoicesOf(const Flag& flag) {
  if (!absl::StrContains(flag.value_name, '|')) return {};
  return absl::StrSplit(flag.value_name, '|');
}

void Collect(const Command& command, const std::string& path, std::vector<Candidates>& offers) {
  Candidates own = {.path = path};
  for (const Flag& flag : command.flags) {
    const std::vector<std::string> names =
        flag.names.starts_with('-') ? std::vector<std::string>(absl::StrSplit(flag.names, ','))
                                    : ChoicesOf(flag);
    for (const std::string& name : names) {
      own.words.push_back(name);
      if (name.starts_with('-') && !flag.value_name.empty()) {
        offers.push_back(
            {path, name, ChoicesOf(flag), flag.value_name == "FILE" || flag.value_name == "DIR"});
      }
    }
  }
  for (const Command& inner : command.subcommands) {
    own.words.push_back(inner.name);
    Collect(inner, absl::StrCat(path, " ", inner.name), offers);
  }
  own.words.emplace_back("--help");
  offers.push_back(own);
}

std::string ForBash(const std::vector<Candidates>& offers, bool in_zsh) {
  std::vector<std::string> paths;
  std::string cases;
  for (const Candidates& offer : offers) {
    if (offer.flag.empty()) paths.push_back(absl::StrCat("'", offer.path, "'"));
    absl::StrAppendFormat(
        &cases, "    '%s:'%s) %s ;;\n", offer.path, offer.flag.empty() ? "*" : offer.flag,
        offer.files ? "kind=-f" : absl::StrCat("words='", absl::StrJoin(offer.words, " "), "'"));
  }
  return absl::StrFormat(R"sh(_muster() {
  local named=muster words='' kind='' word i=1
  while ((i < COMP_CWORD)); do
    word=${COMP_WORDS[i]}
    case "$named $word" in
      %s) named="$named $word" ;;
      *' --') named=program ;;
    esac
    i=$((i + 1))
  done
  word=${COMP_WORDS[COMP_CWORD]#=} i=$((COMP_CWORD - 1))
  [[ ${COMP_WORDS[i]} != = ]] || i=$((i - 1))
  case "$named:${COMP_WORDS[i]}" in
    program:*) kind=-f ;;
%s  esac
  local IFS=$'\n'
  COMPREPLY=($(IFS=' ' compgen $kind -W "$words" -- "$word"))
}
complete %s-o default -F _muster muster
)sh",
                         absl::StrJoin(paths, " | "), cases,
                         // With it, zsh puts no space after a word that is no file.
                         in_zsh ? "" : "-o filenames ");
}

std::string FishText(absl::string_view text) {
  return absl::StrCat("'", absl::StrReplaceAll(text, {{"\\", "\\\\"}, {"'", "\\'"}}), "'");
}

void AddForFish(const Command& command, const std::string& condition, std::string& script) {
  std::vector<std::string> inner_names;
  inner_names.reserve(command.subcommands.size());
  for (const Command& inner : command.subcommands) inner_names.push_back(inner.name);
  for (const Command& inner : command.subcommands) {
    absl::StrAppendFormat(
        &script,
        "complete -c muster -f -n '%s; and not __fish_seen_subcommand_from %s' -a %s -d %s\n",
        condition, absl::StrJoin(inner_names, " "), inner.name, FishText(inner.summary));
    AddForFish(inner, absl::StrCat(condition, "; and __fish_seen_subcommand_from ", inner.name),
               script);
  }
  for (const Flag& flag : command.flags) {
    absl::StrAppendFormat(&script, "complete -c muster -n '%s'", condition);
    for (const absl::string_view name : absl::StrSplit(flag.names, ',')) {
      if (absl::StartsWith(name, "--")) absl::StrAppend(&script, " -l ", name.substr(2));
      if (name.size() == 2) absl::StrAppend(&script, " -s ", name.substr(1));
    }
    if (!flag.value_name.empty())
      script += flag.value_name == "FILE" || flag.value_name == "DIR" ? " -r" : " -x";
    absl::StrAppendFormat(&script, " -a '%s' -d %s\n", absl::StrJoin(ChoicesOf(flag), " "),
                          FishText(flag.help));
  }
}

absl::StatusOr<std::string> ScriptFor(absl::string_view shell) {
  const std::string name = absl::AsciiStrToLower(Trim(shell));
  const Command root = RootCommand();
  std::string script;
  if (name == "fish") {
    AddForFish(root, "true", script);
    return script;
  }
  if (name != "bash" && name != "zsh")
    return absl::InvalidArgumentError(Quoted(shell) + " is not bash, zsh or fish");
  if (name == "zsh")
    script =
        "autoload -Uz compinit bashcompinit\n(($+functions[compdef])) || compinit\nbashcompinit\n";
  std::vector<Candidates> offers;
  Collect(root, root.name, offers);
  return script + ForBash(offers, name == "zsh");
}

}  // namespace

Command CompletionCommand() {
  const auto script = std::make_shared<std::string>();
  return {
      .name = "completion",
      .summary = "Print a script that completes these commands in a shell",
      .footer = kFooter,
      .flags = {Required(ParsedFlag("shell", "bash|zsh|fish", "The shell", *script, ScriptFor))},
      .run = [script] { return ExitStatus(PrintResult(*script)); }};
}

}  // namespace muster::cli
