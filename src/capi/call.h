#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "base/status.h"
#include "muster.h"
#include "muster/communicator.h"
#include "muster/store.h"
#include "net/fork_guard.h"

#define MUSTER_REQUIRE(pointer) \
  MUSTER_RETURN_IF_ERROR(::muster::capi::CheckNotNull((pointer) != nullptr, #pointer))

// How a call crosses from C into Muster, and back.
namespace muster::capi {

template <typename T>
struct Handle {
  T object;
  std::uint32_t generation = ForkGeneration();
};

muster_code CodeOf(const absl::Status& status);
absl::Status CheckNotNull(bool given, const char* name);
absl::Status CheckNotInherited(std::uint32_t generation);

// Both run `body` so that it can be interrupted. Run() keeps its error for muster_error_message().
absl::Status RunInterruptibly(absl::FunctionRef<absl::Status()> body);
muster_code Run(absl::FunctionRef<absl::Status()> body);

// Run(), with the handle's object.
template <typename Wrapper, typename Body>
muster_code On(Wrapper* handle, const Body& body) {
  return Run([&]() -> absl::Status {
    MUSTER_REQUIRE(handle);
    MUSTER_RETURN_IF_ERROR(CheckNotInherited(handle->generation));
    return body(handle->object);
  });
}

// For a call that makes an object: `body` returns a StatusOr of what the handle holds.
template <typename Made, typename Body>
muster_code Make(Made** out, const Body& body) {
  return Run([&]() -> absl::Status {
    MUSTER_REQUIRE(out);
    *out = nullptr;
    MUSTER_ASSIGN_OR_RETURN(auto object, body());
    *out = new Made{{std::move(object)}};
    return absl::OkStatus();
  });
}

// Make(), with another handle's object.
template <typename Wrapper, typename Made, typename Body>
muster_code MakeFrom(Wrapper* handle, Made** out, const Body& body) {
  return Make(out, [&]() -> absl::StatusOr<decltype(Made::object)> {
    MUSTER_REQUIRE(handle);
    MUSTER_RETURN_IF_ERROR(CheckNotInherited(handle->generation));
    return body(handle->object);
  });
}

template <typename Wrapper>
void Free(Wrapper* handle) {
  if (handle == nullptr || handle->generation != ForkGeneration()) return;
  RunInterruptibly([&] {
    delete handle;
    return absl::OkStatus();
  }).IgnoreError();
}

using Items = std::vector<std::string>;

}  // namespace muster::capi

// The handles that several files make.
struct muster_list : muster::capi::Handle<muster::capi::Items> {};
struct muster_store : muster::capi::Handle<muster::Store> {};
struct muster_communicator : muster::capi::Handle<muster::Communicator> {};
