#include "muster/job.h"

#include <optional>
#include <string>
#include <vector>

#include "bindings.h"
#include "communicator.h"
#include "handle.h"
#include "member.h"
#include "muster/placement.h"
#include "options.h"

namespace muster::python {
namespace {

nb::list Texts(const std::vector<std::string>& texts) {
  nb::list list;
  for (const std::string& text : texts) list.append(TextOf(text));
  return list;
}

// The fields of muster.Placement.
nb::dict Describe(const Placement& placement) {
  nb::dict sources;
  sources["rank"] = Texts(placement.sources.rank);
  sources["world_size"] = Texts(placement.sources.world_size);
  sources["local_rank"] = Texts(placement.sources.local_rank);
  sources["coordinator"] = Texts(placement.sources.coordinator);
  nb::dict fields;
  fields["launcher"] = TextOf(placement.launcher);
  fields["rank"] = placement.rank;
  fields["world_size"] = placement.world_size;
  fields["local_rank"] = placement.local_rank;
  fields["coordinator"] = placement.coordinator;
  fields["sources"] = sources;
  fields["warnings"] = Texts(placement.warnings);
  fields["also_matched"] = Texts(placement.also_matched);
  return fields;
}

// A detector of Python's has run by the time that it gets here, so this one holds its result.
Detector FixedDetector(const std::string& name, const std::optional<nb::dict>& given) {
  LauncherReading reading;
  if (given) {
    const OptionReader read(*given);
    const std::vector<std::string> source = {"the detector " + name};
    const auto number = [&](const char* field, LauncherReading::Part<std::int64_t>& part) {
      std::optional<std::int64_t> value;
      read(field, value);
      if (value) part = Sourced<std::int64_t>{*value, source};
    };
    number("rank", reading.rank);
    number("world_size", reading.world_size);
    number("local_rank", reading.local_rank);
    number("port", reading.port);
    std::optional<std::string> host;
    read("host", host)("job_id", reading.job_id);
    if (host) reading.hosts = Sourced<std::vector<std::string>>{{*host}, source};
  }
  return {.name = name,
          .matches = [matches = given.has_value()](const Environment&) { return matches; },
          .read = [reading](const Environment&, const ExplicitPlacement&) { return reading; }};
}

nb::dict DetectIn(const nb::dict& variables, const nb::dict& given) {
  Environment::Variables environment;
  for (const auto [name, value] : variables) environment[BytesOfText(name)] = BytesOfText(value);
  ExplicitPlacement known;
  std::vector<Detector> detectors;
  const OptionReader read(given);
  read("coordinator", known.coordinator)("rank", known.rank)("world_size", known.world_size);
  read("local_rank", known.local_rank)("detectors", detectors);
  return Describe(Unwrap(Detect(Environment(std::move(environment)), known, detectors)));
}

Handle<Job> Initialize(const nb::dict& given) {
  Job::Options options;
  const OptionReader read(given);
  MUSTER_JOB_OPTIONS(MUSTER_READ_OPTION);
  read("local_device_ids", options.local_device_ids)("detectors", options.detectors);
  return {"job", Blocking([&] { return Job::Initialize(options); })};
}

PythonCommunicator NewCommunicator(const Handle<Job>& self, const nb::dict& given) {
  Job::CommunicatorOptions options;
  const OptionReader read(given);
  read("timeout", options.timeout)("transport", options.transport);
  return PythonCommunicator(
      self.Call([&](const Job& job) { return job.NewCommunicator(options); }));
}

}  // namespace

void BindJob(nb::module_& module) {
  nb::class_<Detector>(module, "Detector").def_ro("name", &Detector::name);
  module.def("default_detectors", DefaultDetectors);
  module.def("fixed_detector", FixedDetector, nb::arg(), nb::arg().none());
  module.def("detect", DetectIn);

  using Self = Handle<Job>;
  BindMember<Job>(module, "Job")
      .def("placement", [](const Self& self) { return Describe(self.Get().placement()); })
      .def("local_device_ids", [](const Self& self) { return self.Get().local_device_ids(); })
      .def("communicator", NewCommunicator)
      .def("xla_runtime",
           [](const Self& self, double heartbeat, double initialization, double shutdown) {
             const Job::XlaOptions options = {
                 absl::Seconds(heartbeat), absl::Seconds(initialization), absl::Seconds(shutdown)};
             return self.Call([&](const Job& job) { return job.NewXlaRuntime(options); });
           })
      .def("abandon", [](const Self& self) {
        self.Call([](Job& job) {
          job.Abandon();
          return absl::OkStatus();
        });
      });
  module.def("initialize", Initialize);
}

}  // namespace muster::python
