#include "tensors.h"

#include <algorithm>
#include <cstdint>

namespace muster::python {
namespace {

// The start of DLPack's DLPackExchangeAPI, in version 1.
struct ExchangeApi {
  std::uint32_t major;
  std::uint32_t minor;
  void* older;
  void* allocate;
  void* export_managed;
  void* import_managed;
  int (*describe)(void* object, nb::dlpack::dltensor* out);
};

struct Torch {
  PyObject* tensor = nullptr;
  PyObject* parameter = nullptr;
  const ExchangeApi* api = nullptr;
};

// Not a static with an initializer: its guard would deadlock with the interpreter lock.
const Torch* FindTorch() {
  static Torch torch;
  if (torch.tensor != nullptr) return torch.api != nullptr ? &torch : nullptr;
  const nb::handle module = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
  if (!module.is_valid() || !nb::hasattr(module, "nn")) return nullptr;
  nb::object tensor = module.attr("Tensor");
  const nb::object capsule = nb::getattr(tensor, "__dlpack_c_exchange_api__", nb::none());
  constexpr const char* kName = "dlpack_exchange_api";
  if (PyCapsule_IsValid(capsule.ptr(), kName) != 0) {
    const auto* api = static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), kName));
    if (api->major == 1 && api->describe != nullptr) torch.api = api;
  }
  torch.parameter = nb::object(module.attr("nn").attr("Parameter")).release().ptr();
  torch.tensor = tensor.release().ptr();
  return FindTorch();
}

}  // namespace

std::optional<nb::dlpack::dltensor> DescribeTensor(nb::handle object) {
  const Torch* const torch = FindTorch();
  const PyObject* const type = object.type().ptr();
  if (torch == nullptr || (type != torch->tensor && type != torch->parameter)) return std::nullopt;
  nb::dlpack::dltensor tensor;
  if (torch->api->describe(object.ptr(), &tensor) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  // DLPack cannot say that a negation is pending. That is so for the imaginary parts of a
  // conjugate, which lie apart, so only a single one could pass for contiguous.
  const bool single = std::all_of(tensor.shape, tensor.shape + tensor.ndim,
                                  [](std::int64_t length) { return length == 1; });
  if (tensor.data == nullptr || (single && nb::cast<bool>(object.attr("is_neg")()))) {
    return std::nullopt;
  }
  return tensor;
}

}  // namespace muster::python
