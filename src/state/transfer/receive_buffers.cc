#include "state/transfer/receive_buffers.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <set>
#include <utility>
#include <vector>

#include <absl/strings/str_format.h>

#include "base/status.h"
#include "base/text.h"
#include "state/region.h"
#include "state/state_buffer.h"

namespace muster {
namespace {

constexpr std::size_t kAlignment = 64;

std::size_t Padded(const Array& array) { return (array.bytes() / kAlignment + 1) * kAlignment; }

// Ranges of memory that do not overlap.
class Claims {
 public:
  bool Add(const Array& array) {
    const auto start = reinterpret_cast<std::uintptr_t>(array.data);
    const std::uintptr_t end = start + array.bytes();
    if (start == end) return true;
    const auto next = starts_by_end_.upper_bound(start);
    if (next != starts_by_end_.end() && next->second < end) return false;
    starts_by_end_.emplace(end, start);
    return true;
  }

 private:
  std::map<std::uintptr_t, std::uintptr_t> starts_by_end_;
};

std::shared_ptr<void> MapZeros(std::size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return nullptr;
  // With small pages, faults take longer than the transfer.
  madvise(memory, bytes, MADV_HUGEPAGE);
  return {memory, [bytes](void* start) { munmap(start, bytes); }};
}

}  // namespace

ReceiveBuffers::ReceiveBuffers(const State& fixed, State lent, Allocator allocator)
    : allocator_(std::move(allocator)) {
  // The largest first, so that a view does not displace the whole that it is part of.
  std::ranges::sort(lent, [](const StateBuffer& a, const StateBuffer& b) {
    return a.array.bytes() != b.array.bytes() ? a.array.bytes() > b.array.bytes() : a.name < b.name;
  });
  lent.insert(lent.begin(), fixed.begin(), fixed.end());
  Claims claims;
  for (const StateBuffer& buffer : lent) {
    if (claims.Add(buffer.array)) slots_.emplace(buffer.name, Slot{.buffer = buffer});
  }
}

const ReceiveBuffers::Slot* ReceiveBuffers::Find(const StateBuffer& buffer) const {
  const auto slot = slots_.find(buffer.name);
  return slot != slots_.end() && CanReceive(slot->second.buffer, buffer) ? &slot->second : nullptr;
}

absl::Status ReceiveBuffers::AskProgram(const State& layout) {
  State wanted = layout;
  std::erase_if(wanted, [this](const StateBuffer& buffer) { return Find(buffer) != nullptr; });
  if (!allocator_ || wanted.empty()) return absl::OkStatus();
  absl::StatusOr<State> given = allocator_(wanted);
  // No other source would cure this, which is what the code tells the caller.
  if (!given.ok()) return absl::FailedPreconditionError(given.status().message());
  for (StateBuffer& buffer : *given) {
    FillInShape(buffer);
    slots_[buffer.name] = {.buffer = buffer};
  }
  return absl::OkStatus();
}

absl::StatusOr<State> ReceiveBuffers::Allocate(State layout) {
  MUSTER_RETURN_IF_ERROR(AskProgram(layout));
  const auto limit = static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  absl::Status too_large = absl::FailedPreconditionError(absl::StrFormat(
      "the job's state does not fit in this host's memory, %s in all", HumanBytes(limit)));

  std::map<std::string, Slot> used;
  std::vector<StateBuffer*> unplaced;
  std::size_t total = 0;
  for (StateBuffer& buffer : layout) {
    if (const Slot* slot = Find(buffer)) {
      buffer = slot->buffer;
      used.emplace(buffer.name, *slot);
      continue;
    }
    if (buffer.array.count > limit) return too_large;
    total += Padded(buffer.array);
    if (total > limit) return too_large;
    unplaced.push_back(&buffer);
  }
  std::erase_if(slots_, [](const auto& slot) { return slot.second.memory != nullptr; });
  slots_.merge(used);
  if (unplaced.empty()) return layout;

  const std::shared_ptr<void> memory = MapZeros(total);
  if (memory == nullptr) return too_large;
  auto* next = static_cast<std::byte*>(memory.get());
  for (StateBuffer* buffer : unplaced) {
    buffer->array.data = next;
    next += Padded(buffer->array);
    slots_[buffer->name] = {*buffer, memory};
  }
  return layout;
}

std::shared_ptr<void> ReceiveBuffers::memory() const {
  auto all = std::make_shared<std::set<std::shared_ptr<void>>>();
  for (const auto& [name, slot] : slots_) all->insert(slot.memory);
  return all;
}

}  // namespace muster
