#include "state/checkpoint/snapshot.h"

#include <sys/mman.h>

#include <algorithm>
#include <utility>

namespace muster {

Snapshot::Snapshot(State state) : layout_(std::move(state)) {
  for (const StateBuffer& buffer : layout_) {
    const std::size_t size = buffer.array.data != nullptr ? buffer.array.bytes() : 0;
    rests_.emplace(buffer.name, std::span(static_cast<const std::byte*>(buffer.array.data), size));
    bytes_ += size;
  }
  unread_ = bytes_;
}

absl::Status Snapshot::Read(const std::string& name, std::span<std::byte> bytes) {
  const std::lock_guard lock(mutex_);
  const auto rest = rests_.find(name);
  if (rest == rests_.end() || rest->second.size() < bytes.size()) {
    return absl::CancelledError("the program has gone on from that state");
  }
  std::ranges::copy(rest->second.first(bytes.size()), bytes.begin());
  rest->second = rest->second.subspan(bytes.size());
  unread_ -= bytes.size();
  return absl::OkStatus();
}

std::uint64_t Snapshot::unread() const {
  const std::lock_guard lock(mutex_);
  return unread_;
}

bool Snapshot::CopyUnread() {
  const std::lock_guard lock(mutex_);
  if (unread_ == 0) return true;
  void* memory = mmap(nullptr, unread_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return false;
  // Or a data loader that is forked meanwhile would keep these pages for as long as it lives.
  madvise(memory, unread_, MADV_DONTFORK);
  madvise(memory, unread_, MADV_HUGEPAGE);
  auto* next = static_cast<std::byte*>(memory);
  for (auto& [name, rest] : rests_) {
    rest = {next, std::ranges::copy(rest, next).out};
    next += rest.size();
  }
  copy_ = {memory, [size = unread_](void* start) { munmap(start, size); }};
  return true;
}

void Snapshot::Release() {
  const std::lock_guard lock(mutex_);
  rests_.clear();
  unread_ = 0;
  copy_.reset();
}

}  // namespace muster
