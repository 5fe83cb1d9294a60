#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>
#include <span>

#include "state/xxh3.h"

namespace muster {

// A checkpoint's checksum of bytes that come piece by piece.
class Checksum {
 public:
  Checksum() {
    if (state_ == nullptr) throw std::bad_alloc();  // As any container would.
    XXH3_64bits_reset(state_.get());
  }

  void Add(std::span<const std::byte> bytes) {
    XXH3_64bits_update(state_.get(), bytes.data(), bytes.size());
  }
  std::uint64_t value() const { return XXH3_64bits_digest(state_.get()); }

 private:
  std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> state_{XXH3_createState(),
                                                                  XXH3_freeState};
};

}  // namespace muster
