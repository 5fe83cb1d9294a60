// A rank of store.py's in C++ or C. It answers commands as store_worker.py does.
//
//   store_native C++|C HOST:PORT RANK RANKS

#include "muster/store.h"

#include <chrono>
#include <cstddef>
#include <functional>
#include <iostream>
#include <random>
#include <string>

#include "checks.h"
#include "muster/coordination_client.h"

namespace muster::bench {
namespace {

constexpr const char* kKey = "key";
constexpr double kTimeout = 120;

// `get` compares the value with the one that it is given, unless that is null.
struct Calls {
  std::function<void(const std::string& value)> set;
  std::function<bool(const std::string* expected)> get;
  std::function<void(const std::string& name)> barrier;
};

void Serve(const Calls& calls) {
  std::mt19937 random(1);
  std::string operation;
  std::size_t size = 0;
  int barriers = 0;
  for (int count = 0; std::cin >> operation >> size >> count;) {
    std::string value(size, '\0');
    for (char& byte : value) byte = static_cast<char>(random());
    const bool sets = operation == "set-get";
    const bool meets = operation == "barrier";
    if (!meets) calls.set(value);
    auto began = std::chrono::steady_clock::now();
    for (int call = -(count / 10) - 1; call < count; ++call) {
      if (call == 0) began = std::chrono::steady_clock::now();
      if (sets) calls.set(value);
      meets ? calls.barrier(std::to_string(++barriers)) : static_cast<void>(calls.get(nullptr));
    }
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - began;
    if (!meets && !calls.get(&value)) Fail("the store gave back another value");
    std::cout << "{\"seconds\": " << time.count() / count << "}\n" << std::flush;
  }
}

void ServeInCpp(const char* address, int rank) {
  CoordinationClient client = ValueOf(CoordinationClient::Create(
      {.address = address, .node_id = rank, .shutdown_on_destruction = false}));
  Check(client.Connect());
  const Store store = client.store();
  Serve({[&](const std::string& value) { Check(store.Set(kKey, value)); },
         [&](const std::string* expected) {
           const std::string found = ValueOf(store.Get(kKey, absl::Seconds(kTimeout)));
           return expected == nullptr || found == *expected;
         },
         [&](const std::string& name) { Check(client.Barrier(name, absl::Seconds(kTimeout))); }});
}

void ServeInC(const char* address, int rank) {
  muster_client_options options;
  muster_client_options_init(&options, sizeof options);
  options.address = address;
  options.node_id = rank;
  options.shutdown_on_destruction = 0;
  muster_client* client = nullptr;
  muster_store* store = nullptr;
  Check(muster_client_create(&options, &client));
  Check(muster_client_connect(client));
  Check(muster_client_store(client, &store));
  Serve({[&](const std::string& value) {
           Check(muster_store_set(store, kKey, value.data(), value.size(), /*overwrite=*/1));
         },
         [&](const std::string* expected) {
           muster_list* found = nullptr;
           Check(muster_store_get(store, kKey, kTimeout, &found));
           std::size_t size = 0;
           const char* bytes = muster_list_item(found, 0, &size);
           const bool right = expected == nullptr || std::string_view(bytes, size) == *expected;
           muster_list_free(found);
           return right;
         },
         [&](const std::string& name) {
           Check(muster_client_barrier(client, name.c_str(), kTimeout, nullptr, 0));
         }});
  muster_store_free(store);
  muster_client_free(client);
}

}  // namespace
}  // namespace muster::bench

int main(int argc, char** argv) {
  if (argc != 5) muster::bench::Fail("usage: store_native C++|C HOST:PORT RANK RANKS");
  const bool in_c = std::string(argv[1]) == "C";
  (in_c ? muster::bench::ServeInC : muster::bench::ServeInCpp)(argv[2], std::stoi(argv[3]));
}
