#include "arrays.h"

#include <nanobind/ndarray.h>

#include <algorithm>
#include <array>
#include <optional>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "tensors.h"

namespace muster::python {
namespace {

using Kind = nb::dlpack::dtype_code;

constexpr const char* kReadOnly = "is read-only, and Muster writes it in place";
constexpr const char* kNotContiguous =
    "is not contiguous in C order, and Muster uses it in place; pass one that is";

std::optional<DataType> TypeOf(Kind kind, std::size_t bits) {
  struct Known {
    Kind kind;
    DataType type;
  };
  using enum DataType;
  constexpr std::array<Known, 13> kKnown = {{{Kind::Float, kFloat32},
                                             {Kind::Float, kFloat64},
                                             {Kind::Int, kInt64},
                                             {Kind::Float, kFloat16},
                                             {Kind::Bfloat, kBFloat16},
                                             {Kind::Int, kInt8},
                                             {Kind::Int, kInt16},
                                             {Kind::Int, kInt32},
                                             {Kind::UInt, kUint8},
                                             {Kind::UInt, kUint16},
                                             {Kind::UInt, kUint32},
                                             {Kind::UInt, kUint64},
                                             {Kind::Bool, kBool}}};
  for (const Known& known : kKnown) {
    if (known.kind == kind && 8 * SizeOf(known.type) == bits) return known.type;
  }
  return std::nullopt;
}

// From a format of the `struct` module, in this host's byte order.
std::optional<Kind> KindOf(absl::string_view format) {
  if (format.size() == 2 && format.find_first_of("@=<") == 0) format.remove_prefix(1);
  const auto among = [&](const char* codes) {
    return format.size() == 1 && format.find_first_of(codes) == 0;
  };
  if (among("fde")) return Kind::Float;
  if (among("lqihbn")) return Kind::Int;
  if (among("LQIHBNc")) return Kind::UInt;
  if (among("?")) return Kind::Bool;
  return std::nullopt;
}

// DLPack's DLManagedTensorVersioned. The older DLManagedTensor starts with the tensor.
struct VersionedTensor {
  static constexpr std::uint64_t kReadOnlyFlag = 1;
  static constexpr std::uint64_t kCopiedFlag = 2;

  std::uint32_t major;
  std::uint32_t minor;
  void* context;
  void* deleter;
  std::uint64_t flags;
  nb::dlpack::dltensor tensor;
};

bool IsHostMemory(std::int32_t device) {
  return device == nb::device::cpu::value || device == nb::device::cuda_host::value ||
         device == nb::device::rocm_host::value;
}

// Returns what is wrong, or null.
const char* ReadTensor(const nb::dlpack::dltensor& tensor, Array& array) {
  if (!IsHostMemory(tensor.device.device_type)) return "is on a device; move it to host memory";
  const std::optional<DataType> type = TypeOf(Kind{tensor.dtype.code}, tensor.dtype.bits);
  if (!type || tensor.dtype.lanes != 1) {
    return "has elements of a type that Muster does not take: it takes floats of 16 to 64 bits, "
           "integers and bools";
  }
  std::int64_t count = 1;
  bool contiguous = true;
  for (auto i = static_cast<std::size_t>(tensor.ndim); i-- > 0;) {
    contiguous &= tensor.strides == nullptr || tensor.shape[i] == 1 || tensor.strides[i] == count;
    count *= tensor.shape[i];
  }
  if (!contiguous && count != 0) return kNotContiguous;
  array = {static_cast<std::byte*>(tensor.data) + tensor.byte_offset,
           static_cast<std::size_t>(count), *type};
  return nullptr;
}

nb::object ExportDlpack(nb::handle object, absl::string_view what, bool writable) {
  // Not a static with an initializer: its guard would deadlock with the interpreter lock.
  static PyObject* exporter = nullptr;
  if (exporter == nullptr) {
    exporter = nb::object(nb::module_::import_("muster._dlpack").attr("export")).release().ptr();
  }
  return nb::handle(exporter)(object, TextOf(what), writable);
}

int GetMemory(PyObject* self, Py_buffer* view, int flags) {
  const Array bytes = nb::inst_ptr<Memory>(self)->array;
  return PyBuffer_FillInfo(view, self, bytes.data, static_cast<Py_ssize_t>(bytes.bytes()), 0,
                           flags);
}

}  // namespace

void BindMemory(nb::module_& module) {
  static const std::array<PyType_Slot, 2> slots = {
      {{Py_bf_getbuffer, reinterpret_cast<void*>(GetMemory)}, {}}};
  nb::class_<Memory>(module, "Memory", nb::type_slots(slots.data()));  // NOLINT(*-unused-raii)
}

ArrayView::ArrayView(nb::handle object, Access access, absl::string_view what,
                     Alignment alignment) {
  std::string flaw;
  if (PyObject_CheckBuffer(object.ptr()) != 0 &&
      PyObject_GetBuffer(object.ptr(), &buffer_, PyBUF_RECORDS_RO) == 0) {
    flaw = ReadBuffer(access);
  } else {
    PyErr_Clear();
    capsule_ = ExportDlpack(object, what, access == Access::kWrite);
    flaw = PyMemoryView_Check(capsule_.ptr()) ? ReadBFloat16(access) : ReadDlpack(access);
  }
  if (flaw.empty() && alignment == Alignment::kOfType && array_.count != 0 &&
      reinterpret_cast<std::uintptr_t>(array_.data) % SizeOf(array_.type) != 0) {
    flaw = "is not aligned for its type";
  }
  if (!flaw.empty()) Raise(absl::InvalidArgumentError(absl::StrCat(what, " ", flaw)));
}

std::string ArrayView::ReadBuffer(Access access) {
  const char* format = buffer_.format != nullptr ? buffer_.format : "B";
  const std::optional<Kind> kind = KindOf(format);
  const auto type = kind ? TypeOf(*kind, 8 * buffer_.itemsize) : std::nullopt;
  if (!type) {
    return absl::StrFormat(
        "has elements of format '%s'; Muster takes floats, integers and bools of up to 64 bits, in "
        "this host's byte order",
        format);
  }
  if (buffer_.readonly != 0 && access == Access::kWrite) return kReadOnly;
  if (PyBuffer_IsContiguous(&buffer_, 'C') == 0) return kNotContiguous;
  array_ = {buffer_.buf, static_cast<std::size_t>(buffer_.len / buffer_.itemsize), *type};
  shape_ = {buffer_.shape, static_cast<std::size_t>(buffer_.ndim)};
  return "";
}

std::string ArrayView::ReadBFloat16(Access access) {
  if (PyObject_GetBuffer(capsule_.ptr(), &buffer_, PyBUF_RECORDS_RO) != 0) throw nb::python_error();
  std::string flaw = ReadBuffer(access);
  if (array_.type == DataType::kUint16) array_.type = DataType::kBFloat16;
  return flaw;
}

std::string ArrayView::ReadDlpack(Access access) {
  // The capsule is not marked as used, so it frees the tensor when it goes.
  const nb::dlpack::dltensor* tensor = nullptr;
  if (PyCapsule_IsValid(capsule_.ptr(), "dltensor") != 0) {
    tensor = static_cast<nb::dlpack::dltensor*>(PyCapsule_GetPointer(capsule_.ptr(), "dltensor"));
  } else if (PyCapsule_IsValid(capsule_.ptr(), "dltensor_versioned") != 0) {
    const auto* versioned =
        static_cast<VersionedTensor*>(PyCapsule_GetPointer(capsule_.ptr(), "dltensor_versioned"));
    if (versioned->major != 1) return "uses a version of DLPack other than 1";
    constexpr std::uint64_t kNotOurs =
        VersionedTensor::kReadOnlyFlag | VersionedTensor::kCopiedFlag;
    if ((versioned->flags & kNotOurs) != 0 && access == Access::kWrite) return kReadOnly;
    tensor = &versioned->tensor;
  } else {
    return "has a __dlpack__ that returns no DLPack capsule";
  }

  shape_ = {tensor->shape, static_cast<std::size_t>(tensor->ndim)};
  const char* const flaw = ReadTensor(*tensor, array_);
  return flaw != nullptr ? flaw : "";
}

std::optional<Array> PlainTensor(nb::handle object) {
  const std::optional<nb::dlpack::dltensor> tensor = DescribeTensor(object);
  Array array;
  return tensor && ReadTensor(*tensor, array) == nullptr ? std::optional(array) : std::nullopt;
}

void CheckReducible(const ArrayView& view, absl::string_view what) {
  if (CanReduce(view.array().type)) return;
  Raise(absl::InvalidArgumentError(
      absl::StrFormat("%s has elements of type %s; a reduction takes floats and integers", what,
                      NameOf(view.array().type))));
}

BytesView::BytesView(nb::handle object) {
  if (nb::isinstance<nb::str>(object)) {
    text_ = copy_ = BytesOfText(object);
    return;
  }
  if (PyObject_GetBuffer(object.ptr(), &buffer_, PyBUF_FULL_RO) != 0) throw nb::python_error();
  text_ = {static_cast<const char*>(buffer_.buf), static_cast<std::size_t>(buffer_.len)};
  if (PyBuffer_IsContiguous(&buffer_, 'C') != 0) return;
  copy_.resize(text_.size());
  if (PyBuffer_ToContiguous(copy_.data(), &buffer_, buffer_.len, 'C') != 0) {
    throw nb::python_error();
  }
  text_ = copy_;
}

}  // namespace muster::python
