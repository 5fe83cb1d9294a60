#include "launch/process/standbys.h"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <thread>
#include <utility>

#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include "base/log.h"
#include "base/memory.h"
#include "base/random.h"
#include "base/text.h"
#include "standby_source.h"

namespace muster::launch {
namespace {

// A short job needs none, and a worker that is starting needs the cores.
constexpr absl::Duration kDelay = absl::Seconds(5);
constexpr absl::Duration kLookInterval = absl::Milliseconds(250);
constexpr absl::Duration kPauseAfterShortage = absl::Minutes(1);
constexpr std::uint64_t kGibibyte = std::uint64_t{1} << 30U;
constexpr int kMostDeaths = 3;
constexpr const char* kLoader =
    "exec(compile(__import__('os').read(0,65536),'<standby>','exec'),{})";

bool IsPython(const std::string& program) {
  const std::string name = std::filesystem::path(program).filename();
  return name.starts_with("python") && name.find_first_not_of("0123456789.t", 6) == name.npos;
}

// Of a script that begins with `#!/usr/bin/env python3` or `#!/path/python3`.
std::optional<std::string> InterpreterOf(const std::string& script) {
  std::error_code ignored;
  if (!absl::StrContains(script, '/') || !std::filesystem::is_regular_file(script, ignored))
    return std::nullopt;
  std::array<char, 256> line = {};
  std::ifstream(script).getline(line.data(), line.size());
  absl::string_view rest = line.data();
  if (!absl::ConsumePrefix(&rest, "#!")) return std::nullopt;
  const std::vector<std::string> words = absl::StrSplit(rest, ' ', absl::SkipEmpty());
  const bool is_plain = words.size() == 1 || (words.size() == 2 && words[0] == "/usr/bin/env");
  return is_plain && IsPython(words.back()) ? std::optional(words.back()) : std::nullopt;
}

std::uint64_t MemoryOf(const std::vector<pid_t>& processes) {
  std::uint64_t pages = 0;
  for (const pid_t pid : processes) {
    std::uint64_t size = 0;
    std::uint64_t resident = 0;
    std::uint64_t shared = 0;
    if (std::ifstream(absl::StrCat("/proc/", pid, "/statm")) >> size >> resident >> shared)
      pages += resident - shared;
  }
  return pages * static_cast<std::uint64_t>(sysconf(_SC_PAGESIZE));
}

bool Send(int socket, absl::string_view packet) {
  return send(socket, packet.data(), packet.size(), MSG_DONTWAIT | MSG_NOSIGNAL) > 0;
}

}  // namespace

std::optional<std::vector<std::string>> StandbyCommand(std::vector<std::string> command) {
  if (command.empty()) return std::nullopt;
  if (auto python = InterpreterOf(command[0])) command.insert(command.begin(), *std::move(python));
  if (!IsPython(command[0])) return std::nullopt;
  auto word = command.begin() + 1;
  for (; word != command.end() && word->starts_with('-') && *word != "-m"; ++word) {
    if ((*word == "-W" || *word == "-X") && word + 1 != command.end()) {
      ++word;
    } else if (word->size() < 2 || !(word->starts_with("-W") || word->starts_with("-X") ||
                                     word->find_first_not_of("bBEIOPqsu", 1) == word->npos)) {
      return std::nullopt;
    }
  }
  if (command.end() - word < (word != command.end() && *word == "-m" ? 2 : 1)) return std::nullopt;
  command.insert(word, {"-c", kLoader});
  return command;
}

Standbys::Standbys(Options options)
    : options_(std::move(options)),
      command_(StandbyCommand(options_.command)),
      slots_(command_ ? options_.workers : 0) {}

absl::Time Standbys::Tick(absl::Time now, ChildProcesses& children,
                          absl::FunctionRef<bool(ReplicaId)> is_joining) {
  if (!command_) return absl::InfiniteFuture();
  if (now < next_look_) return next_look_;
  next_look_ = now + kLookInterval;
  int importing = 0;
  std::vector<pid_t> workers;
  for (int rank = 0; Slot & slot : slots_) {
    if (slot.last_socket.valid() && !Hear(slot.last_socket.get(), nullptr))
      slot.last_socket.Reset();
    if (slot.standby && !Hear(slot.standby->socket.get(), &*slot.standby)) slot.standby.reset();
    if (slot.standby && !slot.standby->is_ready) ++importing;
    if (is_joining(ReplicaId{rank})) slot.due = std::max(slot.due, next_look_);
    std::ranges::copy(children.ProcessesOf(ReplicaId{rank++}), std::back_inserter(workers));
  }
  const auto is_due = [&](const Slot& slot) { return !slot.standby && now >= slot.due; };
  const bool has_any = std::ranges::any_of(slots_, [](const Slot& slot) { return !!slot.standby; });
  if (!command_ || !(has_any || std::ranges::any_of(slots_, is_due))) return next_look_;

  // The workers' own use may rise by half before the next look.
  const std::uint64_t reserve = kGibibyte + MemoryOf(workers) / 2;
  const std::uint64_t available = AvailableMemory();
  if (available < reserve) {
    if (has_any && !std::exchange(told_of_memory_, true)) {
      options_.log(LogInfo,
                   absl::StrFormat("only %s of memory is free, so restarts are not warm for now",
                                   HumanBytes(available)));
    }
    DropAll(now + kPauseAfterShortage);
  } else if (const auto slot = std::ranges::find_if(slots_, is_due);
             slot != slots_.end() && available >= reserve + (1 + importing) * kGibibyte &&
             std::cmp_less_equal(importing, std::thread::hardware_concurrency() / 4)) {
    slot->due = now + kDelay;
    Start(ReplicaId{static_cast<int>(slot - slots_.begin())}, children);
  }
  return next_look_;
}

// Returns whether that process is still of use. `standby` is null once it runs the program.
bool Standbys::Hear(int socket, Standby* standby) {
  std::array<char, 512> packet = {};
  const ssize_t size = recv(socket, packet.data(), packet.size(), MSG_DONTWAIT);
  if (size < 0 && errno == EAGAIN) return true;
  if (size <= 0) {
    if (standby != nullptr && !standby->is_ready && ++deaths_ == kMostDeaths) command_.reset();
    return false;
  }
  absl::string_view text(packet.data(), size);
  if (text == "ready") {
    if (standby == nullptr) return true;
    options_.log(LogDebug, absl::StrFormat("process %d stands by", standby->process.child.pid));
    standby->is_ready = true;
    return Hear(socket, standby);
  }
  int most = 0;
  if (!absl::ConsumePrefix(&text, "limit ") || !absl::SimpleAtoi(text, &most)) {
    options_.log(LogDebug, absl::StrCat("the program's standby is ", Printable(text)));
    command_.reset();
  }
  most_imports_ = std::min(most_imports_, most);
  // The others have made the same imports.
  for (Slot& slot : slots_) {
    if (slot.standby && &*slot.standby != standby) shutdown(slot.standby->socket.get(), SHUT_RDWR);
  }
  return false;
}

void Standbys::Start(ReplicaId rank, const ChildProcesses& children) {
  std::array<int, 2> ends = {};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) return;
  Standby standby = {.process = {.launch = LaunchId{RandomId()}},
                     .socket = UniqueFd(ends[0]),
                     .variables = options_.variables(rank)};
  const UniqueFd theirs(ends[1]);
  if (!Send(ends[0], kStandbySource) || !Send(ends[0], absl::StrCat(most_imports_))) return;
  absl::StatusOr<Child> child =
      children.Spawn(standby.process.launch,
                     {.command = *command_, .variables = standby.variables, .input = theirs.get()});
  if (!child.ok()) return;
  standby.process.child = *std::move(child);
  slots_[Raw(rank)].standby = std::move(standby);
}

void Standbys::DropAll(absl::Time until) {
  for (Slot& slot : slots_) {
    // Its socket was open a moment ago, so it has not been reaped.
    if (slot.standby) kill(slot.standby->process.child.pid, SIGKILL);
    slot.standby.reset();
    slot.due = std::max(slot.due, until);
  }
}

std::optional<Standbys::Started> Standbys::Take(absl::Time now, ReplicaId rank,
                                                const Variables& variables) {
  if (slots_.empty()) return std::nullopt;
  for (Slot& each : slots_) {
    if (each.last_socket.valid() && !Hear(each.last_socket.get(), nullptr))
      each.last_socket.Reset();
  }
  Slot& slot = slots_[Raw(rank)];
  slot.due = now + kDelay;
  std::optional<Standby> standby = std::exchange(slot.standby, std::nullopt);
  if (!standby || !Hear(standby->socket.get(), &*standby)) return std::nullopt;
  std::string packet = "run";
  for (const auto& [name, value] : variables) {
    if (standby->variables[name] != value)
      absl::StrAppend(&packet, std::string(1, '\0'), name, "=", value);
  }
  if (!Send(standby->socket.get(), packet)) return std::nullopt;
  slot.last_socket = std::move(standby->socket);
  return std::move(standby->process);
}

}  // namespace muster::launch
