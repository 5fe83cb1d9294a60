#include "arrays.h"
#include "base/release.h"
#include "bindings.h"

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  // A daemon thread or a traceback may hold an object to the very end.
  nanobind::set_leak_warnings(false);
  module.attr("version") = muster::Release();
  muster::python::BindMemory(module);
  muster::python::BindEvents(module);
  muster::python::BindCollectives(module);
  muster::python::BindCheckpoints(module);
  muster::python::BindCoordination(module);
  muster::python::BindFlatArrays(module);
  muster::python::BindGradients(module);
  muster::python::BindJob(module);
  muster::python::BindReplica(module);
  muster::python::BindState(module);
  muster::python::BindTorchft(module);
  muster::python::UseFsspecForUrls();
}
