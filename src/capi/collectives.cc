
#include "capi/arguments.h"
#include "capi/call.h"
#include "muster/communicator.h"
#include "muster/exact_sum.h"
#include "muster/listener.h"
#include "muster/shared_array.h"

namespace capi = muster::capi;
using muster::Communicator;
using muster::ExactSum;
using muster::Listener;

struct muster_listener : capi::Handle<Listener> {};
struct muster_exact_sum : capi::Handle<ExactSum> {};

#define MUSTER_COMMUNICATOR_OPTIONS(X) \
  X(timeout), X(transport), X(rank), X(token), X(generation), X(connections), X(algorithm)
constexpr auto kFields = MUSTER_FIELDS(MUSTER_COMMUNICATOR_OPTIONS);

absl::StatusOr<Communicator::Options> capi::ReadCommunicatorOptions(
    const muster_communicator_options* given) {
  MUSTER_ASSIGN_OR_RETURN(auto own, ReadOptions<Communicator::Options>(given, kFields));
  if (given == nullptr) return own;
  MUSTER_ASSIGN_OR_RETURN(own.addresses, TextsOf("addresses", given->addresses, given->world_size));
  return own;
}

muster_code muster_listener_bind(const char* host, uint16_t port, const char* advertised_host,
                                 uint16_t advertised_port, muster_listener** out) {
  return capi::Make(out, [&]() -> absl::StatusOr<Listener> {
    MUSTER_REQUIRE(host);
    return Listener::Bind(
        {host, port, advertised_host != nullptr ? advertised_host : "", advertised_port});
  });
}

const char* muster_listener_address(const muster_listener* listener) {
  return listener != nullptr ? listener->object.address().c_str() : nullptr;
}

void muster_listener_free(muster_listener* listener) { capi::Free(listener); }

void muster_communicator_options_init(muster_communicator_options* options, size_t size) {
  capi::InitOptions<Communicator::Options>(options, size, kFields);
}

muster_code muster_communicator_connect(muster_listener* listener,
                                        const muster_communicator_options* options,
                                        muster_communicator** out) {
  return capi::Make(out, [&]() -> absl::StatusOr<Communicator> {
    MUSTER_REQUIRE(options);
    MUSTER_ASSIGN_OR_RETURN(const auto own, capi::ReadCommunicatorOptions(options));
    if (listener == nullptr) return Communicator::Connect(nullptr, own);
    MUSTER_RETURN_IF_ERROR(capi::CheckNotInherited(listener->generation));
    return Communicator::Connect(&listener->object, own);
  });
}

int32_t muster_communicator_rank(const muster_communicator* communicator) {
  return communicator != nullptr ? communicator->object.rank() : -1;
}

int32_t muster_communicator_world_size(const muster_communicator* communicator) {
  return communicator != nullptr ? communicator->object.world_size() : -1;
}

muster_code muster_communicator_allgather_bytes(muster_communicator* communicator, const void* data,
                                                size_t size, muster_list** out) {
  return capi::MakeFrom(communicator, out, [&](Communicator& own) -> absl::StatusOr<capi::Items> {
    MUSTER_ASSIGN_OR_RETURN(const auto bytes,
                            capi::SpanOf("data", static_cast<const std::byte*>(data), size));
    MUSTER_ASSIGN_OR_RETURN(auto parts, own.AllgatherBytes(bytes));
    capi::Items items;
    for (auto& part : parts) {
      items.emplace_back(reinterpret_cast<const char*>(part.data()), part.size());
      part = std::vector<std::byte>();  // Or the whole would be in memory twice.
    }
    return items;
  });
}

muster_code muster_communicator_barrier(muster_communicator* communicator) {
  return capi::On(communicator, [](Communicator& own) { return own.Barrier(); });
}

muster_code muster_communicator_split(muster_communicator* communicator, int32_t color, int32_t key,
                                      muster_communicator** out) {
  return capi::MakeFrom(communicator, out,
                        [&](Communicator& own) { return own.Split(color, key); });
}

muster_code muster_communicator_set_timeout(muster_communicator* communicator, double timeout) {
  return capi::On(communicator, [&](Communicator& own) {
    if (!(timeout > 0)) return absl::InvalidArgumentError("timeout must be above zero");
    own.set_timeout(absl::Seconds(timeout));
    return absl::OkStatus();
  });
}

muster_code muster_communicator_abort(muster_communicator* communicator, const char* reason) {
  return capi::On(communicator, [&](Communicator& own) -> absl::Status {
    MUSTER_REQUIRE(reason);
    own.Abort(absl::AbortedError(reason));
    return absl::OkStatus();
  });
}

muster_code muster_communicator_recent_calls(const muster_communicator* communicator,
                                             muster_list** out) {
  return capi::MakeFrom(communicator, out, [](const Communicator& own) {
    capi::Items items;
    for (const muster::CallRecord& each : own.RecentCalls()) {
      muster_call_record record = {.began = absl::ToDoubleSeconds(each.began - absl::UnixEpoch()),
                                   .algorithm = static_cast<int32_t>(each.algorithm),
                                   .state = static_cast<int32_t>(each.state)};
      each.call.copy(record.call, sizeof record.call - 1);
      items.emplace_back(reinterpret_cast<const char*>(&record), sizeof record);
    }
    return items;
  });
}

void muster_communicator_free(muster_communicator* communicator) { capi::Free(communicator); }

muster_code muster_shared_allocate(size_t bytes, void** out) {
  return capi::Run([&]() -> absl::Status {
    MUSTER_REQUIRE(out);
    *out = nullptr;
    MUSTER_ASSIGN_OR_RETURN(*out, muster::AllocateShared(bytes));
    return absl::OkStatus();
  });
}

muster_code muster_shared_free(void* memory) {
  return capi::Run([&] {
    if (memory == nullptr || muster::FreeShared(memory)) return absl::OkStatus();
    return absl::InvalidArgumentError(
        "the memory is not from muster_shared_allocate(), or has been freed");
  });
}

muster_code muster_exact_sum_create(size_t size, int64_t max_terms, int32_t fraction_bits,
                                    muster_exact_sum** out) {
  return capi::Make(out, [&] { return ExactSum::Create({size, max_terms, fraction_bits}); });
}

muster_code muster_exact_sum_add(muster_exact_sum* sum, const float* values, size_t count,
                                 size_t offset) {
  return capi::On(sum, [&](ExactSum& own) -> absl::Status {
    MUSTER_ASSIGN_OR_RETURN(const auto given, capi::SpanOf("values", values, count));
    return own.Add(given, offset);
  });
}

muster_code muster_exact_sum_read(const muster_exact_sum* sum, float* values, size_t count,
                                  size_t offset) {
  return capi::On(sum, [&](const ExactSum& own) -> absl::Status {
    MUSTER_ASSIGN_OR_RETURN(const auto given, capi::SpanOf("values", values, count));
    return own.Read(given, offset);
  });
}

muster_code muster_exact_sum_clear(muster_exact_sum* sum) {
  return capi::On(sum, [](ExactSum& own) {
    own.Clear();
    return absl::OkStatus();
  });
}

int64_t* muster_exact_sum_data(muster_exact_sum* sum) {
  return sum != nullptr ? static_cast<int64_t*>(sum->object.array().data) : nullptr;
}

void muster_exact_sum_free(muster_exact_sum* sum) { capi::Free(sum); }
