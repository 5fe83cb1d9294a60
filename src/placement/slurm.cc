#include <unistd.h>

#include <algorithm>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_split.h>

#include "base/status.h"
#include "placement/detectors.h"

namespace muster::placement {
namespace {

constexpr std::int64_t kInteractiveStep = 4294967290;

// A prime, so that the steps of one job and those of its neighbours seldom share a port.
constexpr std::int64_t kStepStride = 1021;

// "7" or "01-03".
bool IsRange(absl::string_view text) {
  const std::size_t dash = text.find('-');
  return IsDigits(text.substr(0, dash)) &&
         (dash == absl::string_view::npos || IsDigits(text.substr(dash + 1)));
}

// "b[1-2]c[03,05],d7" gives "b1c03". The list is never expanded: it may name thousands of hosts.
std::optional<std::string> FirstHost(absl::string_view list) {
  std::string host;
  while (true) {
    const std::size_t stop = list.find_first_of("[,");
    absl::StrAppend(&host, list.substr(0, stop));
    if (stop == absl::string_view::npos || list[stop] == ',') return ParseHost(host);

    const std::size_t close = list.find(']', stop);
    if (close == absl::string_view::npos) return std::nullopt;
    const absl::string_view group = list.substr(stop + 1, close - stop - 1);
    const std::vector<absl::string_view> ranges = absl::StrSplit(group, ',');
    if (!std::ranges::all_of(ranges, IsRange)) return std::nullopt;
    absl::StrAppend(&host, group.substr(0, group.find_first_of("-,")));
    list.remove_prefix(close + 1);
  }
}

Number StepPort(const Environment& environment) {
  MUSTER_ASSIGN_OR_RETURN(const auto job, ReadNumber(environment, "SLURM_JOB_ID"));
  Sourced<std::int64_t> step = {0, {}};
  if (environment.Has("SLURM_STEP_ID")) {
    MUSTER_ASSIGN_OR_RETURN(step, ReadNumber(environment, "SLURM_STEP_ID"));
  }
  return Sourced<std::int64_t>{
      PortFor(job.value % kDerivedPorts + kStepStride * (step.value % kDerivedPorts)),
      Joined(job.variables, step.variables)};
}

bool HasStep(const Environment& environment) {
  return environment.Has("SLURM_STEP_NODELIST") &&
         ReadHint(environment, "SLURM_STEP_ID") != kInteractiveStep;
}

// With `srun --pty bash`, the first task is a shell and the others exit at once. Every step that is
// started from that shell inherits SLURM_PTY_PORT, and `srun --pty python` has it too, so the
// variables alone cannot tell. But a task stays in the process group of SLURM_TASK_PID, whereas a
// shell gives each command a group of its own.
bool IsApartFromFirstPtyTask(const Environment& environment) {
  return environment.Has("SLURM_PTY_PORT") && ReadHint(environment, "SLURM_PROCID") == 0 &&
         ReadHint(environment, "SLURM_TASK_PID") != getpgrp();
}

}  // namespace

// A task's wrapper may make a group too, as `timeout` does, but it has no terminal.
bool InPtyShell(const Environment& environment) {
  if (!HasStep(environment) || !IsApartFromFirstPtyTask(environment)) return false;
  const std::optional<std::int64_t> task = ReadHint(environment, "SLURM_TASK_PID");
  return !task || *task == getsid(0) || isatty(STDIN_FILENO) == 1 || isatty(STDOUT_FILENO) == 1 ||
         isatty(STDERR_FILENO) == 1;
}

bool InSlurmStep(const Environment& environment) {
  return HasStep(environment) && !InPtyShell(environment);
}

bool MayHaveLeftPtyShell(const Environment& environment) {
  return InSlurmStep(environment) && IsApartFromFirstPtyTask(environment);
}

// `srun --preserve-env` leaves the whole allocation's count in SLURM_NTASKS.
Number SlurmTasks(const Environment& environment) {
  return ReadEither(environment, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS");
}

Hosts FirstSlurmHost(const Environment& environment, const std::string& name) {
  MUSTER_ASSIGN_OR_RETURN(const auto list, ReadText(environment, name));
  const std::optional<std::string> host = FirstHost(list.value);
  if (!host) return Malformed(list, "is not a host list such as gpu[01-03,07],login1");
  return Sourced<std::vector<std::string>>{{*host}, list.variables};
}

std::string SlurmJobId(const Environment& environment) {
  const std::optional<std::string> job = environment.Get("SLURM_JOB_ID");
  return job ? absl::StrCat(*job, ".", environment.Get("SLURM_STEP_ID").value_or("0")) : "";
}

LauncherReading ReadSlurm(const Environment& environment, const ExplicitPlacement& /*known*/) {
  const Number tasks = SlurmTasks(environment);
  LauncherReading reading = {.rank = ReadNumber(environment, "SLURM_PROCID"),
                             .world_size = tasks,
                             .local_rank = ReadCountOr(environment, "SLURM_LOCALID", 0),
                             .hosts = FirstSlurmHost(environment, "SLURM_STEP_NODELIST"),
                             .port = StepPort(environment),
                             .job_id = SlurmJobId(environment)};
  if (tasks.ok() && ReadHint(environment, "SLURM_STEP_NUM_NODES") == 1) {
    reading.local_size = tasks->value;
  }
  // With --distribution=arbitrary, rank 0 need not be on the first host.
  const std::optional<std::int64_t> node = ReadHint(environment, "SLURM_NODEID");
  const std::optional<std::int64_t> local = ReadHint(environment, "SLURM_LOCALID");
  if (node && local) reading.hosts_coordinator = *node == 0 && *local == 0;
  return reading;
}

}  // namespace muster::placement
