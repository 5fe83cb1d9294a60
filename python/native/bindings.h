#pragma once

#include <cstdint>

#include "call.h"

// The parts of muster._core. python/muster/_core.pyi describes them.
namespace muster::python {

class PythonCommunicator;

void BindEvents(nb::module_& module);
void BindCollectives(nb::module_& module);
void BindCallsOnArrays(nb::module_& module, nb::class_<PythonCommunicator>& communicator);
void BindCheckpoints(nb::module_& module);
void BindCoordination(nb::module_& module);
void BindFlatArrays(nb::module_& module);
void BindGradients(nb::module_& module);
void BindJob(nb::module_& module);
void BindReplica(nb::module_& module);
void BindState(nb::module_& module);
void BindTorchft(nb::module_& module);

void UseFsspecForUrls();

// Has Python's event thread pass `failure` to the callback with this id. Needs no lock.
void PostFailure(std::int64_t callback, const absl::Status& failure);

}  // namespace muster::python
