#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

#include "protocol/store/calls.h"

// Translates between XLA's messages, in both dialects, and the store service's calls. There is no
// I/O here.
namespace muster::xla {

// A request, in the store service's terms.
struct Query {
  store::Caller caller;
  store::Request request;
  std::optional<std::uint64_t> service;  // The run of the service that the client registered with.
  bool wants_recovery = false;
  std::string key;  // As it was sent, for the answer.
};

// What the adapter must know of a method, beyond its messages.
enum class Role : std::uint8_t { kPlain, kRegister, kPoll, kBarrier };

struct Method {
  std::string path;
  Role role;

  // FailedPrecondition: the layout is not one that we know.
  absl::StatusOr<Query> (*decode)(absl::string_view body);

  // For a reply that is OK. It does not look at `query.request`, which the store service has taken.
  absl::StatusOr<std::string> (*encode)(const Query& query, const store::Reply& reply,
                                        std::uint64_t service);

  // A list of tasks is many times larger once it is parsed, so only a value may be longer.
  std::size_t max_request_bytes = std::size_t{16} << 20U;
  // Refuses what the store would, from the start of a body.
  absl::Status (*screen)(absl::string_view start) = nullptr;
};

std::span<const Method> Methods();

// What a client must be told with an error, beyond its code.
struct ErrorFacts {
  std::optional<std::int64_t> barrier_counter;  // Or it would repeat the failed round for ever.
  std::optional<std::uint64_t> other_service;   // Ends a client that registered with another run.
};

// The trailer for any error. Without one, a client retries a refused registration.
std::string ErrorDetails(const ErrorFacts& facts);

// Valid UTF-8, and short: a client drops the status code of a trailer that is too long.
std::string ErrorText(const absl::Status& status);

}  // namespace muster::xla
