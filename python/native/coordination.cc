#include <optional>
#include <string>
#include <vector>

#include "arrays.h"
#include "base/huge_pages.h"
#include "bindings.h"
#include "handle.h"
#include "member.h"
#include "muster/coordination_client.h"
#include "muster/coordination_service.h"
#include "options.h"
#include "rpc/client/request_size_check.h"

namespace muster::python {
namespace {

using StoreHandle = Handle<Store>;

nb::bytes TakeBytes(std::string& value) {
  nb::bytes bytes = BytesOf(value);
  KeepForReuse(std::move(value));
  return bytes;
}

nb::object BytesOrNone(std::optional<std::string> value) {
  return value ? nb::object(TakeBytes(*value)) : nb::none();
}

void SetMany(const StoreHandle& self, const nb::dict& given, bool overwrite) {
  // The store checks the limits too, but only after the values have been copied.
  std::vector<Store::Entry> entries;
  RequestSizeCheck size_check;
  for (const auto [key, value] : given) {
    entries.emplace_back(BytesOfText(key), "");
    const BytesView view(value);
    Unwrap(size_check.Add(entries.back().first, view.text().size()));
    entries.back().second = std::string(view.text());
  }
  self.Call([&](const Store& store) {
    return store.SetMany(std::move(entries), Store::Overwrite{overwrite});
  });
}

nb::list GetMany(const StoreHandle& self, const nb::list& given, double seconds) {
  Unwrap(RequestSizeCheck::CheckCount(given.size()));
  std::vector<std::string> keys;
  for (const nb::handle key : given) keys.push_back(BytesOfText(key));
  std::vector<std::string> found =
      self.Call([&](const Store& store) { return store.GetMany(keys, absl::Seconds(seconds)); });
  nb::list values;
  for (std::string& value : found) values.append(TakeBytes(value));
  return values;
}

nb::object TryGet(const StoreHandle& self, nb::handle given) {
  const std::string key = BytesOfText(given);
  return BytesOrNone(self.Call([&](const Store& store) { return store.TryGet(key); }));
}

nb::dict List(const StoreHandle& self, nb::handle given) {
  const std::string directory = BytesOfText(given);
  const auto found = self.Call([&](const Store& store) { return store.List(directory); });
  nb::dict entries;
  for (const auto& [key, value] : found) entries[TextOf(key)] = BytesOf(value);
  return entries;
}

void Delete(const StoreHandle& self, nb::handle given) {
  const std::string key = BytesOfText(given);
  self.Call([&](const Store& store) { return store.Delete(key); });
}

std::int64_t Add(const StoreHandle& self, nb::handle given, std::int64_t amount) {
  const std::string key = BytesOfText(given);
  return self.Call([&](const Store& store) { return store.Add(key, amount); });
}

nb::tuple CompareAndSet(const StoreHandle& self, nb::handle given, nb::handle before,
                        nb::handle after) {
  const std::string key = BytesOfText(given);
  RequestSizeCheck size_check;
  const auto copy = [&](nb::handle value) {
    const BytesView view(value);
    Unwrap(size_check.Add(key, view.text().size()));
    return std::string(view.text());
  };
  const auto expected = before.is_none() ? std::nullopt : std::optional(copy(before));
  std::string desired = copy(after);
  Store::Exchange exchange = self.Call(
      [&](const Store& store) { return store.CompareAndSet(key, expected, std::move(desired)); });
  return nb::make_tuple(exchange.done, BytesOrNone(std::move(exchange.value)));
}

Handle<CoordinationService> StartService(const nb::dict& given) {
  CoordinationService::Options options;
  const OptionReader read(given);
  MUSTER_SERVICE_OPTIONS(MUSTER_READ_OPTION);
  return {"service", Blocking([&] { return CoordinationService::Start(options); })};
}

Handle<CoordinationClient> CreateClient(const nb::dict& given,
                                        std::optional<std::int64_t> callback) {
  CoordinationClient::Options options;
  const OptionReader read(given);
  MUSTER_CLIENT_OPTIONS(MUSTER_READ_OPTION);
  if (callback) {
    options.on_failure = [id = *callback](const absl::Status& error) { PostFailure(id, error); };
  }
  return {"client", Unwrap(CoordinationClient::Create(std::move(options)))};
}

}  // namespace

void BindCoordination(nb::module_& module) {
  BindHandle<Store>(module, "Store")
      .def("set_many", SetMany)
      .def("get_many", GetMany)
      .def("try_get", TryGet)
      .def("list_directory", List)
      .def("delete", Delete)
      .def("add", Add)
      .def("compare_and_set", CompareAndSet, nb::arg(), nb::arg().none(), nb::arg())
      .def("with_prefix", [](const StoreHandle& self, nb::handle prefix) {
        return StoreHandle("store", self.Get().WithPrefix(BytesOfText(prefix)));
      });

  BindHandle<CoordinationService>(module, "Service")
      .def_prop_ro("address",
                   [](const Handle<CoordinationService>& self) { return self.Get().address(); });
  module.def("start_service", StartService);

  BindMember<CoordinationClient>(module, "Client")
      .def("disconnect",
           [](const Handle<CoordinationClient>& self) {
             self.Call([](CoordinationClient& client) {
               client.Disconnect();
               return absl::OkStatus();
             });
           })
      .def("connect", [](Handle<CoordinationClient>& self) {
        self.CallAlone([](CoordinationClient& client) { return client.Connect(); });
      });
  module.def("create_client", CreateClient, nb::arg(), nb::arg().none());
}

}  // namespace muster::python
