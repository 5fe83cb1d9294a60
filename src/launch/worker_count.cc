#include "launch/worker_count.h"

#include <sched.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <system_error>

#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include "base/text.h"
#include "placement/variables.h"
#include "protocol/agents/messages.h"

namespace muster::launch {
namespace {

// CUDA takes the entries before the first that names no GPU.
int CountVisible(absl::string_view list, int present) {
  int count = 0;
  for (absl::string_view entry : absl::StrSplit(list, ',')) {
    entry = Trim(entry);
    const bool is_uuid = absl::StartsWith(entry, "GPU-") || absl::StartsWith(entry, "MIG-");
    if (!is_uuid && placement::ParseDigits(entry).value_or(present) >= present) break;
    ++count;
  }
  return std::min(count, present);
}

}  // namespace

Devices Devices::Find(const std::string& folder, const std::optional<std::string>& visible) {
  Devices devices;
  if (cpu_set_t allowed; sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
    devices.cpus = CPU_COUNT(&allowed);
  }
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (name.starts_with("nvidia") && placement::IsDigits(absl::StripPrefix(name, "nvidia"))) {
      ++devices.gpus;
    }
    for (const char* prefix : {"kfd", "dri", "accel", "neuron", "davinci"}) {
      devices.other_accelerators |= name.starts_with(prefix);
    }
  }
  if (visible) devices.gpus = CountVisible(*visible, devices.gpus);
  return devices;
}

Devices Devices::OfThisNode() {
  // Not GetEnv: here an empty value is not the same as none.
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");  // NOLINT(concurrency-mt-unsafe)
  return Find("/dev", visible != nullptr ? std::optional<std::string>(visible) : std::nullopt);
}

absl::StatusOr<int> DefaultWorkerCount(const Environment& environment, const Devices& devices) {
  constexpr const char* kName = "PET_NPROC_PER_NODE";
  const std::optional<std::string> text = environment.Get(kName);
  if (!text) return placement::NotSet(kName);

  std::int64_t count = placement::ParseDigits(*text).value_or(0);
  if (*text == "cpu" || (*text == "auto" && devices.gpus == 0 && !devices.other_accelerators)) {
    count = devices.cpus;
  } else if (*text == "auto" || *text == "gpu") {
    count = devices.gpus;
    if (count == 0) {
      return placement::Malformed(kName, *text,
                                  "counts only NVIDIA's GPUs, and there is none; give -n N");
    }
  }
  if (count >= 1 && count <= agents::kMaxWorkers) return static_cast<int>(count);
  return placement::Malformed(kName, *text,
                              absl::StrCat("is not auto, cpu, gpu or a number from 1 to ",
                                           agents::kMaxWorkers, "; give -n N"));
}

}  // namespace muster::launch
