#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>

#include <absl/status/status.h>

#include "muster/state.h"

namespace muster {

// A state that one thread reads, each buffer once from front to back. It lies in the program's own
// memory until another thread has it copy what is still unread.
class Snapshot {
 public:
  explicit Snapshot(State state);

  const State& layout() const { return layout_; }
  std::uint64_t bytes() const { return bytes_; }

  // The buffer's next bytes. Cancelled: after Release().
  absl::Status Read(const std::string& name, std::span<std::byte> bytes);
  std::uint64_t unread() const;

  // After either of these the program's memory is not touched again. The first is false, and
  // changes nothing, if there is no memory for the copy.
  [[nodiscard]] bool CopyUnread();
  void Release();

 private:
  const State layout_;
  std::uint64_t bytes_ = 0;

  mutable std::mutex mutex_;
  std::multimap<std::string, std::span<const std::byte>> rests_;
  std::uint64_t unread_ = 0;
  std::shared_ptr<void> copy_;
};

}  // namespace muster
