#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <memory_resource>
#include <type_traits>

#include <absl/status/statusor.h>

namespace muster {

// Zeros, aligned to a page. ResourceExhausted: there is no room for so many.
absl::StatusOr<std::byte*> AllocateShared(std::size_t bytes);

// Returns false, and does nothing, for what AllocateShared() did not give or is freed already.
bool FreeShared(void* memory);

// The two, for containers such as std::pmr::vector.
std::pmr::memory_resource* SharedMemoryResource();

// An array that the other ranks of this host can reach, so that an allreduce adds it up where it
// lies. It is an ordinary array for every other purpose, and belongs to no communicator.
//
//   auto gradients = SharedArray<float>::Create(count);
//   communicator.Allreduce(*gradients);
template <typename T>
  requires std::is_trivial_v<T>
class SharedArray {
 public:
  static absl::StatusOr<SharedArray> Create(std::size_t count) {
    const absl::StatusOr<std::byte*> memory =
        AllocateShared(count <= SIZE_MAX / sizeof(T) ? count * sizeof(T) : SIZE_MAX);
    if (!memory.ok()) return memory.status();
    return SharedArray(reinterpret_cast<T*>(*memory), count);
  }

  SharedArray() = default;

  T* data() const { return elements_.get(); }
  std::size_t size() const { return elements_ != nullptr ? count_ : 0; }
  T* begin() const { return data(); }
  T* end() const { return data() + size(); }
  T& operator[](std::size_t index) const { return data()[index]; }

 private:
  struct Free {
    void operator()(T* elements) const { FreeShared(elements); }
  };

  SharedArray(T* elements, std::size_t count) : elements_(elements), count_(count) {}

  std::unique_ptr<T, Free> elements_;
  std::size_t count_ = 0;
};

}  // namespace muster
