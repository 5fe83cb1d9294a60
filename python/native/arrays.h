#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "call.h"
#include "muster/data_type.h"

namespace muster::python {

struct Buffer : Py_buffer {
  Buffer() : Py_buffer{} {}
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { PyBuffer_Release(this); }
};

// The memory of a Python object, which stays where it is while this lives. It must be made and
// destroyed with the interpreter lock.
class ArrayView {
 public:
  enum class Access : bool { kRead, kWrite };

  // Through the buffer protocol, or else DLPack. Raises unless the elements are in host memory, in
  // C order, and of a DataType. `what` names the object in the error.
  // Those that are only copied and hashed, as a state's are, may lie at any address.
  enum class Alignment : bool { kOfType, kAny };
  ArrayView(nb::handle object, Access access, absl::string_view what,
            Alignment alignment = Alignment::kOfType);
  // Of memory that Python has described, as it is on a device.
  ArrayView(nb::object owner, Array array) : capsule_(std::move(owner)), array_(array) {}
  ArrayView(const ArrayView&) = delete;
  ArrayView& operator=(const ArrayView&) = delete;
  ~ArrayView() = default;

  Array array() const { return array_; }
  std::vector<std::int64_t> shape() const { return {shape_.begin(), shape_.end()}; }

 private:
  // Each returns what is wrong, if anything.
  std::string ReadBuffer(Access access);
  std::string ReadBFloat16(Access access);  // From the memoryview that stands in for a capsule.
  std::string ReadDlpack(Access access);

  Buffer buffer_;
  nb::object capsule_;
  Array array_;
  std::span<const std::int64_t> shape_;
};

// The elements of a torch tensor that an ArrayView would take, if they are quick to find.
std::optional<Array> PlainTensor(nb::handle object);

// Muster's memory, which Python sees as writable bytes and keeps alive.
struct Memory {
  Array array;
  std::shared_ptr<void> owner;
};
void BindMemory(nb::module_& module);

// Raises if a reduction does not take the view's type.
void CheckReducible(const ArrayView& view, absl::string_view what);

// A bytes-like object, or a str as UTF-8. The former is copied only if it is not contiguous, so one
// that is over a limit costs no memory. It must be made and destroyed with the interpreter lock.
class BytesView {
 public:
  explicit BytesView(nb::handle object);
  BytesView(const BytesView&) = delete;
  BytesView& operator=(const BytesView&) = delete;
  ~BytesView() = default;

  absl::string_view text() const { return text_; }
  std::span<const std::byte> bytes() const { return std::as_bytes(std::span(text_)); }

 private:
  Buffer buffer_;
  std::string copy_;
  absl::string_view text_;
};

inline nb::bytes BytesOf(absl::string_view bytes) { return nb::bytes(bytes.data(), bytes.size()); }

}  // namespace muster::python
